"""A3C's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.config import values
from corral.config.algorithms import ActorCriticConfig, PerMember, tunable
from corral.config.settings import setting


@dataclass(frozen=True, kw_only=True)
class A3CConfig(ActorCriticConfig):
    prefix: ClassVar[str] = "a3c."
    image_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 3e-4, "entropy_weight": 0.01}
    memory_defaults: ClassVar[Mapping[str, Any]] = {"fragment_steps": 20}

    learning_rate: PerMember = tunable(7e-4, values.number(0), "RMSProp's step size at the start.")
    gae_lambda: PerMember = tunable(
        1.0, values.fraction, "Decay of the advantage estimate. 1 gives n-step returns."
    )
    entropy_weight: PerMember = tunable(0.001, values.number(0), "Weight of the entropy bonus.")
    fragment_steps: int = setting(
        5, values.whole(1), "Steps that each env of an actor takes between its updates."
    )
