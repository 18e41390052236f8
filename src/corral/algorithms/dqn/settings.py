"""DQN's settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.algorithms.own.settings import FromReplayConfig
from corral.config import values
from corral.config.algorithms import NORMALISE_OBSERVATIONS_HELP, PerMember, between, tunable, widths
from corral.config.settings import setting
from corral.errors import ConfigError

_MOST_ATOMS = 1024
_USUAL_RETURN_LIMIT = 100.0
"""What a reward of 1 at every step adds up to, with the default discount."""
_any_number = values.number(-math.inf)


def return_range(settings: Any) -> tuple[float, float]:
    """The returns of a categorical head's first and last atom."""
    lowest, highest = settings.lowest_return, settings.highest_return
    return (
        -_USUAL_RETURN_LIMIT if lowest is None else lowest,
        _USUAL_RETURN_LIMIT if highest is None else highest,
    )


def _other_default(name: str, default: Any, explanation: str | None = None) -> Any:
    usual = FromReplayConfig.fields_by_key()[FromReplayConfig.prefix + name].metadata
    return setting(
        default, usual["parse"], explanation or usual["help"], many=usual["many"], item=usual["item"]
    )


@dataclass(frozen=True, kw_only=True)
class DQNConfig(FromReplayConfig):
    prefix: ClassVar[str] = "dqn."
    usual_updates_per_step: ClassVar[float] = 0.5
    normalises_all_features: ClassVar[bool] = True
    shares_of_run: ClassVar[tuple[str, ...]] = ("exploration_fraction",)
    default_search: ClassVar[Mapping[str, Any]] = {
        **FromReplayConfig.default_search,
        "tau": between(1e-3, 5e-2, "log"),
        "final_epsilon": between(0.005, 0.2, "log"),
    }
    image_defaults: ClassVar[Mapping[str, Any]] = {
        **FromReplayConfig.image_defaults,
        "batch": 32,
        "learning_rate": 2.5e-4,
        "warm_up_steps": 5000,
        "updates_per_step": 0.25,
    }

    normalise_observations: bool | None = _other_default(
        "normalise_observations",
        None,
        f"{NORMALISE_OBSERVATIONS_HELP} Default: all are, however small their scale.",
    )
    batch: int = _other_default("batch", 64)
    return_steps: int = _other_default("return_steps", 3)
    warm_up_steps: int = _other_default("warm_up_steps", 1000)
    updates_per_step: float | None = _other_default(
        "updates_per_step",
        None,
        "Updates per transition of a member. Default: 0.5, or 8 / num_envs if that is less.",
    )
    learning_rate: PerMember = _other_default("learning_rate", 1e-3)
    learning_rate_schedule: str = _other_default("learning_rate_schedule", "linear")
    hidden: tuple[int, ...] = widths(128, 128)
    normalise_layers: bool = setting(True, values.switch, "Layer normalisation before each hidden ReLU.")
    tau: PerMember = tunable(0.01, values.number(0, 1, above=True), "How far the target network moves.")
    target_period: int = setting(
        1, values.whole(1), "Updates between those moves. With tau 1 they are copies."
    )
    final_epsilon: PerMember = tunable(0.02, values.fraction, "The share of random actions, after its fall.")
    exploration_fraction: PerMember = tunable(
        0.1, values.number(0, 1, above=True), "The share of the run in which that falls from 1."
    )
    huber_delta: PerMember | None = tunable(
        None,
        values.positive,
        "Learn from unscaled rewards, with errors above this counted linearly. That undervalues rare large rewards. "
        "Default: rewards are scaled, and errors squared.",
    )
    double: bool = setting(
        True, values.switch, "The learning network chooses the action that the target values."
    )
    duelling: bool = setting(False, values.switch, "Action values are a state's value plus advantages.")
    atoms: int = setting(
        1, values.whole(1, _MOST_ATOMS), "Above 1, such as 51: learn distributions over so many returns."
    )
    lowest_return: float | None = setting(
        None,
        _any_number,
        "The discounted return of the first atom. Default: -100 times the size of the rewards.",
    )
    highest_return: float | None = setting(
        None, _any_number, "That of the last. Default: 100 times that size."
    )
    prioritised: bool = setting(False, values.switch, "Replay transitions with large errors more often.")
    priority_exponent: PerMember = tunable(0.6, values.fraction, "A priority is the error to this power.")
    importance_exponent: PerMember = tunable(
        0.4, values.fraction, "How far the loss corrects for priorities at first. It rises to 1."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        lowest, highest = return_range(self)
        if lowest >= highest:
            raise ConfigError(
                f"{self.prefix}lowest_return is {lowest:g}, which is not below highest_return, "
                f"{highest:g}. Give the range of the task's discounted returns."
            )

    @property
    def scales_rewards(self) -> bool:
        """Not if the loss has a setting in the env's units of reward."""
        in_env_units = (self.huber_delta,) if self.atoms == 1 else (self.lowest_return, self.highest_return)
        return all(one is None for one in in_env_units)

    def without_effect(self, discrete: bool) -> dict[str, str]:
        idle: dict[str, str] = {}
        if self.atoms == 1:
            idle |= dict.fromkeys(("lowest_return", "highest_return"), "atoms is 1")
        else:
            idle["huber_delta"] = "with atoms the loss is a cross-entropy"
        if not self.prioritised:
            idle |= dict.fromkeys(("priority_exponent", "importance_exponent"), "prioritised is off")
        usual = type(self)()
        return {name: why for name, why in idle.items() if getattr(self, name) != getattr(usual, name)}
