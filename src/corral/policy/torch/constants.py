"""The arrays that a user's module holds beside its saved tensors. They are built again wherever it is used."""

import dis
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.policy.spec import Fingerprint
from corral.policy.torch.private import own_buffers, own_parameters, tree_leaves

_PROJECTIONS = 4
_MOST_VALUES = 1 << 16
"""Of a larger array, evenly spaced values are enough to tell it from another draw."""
_MOST_ARRAYS = 16
"""Of one attribute, such as a list."""
_LARGEST = 1e30
_ACTING_METHODS = ("forward", "act")
_BOOKKEEPING = frozenset(vars(nn.Module()))


def fingerprints(module: nn.Module, role: str) -> dict[str, Fingerprint]:
    """One for each constant of the module, by its role and path."""
    saved = {id(tensor) for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()}
    found = {}
    for path, inner in module.named_modules(prefix=role):
        for name, held in _held_by(inner).items():
            arrays = [array for array in _arrays_in(held) if id(array) not in saved]
            for index, array in enumerate(arrays[:_MOST_ARRAYS]):
                found[f"{path}.{name}" + ("" if array is held else f"[{index}]")] = _fingerprint(array)
    return found


def _held_by(module: nn.Module) -> dict[str, Any]:
    """Its own tensors and attributes, the arrays of its class, and the global ones that it reads when it acts."""
    libraries = ("torch", "corral", "builtins")
    classes = [kind for kind in type(module).__mro__ if kind.__module__.partition(".")[0] not in libraries]
    if not classes:  # A layer of torch's or of Corral's, whose attributes are no constants of the user's.
        return dict(own_buffers(module))
    shared = {name: value for kind in reversed(classes) for name, value in vars(kind).items()}
    for method in filter(inspect.isfunction, [shared.get(name) for name in _ACTING_METHODS]):
        names = [one.argval for one in dis.get_instructions(method) if one.opname == "LOAD_GLOBAL"]
        shared |= {name: method.__globals__.get(name) for name in names}
    arrays = {name: value for name, value in shared.items() if _is_array_of_numbers(value)}
    attributes = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return arrays | attributes | own_parameters(module) | own_buffers(module)


def _arrays_in(held: Any) -> list[Any]:
    leaves = tree_leaves(held)
    layers = [leaf for leaf in leaves if isinstance(leaf, nn.Module)]
    of_layers = [tensor for layer in layers for tensor in (*layer.parameters(), *layer.buffers())]
    return [*filter(_is_array_of_numbers, leaves), *of_layers]


def _is_array_of_numbers(value: Any) -> bool:
    """A tensor that has been computed from the weights does not count."""
    if isinstance(value, Tensor):
        return value.grad_fn is None
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _fingerprint(array: Any) -> Fingerprint:
    flat = array.detach().to_dense().flatten() if isinstance(array, Tensor) else np.asarray(array).ravel()
    some = flat[:: len(flat) // _MOST_VALUES + 1]
    if isinstance(some, Tensor):
        some = some.to("cpu", torch.complex128).numpy(force=True)
    values = some.real.astype(float) + some.imag
    # So that a mask's infinities do not drown the rest.
    values = np.arcsinh(np.nan_to_num(values, posinf=_LARGEST, neginf=-_LARGEST))
    squares = np.arange(1.0, len(values) + 1) ** 2
    return [float(np.sum(values * np.cos(squares * number))) for number in range(1, _PROJECTIONS + 1)]
