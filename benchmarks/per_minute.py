"""Return per minute: every contender trains for the same time on the same cores, start-up included.

    python benchmarks/per_minute.py [CONTENDER ...] [--tasks ENV ...] [--seeds 0 1 2] [--minutes 5] [--rltools PYTHON]

Each run takes its minutes alone, so a contender needs 75 of them for the five tasks. Results are kept in --out, and the
same command goes on where it was left. timed_trainers.py has the contenders. The peers need `pip install sbx-rl`, and
RLtools a Python of its own, as in training.py, whose variables choose its BLAS.
`--tasks dm_control/walker-walk` takes a task of dm_control.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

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

Runs = dict[str, dict[str, list[dict[str, Any]]]]
"""By contender and task, each seed's result."""


def result_of(contender: str, task: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    file = arguments.out / f"{contender}-{task.replace('/', '-')}-{arguments.minutes:g}-{seed}.json"
    if not file.exists():
        python = arguments.rltools if contender.startswith("rltools") else sys.executable
        command = [python, timed_trainers.__file__, contender, task, seed, 60 * arguments.minutes, file]
        subprocess.run(list(map(str, command)), check=True)
    return json.loads(file.read_text())


def row_of(contender: str, by_task: dict[str, list[dict[str, Any]]]) -> list[str]:
    returns = {task: sorted(run["return"] for run in runs) for task, runs in by_task.items()}
    cells = [
        f"**{statistics.median(own):,.0f}** ({', '.join(f'{one:,.0f}' for one in own)}) "
        f"at {statistics.median(run['steps'] for run in by_task[task]) / 1000:,.0f}k"
        for task, own in returns.items()
    ]
    if returns.keys() != PUBLISHED_SAC.keys():
        return [contender, *cells, ""]
    score = statistics.mean(statistics.median(own) / PUBLISHED_SAC[task] for task, own in returns.items())
    return [contender, *cells, f"**{score:.2f}**"]


def draw(runs: Runs, tasks: list[str], file: Path) -> None:
    figure = Figure((2.6 * len(tasks) + 0.5, 3.1), layout="constrained")
    lines = {}
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        for colour, (contender, by_task) in enumerate(runs.items()):
            for run in by_task[task]:
                minutes = [seconds / 60 for seconds, _ in run["curve"]]
                returns = [one for _, one in run["curve"]]
                (lines[contender],) = axes.plot(minutes, returns, color=f"C{colour}", linewidth=1)
        if task in PUBLISHED_SAC:
            lines["published SAC, 1M steps"] = axes.axhline(PUBLISHED_SAC[task], color="grey", linestyle="--")
        axes.set_title(task, fontsize=10)
        axes.set_xlabel("minutes", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("training return", fontsize=10)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["corral-fast"])
    parser.add_argument("--tasks", nargs="+", default=list(PUBLISHED_SAC))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--rltools", metavar="PYTHON")
    parser.add_argument("--out", type=Path, default=Path("runs/per-minute"))
    arguments = parser.parse_args()
    if unknown := set(arguments.contenders) - set(timed_trainers.CONTENDERS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(timed_trainers.CONTENDERS)}")
    if not arguments.rltools and any(name.startswith("rltools") for name in arguments.contenders):
        parser.error("RLtools needs --rltools PYTHON")
    arguments.out.mkdir(parents=True, exist_ok=True)

    runs: Runs = {contender: {task: [] for task in arguments.tasks} for contender in arguments.contenders}
    for seed in arguments.seeds:  # Contenders take turns, since a machine's speed drifts.
        for task in arguments.tasks:
            for contender in arguments.contenders:
                runs[contender][task].append(result_of(contender, task, seed, arguments))
    draw(runs, arguments.tasks, arguments.out / "curves.png")
    print_table(["", *arguments.tasks, "Score"], [row_of(*entry) for entry in runs.items()])


if __name__ == "__main__":
    main()
