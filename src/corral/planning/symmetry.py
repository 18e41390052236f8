"""What a run's `symmetry` needs of its task, and what `task` stands for."""

from corral.algorithms.config import Config
from corral.config.algorithms import ReplayConfig
from corral.config.networks import TASK_SYMMETRY, TaskMirrors
from corral.data.reordering import Reordering, TabulatedMirror
from corral.errors import ConfigError
from corral.pool.task import Task
from corral.terminal import printable


def resolved(config: Config, task: Task) -> Config:
    """The settings of a learner, with the task's mirrors in the place of their name."""
    if config.has_symmetry and task.game and (len(task.groups) > 1 or config.central_critic):
        raise ConfigError(
            "symmetry mirrors one kind of observation, so a game must have one group of agents, and no "
            "central_critic. Leave one of them out."
        )
    if config.symmetry != TASK_SYMMETRY:
        return config
    if isinstance(config.algorithm, ReplayConfig):
        raise ConfigError(
            "A task's symmetry_cfg is written for PPO, and may leave the critic's groups as they are, which would "
            f"mislead {config.record.title}'s critics. Set symmetry to a function of your own."
        )
    mirrors = task.batch.defaults.mirrors if task.batch else None
    if mirrors is None or isinstance(mirrors, str):
        problem = f"cannot be used. {mirrors}" if mirrors else "is missing, or off."
        message = f"The task's symmetry_cfg {problem} Set symmetry to a function of your own, or to none."
        raise ConfigError(printable(message))
    each = (
        TabulatedMirror(
            {path: Reordering.of(*table) for path, table in one["observation"].items()},
            Reordering.of(*one["action"]),
        )
        for one in mirrors
    )
    return config.with_values({"symmetry": TaskMirrors(tuple(each))})
