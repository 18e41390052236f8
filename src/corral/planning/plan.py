"""`plan`: from what the user gave and what the env is, to all that a run needs decided. It builds nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from corral.algorithms.config import Config
from corral.learning.engines import NO_CORE
from corral.planning import encoders, layers, merging, refusals
from corral.planning.site import Machine, Site, choose_site
from corral.pool.task import Task


@dataclass(frozen=True)
class Given:
    config: Config
    is_resumed: bool = False
    """A resumed run has its stored values, and takes no defaults."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config
    """With every default decided."""
    causes: Mapping[str, str]
    """Why each setting has its value, by its full key. Those that a layer decided come last, in its order."""
    groups: tuple[Config, ...]
    """The settings of the learner of each of the task's groups."""
    task: Task
    site: Site
    warnings: tuple[str, ...]

    def cause_of(self, key: str) -> str:
        """That of a setting, or of an entry of a table, such as `env_kwargs.size`."""
        return self.causes.get(key) or self.causes.get(key.partition(".")[0], merging.GIVEN)


def plan(given: Given, task: Task, machine: Machine) -> Plan:
    """Decide a run's settings and its site, or refuse it with a `ConfigError`."""
    refusals.check(given.config, task)
    if given.is_resumed:
        config, causes = given.config, dict.fromkeys(merging.given_causes(given.config), merging.STORED)
    else:
        config, causes = _with_defaults(given.config, task)
    groups = tuple(encoders.for_group(config, task, number) for number in range(len(task.groups)))
    needs_torch = any(own.needs_torch for own in groups)
    return Plan(
        config=config,
        causes=causes,
        groups=groups,
        task=task,
        site=choose_site(config, needs_torch, task, machine),
        warnings=tuple(_warnings(given.config, config, needs_torch, task, machine)),
    )


def _with_defaults(given: Config, task: Task) -> tuple[Config, merging.Causes]:
    """The policy comes first, since the algorithm's defaults follow it."""
    refusals.check_task_groups(given, task)
    config, of_policy = merging.with_policy_layers(given, layers.policy_layers(given, task))
    config, of_encoder = merging.with_encoder(config, task)
    defaults = layers.algorithm_layers(config, task)
    refusals.check_preset(config, defaults)
    config, of_algorithm = merging.with_algorithm_layers(config, defaults)
    decided = of_policy | of_encoder | of_algorithm
    others = {key: cause for key, cause in merging.given_causes(given).items() if key not in decided}
    return config, others | decided


def _warnings(
    given: Config, config: Config, needs_torch: bool, task: Task, machine: Machine
) -> Iterator[str]:
    if task.batch and task.batch.rows > machine.rows[0].stop:
        yield (
            f"The simulator has {task.batch.rows:,} envs, of which only {machine.rows[0].stop:,} are used. "
            "Raise population or num_envs, or give its factory a num_envs parameter."
        )
    if given.encoder == "auto":
        yield from encoders.ambiguities(config, task)
    if not (machine.has_core or needs_torch or config.engine == "torch"):
        yield f"Training on the slower torch engine. {NO_CORE}"
