"""Sets how a GPU rounds, for a while, and finds what a processor can compute with."""

import contextlib
import platform
from collections.abc import Iterator
from typing import Any

import torch

from corral.policy.torch.private import onednn_takes_bf16, x86_has_bf16


def has_native_bf16() -> bool:
    """Whether the processor multiplies in bf16. Elsewhere torch emulates that, more slowly than float32."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    # oneDNN's own answer is yes for any AVX-512, on most of which it emulates.
    return x86_has_bf16() if is_x86 else onednn_takes_bf16()


@contextlib.contextmanager
def gpu_arithmetic(device: str, precision: str) -> Iterator[None]:
    """Make the GPU round as `precision` says, and repeatably, for a while.

    Left alone, cuDNN rounds to TF32 and picks kernels whose results differ from run to run.
    """
    with contextlib.ExitStack() as undo:
        if device != "cpu":
            _set(undo, torch.backends.cudnn, "deterministic", True)
            _set(undo, torch.backends.cudnn, "benchmark", False)
            _set_tf32(undo, precision != "float32")
        yield


def _set_tf32(undo: contextlib.ExitStack, is_allowed: bool) -> None:
    """Set the flags that torch has since 2.9, and keep the older ones in step.

    Reading an older flag raises while the two kinds disagree, and torch's own compiler reads them. Setting one also
    sets newer ones, which are therefore put back last.
    """
    backends: Any = torch.backends
    has_newer = hasattr(backends, "fp32_precision")
    on_gpu = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn] if has_newer else []
    for operation in [*on_gpu, backends.mkldnn.matmul] if has_newer else []:
        undo.callback(_put_back, operation, operation.fp32_precision)
    with contextlib.suppress(RuntimeError):  # They disagree already.
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if is_allowed else "highest")
    with contextlib.suppress(RuntimeError):
        _set(undo, backends.cudnn, "allow_tf32", is_allowed)
    for operation in on_gpu:
        operation.fp32_precision = "tf32" if is_allowed else "ieee"


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: bool) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _put_back(operation: Any, precision: str) -> None:
    """An operation that may have had its precision from a wider flag goes on following that one."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
