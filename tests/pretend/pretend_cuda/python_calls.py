"""Handles the calls that name or ask for a device, before torch finds that it has no CUDA."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

from pretend_cuda.places import HOST, card, index_of, is_pinned, ledger, place_of, storage_of, tensors_in

_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


class PythonCalls(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, arguments[0])
        if name in _SPECIAL and arguments and isinstance(arguments[0], torch.Tensor):
            return _SPECIAL[name](function, *arguments, **keywords)
        if keywords.pop("pin_memory", False):
            return _pinned(None, function(*arguments, **keywords))

        # Torch's own mode for `set_default_device` lies below this one, and would ask for a real GPU.
        if (
            _device.CURRENT_DEVICE
            and function in _device._device_constructors()
            and keywords.get("device") is None
        ):
            keywords["device"] = _device.CURRENT_DEVICE
        places = [place for place in map(place_of, tensors_in(arguments)) if place is not HOST]
        place = places[0] if places else HOST
        is_told = keywords.get("device") is not None and str(keywords["device"]) != "meta"
        if is_told:
            place = index_of(keywords["device"])
            keywords["device"] = "cpu"
        if function in _FROM_DATA or name == "new_tensor":
            made = function(*arguments, **keywords)
            return _moved(made, place)
        before = card.making_on, card.is_told
        card.making_on, card.is_told = place, is_told
        try:
            return function(*arguments, **keywords)
        finally:
            card.making_on, card.is_told = before


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and (place := place_of(tensor)) is not HOST:
        return {"device": torch.device("cuda", place), "is_cuda": True, "is_cpu": False}[name]
    return getter(tensor)


def _moved(tensor, place, non_blocking=False):
    if place_of(tensor) == place:
        return tensor
    ledger.move(tensor, waits=not (non_blocking and is_pinned(tensor)))
    with _disable_current_modes():
        copy = tensor.clone()
    storage_of(copy).pretend_place = place
    return copy


def _to(function, tensor, *arguments, copy=False, **keywords):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
    if arguments and isinstance(arguments[0], torch.Tensor):
        tensor = _moved(tensor, place_of(arguments[0]))
    elif device is not None and device.type == "meta":
        return function(tensor, *arguments, **keywords)
    elif device is not None:
        tensor = _moved(tensor, index_of(device), non_blocking)
    return function(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)


def _as_array(function, tensor, *arguments, **keywords):
    if place_of(tensor) is not HOST:
        raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first.")
    return function(tensor, *arguments, **keywords)


def _pinned(_, tensor):
    assert place_of(tensor) is HOST, "only host memory can be pinned"
    copy = tensor.clone()
    storage_of(copy).pretend_pinned = True
    return copy


_SPECIAL = {
    "to": _to,
    "cpu": lambda _, tensor: _moved(tensor, HOST),
    "cuda": lambda _, tensor: _moved(tensor, card.current),
    "tolist": lambda function, tensor: function(_moved(tensor, HOST)),
    "numpy": _as_array,
    "__array__": _as_array,
    "pin_memory": _pinned,
}
