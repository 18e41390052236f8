"""Hosts that the collector, or an evaluation, steps from the supervisor's process."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from corral.collection.collector import at_fault
from corral.collection.notice_board import warn_once
from corral.collection.simulators import FinalColumns
from corral.data import steps
from corral.data.shared import Arrays, Layout
from corral.data.tensors import sent_to
from corral.pool.hosts import Hosts, Reply
from corral.pool.supervisor import Pool


class Supervised:
    """A pool of hosts, or some of them, as the collector's `Simulators`."""

    def __init__(self, pool: Pool, info_format: str = "training", infos: Layout | None = None) -> None:
        self.hosts = Hosts(pool, same_step=True, info_format=info_format, infos=infos)
        self.numbers: Arrays = {}
        self.final_columns: list[FinalColumns] = []
        self.rows = slice(0, pool.size)
        self.arrays = self.hosts.arrays
        self._wants_numbers = info_format == "numbers"
        self._workers = self.hosts.everyone
        self._is_sent = False
        self._uploaded: Arrays = {}
        """The shared arrays that have a copy on a device in their place."""
        self._replies: dict[int, Reply] = {}
        """Those that have come and are not taken yet. All parts share them."""

    def part(self, workers: range, device: str) -> Self:
        """Some of the hosts, which step apart from the others. Their observations are tensors on the device."""
        part, rows = copy.copy(self), self.hosts.pool.rows
        part._workers = workers
        part.rows = slice(rows[workers[0]].start, rows[workers[-1]].stop)
        part.arrays = {name: array[part.rows] for name, array in self.arrays.items()}
        part._uploaded = {
            name: one for name, one in part.arrays.items() if name.startswith(("obs.", "final_obs."))
        }
        part.arrays |= {name: sent_to(device, array) for name, array in part._uploaded.items()}
        return part

    def reset(self) -> None:
        mask = np.zeros(self.hosts.pool.size, bool)
        mask[self.rows] = True
        self._is_sent = False
        self._replies.clear()
        self._warn(self.hosts.reset(mask, [{}] * len(mask)))
        self._upload("obs.")

    def send(self, commands: np.ndarray | None = None) -> None:
        """Begin a step, which `step` then only waits for."""
        self.arrays["command"][:] = steps.STEP if commands is None else commands
        self.hosts.send(self._workers)
        self._is_sent = True

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        if not self._is_sent:
            self.send(commands)
        self._is_sent = False
        replies = self._receive()
        self._warn(replies)
        if self._wants_numbers:
            self._take_numbers(replies)
        if self._uploaded:
            if self.arrays["terminated"].any() or self.arrays["truncated"].any():
                self._upload("final_obs.")
            self._upload("obs.")
        finals: dict[int, Any] = {}
        self.final_columns = []
        for index, reply in replies.items():
            if reply:
                first = self.hosts.pool.rows[index].start - self.rows.start
                finals |= {first + row: numbers for row, numbers in self._finals(index, reply).items()}
                if "final_columns" in reply:
                    rows, columns = reply["final_columns"]
                    self.final_columns.append(FinalColumns(first + rows, columns))
        return finals

    def _finals(self, index: int, reply: dict[str, Any]) -> Mapping[int, Mapping[str, float]]:
        if reply.get("incident"):
            return at_fault(reply["incident"], self.hosts.pool.rows[index])
        return reply.get("final_info", {})

    def _receive(self) -> dict[int, Reply]:
        if self._workers == self.hosts.everyone:
            return self.hosts.receive(self.hosts.pool.size)
        while not self._replies.keys() >= set(self._workers):
            self._replies.update(self.hosts.receive(1))
        return {index: self._replies.pop(index) for index in self._workers}

    def _upload(self, prefix: str) -> None:
        for name, shared in self._uploaded.items():
            if name.startswith(prefix):
                self.arrays[name][:] = sent_to(self.arrays[name].device, shared)

    def _take_numbers(self, replies: Mapping[int, Reply]) -> None:
        pool = self.hosts.pool
        whole: Arrays = {}
        for index, reply in replies.items():
            for key, values in (reply or {}).get("numbers", {}).items():
                if key not in whole:
                    whole[key] = np.full(pool.size, np.nan)
                whole[key][pool.rows[index]] = values
        self.numbers = {key: values[self.rows] for key, values in whole.items()}

    def _warn(self, replies: Mapping[int, Reply]) -> None:
        for reply in replies.values():
            if reply and "notices" in reply:
                warn_once(reply["notices"], self.hosts.pool.warned_topics)
