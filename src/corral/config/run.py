"""A run's settings, all but those of the algorithms. `corral.Config` adds these."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from corral.config import values
from corral.config.algorithms import AlgorithmConfig, ReplayConfig
from corral.config.envs import EnvsConfig
from corral.config.games import GamesConfig
from corral.config.networks import NetworkConfig, TaskMirrors, agent
from corral.config.results import ResultsConfig
from corral.config.saving import SavingConfig
from corral.config.search import SHAPING, Space, contains, parse_schedule, parse_space
from corral.config.settings import setting
from corral.config.simulators import MAX_ENVS, Source, Variant
from corral.errors import ConfigError

USUAL_STEPS = 1_000_000
MOST_STEPS = 2**53 - 1
LENGTHS = ("steps", "minutes")
RESUMABLE = (
    *("steps", "workers", "threads", "backend", "engine", "device", "compile", "gpus", "python", "log_steps"),
    *("max_restarts", "step_timeout_s", "start_timeout_s", "gpu_share", "workspace", "callbacks"),
    *("minutes", "loop", "precision", "demonstrations"),
    *SavingConfig.fields_by_key(),
    *(key for key in ResultsConfig.fields_by_key() if key != "info_metrics"),  # It decides the ranks.
)
"""What a resumed run may change: its length, its callbacks, where its dataset is, and how it executes and is saved."""


@dataclass(frozen=True, kw_only=True)
class RunSettings(NetworkConfig, ResultsConfig, SavingConfig, GamesConfig, EnvsConfig):
    steps: int | None = setting(
        None,
        values.whole(1, MOST_STEPS),
        "Env steps per member, rounded up to whole fragments. Default: 1,000,000, or no limit with minutes.",
    )
    minutes: float | None = setting(
        None,
        values.number(0, 1e7, above=True),
        "Wall-clock time to train for, which the schedules follow. With steps too, the first to end counts.",
    )
    num_envs: int | None = setting(
        None, values.whole(1), "Envs per member. Default: 16, or 1 for an algorithm with replay."
    )
    preset: str | None = setting(
        None,
        str,
        "A named set of defaults: fast, for sac, gives the best policy per minute. Your own values still win.",
    )
    seed: int = setting(0, values.whole(0), "The root of all randomness.")
    out: str | None = setting(None, values.path, "The run folder. Default: a new one under runs/.")
    callbacks: tuple[Source, ...] = setting(
        (),
        values.clearable(values.listed(values.function), ()),
        "Functions as module:name. Each is called with (training, run) at every row of metrics.",
        many=True,
    )
    hindsight: bool = setting(
        False, values.switch, "Also learn from replayed steps as if the goal had been what they led to."
    )
    hindsight_share: float = setting(0.8, values.fraction, "The share of a batch that gets such a goal.")
    share_replay: bool = setting(
        False, values.switch, "Let each member learn from all members' steps, with updates for each of those."
    )
    teacher: Any = setting(
        None,
        agent,
        "With algo imitate: the run folder of the agent that shows the student what to do.",
    )
    demonstrations: str | None = setting(
        None, values.path, "A Minari dataset to learn from too: its folder, or the id of a local one."
    )
    demonstration_share: float = setting(
        0.5, values.number(0, 0.99, above=True), "With replay, the share of a batch that is drawn from it."
    )
    engine: str = setting(
        "auto",
        values.choice("auto", "fused", "torch"),
        "fused (C++, on the CPU), torch, or auto: fused if it can, unless a GPU should be quicker.",
    )
    device: str = setting(
        "auto",
        values.matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu or cuda:N"),
        "Where learning runs: cpu, cuda:N, or auto: a GPU if there is one and the engine is torch.",
    )
    loop: str = setting(
        "auto",
        values.choice("auto", "worker", "main"),
        "Where a batched simulator is trained: worker, beside the simulator and on its device; main, in this "
        "process; or auto: worker if the simulator gives tensors and is not on Ray.",
    )
    precision: str = setting(
        "float32",
        values.choice("float32", "tf32", "bf16"),
        "Of the networks' products in learning: float32, tf32 (on a GPU) or bf16.",
    )
    task_defaults: bool = setting(
        True, values.switch, "Start from the settings that a batched simulator's task ships for its agent."
    )
    random_ages: bool | None = setting(
        None,
        values.switch,
        "Start a batched simulator's first episodes at random ages, so that they end apart. "
        "Default: as the task's own trainer does, and else on.",
    )
    compile: bool | None = setting(
        None,
        values.switch,
        "Compile the torch engine's gradient step. Default: on the CPU, if the run is long enough to repay it.",
    )
    threads: int | None = setting(
        None, values.whole(1, 1024), "Threads for learning. Default: the usable cores."
    )
    log_steps: int = setting(2048, values.whole(1), "Steps per member between rows of metrics.")
    eval_max_episode_steps: int | None = setting(
        None, values.whole(1), "Time limit in evaluation. Default: the one used in training."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_algorithm()
        self._check_hindsight()
        self._check_sizes()
        if self.best_by and self.snapshot_mode == "none":
            raise ConfigError("best_by chooses a snapshot, but snapshot_mode is none. Drop one of them.")
        self._check_search()
        self._check_demonstrations()
        if self.share_replay:
            self._check_shared_replay()

    @property
    def algorithm(self) -> AlgorithmConfig:
        """The settings of the algorithm in use."""
        raise NotImplementedError

    def with_algorithm(self, settings: AlgorithmConfig) -> Self:
        raise NotImplementedError

    def _check_algorithm(self) -> None:
        raise NotImplementedError

    @property
    def step_limit(self) -> int:
        """`steps` or its default, which with `minutes` is more than any run can take."""
        return self.steps or (MOST_STEPS if self.minutes else USUAL_STEPS)

    @property
    def envs_per_member(self) -> int:
        if chosen := self.num_envs or self.listed_envs:  # As in a stored run, whose algorithm may be absent.
            return chosen
        algorithm = self.algorithm
        return algorithm.presets[self.preset].num_envs if self.preset else algorithm.default_num_envs

    @property
    def members_per_replay(self) -> int:
        """The members whose steps each one learns from. Replay's settings count the steps of all of those."""
        return self.population if self.share_replay else 1

    @property
    def envs_per_replay(self) -> int:
        return self.envs_per_member * self.members_per_replay

    @property
    def search_space(self) -> Space:
        """The ranges in which members are spread and mutated: the user's, or with `pbt` the algorithm's own.

        PBT's default leaves alone what the user has set, and what the algorithm adapts by itself.
        """
        if self.search or not self.pbt:
            return self.search
        algorithm = self.algorithm
        names = algorithm.default_search.keys() - algorithm.chosen().keys() - algorithm.overridden().keys()
        ranges = {**algorithm.default_search, **(algorithm.self_play_search if self.self_play else {})}
        return {name: ranges[name] for name in names}

    @property
    def varied(self) -> set[str]:
        """The names in `search` and in `schedule`."""
        return {*self.search, *(name for entry in self.schedule for name in entry)}

    @property
    def best_sign(self) -> int:
        """What the metric of `best_by` is multiplied by, so that higher is better."""
        if self.best_order:
            return -1 if self.best_order == "lowest" else 1
        ranked = "eval_return_mean" if self.rank_by == "return" else f"eval_info/{self.rank_by}"
        return self.rank_sign if self.best_by == ranked else 1

    @property
    def members_are_seeds(self) -> bool:
        """Whether the members learn apart from each other, and differ in nothing but their randomness."""
        per_member = [value for value in self.algorithm.tunables().values() if isinstance(value, tuple)]
        have_own_settings = self.search or any(len(set(own)) > 1 for own in per_member)
        are_joined = self.pbt or self.self_play or self.share_replay
        return not (are_joined or have_own_settings or self.member_env_kwargs or self._deals_other_envs)

    @property
    def _deals_other_envs(self) -> bool:
        """Whether members get different parts of a list of envs."""
        return self.envs_per_member % (self.listed_envs or 1) > 0

    @property
    def needs_torch(self) -> bool:
        has_encoder = self.encoder not in ("auto", "flat")
        has_own_code = any(source is not None for source in (self.actor, self.critic, self.extra_loss))
        asks_for_torch = self.device.startswith("cuda") or bool(self.compile) or self.precision == "bf16"
        has_several_mirrors = isinstance(self.symmetry, TaskMirrors) and len(self.symmetry.each) > 1
        return has_encoder or has_own_code or asks_for_torch or has_several_mirrors

    def member_sources(self, members: Iterable[int], envs: int) -> list[Source | Variant]:
        """What builds `envs` envs for each of these members, member after member."""
        listed = self.env_sources(self.listed_envs or 1)
        sources: list[Source | Variant] = []
        for member in members:
            own = [
                Variant(one, self.member_env_kwargs[member]) if self.member_env_kwargs else one
                for one in listed
            ]
            first = member * self.envs_per_member
            sources += [own[row % len(own)] for row in range(first, first + envs)]
        return sources

    def _check_hindsight(self) -> None:
        if self.hindsight and not isinstance(self.algorithm, ReplayConfig):
            raise ConfigError(
                "hindsight needs an algorithm with replay. Set algo to sac, td3 or dqn, or leave it out."
            )
        if not self.hindsight and self.hindsight_share != type(self).usual("hindsight_share"):
            raise ConfigError("hindsight_share is set, but hindsight is off. Turn it on.")

    def _check_demonstrations(self) -> None:
        has_replay = isinstance(self.algorithm, ReplayConfig)
        if self.demonstrations and not self.algorithm.takes_demonstrations:
            raise ConfigError(
                "demonstrations need an algorithm with replay, or imitation. Set algo to sac, td3 or dqn. For PPO, "
                "learn from them with algo imitate, and start from that run with init."
            )
        is_beside_replay = bool(self.demonstrations) and has_replay
        if not is_beside_replay and self.demonstration_share != type(self).usual("demonstration_share"):
            raise ConfigError("demonstration_share is for demonstrations beside a replay. Leave it out.")
        if is_beside_replay and any(name.startswith(SHAPING) for name in self.varied):
            raise ConfigError(
                "The rewards in demonstrations cannot follow reward weights that change. "
                "Leave shaping out of search and schedule, or leave demonstrations out."
            )

    def _check_shared_replay(self) -> None:
        if not isinstance(self.algorithm, ReplayConfig):
            raise ConfigError(
                "share_replay needs an algorithm with replay. Set algo to sac, td3 or dqn, or leave it out."
            )
        if self.population == 1:
            raise ConfigError(
                "share_replay needs members to share. Set population to 2 or more, or leave it out."
            )
        differences = {
            "member_env_kwargs gives them other envs": self.member_env_kwargs,
            f"num_envs is no multiple of the {self.listed_envs} listed envs": self._deals_other_envs,
            "search gives them other rewards": any(name.startswith(SHAPING) for name in self.search),
        }
        for difference, is_there in differences.items():
            if is_there:
                raise ConfigError(
                    f"Members that share replay must have the same envs and rewards, but {difference}. "
                    "Change that, or leave share_replay out."
                )

    def _check_sizes(self) -> None:
        envs = self.population * self.envs_per_member
        if envs > MAX_ENVS:
            raise ConfigError(f"population x num_envs is {envs:,}. Use at most {MAX_ENVS:,}.")
        if self.listed_envs and envs % self.listed_envs:
            raise ConfigError(
                f"{self.listed_envs} envs are listed, which cannot be dealt evenly onto {envs} "
                "(population x num_envs). Leave num_envs out."
            )
        algorithm = self.algorithm
        per_member: dict[str, Any] = {
            algorithm.prefix + name: value for name, value in algorithm.tunables().items()
        }
        per_member["member_env_kwargs (or a list in env_kwargs)"] = self.member_env_kwargs or None
        for name, value in per_member.items():
            if isinstance(value, tuple) and len(value) != self.population:
                raise ConfigError(
                    f"{name} has {len(value)} values, but population is {self.population}. "
                    "Give one value, or one per member."
                )

    def _check_search(self) -> None:
        algorithm = self.algorithm
        object.__setattr__(self, "search", parse_space(self.search, algorithm))
        object.__setattr__(self, "schedule", parse_schedule(self.schedule, algorithm))
        if self.pbt and not self.search_space:
            raise ConfigError(
                f"pbt has nothing to search, since you have set {', '.join(algorithm.default_search)}. "
                "Leave some out, or give ranges in search."
            )
        searches_rewards = any(name.startswith(SHAPING) for name in self.search)
        if searches_rewards and self.self_play:
            raise ConfigError(
                "In self_play the rewards decide who wins, so members cannot differ in their weights. "
                "Leave shaping out of search."
            )
        if searches_rewards and self.rank_by == "return":
            raise ConfigError(
                "search changes the reward's weights, so the member with the largest weights would have the "
                "best return. Set rank_by to a key of the info that does not depend on them."
            )
        for name, given in algorithm.chosen().items():
            if name not in self.search:
                continue
            for value in values.listed(float)(given):
                if not contains(self.search[name], value):
                    raise ConfigError(
                        f"{algorithm.prefix}{name} is {value:g}, which is outside search.{name}. "
                        "Leave it out, or widen the range."
                    )
