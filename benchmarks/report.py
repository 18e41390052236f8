"""Times `corral report` on a run of 200,000 rows of metrics, start-up included, and measures its peak memory.

python benchmarks/report.py [--rows N] [--members P ...]

The log is made from the rows of a short real run of PPO, with noise on every value.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import corral

_ROWS_BETWEEN_EVALUATIONS = 10


def long_run(folder: Path, members: int, rows: int) -> None:
    sizes = {"population": members, "num_envs": 1, "steps": 256, "eval_steps": 256, "eval_episodes": 1}
    corral.train(corral.Config(env="Pendulum-v1", backend="inline", threads=1, out=folder, **sizes))
    log = folder / "metrics.jsonl"
    model = json.loads(log.read_text().splitlines()[-1])
    noise = np.random.default_rng(0)
    with log.open("w") as stream:
        for index in range(rows):
            number, member = divmod(index, members)
            is_evaluated = number % _ROWS_BETWEEN_EVALUATIONS == 0
            factors = noise.uniform(0.9, 1.1, len(model)).tolist()
            row = {
                key: value * factor if isinstance(value, float) else value
                for (key, value), factor in zip(model.items(), factors, strict=True)
                if is_evaluated or not key.startswith("eval_")
            }
            row |= {"step": 2048 * (number + 1), "member": member, "time": model["time"] + number}
            print(json.dumps(row), file=stream)


def measure(folder: Path) -> str:
    started = time.perf_counter()
    command = subprocess.Popen([sys.executable, "-m", "corral", "report", folder], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(command.pid, 0)
    elapsed_s = time.perf_counter() - started
    if status:
        sys.exit("The report failed.")
    log_mb, page_mb = ((folder / name).stat().st_size / 1e6 for name in ("metrics.jsonl", "report.html"))
    return (
        f"{elapsed_s:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU) and {usage.ru_maxrss / 1e3:.0f} MB, "
        f"for a log of {log_mb:.0f} MB and a page of {page_mb:.1f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--members", type=int, nargs="+", default=[1, 8, 256])
    arguments = parser.parse_args()
    for members in arguments.members:
        with tempfile.TemporaryDirectory() as parent:
            long_run(Path(parent, "run"), members, arguments.rows)
            print(f"{members} members: {measure(Path(parent, 'run'))}", flush=True)
