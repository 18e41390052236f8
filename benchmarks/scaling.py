"""What ten times the members, the envs or the length of a run costs, start-up excluded.

python benchmarks/scaling.py
"""

import tempfile
import time

from footprint import tree_megabytes
from rounds import Contender, compare, print_table
from training import corral_training

import corral

SMALL = {"env": "HalfCheetah-v5", "algo": "ppo", "population": 1, "num_envs": 16}


def run_length(steps: int = 2048 * 500) -> list[str]:
    marks = {}

    def mark(run: corral.Run) -> None:
        if run.step in (0, steps // 10, steps):
            marks[run.step] = time.perf_counter(), tree_megabytes()

    with tempfile.TemporaryDirectory() as folder:
        corral.train(corral.Config(env="CartPole-v1", steps=steps, out=folder), mark)
    (started, _), (early, before), (late, after) = marks.values()
    print(f"Memory after {steps // 10:,} steps: {before:.0f} MB; after {steps:,}: {after:.0f} MB")
    return ["Steps, on CartPole", f"{(late - started) / (early - started):.1f}x"]


if __name__ == "__main__":
    entries = {
        "small": [Contender(corral_training, SMALL)],
        "Members, 1 to 10": [Contender(corral_training, {**SMALL, "population": 10})],
        "Envs, 16 to 160": [Contender(corral_training, {**SMALL, "num_envs": 160})],
    }
    results = compare(entries, 5, 1.0)
    rows = [[name, f"{10 * results.ratio('small', name):.1f}x"] for name in list(entries)[1:]]
    print_table(["Ten times the", "Time"], [*rows, run_length()])
