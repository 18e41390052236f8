"""Which libraries' functions only compute: they keep no state, and neither read nor change the world outside."""

import enum
import sys
from typing import Any

import numpy as np
import torch

UNCHANGING = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
"""The types whose values hold no state."""

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "corral"}
_PURE_MODULES = {
    *(
        "builtins",
        "math",
        "operator",
        "_operator",
        "itertools",
        "functools",
        "_functools",
        "contextlib",
        "copy",
    ),
    *("abc", "argparse", "collections", "collections.abc", "dataclasses", "enum", "types", "typing"),
    *("numpy", "numpy.linalg", "torch", "corral", "corral.errors"),
}
_PURE_PACKAGES = (
    *("torch.nn", "torch._C", "torch._tensor", "torch.functional", "torch.distributions", "torch.autograd"),
    *("torch.func", "torch._functorch", "torch.amp", "torch.utils.checkpoint", "torch.utils._contextlib"),
    *("corral.algorithms", "corral.policy", "corral.learning"),
)
_IMPURE_NAMES = {
    *("print", "input", "open", "breakpoint", "eval", "exec", "globals", "vars", "__import__", "id", "hash"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap", "save", "savez", "savetxt"),
    *("savez_compressed", "_lru_cache_wrapper"),
}
"""The exceptions within the pure modules."""


def is_users(module: Any) -> bool:
    """Whether a module's code has to be read to know what it does. That includes other packages, such as timm."""
    return isinstance(module, str) and module.partition(".")[0] not in _LIBRARIES


def is_pure(thing: Any) -> bool:
    """For a library's function or class."""
    module = "numpy" if isinstance(thing, np.ufunc) else str(getattr(thing, "__module__", ""))
    is_listed = module in _PURE_MODULES or module.startswith(_PURE_PACKAGES)
    return is_listed and getattr(thing, "__name__", "") not in _IMPURE_NAMES
