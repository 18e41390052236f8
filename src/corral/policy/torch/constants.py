"""The arrays that a user's module holds beside its saved tensors. They are built again wherever it is used."""

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from corral.policy.spec import Fingerprint

_PROJECTIONS = 4
_MOST_VALUES = 1 << 16
"""Of a larger array, evenly spaced values are enough to tell it from another draw."""
_LARGEST = 1e30
_ACTING_METHODS = ("forward", "act")
_BOOKKEEPING = frozenset(vars(nn.Module()))


def fingerprints(module: nn.Module, role: str) -> dict[str, Fingerprint]:
    """One for each constant of the module, by its role and path."""
    saved = {id(tensor) for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()}
    return {
        ".".join(filter(None, (role, path, name))): _fingerprint(arrays)
        for path, inner in module.named_modules()
        for name, held in _held_by(inner).items()
        if (arrays := [array for array in _arrays_in(held) if id(array) not in saved])
    }


def _held_by(module: nn.Module) -> dict[str, Any]:
    """Its own tensors and attributes, those of its class, and the globals that it reads when it acts."""
    held: dict[str, Any] = {}
    for kind in type(module).__mro__[::-1]:
        if kind.__module__.partition(".")[0] not in ("torch", "corral", "builtins"):
            held |= vars(kind)
    for name in _ACTING_METHODS:
        if inspect.isfunction(method := held.get(name)):
            held |= {
                name: method.__globals__.get(name) for name in method.__code__.co_names if name not in held
            }
    if not held:  # A layer of torch's or of Corral's, whose attributes are no constants of the user's.
        return dict(module._buffers)
    attributes = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return held | attributes | module._parameters | module._buffers


def _arrays_in(held: Any) -> Iterator[Any]:
    for leaf in tree_leaves(held):
        if isinstance(leaf, nn.Module):
            yield from (*leaf.parameters(), *leaf.buffers())
        elif _is_array_of_numbers(leaf):
            yield leaf


def _is_array_of_numbers(value: Any) -> bool:
    """A tensor that has been computed from the weights does not count."""
    if isinstance(value, Tensor):
        return value.grad_fn is None
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _fingerprint(arrays: list[Any]) -> Fingerprint:
    values = np.concatenate([_some_values(array) for array in arrays])
    # So that a mask's infinities do not drown the rest.
    values = np.arcsinh(np.nan_to_num(values, posinf=_LARGEST, neginf=-_LARGEST))
    squares = np.arange(1.0, len(values) + 1) ** 2
    return [float(np.sum(values * np.cos(squares * number))) for number in range(1, _PROJECTIONS + 1)]


def _some_values(array: Any) -> np.ndarray:
    flat = (array.detach().to_dense() if isinstance(array, Tensor) else array).flatten()
    some = flat[:: len(flat) // _MOST_VALUES + 1]
    values = np.asarray(
        some.cpu().to(torch.complex128).resolve_conj() if isinstance(some, Tensor) else some, complex
    )
    return values.real + values.imag
