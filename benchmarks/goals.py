"""SAC with hindsight on panda-gym's sparse tasks, with default settings.

    python benchmarks/goals.py [PandaReach-v3] [PandaPush-v3] [--out DIR]

On two cores PandaReach-v3 needs about five minutes. PandaPush-v3 needs over an hour, and runs only when named.
Members share nothing, so each is a seed. Run the command again to resume it.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rounds import print_table
from studies import EPISODES, finished

import corral


class Task(NamedTuple):
    steps: int
    seeds: int


TASKS = {"PandaReach-v3": Task(15_000, 3), "PandaPush-v3": Task(400_000, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["PandaReach-v3"])
    parser.add_argument("--out", type=Path, default=Path("runs/goals"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TASKS)}")
    rows = []
    for env in arguments.tasks:
        steps, seeds = TASKS[env]
        folder = finished(
            arguments.out / env, env=env, algo="sac", hindsight=True, steps=steps, population=seeds
        )
        rates = sorted(
            corral.evaluate(folder, EPISODES, member=member, snapshot="last").info["is_success"]
            for member in range(seeds)
        )
        rows.append(
            [env, f"{steps:,}", f"**{np.median(rates):.0%}** ({', '.join(f'{one:.0%}' for one in rates)})"]
        )
    print_table(["Task", "Steps", "Success"], rows)


if __name__ == "__main__":
    main()
