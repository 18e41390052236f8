"""What a run logs of one update."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.learning.learner import Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advance:
    """The steps that an update took, and what it measured."""

    previous_step: int
    step: int
    metrics: Metrics

    def passes(self, interval: int) -> bool:
        """Whether it took the run to or past a multiple of `interval` steps."""
        return self.step // interval > self.previous_step // interval

    def to_record(self) -> dict[str, Any]:
        return {"previous_step": self.previous_step, "step": self.step, "metrics": self.metrics}

    @staticmethod
    def from_record(record: Mapping[str, Any] | None) -> "Advance | None":
        if record is None:
            return None
        metrics = {name: np.array(values, float) for name, values in record["metrics"].items()}
        return Advance(previous_step=record["previous_step"], step=record["step"], metrics=metrics)
