"""The user's own torch policy, as the collector's `RowPolicy`."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from corral.data.shared import Arrays
from corral.data.spaces import Description, assemble, leaves, pick

_LEAST_CHANGE = 1e-5
"""Less is taken for the jitter of a body at rest."""
_EXACT_BELOW = 128
"""Up to here, float32 shows every change of that size."""
_LEAST_EVIDENCE = 8


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, with float64 lowered to the float32 that networks expect."""
    return torch.from_numpy(array.astype(np.float32 if array.dtype == np.float64 else array.dtype, order="C"))


def lost_to_float32(values: np.ndarray) -> float | None:
    """A value of a feature whose changes float32 mostly hides, if `values` [envs, time, ...] has one."""
    if values.dtype != np.float64 or not values.size or np.abs(values).max() < _EXACT_BELOW:
        return None
    series = values.reshape(values.shape[0] * values.shape[1], -1)
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.abs(np.diff(series, axis=0)) > _LEAST_CHANGE
        lowered = series.astype(np.float32)
    hidden = (moved & (lowered[1:] == lowered[:-1])).sum(axis=0)
    is_lost = (hidden > moved.sum(axis=0) / 2) & (hidden >= min(len(moved) / 2, _LEAST_EVIDENCE))
    return float(series[0, is_lost.argmax()]) if is_lost.any() else None


@dataclass(frozen=True)
class Interface:
    """What a policy is called with. A state is None, one tensor, or a tuple of tensors."""

    observation_space: Description
    action_space: Description
    initial_state: tuple[np.ndarray, ...]
    state_is_tuple: bool
    seed: int

    def state(self, parts: Sequence[torch.Tensor]) -> Any:
        """The state, in the policy's own form, that has these tensors."""
        if self.state_is_tuple:
            return tuple(parts)
        return parts[0] if parts else None

    def parts_of(self, state: Any) -> Sequence[Any]:
        """Undo `state`."""
        if self.state_is_tuple:
            return state
        return () if state is None else (state,)


class UserPolicy:
    def __init__(self, interface: Interface, rows: slice) -> None:
        self._interface = interface
        self._rows = rows
        self._count = rows.stop - rows.start
        self._action_leaves = leaves(interface.action_space)
        self._states = [np.repeat(part[None], self._count, axis=0) for part in interface.initial_state]

    def load(self, packed: bytes | None) -> None:
        """None keeps the policy that is already here."""
        if packed is not None:
            self._policy = pickle.loads(packed)

    def begin(self, first_step: int, steps: int) -> None:
        sequence = np.random.SeedSequence(self._interface.seed, spawn_key=(self._rows.start, first_step))
        self._random_state = torch.Generator().manual_seed(int(sequence.generate_state(1)[0])).get_state()

    def act(self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int) -> tuple[list, Arrays]:
        for state, initial in zip(self._states, self._interface.initial_state, strict=True):
            state[starts] = initial
        observation = assemble(self._interface.observation_space, map(as_tensor, observations))
        result = self._call(
            observation, self._interface.state([torch.tensor(state, device="cpu") for state in self._states])
        )
        if not isinstance(result, tuple) or len(result) != 3 or not isinstance(result[1], Mapping | None):
            raise ValueError("it must return (action, extras, state), where extras is a dict")
        action, extras, state = result
        parts = self._interface.parts_of(state)
        if len(parts) != len(self._states):
            raise ValueError("the state that it returns must have the form of the Sampler's initial_state")
        recorded = {
            f"user.{name}": self._rowwise(f"extras[{name!r}]", value)
            for name, value in (extras or {}).items()
        }
        recorded |= {f"state.{index}": part for index, part in enumerate(self._states)}
        self._states = [
            self._rowwise("state", new, old.shape[1:]) for new, old in zip(parts, self._states, strict=True)
        ]
        actions = [
            self._rowwise(leaf.label("action"), pick(action, leaf.path), leaf.shape)
            for leaf in self._action_leaves
        ]
        return actions, recorded

    def _call(self, observation: Any, state: Any) -> Any:
        # The policy may be running in the user's own process, whose random stream must stay untouched.
        users_state = torch.get_rng_state()
        was_recording = torch.is_grad_enabled()
        try:
            torch.set_rng_state(self._random_state)
            with torch.no_grad():
                return self._policy(observation, state)
        finally:
            torch.set_grad_enabled(was_recording)  # An interrupt in `no_grad` itself would leave it off.
            self._random_state = torch.get_rng_state()
            torch.set_rng_state(users_state)

    def _rowwise(self, name: str, value: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
        tensor = torch.as_tensor(value, device="cpu")
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()
        expected = (self._count, *(array.shape[1:] if shape is None else shape))
        if array.shape != expected:
            raise ValueError(
                f"its {name} has shape {array.shape} for {self._count} envs, and must have {expected}"
            )
        return array
