"""The learner of each algorithm, by name."""

from corral.algorithms.a3c.learner import A3C
from corral.algorithms.ppo.learner import APPO, PPO
from corral.algorithms.sac.learner import SAC
from corral.learning.learner import Learner

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "appo": APPO, "sac": SAC, "a3c": A3C}
