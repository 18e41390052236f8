"""Start-up times, memory, and the cost of recovery.

    python benchmarks/footprint.py [--faults N]

Memory is the proportional set size of the whole process tree. Each measurement has a new process.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import psutil

import corral


def tree_megabytes(pid: int | None = None) -> float:
    root = psutil.Process(pid)
    return sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)]) / 1e6


def commands() -> None:
    for words in (["-c", "import corral"], ["-m", "corral", "--help"], ["-m", "corral", "train", "--help"]):
        started = time.perf_counter()
        subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL, check=True)
        print(f"python {' '.join(words)}: {time.perf_counter() - started:.2f} s")


def training() -> None:
    command = [sys.executable, "-m", "corral", "train", "HalfCheetah-v5", "--population", "8"]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        next(line for line in process.stdout if "steps/s" in line)
        print(f"8 PPO members: the first update is done after {time.perf_counter() - started:.1f} s", end="")
        time.sleep(5)
        print(f", and the run holds {tree_megabytes(process.pid):.0f} MB")
        process.terminate()
        process.communicate()


def cheetahs(count: int) -> None:
    started = time.perf_counter()
    with corral.make_vec("HalfCheetah-v5", count) as envs:
        envs.reset(seed=0)
        print(f"{count} HalfCheetahs: ready after {time.perf_counter() - started:.1f} s", end="")
        for _ in range(100):
            envs.step(envs.action_space.sample())
        print(f", and hold {tree_megabytes():.0f} MB")


def recovery(faults: int) -> None:
    warnings.simplefilter("ignore", corral.CorralWarning)
    me, delays_s = psutil.Process(), []
    with corral.make_vec("CartPole-v1", 2, workers=1, max_restarts=faults, autoreset_mode="SameStep") as envs:
        envs.reset()
        for fault in range(1, faults + 1):
            started = time.perf_counter()
            os.kill(max(me.children(), key=lambda child: child.memory_info().rss).pid, 9)
            assert envs.step([0, 0])[4]["restarted"].all()
            envs.step([0, 0])
            delays_s.append(time.perf_counter() - started)
            if fault in (faults // 5, faults):
                gc.collect()
                print(
                    f"After {fault} faults: {me.memory_info().rss / 1e6:.1f} MB, {me.num_fds()} descriptors"
                )
    print(f"A killed worker steps again after {statistics.median(delays_s):.2f} s (median)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    faults = parser.parse_args().faults
    for call in (
        "commands()",
        "training()",
        "cheetahs(64)",
        "cheetahs(640)",
        *[f"recovery({faults})"] * (faults > 0),
    ):
        source = f"import runpy; globals().update(runpy.run_path({__file__!r})); {call}"
        subprocess.run([sys.executable, "-c", source], check=True)
