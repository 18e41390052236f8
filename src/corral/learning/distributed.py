"""A process group of processes that average through `torch.distributed`: NCCL between GPUs, and else gloo."""

import contextlib
import datetime
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import distributed

from corral.data.tensors import like
from corral.learning.shards import Meeting, ProcessGroup


class ProcessGroupLost(Exception):
    """Another process of the process group has failed, or did not answer in time."""


@contextlib.contextmanager
def _raising_process_group_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ProcessGroupLost(error) from error


class DistributedProcessGroup(ProcessGroup):
    def __init__(self, size: int, rank: int, device: str) -> None:
        self.size = size
        self.rank = rank
        self._device = device
        self._listener: int | None = None

    def listen(self, address: str) -> int:
        """In the first process of a group that spans machines: open the port at which it meets the others."""
        listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
        port: int = listener.getsockname()[1]
        self._listener = listener.detach()
        return port

    @_raising_process_group_lost()
    def meet(self, meeting: Meeting, timeout_s: float) -> None:
        """Wait for the others.

        A process meets only once, since leaving a group that has lost a process can hang under NCCL.
        """
        # Left to themselves, the libraries go by the host's name, which often leads to loopback or another network.
        for interface in _interfaces_with(meeting.own_address)[:1]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        timeout = datetime.timedelta(seconds=timeout_s)
        # NCCL refuses two processes on one card.
        uses_nccl = meeting.have_own_gpus and self._device != "cpu" and distributed.is_nccl_available()
        distributed.init_process_group(
            "nccl" if uses_nccl else "gloo",
            store=self._store(meeting.place, timeout),
            rank=self.rank,
            world_size=self.size,
            timeout=timeout,
        )

    def _store(self, place: Path | tuple[str, int], timeout: datetime.timedelta) -> Any:
        if isinstance(place, Path):
            return distributed.FileStore(str(place), self.size)  # type: ignore[attr-defined]
        return distributed.TCPStore(  # type: ignore[attr-defined]
            *place,
            self.size,
            is_master=self.rank == 0,
            timeout=timeout,
            master_listen_fd=self._listener,  # Its own would listen on every interface.
            use_libuv=False,  # That server takes no socket before torch 2.8.
        )

    def mean(self, values: Any) -> Any:
        shares = (torch.as_tensor(values, device=self._device) / self.size).contiguous()
        with _raising_process_group_lost():
            distributed.all_reduce(shares)
        return like(values, shares)


def _interfaces_with(address: str) -> list[str]:
    """Ray may know a node by its name."""
    numeric = {found[4][0] for found in socket.getaddrinfo(address, 0)}
    return [name for name, own in psutil.net_if_addrs().items() if numeric & {one.address for one in own}]
