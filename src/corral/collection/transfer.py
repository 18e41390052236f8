"""Carries a torch policy to an actor that may have no CUDA: every tensor travels as a CPU array."""

import io
import sys
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from corral.errors import ConfigError


def pack(policy: Any) -> bytes:
    """The policy as bytes, with every tensor on the CPU.

    Covers parameters, buffers, and tensors in plain attributes and closures. `pickle.loads` reads it.
    """
    stream = io.BytesIO()
    function = getattr(policy, "func", policy)  # That of a partial.
    # Sent by name, a function would find the worker's own fresh copies of the networks among its globals.
    home = sys.modules.get(function.__module__) if isinstance(function, types.FunctionType) else None
    if home and home.__name__ in cloudpickle.list_registry_pickle_by_value():
        home = None
    try:
        if home:
            cloudpickle.register_pickle_by_value(home)
        _Pickler(stream).dump(policy)
    except Exception as error:
        raise ConfigError(
            f"The policy cannot be sent to a worker: {error}. Keep locks, files, loggers and compiled or "
            "scripted modules out of the object that you give to the Sampler."
        ) from None
    finally:
        if home and home.__name__ in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(home)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # As bytes, because NumPy has no bfloat16.
            data = (
                value.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            )
            return _tensor, (
                data.numpy(),
                value.dtype,
                tuple(value.shape),
                isinstance(value, torch.nn.Parameter),
            )
        if isinstance(value, torch.device):
            return torch.device, ("cpu",)
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            raise TypeError("it holds a bare torch storage")
        return super().reducer_override(value)


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], is_parameter: bool) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
