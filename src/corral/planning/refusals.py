"""Refuses the settings that do not suit a task. Each refusal names a way on."""

from collections.abc import Mapping, Sequence

from corral.algorithms.config import Config
from corral.config.search import SHAPING
from corral.config.settings import suggestion
from corral.data.games import Game
from corral.errors import ConfigError
from corral.pbt.search import shaped_terms
from corral.planning.layers import Layer, for_preset
from corral.planning.task_layers import followed, observation_keys
from corral.pool.task import Task
from corral.terminal import printable


def check(config: Config, task: Task) -> None:
    if task.game:
        _check_game(config, task.game)
    elif config.game_settings:
        raise ConfigError(
            f"{config.game_settings[0]} is for an env with several agents, such as PettingZoo's, and this one "
            "has a single agent. Leave it out."
        )
    if task.batch:
        config.record.check_batched()
        _check_reward_terms(config, task.batch.reward_terms)


def check_task_algorithm(config: Config, task: Task) -> None:
    """A task that is trained by imitating motions, say, has a reward that teaches nothing by itself."""
    own = followed(config, task)
    if own.lacking_algorithm and config.record.maximises_return:
        message = (
            f"The task's own {own.origin} configuration trains it with {own.lacking_algorithm}, which Corral lacks, "
            "and the env's reward may teach nothing without that. Add the missing reward in the method `rewards` "
            "of a subclass of corral.PPO, or use --algo imitate. With --no-task-defaults, the env's reward is used "
            "as it is."
        )
        raise ConfigError(printable(message))


def check_measures(config: Config, task: Task) -> None:
    if problem := measure_that_a_fall_wins(config, task):
        raise ConfigError(problem)


def measure_that_a_fall_wins(config: Config, task: Task) -> str | None:
    """What is wrong with choosing members or snapshots by an error that is summed over the episode."""
    summed = task.batch.summed_errors if task.batch else {}
    for setting, prefix in (("rank_by", ""), ("best_by", "eval_info/")):
        key = (getattr(config, setting) or "").removeprefix(prefix)
        if key in summed:
            others = " or ".join(prefix + name for name in summed[key] or ["Episode_Reward/TERM"])
            return printable(
                f"{setting} is {prefix + key!r}, an error that this task adds up over the episode, so a robot that "
                "falls at once has the lowest. Go by the highest reward for tracking, which a fall cuts short and "
                f"shaping does not change: {others}."
            )
    return None


def check_task_groups(config: Config, task: Task) -> None:
    """The task's own configuration must fit its observation, or the user must say how that is read."""
    keys = observation_keys(task)
    lacking = [key for key in followed(config, task).actor_groups if key not in keys]
    if keys and lacking and not config.read_as:
        message = (
            f"The task's actor is to read {', '.join(lacking)}, but the observation's groups are "
            f"{', '.join(keys)}. Some of those may hold what only a critic should see. "
            "Correct the task's groups, or say with read_as how each is read."
        )
        raise ConfigError(printable(message))


def check_sizes(given: Config, config: Config) -> None:
    """A size needs its layer, unless the user has turned that off by name, as every stored config does."""
    chosen = given.chosen()
    for name in ("memory_size", "memory_layers"):
        if config.memory == "none" and name in chosen and "memory" not in chosen:
            raise ConfigError(
                f"{name} is set, but the policy has no memory. Set memory to gru or lstm, or leave {name} out."
            )
    if given.channels and given.encoder == "auto" and config.encoder == "flat":
        raise ConfigError(
            "channels is for a CNN, but no part of the observation is read as a picture or a grid. "
            "Name such a part in read_as, or leave channels out."
        )


def check_preset(config: Config, layers: Sequence[Layer]) -> None:
    """Under another run's full settings, a preset would fill in only those that are usually not set."""
    algorithm = config.algorithm
    preset = next(layer for layer in layers if layer.cause == for_preset(config))
    left = [name for name in preset.values if name not in algorithm.chosen()]
    if left and all(algorithm.usual(algorithm.prefix + name) is None for name in left):
        raise ConfigError(
            f"The preset {config.preset} would decide only {', '.join(left)}, since all its other settings are "
            f"given. Leave preset out, or keep under {config.section} only the settings that you chose."
        )


def _check_reward_terms(config: Config, terms: Mapping[str, float] | None) -> None:
    for name in shaped_terms(config):
        if terms is not None and name not in terms:
            hint = suggestion(name, terms, SHAPING) or f" It has {', '.join(terms) or 'none'}."
            raise ConfigError(printable(f"{SHAPING}{name} names no term of the task's reward.{hint}"))


def _check_game(config: Config, game: Game) -> None:
    if config.demonstrations:
        raise ConfigError(
            "A Minari dataset holds the steps of one agent, and this env has several. Leave demonstrations out."
        )
    if config.share_replay:
        raise ConfigError(
            "In an env with several agents, each member plays among its own, so its steps do not hold for the "
            "others. Leave share_replay out."
        )
    if config.self_play and len(game.sides) < 2:
        raise ConfigError(
            f"self_play needs an opponent, but {game.agents[0]} is the only agent. Leave it out."
        )
    if config.init is not None and len(game.groups) > 1:
        raise ConfigError(
            f"init holds one policy, but this game has {len(game.groups)} groups of agents. Leave it out, or go on "
            "with that run by resuming it."
        )
