"""A process group of processes that average through `torch.distributed`: NCCL between GPUs, and else gloo."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed

from corral.data.tensors import like
from corral.learning.shards import ProcessGroup


class ProcessGroupLost(Exception):
    """Another process of the process group has failed, or did not answer in time."""


@contextlib.contextmanager
def _raising_process_group_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ProcessGroupLost(error) from error


class DistributedProcessGroup(ProcessGroup):
    def __init__(self, size: int, rank: int, device: str, has_own_gpu: bool) -> None:
        self.size = size
        self.rank = rank
        self._device = device
        # NCCL refuses two processes on one card.
        self._uses_nccl = has_own_gpu and device != "cpu" and distributed.is_nccl_available()

    @_raising_process_group_lost()
    def meet(self, file: str, timeout_s: float) -> None:
        """Wait for the others, who name the same new file.

        A process meets only once, since leaving a group that has lost a process can hang under NCCL.
        """
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        for library in (
            "GLOO",
            "NCCL",
        ):  # A process group is on one machine, so nothing listens on the network.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback)
        distributed.init_process_group(
            "nccl" if self._uses_nccl else "gloo",
            store=distributed.FileStore(file, self.size),  # type: ignore[attr-defined]
            rank=self.rank,
            world_size=self.size,
            timeout=datetime.timedelta(seconds=timeout_s),
        )

    def mean(self, values: Any) -> Any:
        shares = (torch.as_tensor(values, device=self._device) / self.size).contiguous()
        with _raising_process_group_lost():
            distributed.all_reduce(shares)
        return like(values, shares)
