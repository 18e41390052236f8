"""The learner of each algorithm, by name."""

from corral.agents.a3c.learner import A3C
from corral.agents.learner import Learner
from corral.agents.ppo.learner import APPO, PPO
from corral.agents.sac.learner import SAC

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "appo": APPO, "sac": SAC, "a3c": A3C}
