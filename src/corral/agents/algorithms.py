"""The learner of each algorithm, by name."""

from corral.agents.learner import Learner
from corral.agents.ppo.learner import PPO
from corral.agents.sac.learner import SAC

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "sac": SAC}
