"""Env steps on a batched simulator: SAC's preset gets half as many as PPO, on as many envs.

    python benchmarks/many_envs.py ENV [--steps N] [--envs N] [--seed N] [--sac NAME=VALUE ...]

PPO has the task's own settings where it ships any. Each is then scored by its newest policy, on fresh episodes.
"""

import argparse
import ast
import tempfile
import time
from typing import Any

from rounds import print_table

import corral

EPISODES = 128
POINTS = 10


def trained(name: str, steps: int, chosen: argparse.Namespace, **settings: Any) -> list[str]:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        shared = {"env": chosen.env, "num_envs": chosen.envs, "seed": chosen.seed, "out": folder}
        with corral.Training(
            corral.Config(steps=steps, log_steps=steps // POINTS, **shared, **settings)
        ) as training:
            for run in training:
                print(
                    f"{name}: {run.returns[0]:.1f} at {run.step:,}, {time.monotonic() - started:.0f} s",
                    flush=True,
                )
        seconds = time.monotonic() - started
        score = corral.evaluate(folder, EPISODES, snapshot="last").mean_return
    print(f"{name} scores {score:.1f}", flush=True)
    return [name, f"{run.step:,}", f"{score:.1f}", f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("env")
    parser.add_argument("--steps", type=float, default=2e7, help="PPO's")
    parser.add_argument("--envs", type=int, default=2048)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sac", nargs="+", default=[], help="values in place of the preset's")
    parser.add_argument("--only", choices=("ppo", "fast"))
    chosen = parser.parse_args()
    own = {name: ast.literal_eval(value) for name, value in (one.split("=") for one in chosen.sac)}
    steps, rows = int(chosen.steps), []
    if chosen.only != "ppo":
        rows.append(trained("fast", steps // 2, chosen, algo="sac", preset="fast", sac=own))
    if chosen.only != "fast":
        rows.append(trained("PPO", steps, chosen))
    print_table([chosen.env, "Steps", "Return", "Training"], rows)


if __name__ == "__main__":
    main()
