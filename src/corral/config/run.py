"""Everything that defines a training run."""

from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.algorithms import AlgorithmConfig, PPOConfig, SACConfig
from corral.config.settings import section, setting
from corral.config.simulators import MAX_ENVS, SimulatorConfig
from corral.errors import ConfigError

ALGORITHMS = ("ppo", "sac")


@dataclass(frozen=True, kw_only=True)
class Config(SimulatorConfig):
    """The keywords are the flags of `corral train`. An algorithm's settings go in a dict: `ppo={"clip": 0.1}`."""

    algo: str = setting("ppo", values.choice(*ALGORITHMS), f"The algorithm: {', '.join(ALGORITHMS)}.")
    steps: int = setting(1_000_000, values.whole(1), "Env steps per member, rounded up to whole fragments.")
    population: int = setting(1, values.whole(1, 4096), "Members, each with its own weights and envs.")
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
    sac: SACConfig = section(SACConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population * self.envs_per_member > MAX_ENVS:
            raise ConfigError(
                f"population x num_envs is {self.population * self.envs_per_member:,}. Use at most {MAX_ENVS:,}."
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

    @property
    def algorithm(self) -> AlgorithmConfig:
        return getattr(self, self.algo)

    @property
    def envs_per_member(self) -> int:
        return self.num_envs or self.algorithm.default_num_envs
