"""What SAC's preset reaches in a given time or number of steps, beside its peers. Every score is of the newest policy.

    python benchmarks/per_minute.py [PART ...] [--contenders NAME ...] [--tasks ENV ...] [--seeds N ...]

score    Five minutes on each of five MuJoCo tasks, start-up included, and half as long for the preset. (7 hours)
steady   Eight seeds on Hopper for 600,000 and 2,000,000 steps, and on InvertedDoublePendulum for 50,000. (80 minutes)
control  Ten minutes on each of three hard tasks of dm_control, and three on twelve others. (70 minutes)

It runs all three unless you name some. Each result is kept in --out as it comes, and the same command goes on where it
was left. timed_trainers.py has the contenders. SBX's CrossQ runs with four settings, of which the best on each task
counts. The peers need `pip install sbx-rl`, and RLtools a Python of its own, as `--rltools PYTHON`. dm_control needs
`pip install shimmy`.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import timed_trainers
from matplotlib.figure import Figure
from rounds import print_table

PUBLISHED_SAC = {
    "Hopper-v5": 2787,
    "Walker2d-v5": 4536,
    "HalfCheetah-v5": 11321,
    "Ant-v5": 5734,
    "Humanoid-v5": 4826,
}
"""Mean returns after a million steps, on the v4 envs. They are a scale, and no like-for-like comparison."""
SIMBA_HARD = {"acrobot-swingup": 343, "quadruped-run": 917, "humanoid-walk": 462}
SIMBA_OTHERS = {
    "ball_in_cup-catch": 981,
    "cartpole-swingup_sparse": 764,
    "cheetah-run": 890,
    "finger-spin": 884,
    "finger-turn_hard": 853,
    "fish-swim": 758,
    "hopper-hop": 256,
    "hopper-stand": 858,
    "pendulum-swingup": 752,
    "quadruped-walk": 955,
    "reacher-hard": 968,
    "walker-run": 800,
}
"""SimbaV2's mean returns after 500,000 steps, from results/baseline/simbaV2_utd2.csv in its repository."""
STEADY = [
    ("InvertedDoublePendulum-v5", 50_000, 9100),
    ("Hopper-v5", 600_000, 3000),
    ("Hopper-v5", 2_000_000, 3000),
]
"""A task, the steps, and the return that every seed should pass."""
PRESET = "corral-fast"


class Entry(NamedTuple):
    """A contender with a budget."""

    contender: str
    amount: float
    unit: str = "minutes"

    def __str__(self) -> str:
        return f"{self.contender}, {self.amount:,} {self.unit}"


Runs = dict[Entry, dict[str, list[dict[str, Any]]]]
"""By entry and task, each seed's result."""


