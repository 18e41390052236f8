"""Which simulator to build, and the workers that run it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.config import credentials, values
from corral.config.env_kwargs import left_out
from corral.config.settings import Settings, setting
from corral.errors import ConfigError
from corral.terminal import redacted

Source = str | Callable[..., Any]
MAX_ENVS = 1 << 20


@dataclass(frozen=True, eq=False)
class Variant:
    """A source with arguments of its own, on top of the `env_kwargs` that all envs get."""

    source: Source
    kwargs: Mapping[str, Any]


def _usual_start_timeout_s(env: Source) -> float:
    """Isaac Lab's first start downloads extensions and compiles shaders, which can take over ten minutes."""
    is_isaac_lab = isinstance(env, str) and env.rpartition(":")[2].startswith("isaaclab/")
    return 1800.0 if is_isaac_lab else 600.0


def _with_tasks_listed(env: Any) -> Any:
    """Meta-World's multi-task benchmarks stand for the list of their tasks."""
    benchmark = isinstance(env, str) and re.fullmatch(r"(?:metaworld:)?Meta-World/MT(10|25|50)", env)
    return tuple(f"{env}/{number}" for number in range(int(benchmark[1]))) if benchmark else env


@dataclass(frozen=True, kw_only=True)
class SimulatorConfig(Settings):
    """What training, evaluation and the vector environments have in common."""

    needs_env: ClassVar[bool] = True

    env: Any = setting(
        None, values.one_or_several(values.importable), "A Gymnasium id, module:Id or module:callable."
    )
    """A `Source`, or a tuple of them. `first_env` and `env_sources` cover both."""
    env_kwargs: Mapping[str, Any] = setting(
        {}, values.table, "Arguments for the env, as key=value.", many=True
    )
    wrappers: tuple[Source, ...] = setting(
        (), values.listed(values.importable), "Wrappers as module:callable, innermost first.", many=True
    )
    max_episode_steps: int | None = setting(
        None, values.whole(1), "Time limit of an episode. Default: the env's own."
    )
    workers: int | None = setting(
        None, values.whole(1, 4096), "Worker processes. Default: one per usable core, at most one per env."
    )
    backend: str = setting(
        "process",
        values.choice("process", "inline", "ray"),
        "process, ray for workers on a Ray cluster, or inline to debug an env in this process.",
    )
    gpus: tuple[str, ...] = setting(
        (),
        values.clearable(values.listed(lambda gpu: str(gpu).strip(), commas=True), ()),
        "GPUs for the simulators: torch's ordinals, UUIDs, all or none.",
        many=True,
    )
    gpu_share: float | None = setting(
        None,
        values.clearable(values.number(0.001, 1), None),
        "With ray: each worker's share of a GPU, or none. Default: all GPUs, evenly.",
    )
    python: str | None = setting(
        None,
        values.clearable(values.path, None),
        "Another Python (3.8 or later) to run the simulators, or none.",
    )
    max_restarts: int = setting(10, values.whole(0), "Worker replacements allowed in any hour.")
    step_timeout_s: float = setting(60.0, values.positive, "Seconds that one env's step or reset may take.")
    start_timeout_s: float = setting(
        None,
        values.positive,
        "Seconds that importing a simulator, building one env, or an update in a worker may take. "
        "Default: 600, but 1800 for Isaac Lab.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env is None and self.needs_env:
            raise ConfigError("No env is given. Name one, such as CartPole-v1.")
        object.__setattr__(self, "env", _with_tasks_listed(self.env))
        if self.start_timeout_s is None:
            object.__setattr__(self, "start_timeout_s", _usual_start_timeout_s(self.first_env))
        if missing := left_out(self.env_kwargs):
            raise ConfigError(
                f"Of env_kwargs, {' and '.join(missing)} came from Python and could not be written down. "
                f"Pass it again, as env_kwargs={{{missing[0]!r}: ...}} or --env-kwargs {missing[0]}=..."
            )
        if self.gpu_share and self.backend != "ray":
            raise ConfigError(
                "gpu_share is what a worker asks of Ray. Set backend to ray, or gpu_share to none."
            )
        if self.gpu_share and not self.gpus:
            object.__setattr__(self, "gpus", ("all",))
        if self.backend == "ray" and [*map(str.lower, self.gpus)] not in ([], ["all"]):
            raise ConfigError(
                "Ray chooses each worker's GPU. Set gpus to all, or give gpu_share, such as 0.5."
            )
        if self.python and self.backend == "inline":
            raise ConfigError(
                "backend=inline runs in this process, so it cannot use python=. Drop one of them."
            )

    def __init_subclass__(cls) -> None:
        cls.__repr__ = SimulatorConfig.__repr__  # type: ignore[method-assign]  # Else `dataclass` adds one.

    def __repr__(self) -> str:
        """With stars for the secrets among the env's arguments."""
        settings = self.as_dict()
        credentials.note([settings.get(name) for name in credentials.ARGUMENTS])
        shown = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return redacted(f"{type(self).__name__}({shown})")

    @property
    def listed_envs(self) -> int:
        """How many entries `env` has, or 0 if it is no list."""
        return len(self.env) if isinstance(self.env, tuple) else 0

    @property
    def first_env(self) -> Source:
        """The env, or the first of a list."""
        return self.env_sources(1)[0]

    def env_sources(self, count: int) -> list[Source]:
        """What builds each of `count` envs. A list is dealt out in turn."""
        sources = self.env if isinstance(self.env, tuple) else (self.env,)
        return [sources[index % len(sources)] for index in range(count)]
