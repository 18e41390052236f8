"""Tries Corral on this machine's GPU and cores, and writes all that happens to one file.

    python benchmarks/gpu_check.py [PART ...] [--wheels FOLDER] [--minutes N] [--rehearse]

This Python is not changed: Corral is built into an environment under build/, which sees its packages. A step that
fails or runs out of time does not stop the next, and one whose simulator or peer is not installed is skipped.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/gpu-check"
GRACE_S = 3
REHEARSAL_LIMIT_S = 1200
"""For any step. A few cores compile slowly."""
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
PLAYGROUND = ("playground", "mujoco-mjx", "jax")
VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "CI": "",  # There a test fails if its simulator is missing.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "GIT_PYTHON_REFRESH": "quiet",  # rsl_rl imports GitPython, which wants git.
}
INSTALLED = "from importlib import metadata; print(*(one.name for one in metadata.distributions()))"
CORE = """
from corral import fused
assert fused.supported(), "The C++ core did not build. The compiler's output is above."
print("Result:", fused.instruction_set(), "in", fused.__path__[0])
"""
MACHINE = """
import os, platform, gymnasium, torch
print(platform.platform(), "Python", platform.python_version(), "Gymnasium", gymnasium.__version__)
assert torch.cuda.is_available(), f"torch {torch.__version__} sees no GPU. Without one, use --rehearse."
names = [torch.cuda.get_device_name(one) for one in range(torch.cuda.device_count())]
print("Result:", *names, len(os.sched_getaffinity(0)), "cores, torch", torch.__version__)
"""


class Step(NamedTuple):
    name: str
    arguments: list[str]
    """For Python."""
    limit_s: float
    needs: tuple[str, ...] = ()
    """Packages without which it is skipped."""
    target: str = ""
    rehearsal: Sequence[str] = ()
    """More arguments, which make it small."""
    pretends: bool = True
    """Whether it is rehearsed on the pretend GPU, which not every other library runs on."""
    results: str = r"^Result: (.*)"
    """Finds what the summary quotes of its output."""


def benchmark(name: str, command: str, limit_s: float, **others: object) -> Step:
    return Step(name, f"benchmarks/{command}".split(), limit_s, rehearsal=["--tiny"], **others)


def playground(task: str, seconds: int, target: str = "") -> list[Step]:
    race = f"beside_brax.py race {task} --seconds {seconds}"
    population = f"beside_brax.py population {task} --seconds 30"
    return [
        benchmark(
            f"{task} beside Brax",
            race,
            2 * seconds + 60,
            needs=(*PLAYGROUND, "brax"),
            target=target,
            pretends=False,
        ),
        benchmark(f"{task} with PBT", population, 120, needs=PLAYGROUND, pretends=False),
    ]


def parts() -> dict[str, list[Step]]:
    """What matters most comes first."""
    files = [str(file) for file in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in file.read_text()]
    tests = ["-m", "pytest", "-v", "--tb", "short", "-m", "gpu", "--continue-on-collection-errors", *files]
    tests += ["-p", "xdist.plugin", "--numprocesses", "auto", "--maxprocesses", "6", "--dist", "worksteal"]
    mujoco = ("mujoco", "pyopengl")
    return {
        "tests": [
            Step("the doctor's map", ["-m", "corral", "doctor"], 40, pretends=False),
            Step(
                "GPU tests",
                tests,
                240,
                needs=TEST_TOOLS,
                target="all pass",
                rehearsal=["--numprocesses", "0", "--dist", "no"],
                results=r"^(?:=+ (\d+ .* in .*?) =+|((?:FAILED|ERROR) .*))$",
            ),
        ],
        "pixels": [
            benchmark("A3C on rendered MuJoCo", "rendered.py a3c", 120, needs=mujoco),
            benchmark("PPO on rendered MuJoCo", "rendered.py ppo", 90, needs=mujoco),
        ],
        "cartpole": playground("CartpoleBalance", 75),
        "cheetah": playground("CheetahRun", 180, "Brax's return in no more time, compiling included"),
        "peers": [
            benchmark(
                "the toy beside rsl_rl",
                "on_device.py trainers --rounds 3",
                150,
                needs=("rsl-rl-lib", "tensordict"),
                target="2x rsl_rl's loop",
                pretends=False,
            ),
            benchmark("32 members", "on_device.py members", 45, target="at most twice one member's update"),
            benchmark("Pong", "gpu.py pong --rounds 3", 120, needs=("ale-py", "stable-baselines3")),
            benchmark("auto's threshold", "gpu.py threshold --rounds 3", 120),
            benchmark("aligned weights", "gpu.py alignment --rounds 3", 30),
            benchmark("CUDA graphs", "gpu.py graphs --members 16 --rounds 3", 60),
        ],
        "cores": [
            benchmark(
                "stepping by cores", "cores.py stepping", 45, needs=("mujoco", "imageio"), pretends=False
            ),
            benchmark("training by cores", "cores.py ppo sac", 100, pretends=False),
        ],
    }


class Check:
    def __init__(self, python: str, file: Path, budget_s: float = math.inf, rehearses: bool = False) -> None:
        self._python = python
        self._file = file
        self._deadline = time.monotonic() + budget_s
        self._rehearses = rehearses
        self._summary: list[str] = []
        self._installed: set[str] = set()
        file.write_text("")

    def lacking(self, packages: Iterable[str]) -> list[str]:
        if unknown := [name for name in packages if name not in self._installed]:
            names = subprocess.check_output([self._python, "-c", INSTALLED], text=True).split()
            self._installed = {name.lower().replace("_", "-") for name in names}
        return [name for name in unknown if name not in self._installed]

    def take(self, step: Step) -> bool:
        """Run the step, and say how it went. Returns False if it failed or lacked the time."""
        started = time.monotonic()
        self._write(f"\n## {step.name}\n")
        start_of_output = self._file.stat().st_size
        if lacking := self.lacking(step.needs):
            outcome = f"skipped, for lack of {' and '.join(lacking)}"
        elif started >= self._deadline:
            outcome = "not started, since the time is up"
        else:
            outcome = f"{self._run(step)} after {time.monotonic() - started:.0f} s"
        output = self._file.read_bytes()[start_of_output:].decode(errors="replace")
        results = [found[found.lastindex] for found in re.finditer(step.results, output, re.MULTILINE)]
        if step.target:
            results = [f"Target: {step.target}", *(results or ["Not measured"])]
        self._summary.append("\n    ".join([f"{step.name}: {outcome}", *results]))
        print(self._summary[-1], flush=True)
        return outcome.startswith(("ran to its end", "skipped"))

    def conclude(self) -> None:
        caveat = ["This was a rehearsal on the CPU, whose figures mean nothing."] * self._rehearses
        self._write("\n".join(["\n## Summary\n", *self._summary, *caveat]))
        advice = "It names this machine's devices and folders, so read it before you send it."
        print(*caveat, f"All output is in {self._file}. {advice}", sep="\n")

    def _run(self, step: Step) -> str:
        command, limit_s = [self._python, *step.arguments], step.limit_s
        variables = os.environ | VARIABLES
        if self._rehearses:
            command, limit_s = [*command, *step.rehearsal], REHEARSAL_LIMIT_S
            search_path = [str(ROOT / "tests/pretend") * step.pretends, os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        return run(command, variables, min(limit_s, self._deadline - time.monotonic()), self._file)

    def _write(self, text: str) -> None:
        with self._file.open("a") as report:
            print(text, file=report)


def run(command: list[str], variables: Mapping[str, str], limit_s: float, file: Path) -> str:
    """Append the command's output to the file as it comes. Returns how it ended, in words."""
    with file.open("a") as report:
        streams = {"stdin": subprocess.DEVNULL, "stdout": report, "stderr": report}
        process = subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True, **streams)
    try:
        return f"failed with status {status}" if (status := process.wait(limit_s)) else "ran to its end"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def make_environment() -> str:
    """Returns its Python."""
    folder = BUILD / "environment"
    venv.create(folder, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    outer = [*site.getsitepackages(), site.getusersitepackages()]
    (packages / "outer.pth").write_text("\n".join(f"import site; site.addsitedir({one!r})" for one in outer))
    return str(folder / "bin/python")


def set_up(check: Check, wheels: Sequence[Path]) -> bool:
    """Install Corral with its C++ core. A package index is asked only for what is missing."""
    install = ["-m", "pip", "install", "--disable-pip-version-check", "--retries", "1"]
    offline = [*install, "--no-index", "--no-deps"]

    def take(name: str, arguments: list[str]) -> bool:
        return check.take(Step(name, arguments, 600, pretends=False))

    if wheels and not take("install the wheels", [*offline, "--quiet", *map(str, wheels)]):
        return False
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    required = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    by_name = {re.split("[<>=]", one)[0]: one for one in required}
    if not shutil.which("cmake"):
        by_name["cmake"] = "cmake"
    lacking = [by_name[name] for name in check.lacking(by_name)]
    if lacking and not take(f"install {', '.join(lacking)}", [*install, "--quiet", *lacking]):
        return False
    if lacking := check.lacking(TEST_TOOLS):  # Only the tests are lost without them.
        take(f"install {', '.join(lacking)}", [*install, "--quiet", *lacking])
    build = [
        *offline,
        "--verbose",
        "--no-build-isolation",
        f"--config-settings=build-dir={BUILD / 'core'}",
        ".",
    ]
    return take("build Corral", build) and take("the C++ core", ["-c", CORE])


def main() -> str | None:
    """Returns what went wrong, if anything did."""
    known = parts()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(known), help=f"of {', '.join(known)}. Default: all")
    parser.add_argument(
        "--wheels", type=Path, metavar="FOLDER", help="first install all wheels in this folder"
    )
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="stop after this long, building included"
    )
    parser.add_argument("--rehearse", action="store_true", help="run every step on the CPU, at tiny sizes")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"), metavar="FILE")
    chosen = parser.parse_args()
    if unknown := [name for name in chosen.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(known)}")
    wheels = sorted(chosen.wheels.resolve().glob("*.whl")) if chosen.wheels else []
    if chosen.wheels and not wheels:
        parser.error(f"there are no wheels in {chosen.wheels}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the step in hand is ended too.
    check = Check(make_environment(), chosen.out, 60 * chosen.minutes, chosen.rehearse)
    try:
        if not set_up(check, wheels):
            return "Corral could not be installed with its C++ core. Without a network, see --wheels."
        if not check.take(Step("the machine", ["-c", MACHINE], 90)):
            return "torch cannot use a GPU here. `corral doctor` says why, and --rehearse needs none."
        outcomes = [check.take(step) for name in chosen.parts for step in known[name]]
        return None if all(outcomes) else "Not every step ran to its end."
    finally:
        check.conclude()


if __name__ == "__main__":
    sys.exit(main())
