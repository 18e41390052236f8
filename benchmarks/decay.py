"""Whether PPO keeps on Hopper what it has learned. Each seed takes about 15 minutes of one core.

    python benchmarks/decay.py [--seeds 0 1 2] [--steps 1e7] [--workers 1] [--out DIR]

The newest policy plays 10 episodes at every twentieth of the run. Run the command again to resume it.
"""

import argparse
from pathlib import Path

from rounds import print_table
from studies import finished

from corral.reporting.log import Log
from corral.runs.folder import RunFolder

EVALUATIONS = 20


def row_of(seed: int, steps: int, workers: int, out: Path) -> list[str]:
    settings = {"env": "Hopper-v5", "seed": seed, "steps": steps, "workers": workers, "threads": 1}
    folder = finished(out / f"seed-{seed}", **settings, eval_steps=steps // EVALUATIONS, eval_episodes=10)
    at, returns = Log(RunFolder.open(folder), "run").curves["eval_return_mean"][0]
    peak = returns.argmax()
    cells = (returns[peak], at[peak], returns[peak:].min(), returns[-1])
    return [str(seed), *(f"{one:,.0f}" for one in cells), f"{returns[-1] / returns[peak]:.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=float, default=1e7)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/decay"))
    arguments = parser.parse_args()
    rows = [row_of(seed, int(arguments.steps), arguments.workers, arguments.out) for seed in arguments.seeds]
    print_table(["Seed", "Peak", "At step", "Lowest after it", "At the end", "Share of the peak"], rows)
