"""Three shared words in which a worker says what it is doing.

They outlive the worker, so a crash has a phase and an env. While they keep changing, the worker is not hung.
"""

from __future__ import annotations

import mmap

PHASES = ("import", "construction", "reset", "step", "call", "close", "policy", "idle", "update", "policy")
IMPORT, CONSTRUCTION, RESET, STEP, CALL, CLOSE, POLICY, IDLE, UPDATE, NEW_POLICY = range(len(PHASES))
LONG_PHASES = (IMPORT, CONSTRUCTION, UPDATE, NEW_POLICY)
"""`start_timeout_s` bounds these. A policy is new while it is loaded, and in its first call: torch imports late."""
TICK, PHASE, ENV = range(3)
NO_ENV = -1
PROGRESS_BYTES = 24


class Progress:
    def __init__(self, descriptor: int = -1) -> None:
        self.words = memoryview(mmap.mmap(descriptor, PROGRESS_BYTES)).cast("q")

    def enter(self, phase: int, env: int = NO_ENV) -> None:
        """Start a phase. `env` counts from the worker's first env."""
        words = self.words
        words[TICK] += 1
        words[PHASE] = phase
        words[ENV] = env
