"""The settings that kinds of algorithm share. A `PerMember` one takes one value for all members, or one for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from corral.config import values
from corral.config.presets import Preset
from corral.config.settings import Settings, setting

PerMember = float | tuple[float, ...]
MOST_EPOCHS = 1000
MOST_RETURN_STEPS = 100
FALLING = ("linear", "guarded")
"""The schedules under which the learning rate ends at 0."""
MANY_ROWS = 64
"""From so many envs for each member, a batched simulator gets other defaults."""
_MOST_DEFAULT_UPDATES = 8
"""For each step of all of a member's envs, since many envs make data cheap."""
NORMALISE_OBSERVATIONS_HELP = "Scale observations by their running mean and deviation."

_widths = values.listed(values.whole(1, 1 << 16), commas=True)


def tunable(default: float | None, parse: values.Parser, explanation: str) -> Any:
    """A setting that changes no shape, so that members may differ in it."""
    return setting(default, values.per_member(parse), explanation, many=True, item=parse)


def between(low: float, high: float, scale: str = "linear") -> dict[str, Any]:
    """A range of a search space."""
    return {"low": low, "high": high, "scale": scale}


def widths(*default: int) -> Any:
    return setting(default, _widths, "Widths of the hidden layers of each network.", many=True)


def critic_widths() -> Any:
    return setting(None, _widths, "Other widths for the critic. Default: those of hidden.", many=True)


def activation(default: str) -> Any:
    return setting(default, values.choice("tanh", "relu", "elu", "silu"), "tanh, relu, elu or silu.")


def critic_ignores() -> Any:
    return setting(
        (),
        values.listed(values.matching(".+", "a key of the observation"), commas=True),
        "Keys of the observation that only the actor reads. With init, that agent's hold.",
        many=True,
    )


def initial_weights() -> Any:
    return setting(
        "orthogonal",
        values.choice("orthogonal", "small"),
        "Of the MLPs: orthogonal, or small, for raw inputs: torch's own, and a hundredth of that in last layers.",
    )


def critic_warm_up_steps() -> Any:
    return setting(
        0,
        values.whole(0),
        "Steps in which only the critic learns. The actor's rate then rises over as many again. "
        "Default: 0, unless init is a student of imitate.",
    )


def rate_schedule(default: str) -> Any:
    explanation = "linear lowers the learning rate to 0; constant keeps it."
    return setting(default, values.choice("linear", "constant"), explanation)


