"""PPO with its defaults on MinAtar, beside the agents of the paper. Each seed needs about ten minutes of one core.

    python benchmarks/grids.py [GAME ...] [--seeds N] [--out DIR]

It needs `pip install minatar`. Run the command again to resume it. The v0 ids have all six actions, as the paper has.
"""

import argparse
from pathlib import Path

from rounds import print_table
from studies import finished

from corral.reporting.log import Log
from corral.runs.folder import RunFolder

PUBLISHED = {
    "Asterix": (7, 1, 17, 19),
    "Breakout": (9, 10, 10, 17),
    "Freeway": (48, 0, 50, 47),
    "Seaquest": (1, 1, 20, 16),
    "SpaceInvaders": (33, 50, 44, 185),
}
"""Training returns of DQN and AC(0.8) after one and five million steps, read off the curves in MinAtar's README."""


def training_return(game: str, seed: int, out: Path) -> float:
    settings = {"env": f"MinAtar/{game}-v0", "seed": seed, "backend": "inline", "threads": 1}
    log = Log(RunFolder.open(finished(out / f"{game}-{seed}", **settings)), game)
    (score,) = log.outcome("return_mean").scores.values()
    print(f"{game}, seed {seed}: {score:.1f}", flush=True)
    return float(score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(PUBLISHED))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/minatar"))
    arguments = parser.parse_args()
    if unknown := set(arguments.games) - set(PUBLISHED):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(PUBLISHED)}")
    rows = []
    for game in arguments.games:
        scores = [training_return(game, seed, arguments.out) for seed in range(arguments.seeds)]
        rows.append([game, ", ".join(f"{one:.0f}" for one in scores), *map(str, PUBLISHED[game])])
    print_table(["Game", "Corral's PPO, 1M", "DQN, 1M", "AC, 1M", "DQN, 5M", "AC, 5M"], rows)


if __name__ == "__main__":
    main()
