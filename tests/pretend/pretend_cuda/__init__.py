"""Two pretend GPUs for a CPU build of torch. The CPU computes, and each storage remembers where it is meant to be.

It refuses what CUDA refuses: mixed devices, NumPy views, and waits or garbage collection during a capture. It adds
scattered values in no fixed order, and keeps a `ledger` of waits and of bytes moved. It knows nothing of real streams,
kernels, memory or torch.compile.
"""

import contextlib
import os
import types

import torch

from pretend_cuda import graphs
from pretend_cuda.operators import Operators
from pretend_cuda.places import card, index_of, ledger
from pretend_cuda.python_calls import PythonCalls

FREE_BYTES = 16 << 30
_REAL_CUDA = dict(vars(torch.cuda))
_MODES = (PythonCalls(), Operators())
"""Torch 2.10 crashes when it sets aside a mode that nothing else refers to."""


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Autocast(torch.autocast):
    def __init__(self, device_type, *arguments, **keywords):
        super().__init__("cpu", *arguments, **keywords)


class Event:
    def record(self, stream=None):
        pass

    def synchronize(self):
        ledger.wait("an event")


@contextlib.contextmanager
def device(chosen):
    before = card.current
    card.current = index_of(chosen)
    try:
        yield
    finally:
        card.current = before


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return 2 if visible is None else len([name for name in visible.split(",") if name])


def set_sync_debug_mode(mode):
    ledger.debug_mode = mode


@contextlib.contextmanager
def real_cuda():
    """For importing torch's compiler, which inspects torch.cuda."""
    pretend = {name: getattr(torch.cuda, name) for name in _REAL_CUDA}
    autocast = torch.autocast
    vars(torch.cuda).update(_REAL_CUDA)
    torch.autocast = torch.amp.autocast
    try:
        yield
    finally:
        vars(torch.cuda).update(pretend)
        torch.autocast = autocast


def install():
    replacements = {
        "is_available": lambda: device_count() > 0,
        "device_count": device_count,
        "current_device": lambda: card.current,
        "device": device,
        "get_device_name": lambda device=None: "Pretend GPU",
        "get_device_properties": lambda index: types.SimpleNamespace(uuid=f"{index}" * 8, name="Pretend GPU"),
        "mem_get_info": lambda device=None: (FREE_BYTES, FREE_BYTES),
        "is_bf16_supported": lambda *_, **__: True,
        "synchronize": lambda device=None: ledger.wait("synchronize"),
        "get_sync_debug_mode": lambda: ledger.debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "manual_seed": torch.default_generator.manual_seed,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": contextlib.nullcontext,
        "Event": Event,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capturing,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.autocast = Autocast
    torch.cuda.is_pretend = True
    for mode in _MODES:
        mode.__enter__()