def policy_delay(default: int) -> Any:
    return setting(default, values.whole(1, 1 << 20), "Updates of the critics for each of the actor.")


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(Settings):
    """The base of every algorithm's settings."""

    default_num_envs: ClassVar[int]
    default_search: ClassVar[Mapping[str, Any]] = {"gamma": between(0.95, 0.999, "one-minus-log")}
    image_defaults: ClassVar[Mapping[str, Any]] = {}
    memory_defaults: ClassVar[Mapping[str, Any]] = {}
    hindsight_defaults: ClassVar[Mapping[str, Any]] = {}
    demonstration_defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that differ for a policy with images, with memory, with hindsight, or with demonstrations."""
    takes_demonstrations: ClassVar[bool] = False
    symmetry_defaults: ClassVar[Mapping[str, Any]] = {}
    game_defaults: ClassVar[Mapping[str, Any]] = {}
    self_play_defaults: ClassVar[Mapping[str, Any]] = {}
    self_play_search: ClassVar[Mapping[str, Any]] = {}
    """The same for an env with several agents, and with self-play, where some ranges of the search differ too."""
    continuous_defaults: ClassVar[Mapping[str, Any]] = {}
    horizon_defaults: ClassVar[Mapping[str, Any]] = {}
    """The same where some actions are continuous, and where besides nothing else decides `gamma`."""
    presets: ClassVar[Mapping[str, Preset]] = {}
    task_section: ClassVar[str] = ""
    """The part of a task's own agent configuration that holds these settings, if any does."""
    task_settings: ClassVar[frozenset[str] | None] = None
    """Those of that part's values that concern it. None stands for all."""
    authors: ClassVar[frozenset[str]] = frozenset()
    """The settings whose defaults the author of a `corral.Algorithm` chose."""
    shares_of_run: ClassVar[tuple[str, ...]] = ()
    """Per-member settings that end a schedule at a share of the run. A longer resumed run shrinks them to match."""

    gamma: PerMember = tunable(0.99, values.fraction, "Discount.")
    normalise_observations: bool | None = setting(True, values.switch, NORMALISE_OBSERVATIONS_HELP)

    @property
    def needs_torch(self) -> bool:
        """Whether these settings ask for something that the algorithm's kernel lacks."""
        return False

    @property
    def follows_rsl_rl(self) -> bool:
        """Whether it is to compute what rsl_rl's PPO does, wherever that differs from Corral's usual way."""
        return False

    def tunables(self) -> dict[str, Any]:
        """The per-member settings that are in use."""
        own = {field.name: getattr(self, field.name) for field in self._declared() if field.metadata["item"]}
        return {name: value for name, value in own.items() if value is not None}

    def overridden(self) -> dict[str, str]:
        """The per-member settings that are only a start, each with the setting that then takes it over."""
        return {}

    def for_many_rows(self, envs: int) -> dict[str, Any]:
        """Defaults for a batched simulator that has `envs` rows for each member."""
        return {}

    def for_bounded_actions(self, count: int) -> dict[str, Any]:
        """Defaults for so many actions, all continuous and with both bounds."""
        return {}

    def for_student(self, envs: int) -> dict[str, Any]:
        """Defaults for a start from a student of imitation, under which it keeps what it has learned."""
        return {}

    def student_widths(self, hidden: tuple[int, ...], actions: int) -> tuple[int, ...]:
        """The hidden layers with which its actor can act as a student that has these."""
        return hidden

    def fitting(self, defaults: Mapping[str, Any], envs: int, memory: bool) -> dict[str, Any]:
        """Those of the defaults that go with what the user has chosen, adjusted to the size of a fragment."""
        return {
            name: value for name, value in defaults.items() if name not in {*self.chosen(), *self.authors}
        }

    def spelt_out(self) -> Self:
        """With every value counted as chosen, so that a later change of a default cannot change a stored run."""
        return self.with_values({name: value for name, value in self.as_dict().items() if value is not None})

    def without_effect(self, discrete: bool) -> dict[str, str]:
        """The settings that were changed to no purpose, each with the reason."""
        return {}

    def past_warm_up(self) -> Self:
        """Settings under which a run learns from its first step on, for timing it."""
        return self


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AlgorithmConfig):
    default_num_envs: ClassVar[int] = 16
    default_search: ClassVar[Mapping[str, Any]] = {
        **AlgorithmConfig.default_search,
        "learning_rate": between(3e-5, 3e-3, "log"),
        "gae_lambda": between(0.8, 0.99, "one-minus-log"),
    }

    learning_rate: PerMember = tunable(3e-4, values.number(0), "Adam's step size at the start.")
    learning_rate_schedule: str = rate_schedule("linear")
    gae_lambda: PerMember = tunable(0.95, values.fraction, "Decay of the advantage estimate.")
    fragment_steps: int = setting(128, values.whole(1), "Steps that each env takes between updates.")
    normalise_rewards: bool = setting(True, values.switch, "Scale rewards by the deviation of the return.")

    def for_many_rows(self, envs: int) -> dict[str, Any]:
        return {"fragment_steps": 32}


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(OnPolicyConfig):
    default_search: ClassVar[Mapping[str, Any]] = {
        **OnPolicyConfig.default_search,
        "entropy_weight": between(1e-5, 2e-2, "log"),
    }

    value_weight: PerMember = tunable(0.5, values.number(0), "Weight of the critic's squared error.")
    entropy_weight: PerMember = tunable(0.0, values.number(0), "Weight of the entropy bonus.")
    max_gradient_norm: PerMember = tunable(0.5, values.positive, "A member's gradient is clipped to this.")
    hidden: tuple[int, ...] = widths(64, 64)
    critic_hidden: tuple[int, ...] | None = critic_widths()
    critic_ignores: tuple[str, ...] = critic_ignores()
    activation: str = activation("tanh")
    initial_weights: str = initial_weights()
    initial_deviation: float | None = setting(
        None,
        values.positive,
        "The first deviation of continuous actions, whose bounds are at -1 and 1. "
        "Default: that of init, or 1, but down to 0.35 for PPO with several bounded actions.",
    )

    def without_effect(self, discrete: bool) -> dict[str, str]:
        is_idle = discrete and self.initial_deviation is not None
        return {"initial_deviation": "the actions are discrete"} if is_idle else {}


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(AlgorithmConfig):
    default_num_envs: ClassVar[int] = 1
    takes_demonstrations: ClassVar[bool] = True
    usual_updates_per_step: ClassVar[float] = 1
    normalises_all_features: ClassVar[bool] = False
    """Where `normalise_observations` is not set."""
    image_defaults: ClassVar[Mapping[str, Any]] = {"replay_steps": 100_000, "batch": 128}
    hindsight_defaults: ClassVar[Mapping[str, Any]] = {
        "gamma": 0.95,
        "warm_up_steps": 1000,
        "return_steps": 1,  # The later steps were chosen for another goal.
        "normalise_observations": True,
    }

    normalise_observations: bool | None = setting(
        None,
        values.switch,
        f"{NORMALISE_OBSERVATIONS_HELP} Default: only features that are huge, tiny or far from 0.",
    )
    batch: int = setting(256, values.whole(1, 1 << 20), "Samples per update.")
    replay_steps: int = setting(1_000_000, values.whole(1), "Transitions kept per member.")
    return_steps: int = setting(
        1,
        values.whole(1, MOST_RETURN_STEPS),
        "Steps of real rewards in a target, before the critic's estimate.",
    )
    warm_up_steps: int = setting(5000, values.whole(0), "Steps with random actions before the first update.")
    updates_per_step: float | None = setting(
        None,
        values.positive,
        "Updates per transition of a member. Default: 1, or 8 / num_envs if that is less.",
    )
    fragment_steps: int | None = setting(
        None, values.whole(1), "Steps that each env takes between rounds of updates. Default: 32 / num_envs."
    )

    @property
    def scales_rewards(self) -> bool:
        """Whether the rewards in a batch are divided by their running size."""
        return False

    def updates_for_each_step(self, envs: int) -> float:
        """`updates_per_step`, or its default for a member with so many envs."""
        return self.updates_per_step or min(self.usual_updates_per_step, _MOST_DEFAULT_UPDATES / envs)

    def past_warm_up(self) -> Self:
        return self.with_values({"warm_up_steps": 0})

    def for_many_rows(self, envs: int) -> dict[str, Any]:
        return {"fragment_steps": 8, "batch": min(max(2 * envs, 256), 8192)}
