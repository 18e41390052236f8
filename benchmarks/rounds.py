"""Times contenders against each other on a machine whose speed drifts.

Every contender lives in a process of its own. They take turns in short windows, and a ratio is the median
of the ratios within each round. A contender is a function that works for ever and calls `tick(amount)` after
each piece of work; `tick` blocks whenever it is another's turn.
"""

import atexit
import contextlib
import dataclasses
import gc
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

Tick = Callable[[float], None]


@dataclasses.dataclass(frozen=True)
class Contender:
    function: Callable[..., None]
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    copies: int = 1
    """Processes that run at once, whose rates are summed."""
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    python: str = sys.executable
    runs_ahead: bool = False
    """Whether its other processes go on working while `tick` blocks. They are then stopped between its turns."""


@dataclasses.dataclass(frozen=True)
class Results:
    rates: dict[str, list[float]]
    chosen: dict[str, Contender]

    def rate(self, name: str) -> float:
        return statistics.median(self.rates[name])

    def ratio(self, name: str, other: str) -> float:
        return statistics.median(a / b for a, b in zip(self.rates[name], self.rates[other], strict=True))


def compare(
    entries: Mapping[str, Sequence[Contender]],
    rounds: int,
    window_s: float,
    warm_ups: int = 3,
    trials: int = 2,
) -> Results:
    """Each entry lists its variants, such as thread counts. The fastest in the trial rounds competes.

    A contender's first `warm_ups` pieces of work are start-up, and are not timed.
    """
    with contextlib.ExitStack() as stack:
        running = {
            name: [stack.enter_context(_start(one, warm_ups)) for one in variants]
            for name, variants in entries.items()
        }
        for turn in itertools.chain.from_iterable(running.values()):
            turn(None)
        best = {}
        for name, variants in running.items():
            tried = [[turn(window_s) for turn in variants] for _ in range(trials if len(variants) > 1 else 0)]
            best[name] = max(range(len(variants)), key=lambda index: sum(trial[index] for trial in tried))
        rates: dict[str, list[float]] = {name: [] for name in entries}
        for _ in range(rounds):
            for name in entries:
                rates[name].append(running[name][best[name]](window_s))
    return Results(rates, {name: entries[name][best[name]] for name in entries})


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


@contextlib.contextmanager
def _start(contender: Contender, warm_ups: int) -> Iterator[Callable[[float | None], float]]:
    """Gives a function that lets it work for a window, or with None finish starting, and returns its rate."""
    module = Path(contender.function.__code__.co_filename).stem
    command = [
        contender.python,
        __file__,
        module,
        contender.function.__name__,
        json.dumps(dict(contender.arguments)),
        str(warm_ups),
    ]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        options = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": log,
            "text": True,
            "bufsize": 1,
        }
        variables = {**os.environ, **contender.variables}
        processes = [
            subprocess.Popen(command, cwd=folder, env=variables, **options) for _ in range(contender.copies)
        ]

        def total() -> float:
            lines = [process.stdout.readline() for process in processes]
            if not all(lines):
                log.seek(0)
                sys.exit(f"{contender} failed:\n{log.read()[-3000:]}")
            for helper in helpers():
                helper.suspend()
            return sum(map(float, lines))

        def helpers() -> list[psutil.Process]:
            parents = processes if contender.runs_ahead else []
            return [child for one in parents for child in psutil.Process(one.pid).children(recursive=True)]

        def turn(window_s: float | None) -> float:
            if window_s is not None:
                for helper in helpers():
                    helper.resume()
                for process in processes:
                    print(window_s, file=process.stdin)
            return total()

        try:
            yield turn
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for helper in helpers():
                    helper.resume()
            for process in processes:
                process.communicate()


class _Turns:
    """The `tick` of a contender's process."""

    def __init__(self, warm_ups: int) -> None:
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._warm_ups = warm_ups
        self._window_s, self._amount, self._started = 0.0, 0.0, time.perf_counter()

    def __call__(self, amount: float) -> None:
        self._warm_ups -= 1
        self._amount += amount
        elapsed_s = time.perf_counter() - self._started
        if self._warm_ups <= 0 and elapsed_s >= self._window_s:
            print(self._amount / elapsed_s, file=self._reports)
            self._window_s = float(sys.stdin.readline() or sys.exit())
            self._amount, self._started = 0.0, time.perf_counter()


if __name__ == "__main__":
    turns = _Turns(int(sys.argv[4]))
    atexit.register(gc.freeze)  # Python would spend a second on collecting what torch and JAX have built.
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(turns, **json.loads(sys.argv[3]))
