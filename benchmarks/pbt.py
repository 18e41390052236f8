"""PBT against the same population and budget without selection, on five tasks.

    python benchmarks/pbt.py [TASK ...] [--arms ARM ...] [--seeds N] [--tuning] [--out DIR]

All arms start from the same weights. Each arm's best member, by training return, is then scored on fresh
episodes. Defaults are chosen with --tuning, whose seeds are never published.

A cell is one task, arm and seed. It runs on one core, and its result is kept in DIR, so run the command again to
resume it, or once for each core with other tasks. The simulators are EnvPool's, which are quicker.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from rounds import print_table
from studies import finished, fresh_return

import corral

STEPS = {
    "Pendulum-v1": 100_000,
    "LunarLander-v3": 100_000,
    "Reacher-v5": 100_000,
    "Hopper-v5": 200_000,
    "HalfCheetah-v5": 200_000,
}
MEMBERS = 8
FIRST_TUNING_SEED = 100
CLEAR_STANDARD_ERRORS = 2


class Arm(NamedTuple):
    rounds: int | None
    """At most this many are held. 0 is no selection, and None is the default interval."""
    searches_gamma: bool | None
    """None is as the default search has it."""


ARMS = {
    "pbt": Arm(rounds=None, searches_gamma=None),
    "no-selection": Arm(rounds=0, searches_gamma=None),
    "often": Arm(rounds=20, searches_gamma=True),
    "seldom": Arm(rounds=5, searches_gamma=True),
    "often-fixed-gamma": Arm(rounds=20, searches_gamma=False),
    "seldom-fixed-gamma": Arm(rounds=5, searches_gamma=False),
    "no-selection-fixed-gamma": Arm(rounds=0, searches_gamma=False),
}
BASELINE = "no-selection"
GAMMAS = {"low": 0.95, "high": 0.999, "scale": "one-minus-log"}


def settings_of(task: str, arm: Arm) -> dict[str, Any]:
    settings = {"env": f"envpool/{task}", "population": MEMBERS, "steps": STEPS[task]}
    search = dict(corral.Config(pbt=True, **settings).search_space)
    if arm.searches_gamma is not None:
        search.pop("gamma", None)
        search |= {"gamma": GAMMAS} if arm.searches_gamma else {}
    selection = {"pbt": arm.rounds != 0, "pbt_steps": STEPS[task] // arm.rounds if arm.rounds else None}
    one_core = {"backend": "inline", "threads": 1, "env_kwargs": {"num_threads": 1}}
    return settings | selection | one_core | {"search": search}


def cell(task: str, arm: str, seed: int, out: Path) -> float:
    """The return of one run's best member."""
    name = f"{task}-{arm}-{seed}"
    result = out / f"{name}.json"
    if not result.exists():
        folder = finished(out / name, seed=seed, **settings_of(task, ARMS[arm]))
        partial = result.with_suffix(".partial")
        partial.write_text(json.dumps(fresh_return(folder)))
        partial.replace(result)
    return json.loads(result.read_text())


def verdict(returns: list[float], baseline: list[float]) -> str:
    """A win is a higher median. A result is clear if the mean difference by seed is beyond its noise."""
    differences = [ours - theirs for ours, theirs in zip(returns, baseline, strict=True)]
    wins = statistics.median(returns) > statistics.median(baseline)
    words = "wins" if wins else "loses"
    if len(differences) > 1:
        noise = CLEAR_STANDARD_ERRORS * statistics.stdev(differences) / len(differences) ** 0.5
        mean = statistics.mean(differences)
        if abs(mean) > noise:
            words = "wins clearly" if mean > 0 else "loses clearly"
    return f"{words}, {sum(one > 0 for one in differences)} of {len(differences)} seeds"


def compare(task: str, arms: list[str], seeds: range, out: Path) -> list[list[str]]:
    returns: dict[str, list[float]] = {arm: [] for arm in arms}
    for seed in seeds:
        for arm in arms:
            returns[arm].append(cell(task, arm, seed, out))
    rows = []
    for arm, own in returns.items():
        each = ", ".join(f"{one:,.4g}" for one in own)
        outcome = verdict(own, returns[BASELINE]) if BASELINE in returns and arm != BASELINE else ""
        rows.append([task, arm, f"**{statistics.median(own):,.4g}** ({each})", outcome])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", default=list(STEPS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["pbt", BASELINE])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/pbt-study"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(STEPS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(STEPS)}")
    first_seed = FIRST_TUNING_SEED if arguments.tuning else 0
    if not 0 < arguments.seeds <= FIRST_TUNING_SEED:
        parser.error(f"--seeds must be from 1 to {FIRST_TUNING_SEED}")
    seeds = range(first_seed, first_seed + arguments.seeds)
    rows = [row for task in arguments.tasks for row in compare(task, arguments.arms, seeds, arguments.out)]
    print_table(["Task", "Arm", "Median return (each seed)", f"Against {BASELINE}"], rows)


if __name__ == "__main__":
    main()
