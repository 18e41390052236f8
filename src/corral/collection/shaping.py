"""Hands each member's reward weights to its envs."""

from corral.config.search import SHAPING
from corral.errors import ConfigError
from corral.learning.learner import Learner
from corral.pool import calls
from corral.pool.supervisor import Pool

METHOD = "set_reward_shaping"


def weights_of(learner: Learner, member: int) -> dict[str, float]:
    settings = learner.settings_of(member)
    return {name.removeprefix(SHAPING): one for name, one in settings.items() if name.startswith(SHAPING)}


def send(learner: Learner, pool: Pool) -> bool:
    """The workers must be idle. Returns whether one had to be replaced, which ends its episodes."""
    if not weights_of(learner, 0):
        return False
    restarts, envs = pool.restarts, learner.config.envs_per_member
    by_member = [weights_of(learner, member) for member in range(learner.members)]
    try:
        calls.call(
            pool, "call_each", METHOD, {env: by_member[env // envs] for env in range(pool.size)}, pool.replace
        )
    except AttributeError as error:
        raise ConfigError(
            f"{error}. To have its reward shaped, the env needs a method {METHOD}(weights), which takes a dict."
        ) from None
    return pool.restarts != restarts
