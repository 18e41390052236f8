"""Reaches the methods and attributes of envs inside their workers."""

from collections.abc import Callable, Mapping
from typing import Any

from corral.errors import SimulatorError
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed


def call(
    pool: Pool,
    operation: str,
    name: str,
    arguments: Mapping[int, Any],
    recover: Callable[[int, WorkerFailed], Any],
) -> list[Any]:
    """`Host.call` on the envs that `arguments` lists. If a worker fails, `recover` replaces it for another try."""
    requests = _requests(pool, operation, name, arguments)
    results: dict[int, Any] = {}
    problems = []
    for index, outcome in sorted(pool.ask(requests).items()):
        while isinstance(outcome, WorkerFailed):
            recover(index, outcome)
            outcome = pool.ask({index: requests[index]})[index]
        first, (values, problem) = pool.rows[index].start, outcome
        results.update({first + own: value for own, value in values.items()})
        problems += [(first + problem[0], *problem[1:])] if problem else []
    for env, kind, text in problems:
        error = AttributeError if kind == "AttributeError" else SimulatorError
        raise error(f"Env {env} raised {kind} in {name!r}: {text}")
    if operation in ("set", "update"):
        for env, argument in arguments.items():
            ((index, request),) = _requests(pool, operation, name, {env: argument}).items()
            pool.repeat_on_replacements(index, (operation, name, env), request)
    if operation == "call_each":  # A batched simulator takes all its rows' values at once.
        for index, request in requests.items():
            pool.repeat_on_replacements(index, (operation, name), request)
    return [results.get(env) for env in arguments]


def _requests(pool: Pool, operation: str, name: str, arguments: Mapping[int, Any]) -> dict[int, Request]:
    shares: dict[int, dict[int, Any]] = {}
    for env, argument in arguments.items():
        index = pool.worker_of[env]
        shares.setdefault(index, {})[env - pool.rows[index].start] = argument
    return {index: Request("call", (operation, name, share)) for index, share in shares.items()}
