"""Supervised hosts behind one set of step arrays, where a crash is just another kind of step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from corral.data import info_table, steps
from corral.data.shared import Arrays, Layout
from corral.data.tensors import copied
from corral.errors import ConfigError, warn
from corral.host.envs.notices import topic
from corral.host.single.operations import CALL
from corral.pool import calls
from corral.pool.planning import HOST as HOST
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

Reply = dict[str, Any] | None
"""What `Host.step` returns, in full. After a crash it also has "restarted": which of the worker's envs were cut.

Its "incident" is then that of the crash, or None if the crash was outside a step.
"""


INTERRUPTED = "An earlier call was interrupted, so a step may have been lost. Call reset() on all envs first."


class WouldDeadlock(ConfigError):
    """A wait was refused before it changed anything."""


class Hosts:
    """The owner writes `command` and the actions into `arrays`, and reads the results there.

    When a worker fails, each of its envs that had an episode running gets one step with reward 0,
    `truncated` set, `valid` clear, and its last good observation as the final one.

    An interrupt may come at any instruction. Each method sets `interrupted` until it is done, so nothing that
    one leaves half done is trusted: steps are refused until `reset` has settled the pool.
    """

    def __init__(self, pool: Pool, same_step: bool, info_format: str, infos: Layout | None = None) -> None:
        """`pool` has `HOST` as its entry, and `infos` is a `steps.info_layout`. The rest is for `Host.attach`."""
        self.pool, self.same_step = pool, same_step
        pool.checks_values = info_format in ("training", "numbers")
        observation_space, action_space = (pool.description[f"{n}_space"] for n in ("observation", "action"))
        layout = steps.step_layout(observation_space, action_space) | steps.state_layout(pool.description)
        layout |= infos or {}
        if info_format == "columns" and not pool.description["batched"]:
            layout |= info_table.LAYOUT
        self.arrays = pool.attach(layout, lambda _: (same_step, info_format))
        self._observation_names = list(steps.named_leaves("obs", observation_space))
        # Values of no fixed size, such as Text, have no shared array. They are carried by message.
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
        """The workers that were replaced outside a step. Their next step is the truncated one."""
        self._warned: set[str] = set()
        self._was_reset = False
        self.interrupted = False

    @property
    def in_flight(self) -> set[int]:
        return self.pool.busy | self._ready.keys()

    def send(self, workers: Iterable[int]) -> None:
        if self.interrupted:
            raise ConfigError(INTERRUPTED)
        self.interrupted = True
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
        self.interrupted = False

    def receive(self, envs: int) -> dict[int, Reply]:
        """The replies of all workers that are ready, once they hold `envs` envs or none is left to wait for."""
        if self.interrupted:
            raise ConfigError(INTERRUPTED)
        self.interrupted = True
        pool = self.pool
        try:
            while pool.busy and (envs >= pool.size or self._count_ready() < envs):
                for index, outcome in pool.wait().items():
                    if isinstance(outcome, WorkerFailed):
                        self._ready[index] = self._cut(index, outcome)
                    else:
                        self._ready[index] = self._absorb(index, outcome)
        except WouldDeadlock:
            self.interrupted = False
            raise
        replies, self._ready = dict(sorted(self._ready.items())), {}
        self.interrupted = False
        return replies

    def step(self) -> dict[int, Reply]:
        self.send(self.everyone)
        return self.receive(self.pool.size)

    def reset(self, mask: np.ndarray, arguments: Sequence[dict[str, Any]]) -> dict[int, Reply]:
        """Reset the envs in `mask`, each with its own arguments. Steps still in flight are dropped."""
        self._require_open()
        chosen = {i: rows for i, rows in enumerate(self.pool.rows) if mask[rows].any()}
        requests = {
            index: self.pool.prepare(Request("step", (None, arguments[rows])), "The options of reset")
            for index, rows in chosen.items()
        }
        if not self.interrupted:
            self.receive(self.pool.size)
        elif mask.all():
            self.pool.settle()
        else:
            raise ConfigError(INTERRUPTED)
        self.interrupted = True
        self._ready = {}
        self._was_reset = True
        self.arrays["command"][:] = np.where(mask, steps.RESET, steps.SKIP)
        self._owes_cut -= {index for index, rows in chosen.items() if mask[rows].all()}
        replies = {
            index: self._revive_quietly(index, outcome, arguments[chosen[index]])
            if isinstance(outcome, WorkerFailed)
            else self._absorb(index, outcome)
            for index, outcome in sorted(self.pool.ask(requests).items())
        }
        self.interrupted = False
        return replies

    def call(self, operation: str, name: str, arguments: Mapping[int, Any]) -> list[Any]:
        """`Host.call` on the envs that `arguments` lists. For a method, all have one (positional, keywords)."""
        self._require_open()
        if operation == CALL:
            arguments = dict.fromkeys(arguments, (*next(iter(arguments.values()), ()), self._was_reset))
        call = calls.Call(self.pool, operation, name, arguments, is_after_reset=self._was_reset)
        was_interrupted = self.interrupted
        if was_interrupted:
            self.pool.settle()
        elif self.in_flight:
            raise ConfigError(f"Cannot reach {name!r} while a step is in flight. Call recv() first.")
        self.interrupted = True
        call.run(self._recover_from_call)
        self.interrupted = was_interrupted
        return call.results()

    def _count_ready(self) -> int:
        rows = self.pool.rows
        return sum([rows[index].stop - rows[index].start for index in self._ready])

    def _require_open(self) -> None:
        if self.pool.closed:
            raise ConfigError("These envs are closed. Make new ones.")

    def _recover_from_call(self, index: int, failure: WorkerFailed) -> None:
        self.arrays["command"][self.pool.rows[index]] = steps.SKIP
        self._revive_quietly(index, failure, None)

    def _absorb(self, index: int, reply: steps.Reply) -> Reply:
        """Put the observations that came by message into their arrays, and give each warning once."""
        if not isinstance(reply, dict):
            return steps.in_full(reply) if reply else None
        if "warnings" in reply:
            for text in reply.pop("warnings"):
                warn(text, once=self._warned, topic=topic(text))
        for start, carried in reply.get("carried", ()):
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
        """Replace a worker that failed in a reset or a call.

        Outside a step there is no way to end an episode, so the worker's next step has to do it.
        """
        reply, lost, before = self._revive(index, failure, resets)
        self._restore(index, lost, before, "")
        if lost.any():
            self._owes_cut.add(index)
        return reply

    def _cut(self, index: int, failure: WorkerFailed | None) -> Reply:
        """Make up the truncated step that ends a failed worker's episodes, and start new ones."""
        self._owes_cut.discard(index)
        reply, lost, before = self._revive(index, failure, None)
        self.arrays["truncated"][self.pool.rows[index]] = lost
        self._restore(index, lost, before, "final_" if self.same_step else "")
        return {**(reply or {}), "restarted": lost, "incident": failure and failure.incident}

    def _restore(self, index: int, lost: np.ndarray, before: Arrays, prefix: str) -> None:
        for name, values in before.items():
            self.arrays[prefix + name][self.pool.rows[index]][lost] = values[lost]
