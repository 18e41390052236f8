"""Sets how a GPU rounds, for a while, and finds what a processor can compute with."""

import contextlib
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from corral.policy.torch.private import onednn_takes_bf16, x86_has_bf16


class _Flag(NamedTuple):
    owner: Any
    name: str
    value: bool | str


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
    flags = [] if device == "cpu" else _flags(allows_tf32=precision != "float32")
    with contextlib.ExitStack() as stack:
        for owner, name, value in flags:
            if (before := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, before)
                setattr(owner, name, value)
        yield


def _flags(allows_tf32: bool) -> list[_Flag]:
    cudnn: Any = torch.backends.cudnn
    products = torch.backends.cuda.matmul
    flags = [_Flag(cudnn, "deterministic", True), _Flag(cudnn, "benchmark", False)]
    for owner in (products, cudnn):
        try:
            _ = owner.allow_tf32
            flags.append(_Flag(owner, "allow_tf32", allows_tf32))
        except RuntimeError:  # torch refuses the older flag once anyone has used the newer one.
            parts = (cudnn.conv, cudnn.rnn) if owner is cudnn else (products,)
            flags += [_Flag(part, "fp32_precision", "tf32" if allows_tf32 else "ieee") for part in parts]
    return flags
