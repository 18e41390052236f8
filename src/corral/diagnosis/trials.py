"""One run of an env or a command under given variables, and what became of it."""

import contextlib
import dataclasses
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from corral.devices.probes import describe_exit
from corral.devices.variables import Variables
from corral.pool.lifetime import Warden
from corral.pool.recipes import pickled

_TRACER = Path(__file__).with_name("tracer.py")
_OUTPUT_BYTES = 16_000
_IDLE_SAMPLE_S = 1.0
_IDLE_SHARE = 0.02
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_AFTERTHOUGHT = re.compile(r"^Exception ignored .*\n(?:Traceback .*\n|\s.*\n)*.*\n?", re.MULTILINE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialOutcome:
    failure: str | None = None
    phase: str | None = None
    """Where an env failed."""
    passed: Sequence[str] = ()
    mistake: bool = False
    """The request itself is wrong, so no variable can help."""
    output: str = ""
    library: str | None = None
    """The file whose code was running at a crash."""
    still_running: bool = False
    """A command that was busy, and had not failed, when its time was up."""
    black: bool = False
    """An image was all black."""
    renderer: str = ""
    backend: str = ""
    warnings: Sequence[str] = ()
    faults: Sequence[str] = ()
    """Where an env that works breaks its contract."""
    steps: int = 0
    """How many random steps that was judged by."""
    episodes: int = 0


def try_env(settings: Mapping[str, Any], variables: Variables) -> TrialOutcome:
    """`settings` are those of a `SimulatorConfig`, "render" and "action_mask". Its time-outs bound the trial."""
    with tempfile.TemporaryDirectory() as folder:
        # The settings may hold a key, which `ps` would show among a process's arguments.
        given, result = Path(folder, "settings.pickle"), Path(folder, "result.json")
        given.write_bytes(pickle.dumps(sys.path) + pickled(settings, "The env"))
        command = [sys.executable, "-P", "-m", "corral.diagnosis.exercise", str(given), str(result)]
        outer = try_command(command, None, variables)
        if not result.exists():
            return dataclasses.replace(outer, phase="start")
        return TrialOutcome(**json.loads(result.read_text()), library=outer.library)


def try_command(command: Sequence[str], timeout_s: float | None, variables: Variables) -> TrialOutcome:
    extra = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with (
        contextlib.closing(Warden()) as warden,
        tempfile.TemporaryFile() as log,
        tempfile.TemporaryFile("w+") as report,
    ):
        tracer = warden.start(
            [sys.executable, "-I", "-S", str(_TRACER), str(report.fileno()), *command],
            {**variables, **extra},
            stdout=log,
            stderr=log,
            pass_fds=[report.fileno()],
        )
        hung = not _ends(tracer, timeout_s) and _is_idle(tracer) and tracer.poll() is None
        if hung:  # To Python's crash handler and to the tracer, an abort is the cue to say where it was.
            for child in psutil.Process(tracer.pid).children():
                child.send_signal(signal.SIGABRT)
            _ends(tracer, 2.0)
        running = tracer.poll() is None
        warden.kill(tracer)
        log.seek(max(log.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
        # Errors in destructors come last and have nothing to do with the cause.
        output = _AFTERTHOUGHT.sub("", log.read().decode(errors="replace")).strip()
        report.seek(0)
        events = [json.loads(line) for line in report]
    crash: dict[str, Any] = next((event for event in events if "crash" in event), {})
    status = next((event["status"] for event in events if "status" in event), tracer.returncode)
    if hung:
        failure = f"it hangs: after {timeout_s:g} s it is neither finished nor using the CPU"
    elif (running and not crash) or status == 0:
        failure = None
    elif crash and crash["crash"] != status:
        failure = f"one of its processes {describe_exit(crash['crash'])}"
    else:
        errors = _ERROR_LINE.findall(output) or output.splitlines()
        failure = f"it {describe_exit(status)}" + (f": {errors[-1]}" if errors and status > 0 else "")
    return TrialOutcome(
        failure=failure, output=output, library=crash.get("library"), still_running=running and not failure
    )


def _ends(process: subprocess.Popen, timeout_s: float | None) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout_s)
    return process.returncode is not None


def _is_idle(process: subprocess.Popen) -> bool:
    """Whether the command's processes use next to no CPU.

    A training script that works never ends within a trial, so time alone cannot tell it from a hang.
    """

    def cpu_s() -> float:
        total = 0.0
        for one in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += sum(one.cpu_times()[:4])
        return total

    before = cpu_s()
    time.sleep(_IDLE_SAMPLE_S)
    return abs(cpu_s() - before) < _IDLE_SHARE * _IDLE_SAMPLE_S
