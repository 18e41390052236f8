"""Supervised hosts behind one set of step arrays, where a crash is just another kind of step."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from corral.errors import ConfigError, CorralWarning
from corral.host import steps
from corral.host.shared import Arrays
from corral.host.tensors import copied
from corral.pool import calls
from corral.pool.supervisor import HOST as HOST
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

Reply = dict[str, Any] | None
"""What `Host.step` returns. After a crash it also has "restarted": which of the worker's envs were cut."""


class Hosts:
    """The owner writes `command` and the actions into `arrays`, and reads the results there.

    When a worker fails, each of its envs that had an episode running gets one step with reward 0,
    `truncated` set, `valid` clear, and its last good observation as the final one.
    """

    def __init__(self, pool: Pool, same_step: bool, info_format: str) -> None:
        """`pool` has `HOST` as its entry. The other arguments are those of `Host.attach`."""
        self.pool, self.same_step = pool, same_step
        pool.checks_values = info_format == "training"
        observation_space, action_space = (pool.description[f"{n}_space"] for n in ("observation", "action"))
        layout = steps.step_layout(observation_space, action_space)
        self.arrays = pool.attach(layout, lambda _: (same_step, info_format))
        self._observation_names = list(steps.named_leaves("obs", observation_space))
        self._carried_actions = [
            name for name in steps.named_leaves("action", action_space) if name not in layout
        ]
        for name in self._observation_names:
            for carried in {name, f"final_{name}"} - layout.keys():
                self.arrays[carried] = np.full(pool.size, None)
        self.arrays.update({name: np.full(pool.size, None) for name in self._carried_actions})
        self.everyone = range(len(pool.rows))
        self._step = Request("step")
        self._ready: dict[int, Reply] = {}
        self._owes_cut: set[int] = set()
        self._warned: set[str] = set()

    @property
    def in_flight(self) -> set[int]:
        return self.pool.busy | self._ready.keys()

    def send(self, workers: Iterable[int]) -> None:
        for index in workers:
            if index in self._owes_cut:
                self._ready[index] = self._cut(index, None)
            elif self._carried_actions:
                carried = {
                    name: list(self.arrays[name][self.pool.rows[index]]) for name in self._carried_actions
                }
                self.pool.submit(index, Request("step", (carried,)))
            else:
                self.pool.submit(index, self._step)

    def receive(self, envs: int) -> dict[int, Reply]:
        """The replies of all workers that are ready, once they hold `envs` envs or none is left to wait for."""
        rows = self.pool.rows
        while self.pool.busy and sum([rows[i].stop - rows[i].start for i in self._ready]) < envs:
            for index, outcome in self.pool.wait().items():
                if isinstance(outcome, WorkerFailed):
                    self._ready[index] = self._cut(index, outcome)
                elif not isinstance(outcome, tuple):  # Else it answers a call that Ctrl-C cut short.
                    self._ready[index] = outcome and self._absorb(index, outcome)
        replies, self._ready = dict(sorted(self._ready.items())), {}
        return replies

    def step(self) -> dict[int, Reply]:
        self.send(self.everyone)
        return self.receive(self.pool.size)

    def reset(self, mask: np.ndarray, arguments: Sequence[dict[str, Any]]) -> dict[int, Reply]:
        """Reset the envs in `mask`, each with its own arguments. Steps still in flight are dropped."""
        if self.pool.closed:
            raise ConfigError("These envs are closed. Make new ones.")
        self.receive(self.pool.size)
        self.arrays["command"][:] = np.where(mask, steps.RESET, steps.SKIP)
        chosen = {i: rows for i, rows in enumerate(self.pool.rows) if mask[rows].any()}
        self._owes_cut -= {index for index, rows in chosen.items() if mask[rows].all()}
        outcomes = self.pool.ask({i: Request("step", (None, arguments[rows])) for i, rows in chosen.items()})
        return {
            index: self._revive_quietly(index, outcome, arguments[chosen[index]])
            if isinstance(outcome, WorkerFailed)
            else self._absorb(index, outcome)
            for index, outcome in sorted(outcomes.items())
        }

    def call(self, operation: str, name: str, arguments: Mapping[int, Any]) -> list[Any]:
        """`Host.call` on the envs that `arguments` lists. What is set is set again on replacements."""
        if self.in_flight:
            raise ConfigError(f"Cannot reach {name!r} while a step is in flight. Call recv() first.")
        return calls.call(self.pool, operation, name, arguments, self._recover_from_call)

    def _recover_from_call(self, index: int, failure: WorkerFailed) -> None:
        self.arrays["command"][self.pool.rows[index]] = steps.SKIP
        self._revive_quietly(index, failure, None)

    def _absorb(self, index: int, reply: Reply) -> Reply:
        """Put the observations that came by message into their arrays, and give each warning once."""
        if reply and "warnings" in reply:
            for text in set(reply.pop("warnings")) - self._warned:
                self._warned.add(text)
                warnings.warn(text, CorralWarning, stacklevel=2)
        for start, carried in reply.get("carried", ()) if reply else ():
            for name, values in carried.items():
                for row, value in enumerate(values, self.pool.rows[index].start + start):
                    self.arrays[name][row] = value
        return reply

    def _revive(
        self, index: int, failure: WorkerFailed | None, resets: Sequence[dict[str, Any]] | None
    ) -> tuple[Reply, np.ndarray, Arrays]:
        """Reset all of a worker's envs, on a new worker if it failed.

        Returns the reply, the mask of envs that nobody asked to reset, and the observations from before.
        """
        rows = self.pool.rows[index]
        lost = self.arrays["command"][rows] != steps.RESET
        before = {name: copied(self.arrays[name][rows]) for name in self._observation_names}
        self.arrays["command"][rows] = steps.RESET
        reset = Request("step", (None, resets or [{}] * len(lost)))
        while True:
            if failure:
                self.pool.replace(index, failure)
            try:
                return self._absorb(index, self.pool.require({index: reset})[index]), lost, before
            except WorkerFailed as again:
                failure = again

    def _revive_quietly(
        self, index: int, failure: WorkerFailed, resets: Sequence[dict[str, Any]] | None
    ) -> Reply:
        """Outside a step there is no way to end an episode, so the worker's next step has to do it."""
        reply, lost, before = self._revive(index, failure, resets)
        self._restore(index, lost, before, "")
        if lost.any():
            self._owes_cut.add(index)
        return reply

    def _cut(self, index: int, failure: WorkerFailed | None) -> Reply:
        self._owes_cut.discard(index)
        reply, lost, before = self._revive(index, failure, None)
        self.arrays["truncated"][self.pool.rows[index]] = lost
        self._restore(index, lost, before, "final_" if self.same_step else "")
        return {**(reply or {}), "restarted": lost}

    def _restore(self, index: int, lost: np.ndarray, before: Arrays, prefix: str) -> None:
        for name, values in before.items():
            self.arrays[prefix + name][self.pool.rows[index]][lost] = values[lost]
