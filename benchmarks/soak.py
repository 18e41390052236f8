"""Trains Hopper while its workers are killed, crashed and frozen at random, and checks that it still learns.

    python benchmarks/soak.py [--minutes 30] [--seed 0]

In the first third the whole command is killed too, and resumed. After that one process lives on, and in the
last third all faults spare its oldest worker, so that a leak in either has time to show. The run has no planned
end, so no schedule lowers its learning rate for it.
"""

import argparse
import collections
import contextlib
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import corral
from corral.reporting.log import Log
from corral.runs.folder import RunFolder

FAULTS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGSTOP)
MEAN_GAP_S, LEAST_RETURN, MOST_GROWTH = 6.0, 2000, 1.2
# A worker may be frozen while it starts, and the usual start time-out would then leave the run idle for minutes.
TIMEOUTS = "--step-timeout-s 3 --start-timeout-s 15"
TRAIN = f"train Hopper-v5 --steps 1e9 --workers 2 --max-restarts 10000 {TIMEOUTS} --out run"


class Usage(NamedTuple):
    pid: int
    megabytes: float
    """That no other process shares."""
    descriptors: int


def start(words: str, folder: str) -> psutil.Popen:
    """Returns after the first update: a failure in the first start is never retried."""
    command = [sys.executable, "-m", "corral", *words.split()]
    with Path(folder, "output").open("w") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
    while "steps/s" not in Path(folder, "output").read_text():
        require_alive(process, folder)
        time.sleep(0.1)
    return process


def require_alive(process: psutil.Popen, folder: str) -> None:
    if process.poll() is not None:
        sys.exit(f"The run ended by itself:\n{Path(folder, 'output').read_text()[-3000:]}")


def usage(process: psutil.Process) -> Usage:
    return Usage(process.pid, process.memory_full_info().uss / 1e6, process.num_fds())


def harass(folder: str, seconds: float, generator: random.Random) -> tuple[int, dict[str, list[Usage]]]:
    """Train for so long. Returns how often the command was resumed, and what its lasting processes used."""
    process, started, resumes = start(TRAIN, folder), time.monotonic(), 0
    usages: dict[str, list[Usage]] = {"trainer": [], "spared worker": []}
    try:
        while (done := (time.monotonic() - started) / seconds) < 1:
            time.sleep(generator.expovariate(1 / MEAN_GAP_S))
            require_alive(process, folder)
            if done < 1 / 3 and generator.random() < 0.05:
                process.kill()
                process.wait()
                process, resumes = start("resume run", folder), resumes + 1
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # A worker is being replaced.
                workers = [one for one in process.children() if "start.py" in " ".join(one.cmdline())]
                workers.sort(key=psutil.Process.create_time)
                if done > 1 / 3:
                    usages["trainer"].append(usage(process))
                if done > 2 / 3:
                    usages["spared worker"].append(usage(workers.pop(0)))
                generator.choice(workers).send_signal(generator.choice(FAULTS))
    finally:
        process.terminate()
        process.wait()
    return resumes, usages


def leaks(name: str, usages: list[Usage]) -> bool:
    """Compares the first fifth of a process's samples with the last. A worker may have been doomed already."""
    own = [one for one in usages if one.pid == usages[-1].pid]
    if len(own) < 5:
        sys.exit(f"The {name} did not live long enough to be compared. Give more minutes.")
    early, late = (
        Usage(*map(statistics.median, zip(*part, strict=True)))
        for part in (own[: len(own) // 5], own[-(len(own) // 5) :])
    )
    print(
        f"The {name}, early and late: {early.megabytes:.0f} and {late.megabytes:.0f} MB, "
        f"{early.descriptors:.0f} and {late.descriptors:.0f} descriptors"
    )
    return (
        late.megabytes > MOST_GROWTH * early.megabytes or late.descriptors > MOST_GROWTH * early.descriptors
    )


def soak(folder: str, seconds: float, generator: random.Random) -> None:
    resumes, usages = harass(folder, seconds, generator)
    log = Log(RunFolder.open(Path(folder, "run")), "run")
    causes = collections.Counter(
        (re.findall("SIG[A-Z]+", one["summary"]) or ["hang"])[0] for one in log.incidents
    )
    print(f"{log.step:,} steps, {resumes} resumes, {len(log.incidents)} incidents: {causes}")
    _, returns = log.curves["return_mean"][0]
    tenths = ", ".join(f"{np.mean(tenth):,.0f}" for tenth in np.array_split(returns, 10))
    print(f"The training return in each tenth of the run is {tenths}")
    fresh = corral.evaluate(Path(folder, "run"), 20, snapshot="last")
    print(f"The final policy's return is {fresh.mean_return:,.0f}")
    failures = [f"The {name} has grown." for name, own in usages.items() if leaks(name, own)]
    if fresh.mean_return < LEAST_RETURN:
        failures.append(f"The return is under {LEAST_RETURN:,}.")
    sys.exit(" ".join(failures) or None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(scratch, 60 * arguments.minutes, random.Random(arguments.seed))
