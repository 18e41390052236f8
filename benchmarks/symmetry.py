"""Default PPO on a walker, and the same with its left and right mirrored and a quarter fewer steps.

    python benchmarks/symmetry.py Walker2d-v5|Ant-v5 [--steps N] [--seeds N]

It takes about six minutes. Each seed's newest policy is scored on the same 20 episodes, by its most likely actions.
"""

import argparse
import tempfile
from typing import Any

import numpy as np
from rounds import print_table

import corral

EPISODES = 20
POINTS = (0.25, 0.5, 0.75)


def mirror_walker(observation: Any, action: Any) -> tuple[Any, Any]:
    """It shows the torso's height and tilt, six angles, the torso's three velocities, and the joints' six."""
    for joints in (observation[:, 2:8], observation[:, 11:], action):
        joints[:] = joints.roll(3, dims=1)
    return observation, action


def mirror_ant(observation: Any, action: Any) -> tuple[Any, Any]:
    """It shows the torso's height and quaternion, eight angles, the torso's six velocities, and the joints' eight."""
    observation[:, [2, 4, 14, 16, 18]] *= -1
    angles, velocities = observation[:, 5:13], observation[:, 19:]
    for joints, legs in ((angles, [3, 2, 1, 0]), (velocities, [3, 2, 1, 0]), (action, [1, 0, 3, 2])):
        joints[:] = joints.unflatten(1, (4, 2))[:, legs].flatten(1)
        joints[:, ::2] *= -1  # The hips.
    return observation, action


TASKS = {
    "Walker2d-v5": (mirror_walker, {}, 1_000_000),
    "Ant-v5": (mirror_ant, {"include_cfrc_ext_in_observation": False}, 500_000),
}
"""Each one's mirror, env_kwargs and steps."""


def row_of(marks: list[int], seeds: int, **settings: Any) -> list[str]:
    """The median training return at each of the `marks`, and then the final scores."""
    with tempfile.TemporaryDirectory() as folder:
        config = corral.Config(population=seeds, out=folder, **settings)
        with corral.Training(config) as training:
            curve = [(run.step, np.median(run.metrics["return_mean"])) for run in training]
        results = [
            corral.evaluate(folder, episodes=EPISODES, member=seed, snapshot="last") for seed in range(seeds)
        ]
    scores = [result.mean_return for result in results]
    on_the_way = np.interp(marks, *zip(*curve, strict=True))
    each = ", ".join(f"{score:,.0f}" for score in scores)
    return [*(f"{one:,.0f}" for one in on_the_way), f"{config.steps:,}", f"{np.median(scores):,.0f} ({each})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", choices=TASKS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    chosen = parser.parse_args()
    mirror, env_kwargs, usual_steps = TASKS[chosen.env]
    whole = chosen.steps or usual_steps
    marks = [int(share * whole) for share in POINTS]
    rows = []
    for name, symmetry, steps in (("PPO", None, whole), ("With symmetry", mirror, marks[-1])):
        settings = {"env": chosen.env, "env_kwargs": env_kwargs, "symmetry": symmetry, "steps": steps}
        rows.append([name, *row_of(marks, chosen.seeds, **settings)])
        print(*rows[-1], sep="  ", flush=True)
    print_table([f"{chosen.env}, medians", *(f"At {mark:,}" for mark in marks), "Steps", "Final score"], rows)


if __name__ == "__main__":
    main()
