"""Opens a run's simulators, has it planned, and builds what the plan says."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from corral import fused
from corral.algorithms.config import Config
from corral.collection.device.exchange import for_workers
from corral.collection.device.source import DeviceSource
from corral.collection.fragment_sources import suited_to
from corral.collection.source import RolloutSource, Simulation
from corral.collection.usage import trained_usage, training_usage
from corral.config.algorithms import AlgorithmConfig
from corral.devices.machine import has_nvidia_driver, usable_cores
from corral.errors import ConfigError, PlacementError, warn
from corral.host.simulators import says_batched
from corral.learning.engines import make_engine, require_engine
from corral.learning.games.learner import GameLearner
from corral.learning.learner import Learner
from corral.learning.shards import Shard
from corral.pbt import search
from corral.planning.plan import Given, Plan, plan
from corral.planning.site import Machine, quicker_site
from corral.planning.task_layers import followed
from corral.policy.loaded import Policy
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident
from corral.pool.worker import Request
from corral.runs.snapshots import Snapshot
from corral.training.fine_tuning import take_over
from corral.training.footprint import open_account
from corral.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a run starts from, if not from new networks."""

    resumed: Snapshot | None = None
    agent: Trained | None = None
    """The one that `init` names. Every member begins as a copy of it."""
    teacher: Trained | None = None

    @property
    def took_gpu(self) -> bool | None:
        """What a resumed run's `auto` chose before."""
        return self.resumed.details.get("auto_took_gpu") if self.resumed else None

    @property
    def trained(self) -> PolicySpec | None:
        """The trained policy that will read this run's observations."""
        if self.resumed:
            return self.resumed.policy
        agent = self.agent or self.teacher
        return agent.spec if agent else None

    @property
    def student(self) -> Trained | None:
        return self.agent if self.agent and self.agent.spec.is_student else None

    @property
    def was_unmasked(self) -> bool:
        """Whether a resumed run has trained without action masks, and so goes on without."""
        return bool(self.resumed and not any(group.masked for group in self.resumed.policy.groups))

    def policy(self, algorithm: AlgorithmConfig) -> PolicySpec | None:
        """The policy whose way of reading and acting the run keeps.

        That of `init`, if no setting could give it, or if PPO's `variant` or `critic_ignores` would give another.
        """
        if self.resumed:
            return self.resumed.policy
        if self.student:
            return self.student.spec
        if self.agent is None:
            return None
        spec = self.agent.spec
        is_older = not all(reading.keeps_every_pixel for reading in spec.readings)
        was_unusual = spec.normaliser_margin or any(reading.actor_only for reading in spec.readings)
        is_unusual = algorithm.follows_rsl_rl or bool(getattr(algorithm, "critic_ignores", None))
        is_kept = is_older or was_unusual or is_unusual
        return dataclasses.replace(spec, ignores_constants=True) if is_kept else None


_NEW = Origin()


def build(
    config: Config,
    origin: Origin = _NEW,
    log_folder: Path | None = None,
    on_incident: IncidentHandler = warn_of_incident,
) -> Trainer:
    """A population and its simulators, ready for the first fragment. Close it by a `with` block."""
    source = open_source(config, origin, log_folder, on_incident)
    with contextlib.ExitStack() as on_error:
        pool = on_error.enter_context(source.pool)
        planned, learner = planned_learner(config, origin, pool, pool.env_bytes)
        site = planned.site
        source = DeviceSource(pool, site.engine) if site.loop == "worker" else suited_to(learner, source)
        trainer = Trainer(planned, learner, source)
        on_error.pop_all()
    return trainer


def open_source(
    config: Config, origin: Origin, log_folder: Path | None, on_incident: IncidentHandler
) -> RolloutSource:
    """Start the workers, each with its first env. What can be refused without them is refused first."""
    record, is_batched = config.record, says_batched(config.first_env)
    # A batched simulator's workers may do the learning, and then this process must not open a GPU.
    require_engine(config, "cpu" if is_batched or record.learns_in_workers else config.device)
    if is_batched:
        record.check_batched()
    envs = config.member_sources(range(config.population), config.envs_per_member)
    usage = training_usage(config, False if origin.was_unmasked else config.action_mask, record.takes_games)
    usage["needs_finals"] = _needs_finals(config, origin)
    if origin.trained:
        usage |= trained_usage(origin.trained.observation_space)
    return record.open_source(
        Simulation(config.simulators, envs, config.seed, log_folder, on_incident, usage)
    )


