"""Everything that defines a training run."""

from dataclasses import dataclass, replace
from typing import Any, Self

from corral.config import values
from corral.config.algorithms import A3CConfig, AlgorithmConfig, APPOConfig, PPOConfig, SACConfig
from corral.config.networks import NetworkConfig
from corral.config.population import PopulationConfig
from corral.config.saving import SavingConfig
from corral.config.search import SHAPING, Space, contains, parse_schedule, parse_space
from corral.config.settings import section, setting
from corral.config.simulators import MAX_ENVS, SimulatorConfig
from corral.errors import ConfigError

ALGORITHMS = ("ppo", "appo", "sac", "a3c")
RESUMABLE = (
    *("steps", "workers", "threads", "backend", "engine", "device", "compile", "gpus", "python", "log_steps"),
    *("max_restarts", "step_timeout_s", "start_timeout_s", "gpu_share", "workspace"),
    *SavingConfig.fields_by_key(),
)
"""What a resumed run may change: its length, and where and how it executes and is saved."""


@dataclass(frozen=True, kw_only=True)
class Config(NetworkConfig, SavingConfig, PopulationConfig, SimulatorConfig):
    """The keywords are the flags of `corral train`. An algorithm's settings go in a dict: `ppo={"clip": 0.1}`."""

    algo: str = setting("ppo", values.choice(*ALGORITHMS), f"The algorithm: {', '.join(ALGORITHMS)}.")
    steps: int = setting(1_000_000, values.whole(1), "Env steps per member, rounded up to whole fragments.")
    num_envs: int | None = setting(None, values.whole(1), "Envs per member. Default: 16, or 1 for SAC.")
    seed: int = setting(0, values.whole(0), "The root of all randomness.")
    out: str | None = setting(None, values.path, "The run folder. Default: a new one under runs/.")
    engine: str = setting(
        "auto",
        values.choice("auto", "fused", "torch"),
        "fused (C++, on the CPU), torch, or auto: fused if it can.",
    )
    device: str = setting(
        "auto",
        values.matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu or cuda:N"),
        "Where learning runs: cpu, cuda:N, or auto: a GPU if there is one and the engine is torch.",
    )
    compile: bool = setting(False, values.switch, "Run the torch engine's update through torch.compile.")
    threads: int | None = setting(
        None, values.whole(1, 1024), "Threads for learning. Default: the usable cores."
    )
    log_steps: int = setting(2048, values.whole(1), "Steps per member between rows of metrics.")
    eval_max_episode_steps: int | None = setting(
        None, values.whole(1), "Time limit in evaluation. Default: the one used in training."
    )
    ppo: PPOConfig = section(PPOConfig)
    appo: APPOConfig = section(APPOConfig)
    sac: SACConfig = section(SACConfig)
    a3c: A3CConfig = section(A3CConfig)

    def __post_init__(self) -> None:
        if self.algo == "a3c" and self.backend == "ray":
            raise ConfigError(
                "A3C shares memory, so it runs on one machine. Leave backend out, or set algo to appo."
            )
        super().__post_init__()
        if self.population * self.envs_per_member > MAX_ENVS:
            raise ConfigError(
                f"population x num_envs is {self.population * self.envs_per_member:,}. Use at most {MAX_ENVS:,}."
            )
        if self.listed_envs and self.population * self.envs_per_member % self.listed_envs:
            raise ConfigError(
                f"{self.listed_envs} envs are listed, which do not divide the {self.envs_per_member} of a member "
                "(num_envs) evenly. Leave num_envs out."
            )
        for name, value in self.algorithm.tunables().items():
            if isinstance(value, tuple) and len(value) != self.population:
                raise ConfigError(
                    f"{self.algo}.{name} has {len(value)} values, but population is {self.population}. "
                    "Give one value, or one per member."
                )
        for other in ALGORITHMS:
            unused: Any = getattr(self, other)
            if other != self.algo and unused != type(unused)():
                raise ConfigError(
                    f"There are {other} settings, but algo is {self.algo}. Set algo to {other}."
                )
        if self.engine == "fused" and (self.device.startswith("cuda") or self.compile):
            raise ConfigError("The fused engine runs on the CPU, without torch.compile. Set engine to torch.")
        if self.engine == "fused" and self.needs_torch:
            raise ConfigError(
                "The fused engine trains MLPs with PPO, APPO and SAC. Images, memory, encoders and A3C need "
                "torch: leave engine out."
            )
        if self.algo == "sac" and self.memory != "none":
            raise ConfigError(
                "SAC has no memory. Set algo to ppo, appo or a3c, or stack frames with a wrapper."
            )
        if self.algo == "a3c":
            self._check_a3c()
        self._check_search()

    def _check_search(self) -> None:
        object.__setattr__(self, "search", parse_space(self.search, self.algorithm))
        object.__setattr__(self, "schedule", parse_schedule(self.schedule, self.algorithm))
        if self.pbt and not self.search_space:
            raise ConfigError(
                f"pbt has nothing to search, since {', '.join(self.algorithm.default_search)} are all set. "
                "Leave some out, or give ranges in search."
            )
        if self.rank_by == "return" and any(name.startswith(SHAPING) for name in self.search):
            raise ConfigError(
                "search changes the reward's weights, so the member with the largest weights would have the "
                "best return. Set rank_by to a key of the info that does not depend on them."
            )
        for name, given in self.algorithm.chosen().items():
            for value in values.listed(float)(given) if name in self.search else ():
                if not contains(self.search[name], value):
                    raise ConfigError(
                        f"{self.algo}.{name} is {value:g}, which is outside search.{name}. "
                        "Leave it out, or widen the range."
                    )

    def _check_a3c(self) -> None:
        if self.device.startswith("cuda:") or (self.device == "cuda" and not self.gpus):
            raise ConfigError(
                "A3C has no learner to place: each actor computes on the GPU of its simulators. "
                "Leave device out, and name the GPUs in gpus."
            )
        if self.compile:
            raise ConfigError("A3C's updates are not compiled. Leave compile out, or set algo to appo.")

    def suited_to(self, images: bool) -> Self:
        """With all that depends on the observations decided: the encoder, and some of the defaults."""
        encoder = ("cnn" if images else "flat") if self.encoder == "auto" else self.encoder
        own: Any = self.algorithm.suited_to(images and encoder != "flat", self.memory != "none")
        return replace(self, encoder=encoder, **{self.algo: own})

    @property
    def search_space(self) -> Space:
        """PBT's default leaves alone what the user has set."""
        if self.search or not self.pbt:
            return self.search
        own = self.algorithm
        return {name: own.default_search[name] for name in own.default_search.keys() - own.chosen().keys()}

    @property
    def needs_torch(self) -> bool:
        has_trunk = self.encoder not in ("auto", "flat") or self.memory != "none"
        return has_trunk or self.algo == "a3c" or self.device.startswith("cuda") or self.compile

    @property
    def is_atari(self) -> bool:
        return isinstance(self.first_env, str) and self.first_env.rpartition(":")[2].startswith("ALE/")

    @property
    def simulators(self) -> Self:
        """What the workers build. An Atari game gets the standard preprocessing, unless wrappers are given."""
        if not self.is_atari or self.wrappers or self.env_kwargs.get("obs_type") == "ram":
            return self
        if self.env_kwargs.get("frameskip", 1) != 1:
            raise ConfigError(
                "Atari's standard preprocessing skips frames by itself. Leave frameskip out, or give wrappers."
            )
        wrapper = f"{'corral_host' if self.python else 'corral.host'}.envs.adapters.atari:preprocess"
        return replace(self, env_kwargs={**self.env_kwargs, "frameskip": 1}, wrappers=(wrapper,))

    @property
    def for_evaluation(self) -> Self:
        """Evaluation takes one step at a time, and should not queue for a cluster."""
        if self.backend != "ray":
            return self
        return replace(self, backend="process", workers=None, gpus=(), gpu_share=None)

    @property
    def algorithm(self) -> AlgorithmConfig:
        return getattr(self, self.algo)

    @property
    def envs_per_member(self) -> int:
        return self.num_envs or self.listed_envs or self.algorithm.default_num_envs
