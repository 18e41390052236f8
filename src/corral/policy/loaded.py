"""A trained policy in the user's hands."""

import math
from typing import Any

import numpy as np

from corral.errors import ConfigError
from corral.host.data.spaces import Leaf, leaves, pick
from corral.host.data.tensors import to_numpy
from corral.learning.engines import make_policy, quickest_binder
from corral.policy.acting import PopulationPolicy, Weights
from corral.policy.features import categories
from corral.policy.spec import PolicySpec


class Policy:
    """One member's trained policy. Call it with a raw observation, or a batch of them, to get its action.

    A policy with memory remembers its calls, for each row of the batch, until `reset`.
    """

    def __init__(self, spec: PolicySpec, weights: Weights, member: int) -> None:
        self.member, self.spec, self.weights = member, spec, weights
        self._leaves = leaves(spec.observation_space)
        self._public = [position for position, reading in enumerate(spec.readings) if not reading.privileged]
        self._acting: PopulationPolicy | None = None

    def __call__(self, observation: Any) -> Any:
        batch, arrays = self._as_rows(observation)
        acting = self._acting_for(math.prod(batch))
        memory = acting.memory.copy()
        with np.errstate(over="ignore"):
            outputs = acting.outputs(arrays)
        if not np.isfinite(outputs).all():
            acting.memory[:] = memory
            raise ConfigError("This observation is so large that the network overflows. Check its source.")
        actions = acting.best_actions(outputs)
        return actions.reshape((*batch, *actions.shape[1:]))[()]

    def reset(self, mask: Any = None) -> None:
        """Forget the episode so far. For a batch, `mask` may say in which rows, as `terminated | truncated` does."""
        if self._acting is None:
            return
        rows = len(self._acting.memory)
        if mask is not None and (np.size(mask) != rows or np.asarray(mask).dtype != bool):
            raise ConfigError(f"reset takes one boolean for each of the {rows} envs, or nothing for all.")
        self._acting.memory[slice(None) if mask is None else np.ravel(mask)] = 0

    def _acting_for(self, rows: int) -> PopulationPolicy:
        if self._acting is not None and len(self._acting.memory) == rows:
            return self._acting
        if self._acting is not None and self._acting.memory.any():
            raise ConfigError(
                f"This policy remembers {len(self._acting.memory)} envs, but got {rows} observations. "
                "Call reset() first."
            )
        self._acting = make_policy(self.spec, quickest_binder(), np.full(rows, self.member))
        self._acting.load(self.weights)
        return self._acting

    def _as_rows(self, observation: Any) -> tuple[tuple[int, ...], list[Any]]:
        """The batch's shape, and by position each leaf as [rows, *shape]. Those that are not read are None."""
        arrays: list[Any] = [None] * len(self._leaves)
        batch = None
        for position in self._public:
            leaf = self._leaves[position]
            values = _leaf_of(observation, leaf)
            if batch is None:
                batch = values.shape[: max(values.ndim - len(leaf.shape), 0)]
            if values.shape != (*batch, *leaf.shape):
                raise _mismatch(leaf, f"has shape {values.shape}")
            _require_fitting_values(leaf, values)
            arrays[position] = values.astype(leaf.dtype).reshape(math.prod(batch), *leaf.shape)
        assert batch is not None
        return batch, arrays


def _leaf_of(observation: Any, leaf: Leaf) -> np.ndarray:
    try:
        values = to_numpy(pick(observation, leaf.path))
        return values if values.dtype.kind in "biuf" else values.astype(float)
    except LookupError:
        raise _mismatch(leaf, "is missing") from None
    except (TypeError, ValueError):
        raise _mismatch(leaf, "is no array of numbers") from None


def _mismatch(leaf: Leaf, problem: str) -> ConfigError:
    return ConfigError(
        f"This policy takes {leaf.label('observation')} of shape {tuple(leaf.shape)}, or a batch of those, but it "
        f"{problem}. Pass what the env returns."
    )


def _require_fitting_values(leaf: Leaf, values: np.ndarray) -> None:
    """Refuse what would become another value, and so an action that looks sound."""
    dtype = np.dtype(leaf.dtype)
    low: Any
    high: Any
    if dtype.kind == "f":
        fits, expected = np.abs(values) <= np.finfo(dtype).max, "finite"
    else:
        if leaf.space["kind"] == "Box":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        else:
            sizes, starts = categories(leaf)
            low, high = starts.reshape(leaf.shape), (starts + sizes - 1).reshape(leaf.shape)
        fits = (values >= low) & (values <= high)
        if values.dtype.kind == "f":
            fits &= values == np.round(values)
        expected = f"a whole number from {np.min(low)} to {np.max(high)}"
    if not fits.all():
        raise ConfigError(
            f"{leaf.label('observation')} holds {values[~fits].flat[0]}, but must be {expected}. "
            "No action is given for it."
        )