def _needs_finals(config: Config, origin: Origin) -> bool | None:
    """Whether learning reads final observations. None if that depends on the `variant` that the task chooses."""
    algorithm = config.algorithm
    if config.extra_loss is not None or config.record.needs_finals:
        return True
    if not hasattr(algorithm, "variant"):
        return False
    is_settled = "variant" in algorithm.chosen() or not config.task_defaults or origin.resumed
    return not algorithm.follows_rsl_rl if is_settled else None


def planned_learner(config: Config, origin: Origin, pool: Pool, env_bytes: float) -> tuple[Plan, Learner]:
    """The plan for the simulators in this pool, which take `env_bytes`, and its learner."""
    machine = _machine_of(pool)
    planned = plan(Given(config, origin.resumed is not None, origin.agent), pool.task, machine)
    for text in planned.warnings:
        warn(text)
    make = functools.partial(_make_learner, origin=origin, pool=pool, env_bytes=env_bytes)
    learner = make(planned)
    # Only a learner knows how much work its gradient steps are.
    site = quicker_site(planned.site, planned.config, machine, learner.step_size(), origin.took_gpu)
    if site != planned.site:
        try:
            on_gpu = dataclasses.replace(planned, site=site)
            planned, learner = on_gpu, make(on_gpu)
        except (ConfigError, PlacementError) as error:
            warn(f"Learning stays on the CPU, though {site.device} should be quicker. {error}")
    elif site.weighs_gpu and origin.took_gpu:
        warn("This run has learned on a GPU so far, and there is none here. It goes on, on the CPU's cores.")
    learner.add_shaping(search.first_shaping(planned.config))
    for own in learner.learners:
        if own.policy.own_code:
            from corral.policy.torch.rebuilding import require_rebuildable

            require_rebuildable(own.architecture.spec, own.architecture.constants)
    if origin.agent:
        take_over(learner, origin.agent)
    return planned, learner


def _make_learner(planned: Plan, origin: Origin, pool: Pool, env_bytes: float) -> Learner:
    """Where workers learn, this one only holds the state, on the CPU."""
    config, task, site = planned.config, planned.task, planned.site
    name, device = (site.copy_engine, "cpu") if site.copy_engine else (site.engine, site.device)
    engine = make_engine(name, device, config, config.threads or usable_cores())
    account = open_account(planned, pool, engine, env_bytes)
    policy = origin.policy(config.algorithm)
    kept = dict(enumerate(policy.groups)) if policy else {}
    learners = []
    for number, (group, own) in enumerate(zip(task.groups, planned.groups, strict=True)):
        shard = Shard(slice(0, config.population), slice(0, config.envs_per_member * len(group.agents)))
        spaces = group.observation_space, group.action_space
        if origin.teacher:  # A worker that learns gets it with these settings, and needs no folder.
            own = own.with_values({"teacher": Policy(origin.teacher, member=0)})
        learners.append(config.record.make_learner(own, *spaces, engine, shard, account, kept.get(number)))
        # The simulator's host clips in training. With this, a loaded or exported policy does so itself.
        clip = (origin.resumed.policy if origin.resumed else followed(config, task)).action_clip
        learners[-1].policy = dataclasses.replace(learners[-1].policy, action_clip=clip)
    return GameLearner(config, task.game, learners) if task.game else learners[0]


def _machine_of(pool: Pool) -> Machine:
    return Machine(
        rows=pool.rows,
        cores=usable_cores(),
        has_core=bool(fused.instruction_set()),
        may_have_gpu="torch" in sys.modules or has_nvidia_driver(),
        preferred_device=_preferred_device,
        can_send=functools.partial(_can_send, pool),
    )


def _preferred_device(gpus: Sequence[str]) -> str:
    from corral.learning.torch_engine import preferred_device

    return preferred_device(gpus)


def _can_send(pool: Pool, config: Config) -> bool:
    try:
        pool.prepare(Request("attach", (for_workers(config),)), "the settings")
    except ConfigError:
        return False
    return True
