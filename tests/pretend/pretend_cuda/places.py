"""Where each tensor is meant to be, and what moving it costs."""

import collections
import dataclasses
import traceback
import warnings

import torch
from torch._C import _functorch

HOST = None


@dataclasses.dataclass
class Card:
    current: int = 0
    making_on: int | None = HOST
    """Where the Python call in hand puts the tensors that it makes from nothing."""
    is_told: bool = False
    """Whether that call names its device."""
    capture: object = None
    is_broken: bool = False
    """After an illegal access, CUDA fails every later call of the process."""


class Ledger:
    def __init__(self):
        self.waits = collections.Counter()
        """By the line that made the host wait for the device."""
        self.bytes_moved = 0
        self.debug_mode = "default"

    def wait(self, cause):
        if card.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        if self.debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        frames = (frame for frame, _ in traceback.walk_stack(None))
        ours = next((one for one in frames if not _is_plumbing(one.f_code.co_filename)), None)
        if self.debug_mode == "warn":
            message = f"called a synchronizing CUDA operation ({cause})"
            warnings.warn_explicit(message, UserWarning, ours.f_code.co_filename, ours.f_lineno)
        self.waits[f"{ours.f_code.co_filename}:{ours.f_lineno}"] += 1

    def move(self, tensor, waits=True):
        self.bytes_moved += tensor.numel() * tensor.element_size()
        if waits:
            self.wait("a copy")


card = Card()
ledger = Ledger()


def _is_plumbing(file):
    return any(part in file for part in ("site-packages/torch/", "pretend_cuda", "data/tensors.py"))


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def place_of(tensor):
    """A GPU's index, or HOST."""
    return getattr(storage_of(tensor), "pretend_place", HOST)


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pretend_pinned", False)


def index_of(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST
    index = card.current if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


def tensors_in(tree):
    """This runs several times for each operator, and torch's own pytrees would take most of a test's time."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if not isinstance(tree, tuple | list):
        return []
    return [tensor for branch in tree for tensor in tensors_in(branch)]
