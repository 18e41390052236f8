"""Default PPO on Walker2d, and the same with its legs mirrored and a quarter fewer steps.

    python benchmarks/symmetry.py [--steps N] [--seeds N]

It takes about six minutes. Each seed's newest policy is scored on the same 20 episodes, by its most likely actions.
"""

import argparse
import tempfile
from typing import Any

import numpy as np
from rounds import print_table

import corral

OTHER_LEG = [3, 4, 5, 0, 1, 2]
MIRRORED = [0, 1, *(2 + joint for joint in OTHER_LEG), 8, 9, 10, *(11 + joint for joint in OTHER_LEG)]
"""The torso's height and tilt, the joints' angles, the torso's three velocities, and the joints' velocities."""
EPISODES = 20
POINTS = (0.25, 0.5, 0.75)


def swap_legs(observation: Any, action: Any) -> tuple[Any, Any]:
    return observation[:, MIRRORED], action[:, OTHER_LEG]


def row_of(symmetry: Any, steps: int, marks: list[int], seeds: int) -> list[str]:
    """The median training return at each of the `marks`, and then the final scores."""
    with tempfile.TemporaryDirectory() as folder:
        config = corral.Config(
            env="Walker2d-v5", symmetry=symmetry, steps=steps, population=seeds, out=folder
        )
        with corral.Training(config) as training:
            curve = [(run.step, np.median(run.metrics["return_mean"])) for run in training]
        results = [
            corral.evaluate(folder, episodes=EPISODES, member=seed, snapshot="last") for seed in range(seeds)
        ]
    scores = [result.mean_return for result in results]
    on_the_way = np.interp(marks, *zip(*curve, strict=True))
    each = ", ".join(f"{score:,.0f}" for score in scores)
    return [*(f"{one:,.0f}" for one in on_the_way), f"{steps:,}", f"{np.median(scores):,.0f} ({each})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    chosen = parser.parse_args()
    marks = [int(share * chosen.steps) for share in POINTS]
    rows = []
    for name, symmetry, steps in (("PPO", None, chosen.steps), ("With symmetry", swap_legs, marks[-1])):
        rows.append([name, *row_of(symmetry, steps, marks, chosen.seeds)])
        print(*rows[-1], sep="  ", flush=True)
    print_table(["Walker2d-v5, medians", *(f"At {mark:,}" for mark in marks), "Steps", "Final score"], rows)


if __name__ == "__main__":
    main()
