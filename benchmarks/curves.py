"""Learning curves with default settings, beside published returns. It needs about 45 minutes on two cores.

    python benchmarks/curves.py [ALGO:ENV ...] [--out DIR] [--picture FILE]

Members share nothing, so each is a seed. Run the command again to resume it.
sac:HalfCheetah-v5 needs about an hour more, and td3:Hopper-v5 several, so those, TD3's other and DQN's run only
when named. dqn:LunarLander-v3 needs `pip install box2d pygame-ce`, and dqn:MinAtar/Breakout-v1 `minatar`.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from rounds import print_table
from studies import finished, fresh_return

from corral.reporting.log import Log
from corral.runs.folder import RunFolder


@dataclass(frozen=True)
class Task:
    steps: int
    seeds: int
    clean_rl: float | None = None
    zoo: float | None = None
    tianshou: float | None = None
    long: bool = False

    @property
    def published(self) -> dict[str, float | None]:
        return {"CleanRL": self.clean_rl, "Zoo": self.zoo, "Tianshou": self.tianshou}


TASKS = {
    "ppo:CartPole-v1": Task(200_000, 5, 489, 500),
    "ppo:Acrobot-v1": Task(500_000, 5, -82, -74),
    "appo:CartPole-v1": Task(500_000, 5),
    "ppo:Hopper-v5": Task(1_000_000, 5, 2383, 2410, 2609),
    "ppo:Walker2d-v5": Task(1_000_000, 5, 2288, 3479, 3589),
    "ppo:HalfCheetah-v5": Task(1_000_000, 5, 1443, 5819, 5784),
    "ppo:Ant-v5": Task(1_000_000, 5, None, 1327, 3258),
    "sac:Pendulum-v1": Task(20_000, 3, None, -157),
    "sac:HalfCheetah-v5": Task(1_000_000, 1, 10310, 9536, long=True),
    "td3:Pendulum-v1": Task(20_000, 3, long=True),
    "td3:Hopper-v5": Task(500_000, 3, long=True),
    "dqn:CartPole-v1": Task(100_000, 3, None, 500, long=True),
    "dqn:Acrobot-v1": Task(100_000, 3, None, -77, long=True),
    "dqn:LunarLander-v3": Task(300_000, 3, None, 154, long=True),
    "dqn:MinAtar/Breakout-v1": Task(200_000, 3, long=True),
}


def draw(logs: dict[str, Log], file: Path) -> None:
    figure = Figure((12, 2.7 * -(-len(logs) // 4) + 0.4), layout="constrained")
    lines = {}
    for place, (name, log) in enumerate(logs.items(), 1):
        axes, (algo, env) = figure.add_subplot(-(-len(logs) // 4), 4, place), name.split(":")
        for steps, returns in log.curves["return_mean"].values():
            (lines["Corral, one seed"],) = axes.plot(steps, returns, color="C0", linewidth=1, alpha=0.7)
        for colour, (source, level) in enumerate(TASKS[name].published.items(), 1):
            if level is not None:
                lines[source] = axes.axhline(level, color=f"C{colour}", linestyle="--", linewidth=1)
        axes.set_title(f"{algo.upper()}, {env}", fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("training return", fontsize=10)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[name for name, task in TASKS.items() if not task.long])
    parser.add_argument("--out", type=Path, default=Path("runs/curves"))
    parser.add_argument("--picture", type=Path, default=Path("runs/curves.png"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TASKS)}")
    logs, rows = {}, []
    for name in arguments.tasks:
        task, (algo, env) = TASKS[name], name.split(":")
        settings = {"env": env, "algo": algo, "steps": task.steps, "population": task.seeds}
        folder = finished(arguments.out / f"{algo}-{env}", **settings)
        logs[name] = Log(RunFolder.open(folder), name)
        fresh = np.sort([fresh_return(folder, member) for member in range(task.seeds)])
        rows.append(
            [
                f"{algo.upper()}, {env}",
                f"{task.steps:,}",
                f"{statistics.median(logs[name].outcome('return_mean').scores.values()):,.0f}",
                f"**{np.median(fresh):,.0f}** ({', '.join(f'{one:,.0f}' for one in fresh)})",
                *("" if level is None else f"{level:,}" for level in task.published.values()),
            ]
        )
    draw(logs, arguments.picture)
    print_table(["Task", "Steps", "Training", "Evaluation", "CleanRL", "Zoo", "Tianshou"], rows)


if __name__ == "__main__":
    main()
