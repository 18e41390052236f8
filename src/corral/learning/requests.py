"""What the user's code reads of a batch beyond its usual fields. Only that is collected and stored."""

from typing import Any

import numpy as np

from corral.config.settings import suggestion
from corral.data import spaces, steps
from corral.data.shared import Arrays, Layout
from corral.data.tensors import is_tensor, torch_dtype
from corral.errors import ConfigError
from corral.host.infos.info_numbers import FLAG
from corral.learning.fragment import Fragment

OBSERVED = "observed."
"""Starts the name of the table of a leaf of `batch.raw_observation`."""
_PATIENCE_STEPS = 1000
"""An env that has taken this many steps without giving a key of the info is taken not to have it."""


def computable(dtype: str) -> str:
    """Torch cannot compute with unsigned types other than bytes, so those are widened."""
    return "i8" if np.dtype(dtype).kind == "u" and np.dtype(dtype).itemsize > 1 else dtype


class Requests:
    """The trial of the user's code fills it in, and then it is closed."""

    def __init__(self, observation_space: spaces.Description) -> None:
        self.observation_space = observation_space
        self.info_keys: list[str] = []
        self.raw_observation = False
        self.is_open = True
        self._awaited: list[str] = []
        """The keys that no step has had yet."""
        self._steps: int | None = None

    def observed_layout(self) -> Layout:
        """Of one raw observation."""
        leaves = steps.tree_layout(OBSERVED.rstrip("."), self.observation_space)
        return {name: (shape, computable(dtype)) for name, (shape, dtype) in leaves.items()}

    def layout(self) -> Layout:
        """What each step needs room for."""
        return steps.info_layout(self.info_keys, ()) | (
            self.observed_layout() if self.raw_observation else {}
        )

    def tables(self, fragment: Fragment) -> Arrays:
        """[P, N, T, ...] in that layout. A number that a step lacks, or that is not finite, is 0."""
        self.require_infos(fragment)
        tables = {}
        for key in self.info_keys:
            numbers = fragment.infos[key]
            tables[steps.INFO + key] = np.where(fragment.valid & np.isfinite(numbers), numbers, np.float32(0))
        if self.raw_observation:
            for (name, (_, dtype)), leaf in zip(
                self.observed_layout().items(), fragment.observations, strict=False
            ):
                before: Any = leaf[:, :, :-1]
                tables[name] = before.to(torch_dtype(dtype)) if is_tensor(before) else before.astype(dtype)
        return tables

    def require_infos(self, fragment: Fragment) -> None:
        """Refuse a key that no step has given by the time that an episode is over. A resumed run is past that."""
        if self._steps is None:
            self._steps, self._awaited = 0, [] if fragment.version else self.info_keys
        self._awaited = [key for key in self._awaited if np.isnan(fragment.infos[key][fragment.valid]).all()]
        self._steps += fragment.valid.shape[2]
        if self._awaited and ((fragment.ended & fragment.valid).any() or self._steps >= _PATIENCE_STEPS):
            key = self._awaited[0]
            infos = (*fragment.final_infos.values(), fragment.final_columns)
            known = {name.removeprefix(FLAG) for info in infos for name in info}
            raise ConfigError(
                f"Your code reads batch.info[{key!r}], but no step's info has had a number under that key."
                f"{suggestion(key, sorted(known - {key}))} If it is rare, let the env give 0 in the other steps."
            )
