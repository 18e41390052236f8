"""Reaches the methods and attributes of envs inside their workers."""

from collections.abc import Callable, Mapping
from typing import Any

from corral.errors import SimulatorError, also
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed, known_types

Recover = Callable[[int, WorkerFailed], Any]


def call(pool: Pool, operation: str, name: str, arguments: Mapping[int, Any], recover: Recover) -> list[Any]:
    """`Host.call` on the envs that `arguments` lists. If a worker fails, `recover` replaces it for another try."""
    pending = Call(pool, operation, name, arguments)
    pending.run(recover)
    return pending.results()


class Call:
    """One call on several envs, in three parts: construction, `run` and `results`. Only `run` talks to workers."""

    def __init__(
        self, pool: Pool, operation: str, name: str, arguments: Mapping[int, Any], token: str | None = None
    ) -> None:
        """With a `token`, `run` may be repeated after an interrupt, and still reaches each env once."""
        self._pool, self._operation, self._name, self._arguments = pool, operation, name, arguments
        self._requests = {
            index: pool.prepare(
                Request("once", (token, request.method, request.arguments)) if token else request,
                f"An argument for {name!r}",
            )
            for index, request in _requests(pool, operation, name, arguments).items()
        }
        self._values: dict[int, Any] = {}
        self._problems: dict[int, tuple[str, str]] = {}
        """By env: the name of the exception that it raised, and the message."""

    def run(self, recover: Recover) -> None:
        pool = self._pool
        for index, outcome in sorted(pool.ask(self._requests).items()):
            while isinstance(outcome, WorkerFailed):
                recover(index, outcome)
                outcome = pool.ask({index: self._requests[index]})[index]
            values, problem = outcome
            first = pool.rows[index].start
            self._values.update({first + own: value for own, value in values.items()})
            if problem:
                own, kind, text = problem
                self._problems[first + own] = (kind, text)
        if not self._problems:
            self._repeat_latest_on_replacements()

    def repeat_on_replacements(self) -> None:
        """Have a worker that replaces a failed one make this call too, after those before it."""
        for index, request in self._requests.items():
            self._pool.repeat_on_replacements(index, object(), request)

    def results(self) -> list[Any]:
        """Each env's result. Or raises for the first env that did."""
        if self._problems:
            env, (kind, text) = min(self._problems.items())
            message = f"Env {env} raised {kind} in {self._name!r}: {text}"
            if kind == "AttributeError":
                raise AttributeError(message)
            raise also(SimulatorError(message), *known_types([("builtins", kind), ("gymnasium.error", kind)]))
        return [self._values.get(env) for env in self._arguments]

    def _repeat_latest_on_replacements(self) -> None:
        """For the operations in which a later call undoes an earlier one."""
        pool, operation, name = self._pool, self._operation, self._name
        if operation in ("set", "update"):
            for env, argument in self._arguments.items():
                ((index, request),) = _requests(pool, operation, name, {env: argument}).items()
                pool.repeat_on_replacements(index, (operation, name, env), request)
        if operation == "call_each":  # A batched simulator takes all its rows' values at once.
            for index, request in self._requests.items():
                pool.repeat_on_replacements(index, (operation, name), request)


def _requests(pool: Pool, operation: str, name: str, arguments: Mapping[int, Any]) -> dict[int, Request]:
    shares: dict[int, dict[int, Any]] = {}
    for env, argument in arguments.items():
        index = pool.worker_of[env]
        shares.setdefault(index, {})[env - pool.rows[index].start] = argument
    return {index: Request("call", (operation, name, share)) for index, share in shares.items()}
