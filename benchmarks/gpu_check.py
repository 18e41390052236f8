"""Tries Corral on this machine's GPU and cores, and writes all that happened to one file.

    make gpu-check [PYTHON=a-python-with-torch]

That Python needs torch and Gymnasium, and is not changed: the rest goes into an environment under build/, which sees
its packages. A step that fails or runs out of time does not stop the next. All of it takes under 8 minutes.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / "build/gpu-check"
BUDGET_S = 460
GRACE_S = 3
MACHINE = """
import os, platform, gymnasium, torch
print(platform.platform(), "with", len(os.sched_getaffinity(0)), "cores")
print("Python", platform.python_version(), "torch", torch.__version__, "Gymnasium", gymnasium.__version__)
assert torch.cuda.is_available(), "torch sees no GPU, so the GPU tests skip and the benchmarks use the CPU"
print("CUDA", torch.version.cuda, [torch.cuda.get_device_name(one) for one in range(torch.cuda.device_count())])
"""


class Step(NamedTuple):
    name: str
    arguments: list[str]
    """For Python."""
    weight: int
    """Its share of the time that is left. What it does not use goes to the later steps."""


def steps() -> list[Step]:
    install = ["-m", "pip", "install", "--quiet", "--retries", "1"]
    files = [str(file) for file in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in file.read_text()]
    tests = ["-m", "pytest", "-v", "--tb", "short", "-m", "gpu", "--continue-on-collection-errors"]
    in_parallel = ["--numprocesses", "auto", "--maxprocesses", "6", "--dist", "worksteal"]
    return [
        Step("install the test tools", [*install, "pytest", "pytest-xdist", "hypothesis"], 20),
        Step("install Corral", [*install, "."], 90),
        Step("install what rsl_rl needs", [*install, "tensordict", "GitPython"], 15),
        # With its dependencies it would bring torchvision, and so perhaps another torch.
        Step("install rsl_rl", [*install, "--no-deps", "rsl-rl-lib==5.4.2"], 15),
        Step("machine", ["-c", MACHINE], 15),
        Step("doctor", ["-m", "corral", "doctor"], 20),
        Step("GPU tests", [*tests, *in_parallel, *files], 130),
        Step("beside rsl_rl", ["benchmarks/on_device.py", "trainers", "--rounds", "3"], 60),
        Step("32 members", ["benchmarks/on_device.py", "members"], 25),
        Step("cores", ["benchmarks/cores.py"], 45),
        Step("CUDA graphs", ["benchmarks/gpu.py", "--members", "16", "--rounds", "3"], 30),
    ]


def make_environment() -> str:
    """Returns its Python. Where Corral cannot be installed, that finds the source."""
    venv.create(ENVIRONMENT, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": ENVIRONMENT}))
    outer = [*site.getsitepackages(), site.getusersitepackages()]
    lines = [str(ROOT / "src"), *(f"import site; site.addsitedir({folder!r})" for folder in outer)]
    (packages / "outer.pth").write_text("\n".join(lines))
    return str(ENVIRONMENT / "bin/python")


def run(command: list[str], limit_s: float, report: TextIO) -> str:
    """Returns how it ended, in words."""
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", "CI": ""}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=report,
        stderr=report,
        start_new_session=True,
    ) as process:
        try:
            return f"failed with status {status}" if (status := process.wait(limit_s)) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def check(python: str, planned: list[Step], file: Path, budget_s: float = BUDGET_S) -> bool:
    """Returns whether every step passed."""
    deadline = time.monotonic() + budget_s
    outcomes = []
    summary = []
    with file.open("w", buffering=1) as report:
        for index, step in enumerate(planned):
            started = time.monotonic()
            share = step.weight / sum(later.weight for later in planned[index:])
            print(f"\n## {step.name}\n", file=report)
            outcomes.append(run([python, *step.arguments], share * (deadline - started), report))
            summary.append(f"{step.name}: {outcomes[-1]}, after {time.monotonic() - started:.0f} s")
            print(summary[-1], flush=True)
        print("\n## Summary\n", *summary, sep="\n", file=report)
    print(
        f"All output is in {file}. It names this machine's devices and folders, so read it before you send it."
    )
    return set(outcomes) == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
    out = parser.parse_args().out
    sys.exit(0 if check(make_environment(), steps(), out) else 1)
