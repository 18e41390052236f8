"""Ctrl-C and other signals stop a run where its state is whole, so that it can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn, Self

ALWAYS_HANDLED = (signal.SIGINT, signal.SIGTERM)
HANDLED_IF_FATAL = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""These are left alone if the program handles them, or ignores them as under nohup."""


class Stop(KeyboardInterrupt):
    """The first signal."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.name = signal.Signals(number).name
        super().__init__(self.name)


class SecondInterrupt(KeyboardInterrupt):
    """A second Ctrl-C, which is raised at once. Other signals are often sent twice, and then count once."""

    name = "SIGINT"


class TimeIsUp(KeyboardInterrupt):
    """Ends the code within `time_limit`."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeIsUp` in the code within, after that long. Only the main thread can, so any other gets it at once."""
    if threading.current_thread() is not threading.main_thread():
        raise TimeIsUp

    def ring(*_: object) -> NoReturn:
        raise TimeIsUp

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)


class Interrupts:
    """While entered, the first signal is held back until the code is `interruptible`."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._was_raised = False
        self._had_ctrl_c = False
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            fatal = [number for number in HANDLED_IF_FATAL if signal.getsignal(number) is signal.SIG_DFL]
            for number in (*ALWAYS_HANDLED, *fatal):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if kind is None:  # The run has finished, but the script around it must stop too.
            self._raise_if_unheard()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        with self._set_interruptible(True):
            if self._received:
                self._raise(self._received)
            yield

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Within interruptible code, a stretch that a signal must not split."""
        with self._set_interruptible(False):
            yield
        if self._interruptible:
            self._raise_if_unheard()

    @contextlib.contextmanager
    def _set_interruptible(self, value: bool) -> Iterator[None]:
        before = self._interruptible
        try:
            self._interruptible = value
            yield
        finally:
            self._interruptible = before

    def _raise_if_unheard(self) -> None:
        if self._received and not self._was_raised:
            self._raise(self._received)

    def _raise(self, number: int) -> NoReturn:
        self._was_raised = True
        raise Stop(number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                raise SecondInterrupt
            self._had_ctrl_c = True
        if self._received:
            return
        self._received = number
        if self._interruptible:
            self._raise(number)
