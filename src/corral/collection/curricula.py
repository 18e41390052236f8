"""Keeps how far each batched simulator's curriculum has come, for its replacement and for snapshots."""

from typing import Any

from corral.data.shared import Arrays
from corral.errors import ConfigError
from corral.host.batched import curricula
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

_NAME = "curriculum"


class Curricula:
    """The latest state of each worker's curriculum."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._states: dict[int, Arrays] = {}

    def note(self) -> None:
        """Ask the workers where they stand, unless they are collecting."""
        pool = self._pool
        if not pool.task.has_curriculum or pool.busy:
            return
        asking = Request("call", (curricula.GET, _NAME, {0: None}))
        for index, results in self._ask(dict.fromkeys(range(len(pool.rows)), asking)).items():
            self._keep(index, results[0])

    def stored(self) -> Arrays:
        return {
            f"{index}.{name}": array for index, state in self._states.items() for name, array in state.items()
        }

    def restore(self, stored: Arrays) -> None:
        """Give the workers a snapshot's states.

        There are too few if there are more workers now, or if one failed before it told of its own. Those that
        lack one are dealt the others' in turn.
        """
        states: dict[int, Arrays] = {}
        for key, array in stored.items():
            index, _, name = key.partition(".")
            states.setdefault(int(index), {})[name] = array
        if not states:
            return
        in_order = [states[index] for index in sorted(states)]
        requests = {
            index: self._keep(index, states.get(index) or in_order[index % len(in_order)])
            for index in range(len(self._pool.rows))
        }
        self._ask(requests)

    def _keep(self, index: int, state: Arrays) -> Request:
        """Keep a worker's state, for its replacements too. Returns the request that brings a worker to it."""
        self._states[index] = state
        request = Request("call", (curricula.SET, _NAME, {0: state}))
        self._pool.repeat_on_replacements(index, curricula.SET, request)
        return request

    def _ask(self, requests: dict[int, Request]) -> dict[int, Any]:
        """The results of the workers that did not fail. The others are replaced."""
        results = {}
        for index, outcome in self._pool.ask(requests).items():
            if isinstance(outcome, WorkerFailed):
                self._pool.replace(index, outcome)
                continue
            results[index], problem = outcome
            if problem:
                _, kind, text = problem
                raise ConfigError(f"The simulator's curriculum cannot be kept. {kind}: {text}")
        return results
