"""Trees of arrays or tensors, without importing torch: some simulators must be imported before it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, Callable, ContextManager

import numpy as np


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def loaded_torch() -> Any:
    """The torch module, for code that has been handed a tensor."""
    return sys.modules["torch"]


def without_gradients() -> ContextManager[Any]:
    return loaded_torch().no_grad() if "torch" in sys.modules else contextlib.nullcontext()


def library_of(value: Any) -> Any:
    """torch for a tensor, and else NumPy, for the functions that both have under one name."""
    return sys.modules["torch"] if is_tensor(value) else np


def torch_dtype(dtype: Any) -> Any:
    """Torch's dtype for one of NumPy's."""
    return getattr(loaded_torch(), np.dtype(dtype).name)


def to_numpy(value: Any) -> np.ndarray:
    """The value as an array. That need not be a copy: it may be the simulator's own buffer."""
    if type(value) is np.ndarray:
        return value
    return value.detach().cpu().numpy() if is_tensor(value) else np.asarray(value)


def to_tensor(value: Any, device: Any) -> Any:
    return sys.modules["torch"].as_tensor(value, device=device)


def tensor_of(value: Any) -> Any:
    """A tensor as it is, and all else as one on the host, whatever torch's default device."""
    return value if is_tensor(value) else to_tensor(value, "cpu")


def sent_to(device: Any, value: Any) -> Any:
    """As `to_tensor`, but it does not wait for a GPU to finish its work."""
    torch = sys.modules["torch"]
    if is_tensor(value) or torch.device(device).type != "cuda":
        return torch.as_tensor(value, device=device)
    on_host = tensor_of(value)
    pinned = torch.empty(on_host.shape, dtype=on_host.dtype, device="cpu", pin_memory=True)
    # Torch would copy with all its threads, which then spin on the workers' cores.
    pinned.numpy()[...] = on_host.numpy()
    return pinned.to(device, non_blocking=True)


def like(template: Any, value: Any) -> Any:
    """An array for an array, and for a tensor a tensor on its device."""
    return to_numpy(value) if isinstance(template, np.ndarray) else to_tensor(value, template.device).detach()


def contiguous(value: Any) -> Any:
    return value.contiguous() if is_tensor(value) else np.ascontiguousarray(value)


def copied(value: Any) -> Any:
    return value.clone() if is_tensor(value) else value.copy()


def signed(tensor: Any) -> Any:
    """A view that a GPU can index, which it cannot the wider unsigned types, such as that of depth images."""
    name = str(tensor.dtype)
    is_wide = name in ("torch.uint16", "torch.uint32", "torch.uint64")
    return tensor.view(getattr(loaded_torch(), name[len("torch.u") :])) if is_wide else tensor


def picked(table: Any, index: Any) -> Any:
    """`table[index]`, for an array or a tensor of any dtype."""
    return signed(table)[index].view(table.dtype)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    return tuple(map_leaves(function, part) for part in tree) if isinstance(tree, tuple) else function(tree)
