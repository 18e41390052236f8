"""Eight members that share replay for a quarter of the env steps, beside eight separate ones.

    python benchmarks/shared_replay.py [TASK ...] [--seeds 0 1 2]

Each population's best member is chosen on 5 episodes, and then scored on 20 others.
"""

import argparse
import tempfile
from pathlib import Path

import corral

MEMBERS = 8
SMALL = {"hidden": (64, 64), "batch": 128}
TASKS = {"HalfCheetah-v5": ("sac", 40_000), "Hopper-v5": ("sac", 40_000), "Acrobot-v1": ("dqn", 40_000)}


def best_return(env: str, seed: int, shares: bool) -> float:
    algo, steps = TASKS[env]
    with tempfile.TemporaryDirectory() as folder:
        config = corral.Config(
            env=env,
            algo=algo,
            population=MEMBERS,
            share_replay=shares,
            steps=steps // 4 if shares else steps,
            seed=seed,
            backend="inline",
            threads=1,
            out=Path(folder, "run"),
            **{algo: SMALL},
        )
        run = corral.train(config)

        def score(member: int, episodes: int, seed: int) -> float:
            return corral.evaluate(
                run.folder, episodes, member=member, snapshot="last", seed=seed
            ).mean_return

        return score(max(range(MEMBERS), key=lambda member: score(member, 5, seed=1)), 20, seed=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    chosen = parser.parse_args()
    print("| Task | Seed | Separate | Shared, in a quarter of the steps |\n|---|--:|--:|--:|")
    for seed in chosen.seeds:
        for env in chosen.tasks:
            separate, shared = (best_return(env, seed, shares) for shares in (False, True))
            print(f"| {env} | {seed} | {separate:,.0f} | {shared:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
