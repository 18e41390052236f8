"""`make gpu-check` goes on after a failure or a hang, and keeps all output."""

import runpy
import sys
from pathlib import Path

import psutil

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu_check.py"))
Check, Step = SCRIPT["Check"], SCRIPT["Step"]
HANGS = """
import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print("stuck", os.getpid())
time.sleep(1000)
"""


def test_every_step_is_tried_and_reported_beside_its_target(tmp_path):
    steps = [
        Step("first", ["-c", "1 / 0"], 60, target="no error"),
        Step("second", ["-c", HANGS], 1),
        Step("third", ["-c", "1 / 0"], 60, needs=("numpy", "no-such-simulator")),
        Step("fourth", ["-c", "print('Result: 3x')"], 60, needs=("numpy",), target="2x"),
    ]
    check = Check(sys.executable, tmp_path / "report")
    assert [check.take(step) for step in steps] == [False, False, True, True]
    check.conclude()
    output, summary = (tmp_path / "report").read_text().split("## Summary")
    assert "ZeroDivisionError" in output
    assert not psutil.pid_exists(int(output.split("stuck ")[1].split()[0]))
    assert [line.split(" after ")[0].strip() for line in summary.strip().splitlines()] == [
        "first: failed with status 1",
        "Target: no error",
        "Not measured",
        "second: ran out of time",
        "third: skipped, for lack of no-such-simulator",
        "fourth: ran to its end",
        "Target: 2x",
        "3x",
    ]


def test_no_step_starts_once_the_time_is_up(tmp_path):
    check = Check(sys.executable, tmp_path / "report", budget_s=0)
    assert not check.take(Step("late", ["-c", "print('it ran')"], 60))
    assert "it ran" not in (tmp_path / "report").read_text()


def test_a_build_without_the_core_is_a_failure(tmp_path):
    """Where the compiler fails, pip installs Corral all the same."""
    without = "from corral import fused; fused.supported = tuple\n"
    assert not Check(sys.executable, tmp_path / "report").take(
        Step("core", ["-c", without + SCRIPT["CORE"]], 60)
    )
    assert "did not build" in (tmp_path / "report").read_text()
