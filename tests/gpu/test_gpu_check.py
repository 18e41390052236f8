"""`make gpu-check` goes on after a failure or a hang, and keeps all output."""

import runpy
import sys
from pathlib import Path

import psutil

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu_check.py"))
HANGS = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("stuck", os.getpid())
time.sleep(1000)
"""


def test_every_step_runs_and_is_reported(tmp_path):
    programs = {"first": ("1 / 0", 20), "second": (HANGS, 2), "third": ("print('still here')", 60)}
    steps = [SCRIPT["Step"](name, ["-c", code], weight) for name, (code, weight) in programs.items()]
    assert not SCRIPT["check"](sys.executable, steps, tmp_path / "report", budget_s=60)
    report = (tmp_path / "report").read_text()
    for words in (
        "ZeroDivisionError",
        "still here",
        "first: failed",
        "second: ran out of time",
        "third: passed",
    ):
        assert words in report
    assert not psutil.pid_exists(int(report.split("stuck ")[1].split()[0]))
