"""What the collection loop needs of the envs that it steps."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from corral.data.shared import Arrays


class Simulators(Protocol):
    arrays: Arrays
    numbers: Arrays
    """[rows] by key: those in the latest step's infos, if they were asked for."""

    def reset(self) -> None: ...

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        """Step every env, unless told otherwise, and reset those that end. Returns final infos by row."""
