"""The optimiser's settings, which every algorithm that is written on `corral.Algorithm` has."""

from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.algorithms import AlgorithmConfig, PerMember, tunable
from corral.config.settings import setting

USUAL_BETAS = (0.9, 0.999)
"""The only ones that the kernels have."""


def _betas(value: Any) -> tuple[float, ...]:
    betas = values.listed(values.fraction, commas=True)(value)
    if len(betas) != 2 or max(betas) == 1:
        raise ValueError("two numbers of at least 0 and below 1")
    return betas


@dataclass(frozen=True, kw_only=True)
class AdamConfig(AlgorithmConfig):
    """It comes last among a class's bases, so that the others' defaults hold."""

    adam_betas: tuple[float, float] = setting(
        USUAL_BETAS, _betas, "Decay of Adam's averages of the gradient and of its square.", many=True
    )
    weight_decay: PerMember | None = tunable(
        None, values.number(0), "Each step shrinks weights by this times the learning rate, as AdamW does."
    )

    @property
    def needs_torch(self) -> bool:
        return super().needs_torch or self.adam_betas != USUAL_BETAS or self.weight_decay is not None
