"""Reaches the methods and attributes of envs inside their workers."""

from collections.abc import Callable, Mapping
from typing import Any

from corral.errors import ConfigError, SimulatorError, also
from corral.host.envs.call_effects import ASSIGNED, CHANGED, READ, joint_effect
from corral.host.goals.goal_watch import WATCH
from corral.host.single.operations import CALL, CALL_AGAIN, CALLING, SET_AGAIN, STEER_AGAIN, STEERING
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed, known_types
from corral.terminal import printable

Recover = Callable[[int, WorkerFailed], Any]

_EFFECTS = {"set": ASSIGNED, "call_each": ASSIGNED, WATCH: ASSIGNED, "update": CHANGED}
"""Of the operations whose effect need not be watched. Any that is missing only reads."""


def call(pool: Pool, operation: str, name: str, arguments: Mapping[int, Any], recover: Recover) -> list[Any]:
    """`Host.call` on the envs that `arguments` lists. If a worker fails, `recover` replaces it for another try."""
    pending = Call(pool, operation, name, arguments)
    pending.run(recover)
    return pending.results()


class Call:
    """One call on several envs, in three parts: construction, `run` and `results`. Only `run` talks to workers.

    What it changes goes into the pool's log, so that a worker that replaces a failed one makes the call too.
    """

    def __init__(
        self,
        pool: Pool,
        operation: str,
        name: str,
        arguments: Mapping[int, Any],
        token: str | None = None,
        is_after_reset: bool = False,
    ) -> None:
        """With a `token`, `run` may be repeated after an interrupt, and still reaches each env once."""
        self._is_after_reset = is_after_reset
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
        self.effect: str | None = None
        """Once it has run: one of `call_effects`."""

    def run(self, recover: Recover) -> None:
        pool = self._pool
        reached: set[int] = set()
        effects = [_EFFECTS.get(self._operation, READ)]
        for index, outcome in sorted(pool.ask(self._requests).items()):
            while isinstance(outcome, WorkerFailed):
                recover(index, outcome)
                outcome = pool.ask({index: self._requests[index]})[index]
            values, problem = outcome
            rows = pool.rows[index]
            for own, value in values.items():
                if self._operation in CALLING:
                    value, effect = value
                    effects.append(effect)
                self._values[rows.start + own] = value
            if problem:
                own, kind, text = problem
                self._problems[rows.start + own] = (kind, text)
            reached.update([rows.start + own for own in values] if problem else range(rows.start, rows.stop))
        if self.effect is None:
            self.effect = joint_effect(effects)
            self._keep({env: given for env, given in self._arguments.items() if env in reached}, self.effect)

    def results(self) -> list[Any]:
        """Each env's result. Or raises for the first env that did."""
        if self._problems:
            env, (kind, text) = min(self._problems.items())
            message = f"Env {env} raised {kind} in {self._name!r}: {text}"
            if kind == "Refusal" and self._operation != "update":
                refusal = ConfigError(printable(text))
                raise also(refusal, TypeError) if self._operation in CALLING else refusal
            if kind == "AttributeError":
                raise AttributeError(message)
            raise also(SimulatorError(message), *known_types([("builtins", kind), ("gymnasium.error", kind)]))
        return [self._values.get(env) for env in self._arguments]

    def _keep(self, arguments: Mapping[int, Any], effect: str) -> None:
        log = self._pool.changes
        if log is None:
            return
        if self._operation in STEERING:
            log.add_in_full(STEER_AGAIN, self._name, arguments, effect)
        else:
            repeats = {CALL: CALL_AGAIN, "set": SET_AGAIN if self._is_after_reset else "set"}
            log.add(repeats.get(self._operation, self._operation), self._name, arguments, effect)


def _requests(pool: Pool, operation: str, name: str, arguments: Mapping[int, Any]) -> dict[int, Request]:
    shares: dict[int, dict[int, Any]] = {}
    for env, argument in arguments.items():
        index = pool.worker_of[env]
        shares.setdefault(index, {})[env - pool.rows[index].start] = argument
    return {index: Request("call", (operation, name, share)) for index, share in shares.items()}
