"""What the collection loop needs of the envs that it steps."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from corral.data.shared import Arrays


class FinalColumns(NamedTuple):
    """The numbers in the last infos of a batched simulator's episodes, of which a step may end thousands."""

    rows: np.ndarray
    columns: Arrays
    """By key, a number for each of the `rows`. NaN where its info has none."""

    def by_row(self) -> dict[int, dict[str, float]]:
        lists = {key: values.tolist() for key, values in self.columns.items()}
        return {
            row: {key: values[place] for key, values in lists.items() if not math.isnan(values[place])}
            for place, row in enumerate(self.rows.tolist())
        }


class Simulators(Protocol):
    arrays: Arrays
    numbers: Arrays
    """[rows] by key: those in the latest step's infos, if they were asked for."""
    final_columns: list[FinalColumns]
    """From batched simulators, in place of the final infos that the latest step returned."""

    def reset(self) -> None: ...

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        """Step every env, unless told otherwise, and reset those that end. Returns final infos by row."""
