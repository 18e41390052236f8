"""A GRU student on Walker2d with its velocities hidden, with default settings. Its teacher is PPO's, and sees them.

    python benchmarks/imitation.py race [--out DIR] [--seeds N]
    python benchmarks/imitation.py tuning [--out DIR] [--seeds N] [--episodes N]

`race` gives the student and PPO alone three minutes each, in turns, on a quiet machine. The clock stands still for
scoring, and a run ends once it earns 90% of the teacher. `tuning` trains a student for 200,000 steps, goes on with PPO
for 100,000, and scores it on the way. Both keep the teacher in DIR, and use it again.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from rounds import print_table
from studies import EPISODES, finished

import corral

ENV = "split_walker:make"
BLIND = {"env": ENV, "read_as": {"velocities": "privileged"}, "memory": "gru"}
SECONDS = 180
GOAL = 0.9
TUNING_STEPS = 100_000
TUNING_POINTS = 4


def timed(seed: int, goal: float, **settings: object) -> tuple[float, int, float]:
    """The seconds and steps that a run took, and its return then. It is scored whenever it looks near the goal."""
    started, next_score = time.perf_counter(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        with corral.Training(corral.Config(seed=seed, out=folder, **BLIND, **settings)) as training:
            for run in training:
                seconds = time.perf_counter() - started
                is_near = run.returns[0] > 0.75 * goal and seconds > next_score
                if seconds >= SECONDS or (is_near and training.evaluate(EPISODES).mean_return >= goal):
                    training.stop()
                elif is_near:
                    started, next_score = time.perf_counter() - seconds, seconds + 15
        # On other episodes than those that ended it.
        return seconds, run.step, corral.evaluate(folder, 2 * EPISODES, snapshot="last", seed=99).mean_return


def race(teacher: Path, best: float, chosen: argparse.Namespace) -> None:
    contenders = {"Student": {"algo": "imitate", "teacher": teacher}, "PPO alone": {}}
    results: dict[str, list[tuple[float, int, float]]] = {name: [] for name in contenders}
    for seed in range(chosen.seeds):
        for name, settings in contenders.items():
            results[name].append(timed(seed, GOAL * best, **settings))
            print(f"{name}, seed {seed}: {results[name][-1]}", flush=True)
    rows = []
    for name, own in results.items():
        seconds, steps, score = map(statistics.median, zip(*own, strict=True))
        rows.append([name, f"{seconds:.0f}", f"{steps:,.0f}", f"{score / best:.0%}"])
    print_table(["Medians", "Seconds", "Steps", "Of the teacher's return"], rows)


def tuning(teacher: Path, best: float, chosen: argparse.Namespace) -> None:
    rows = []
    for seed in range(chosen.seeds):
        student = finished(
            chosen.out / f"student-{seed}", algo="imitate", teacher=teacher, steps=200_000, seed=seed, **BLIND
        )
        with tempfile.TemporaryDirectory() as folder:
            config = corral.Config(env=ENV, init=student, seed=seed, out=folder, steps=TUNING_STEPS)
            with corral.Training(config) as training:
                scores = [training.evaluate(chosen.episodes).mean_return]
                for run in training:
                    if run.step >= len(scores) * TUNING_STEPS / TUNING_POINTS:
                        scores.append(training.evaluate(chosen.episodes).mean_return)
        print(f"Seed {seed}: {scores}", flush=True)
        rows.append([scores[0] / best, min(scores[1:]) / scores[0], scores[-1] / scores[0]])
    medians = [f"{statistics.median(column):.0%}" for column in zip(*rows, strict=True)]
    print_table(["Student, of its teacher", "Lowest, of the student", "Last, of the student"], [medians])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["race", "tuning"])
    parser.add_argument("--out", type=Path, default=Path("runs/imitation"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=EPISODES)
    chosen = parser.parse_args()
    teacher = finished(chosen.out / "teacher", env=ENV, steps=1_000_000, seed=100)
    best = corral.evaluate(teacher, 4 * EPISODES).mean_return
    print(f"The teacher earns {best:,.0f}.", flush=True)
    {"race": race, "tuning": tuning}[chosen.study](teacher, best, chosen)


if __name__ == "__main__":
    main()
