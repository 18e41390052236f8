"""Trains Hopper while its workers are killed, crashed and frozen at random, and checks that it still learns.

    python benchmarks/soak.py [--minutes 30] [--seed 0]

In the first third the whole command is killed too, and resumed. After that one process lives on, so that its
own memory can be compared. The workers' is left out, since at any moment one may be dead or half started.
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

import psutil

import corral
from corral.reporting.log import Log
from corral.runs.folder import RunFolder

FAULTS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGSTOP)
MEAN_GAP_S, LEAST_RETURN = 6.0, 2000
# A worker may be frozen while it starts, and the usual start time-out would then leave the run idle for minutes.
TIMEOUTS = "--step-timeout-s 3 --start-timeout-s 15"
TRAIN = f"train Hopper-v5 --steps 1e9 --workers 2 --max-restarts 10000 {TIMEOUTS} --out run"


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


def soak(folder: str, seconds: float, generator: random.Random) -> None:
    process, started, resumes, memory = start(TRAIN, folder), time.monotonic(), 0, []
    try:
        while (done := (time.monotonic() - started) / seconds) < 1:
            time.sleep(generator.expovariate(1 / MEAN_GAP_S))
            require_alive(process, folder)
            if done < 1 / 3 and generator.random() < 0.05:
                process.kill()
                process.wait()
                process, resumes = start("resume run", folder), resumes + 1
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # A worker is being replaced.
                if done > 1 / 3:
                    memory.append((process.memory_full_info().uss / 1e6, process.num_fds()))
                workers = [one for one in process.children() if "start.py" in " ".join(one.cmdline())]
                generator.choice(workers).send_signal(generator.choice(FAULTS))
    finally:
        process.terminate()
        process.wait()
    log = Log(RunFolder.open(Path(folder, "run")), "run")
    fresh = corral.evaluate(Path(folder, "run"), 20, snapshot="last")
    causes = collections.Counter(
        (re.findall("SIG[A-Z]+", one["summary"]) or ["hang"])[0] for one in log.incidents
    )
    print(
        f"{log.curves['step'][0][0][-1]:,.0f} steps, {resumes} resumes, {len(log.incidents)} incidents: {causes}"
    )
    for name, part in (("Early", memory[: len(memory) // 5]), ("Late", memory[-(len(memory) // 5) :])):
        megabytes, descriptors = map(statistics.median, zip(*part, strict=True))
        print(f"{name} in the last process: {megabytes:.0f} MB, {descriptors:.0f} descriptors")
    print(f"The final policy's return is {fresh.mean_return:,.0f}")
    if fresh.mean_return < LEAST_RETURN:
        sys.exit(f"That is under {LEAST_RETURN:,}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(scratch, 60 * arguments.minutes, random.Random(arguments.seed))
