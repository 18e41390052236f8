"""`plan`: from what the user gave and what the env is, to all that a run needs decided. It builds nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from corral.algorithms.config import Config
from corral.config.networks import CNN_CHANNELS, WITH_WINDOWS
from corral.config.search import SHAPING
from corral.learning.engines import NO_CORE
from corral.pbt.search import shaped_terms
from corral.planning import compiling, encoders, layers, merging, refusals, students, symmetry
from corral.planning.site import Machine, Site, choose_site
from corral.policy.actions import Actions
from corral.policy.trained import Trained
from corral.pool.task import Task


@dataclass(frozen=True)
class Given:
    config: Config
    is_resumed: bool = False
    """A resumed run has its stored values, and takes no defaults."""
    agent: Trained | None = None
    """The one that `init` names."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config
    """With every default decided."""
    causes: Mapping[str, str]
    """Why each setting has its value, by its full key. Those that a layer decided come last, in its order."""
    groups: tuple[Config, ...]
    """The settings of the learner of each of the task's groups. They say whether it is compiled."""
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
        config, causes = _with_defaults(given.config, task, given.agent)
    by_group = (encoders.for_group(config, task, number) for number in range(len(task.groups)))
    groups = tuple(symmetry.resolved(own, task) for own in by_group)
    needs_torch = any(own.needs_torch for own in groups)
    site = choose_site(config, needs_torch, task, machine)
    if compiling.compiles(config, task, site, machine):
        groups = tuple(own.with_values({"compile": True}) for own in groups)
    return Plan(
        config=config,
        causes=causes,
        groups=groups,
        task=task,
        site=site,
        warnings=tuple(_warnings(given, config, needs_torch, task, machine)),
    )


def _with_defaults(given: Config, task: Task, agent: Trained | None) -> tuple[Config, merging.Causes]:
    """The policy comes first, since the algorithm's defaults follow it."""
    refusals.check_task_algorithm(given, task)
    refusals.check_task_groups(given, task)
    refusals.check_measures(given, task)
    student = agent if agent and agent.spec.is_student else None
    for_policy = layers.policy_layers(given, task)
    if student:
        given = students.with_fitting_widths(given, student)
        for_policy.append(students.policy_layer(given, task, student, for_policy))
    config, of_policy = merging.with_policy_layers(given, for_policy)
    config, of_encoder = merging.with_encoder(config, task)
    refusals.check_sizes(given, config)
    defaults = layers.algorithm_layers(config, task)
    if student:
        defaults += students.algorithm_layers(config, student, defaults)
    elif agent:
        defaults += [layers.from_init(config, agent.spec), layers.horizon_from_init(config, agent, defaults)]
    refusals.check_preset(config, defaults)
    config, of_algorithm = merging.with_algorithm_layers(config, defaults)
    decided = of_policy | of_encoder | of_algorithm
    others = {key: cause for key, cause in merging.given_causes(given).items() if key not in decided}
    return config, others | decided


def _warnings(given: Given, config: Config, needs_torch: bool, task: Task, machine: Machine) -> Iterator[str]:
    if task.batch and task.batch.rows > machine.rows[0].stop:
        yield (
            f"The simulator has {task.batch.rows:,} envs, of which only {machine.rows[0].stop:,} are used. "
            "Raise population or num_envs, or give its factory a num_envs parameter."
        )
    if not given.is_resumed:  # That could not change them.
        yield from _idle_settings(config, task)
    elif problem := refusals.measure_that_a_fall_wins(config, task):
        yield f"{problem} A resumed run keeps its rank_by. For another, start a new run from this one, with init."
    if given.config.encoder == "auto":
        yield from encoders.ambiguities(config, task)
    if not (machine.has_core or needs_torch or config.engine == "torch"):
        yield f"Training on the slower torch engine. {NO_CORE}"


def _idle_settings(config: Config, task: Task) -> Iterator[str]:
    algorithm = config.algorithm
    if "mirror_weight" in algorithm.tunables() and not config.has_symmetry:
        yield f"{algorithm.prefix}mirror_weight has no effect, because there is no symmetry."
    for name in ("memory_size", "memory_layers"):
        if config.memory == "none" and getattr(config, name) != config.usual(name):
            yield f"{name} has no effect, because memory is none."
    for name in ("kernel_sizes", "strides"):
        if getattr(config, name) and config.encoder not in ("auto", *WITH_WINDOWS):
            yield f"{name} has no effect, because the encoder is neither {' nor '.join(WITH_WINDOWS)}."
    has_cnn = config.encoder in ("auto", *CNN_CHANNELS)
    if not has_cnn and config.channels not in (None, *CNN_CHANNELS.values()):
        yield "channels has no effect, because the encoder is none of Corral's CNNs."
    is_discrete = not any(Actions(group.action_space).continuous for group in task.groups)
    for name, reason in algorithm.without_effect(is_discrete).items():
        yield f"{algorithm.prefix}{name} has no effect, because {reason}."
    weights = (task.batch and task.batch.reward_terms) or {}
    for name in shaped_terms(config):
        if weights.get(name) == 0:
            yield (
                f"{SHAPING}{name} is a factor on the task's own weight, so it has no effect while that is 0. "
                f"Set one with --env-kwargs rewards.{name}.weight=X."
            )
    for name, overrider in algorithm.overridden().items():
        if name in config.search:
            yield (
                f"search has {name}, but {algorithm.prefix}{overrider} overrides it within a few updates. "
                "Take it out of search, or change that setting."
            )
