"""PBT against the same population and budget without selection. It needs about 45 minutes on two cores.

    python benchmarks/pbt.py [ENV ...] [--out DIR]

Both arms start from the same weights and the same spread over PPO's default search space. Each arm's best
member, by training return, is then scored on fresh episodes. Run the command again to resume it.
"""

import argparse
import statistics
from pathlib import Path

from rounds import print_table
from studies import finished, fresh_return

import corral

STEPS = {"Pendulum-v1": 200_000, "Hopper-v5": 200_000, "HalfCheetah-v5": 200_000}
MEMBERS, SEEDS = 8, range(5)


def compare(env: str, out: Path) -> list[str]:
    shared = {"env": env, "population": MEMBERS, "steps": STEPS[env]}
    arms = {"pbt": {"pbt": True}, "random": {"search": corral.Config(pbt=True, **shared).search_space}}
    returns: dict[str, list[float]] = {arm: [] for arm in arms}
    for seed in SEEDS:
        for arm, own in arms.items():
            folder = finished(out / f"{env}-{arm}-{seed}", seed=seed, **shared, **own)
            returns[arm].append(fresh_return(folder))
    cells = [
        f"**{statistics.median(own):,.0f}** ({', '.join(f'{one:,.0f}' for one in own)})"
        for own in returns.values()
    ]
    wins = sum(ours > theirs for ours, theirs in zip(*returns.values(), strict=True))
    return [env, f"{STEPS[env]:,}", *cells, f"{wins} of {len(SEEDS)}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(STEPS))
    parser.add_argument("--out", type=Path, default=Path("runs/pbt-study"))
    arguments = parser.parse_args()
    if unknown := set(arguments.envs) - set(STEPS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(STEPS)}")
    rows = [compare(env, arguments.out) for env in arguments.envs]
    print_table(["Task", "Steps per member", "PBT", "No selection", "Seeds that PBT won"], rows)