def result_of(entry: Entry, task: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    file = (
        arguments.out / f"{entry.contender}-{task.replace('/', '-')}-{entry.amount}-{entry.unit}-{seed}.json"
    )
    if not file.exists():
        python = arguments.rltools if entry.contender.startswith("rltools") else sys.executable
        command = [
            python,
            timed_trainers.__file__,
            entry.contender,
            task,
            seed,
            entry.amount,
            entry.unit,
            file,
        ]
        subprocess.run(list(map(str, command)), check=True)
    result = json.loads(file.read_text())
    print(
        f"{entry}, {task}, seed {seed}: {result['return']:,.0f} after {result['steps']:,} steps", flush=True
    )
    return result


def wanted(task: str, arguments: argparse.Namespace) -> bool:
    return not arguments.tasks or task in arguments.tasks


def median(runs: list[dict[str, Any]]) -> float:
    return statistics.median(run["return"] for run in runs)


def row_of(name: str, by_task: dict[str, list[dict[str, Any]]]) -> list[str]:
    cells = [
        f"**{median(runs):,.0f}** ({', '.join(f'{one:,.0f}' for one in sorted(run['return'] for run in runs))}) "
        f"at {statistics.median(run['steps'] for run in runs) / 1000:,.0f}k"
        for runs in by_task.values()
    ]
    shares = [median(runs) / PUBLISHED_SAC[task] for task, runs in by_task.items()]
    return [name, *cells, f"**{statistics.mean(shares):.2f}**" if len(shares) == len(PUBLISHED_SAC) else ""]


def draw(runs: Runs, tasks: list[str], file: Path) -> None:
    figure = Figure((2.6 * len(tasks) + 0.5, 3.1), layout="constrained")
    lines = {}
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        for colour, (entry, by_task) in enumerate(runs.items()):
            for run in by_task[task]:
                minutes = [seconds / 60 for seconds, _ in run["curve"]]
                returns = [one for _, one in run["curve"]]
                (lines[str(entry)],) = axes.plot(minutes, returns, color=f"C{colour}", linewidth=1)
        if task in PUBLISHED_SAC:
            lines["published SAC, 1M steps"] = axes.axhline(PUBLISHED_SAC[task], color="grey", linestyle="--")
        axes.set_title(task, fontsize=10)
        axes.set_xlabel("minutes", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("training return", fontsize=10)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=90)


def score(arguments: argparse.Namespace) -> None:
    tasks = [task for task in PUBLISHED_SAC if wanted(task, arguments)]
    if not tasks:
        return
    halved = Entry(PRESET, 2.5)
    entries = [halved, *(Entry(name, 5) for name in (PRESET, *arguments.contenders))]
    runs: Runs = {entry: {task: [] for task in tasks} for entry in entries}
    for seed in arguments.seeds or range(3):  # Contenders take turns, since a machine's speed drifts.
        for task in tasks:
            for entry in runs:
                runs[entry][task].append(result_of(entry, task, seed, arguments))
    draw(runs, tasks, arguments.out / "curves.png")
    rows = [row_of(str(entry), by_task) for entry, by_task in runs.items()]
    if peers := [by_task for entry, by_task in runs.items() if not entry.contender.startswith("corral")]:
        best = {task: max((peer[task] for peer in peers), key=median) for task in tasks}
        rows.append(row_of("The best peer on each task", best))
        reached = [task for task in tasks if median(runs[halved][task]) >= median(best[task])]
        print(
            f"In half the time, the preset reaches the best peer's return on: {', '.join(reached) or 'none'}"
        )
    print_table(["", *tasks, "Score"], rows)


def steady(arguments: argparse.Namespace) -> None:
    rows = []
    for task, steps, bar in STEADY:
        if wanted(task, arguments):
            entry, seeds = Entry(PRESET, steps, "steps"), arguments.seeds or range(8)
            returns = sorted(result_of(entry, task, seed, arguments)["return"] for seed in seeds)
            passed = f"{sum(one > bar for one in returns)} of {len(returns)} over {bar:,}"
            rows.append([task, f"{steps:,}", passed, ", ".join(f"{one:,.0f}" for one in returns)])
    print_table(["Task", "Steps", "Seeds", "Returns"], rows)


def control_id(name: str) -> str:
    return f"dm_control/{name}-v0"


def control(arguments: argparse.Namespace) -> None:
    for minutes, published in ((10, SIMBA_HARD), (3, SIMBA_OTHERS)):
        entry, seeds = Entry(PRESET, minutes), arguments.seeds or [0]
        returns = {
            name: median([result_of(entry, control_id(name), seed, arguments) for seed in seeds])
            for name in published
            if wanted(control_id(name), arguments)
        }
        if shares := {name: one / published[name] for name, one in returns.items()}:
            rows = [[name, f"{returns[name]:.0f}", f"{share:.0%}"] for name, share in shares.items()]
            rows.append(["Mean", "", f"{statistics.mean(shares.values()):.0%}"])
            print_table([f"{minutes} minutes", "Return", "Of SimbaV2's"], rows)


def main() -> None:
    parts = {"score": score, "steady": steady, "control": control}
    names = list(timed_trainers.CONTENDERS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--contenders", nargs="*", choices=names, default=[one for one in names if "crossq" in one]
    )
    parser.add_argument("--tasks", nargs="+", help="only these, such as Ant-v5 or dm_control/fish-swim-v0")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--rltools", metavar="PYTHON")
    parser.add_argument("--out", type=Path, default=Path("runs/per-minute"))
    arguments = parser.parse_args()
    tasks = [*PUBLISHED_SAC, STEADY[0][0], *map(control_id, SIMBA_HARD | SIMBA_OTHERS)]
    for given, known in ((arguments.parts, parts), (arguments.tasks or (), tasks)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    if not arguments.rltools and any(name.startswith("rltools") for name in arguments.contenders):
        parser.error("RLtools needs --rltools PYTHON")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
