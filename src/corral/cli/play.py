"""The flags of `corral eval --against`, and how it shows a match."""

import argparse
from typing import TYPE_CHECKING

from corral.terminal import printable

if TYPE_CHECKING:
    from corral.training.evaluation.matches import Match


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a game of several agents")
    group.add_argument(
        "--against",
        metavar="OPPONENT",
        help="Play 200 games, or --episodes, against random, a run's or a snapshot's folder, or module:function.",
    )
    group.add_argument(
        "--deterministic", action="store_true", help="In those games, take the most likely actions."
    )


def print_match(match: "Match", opponent: str) -> None:
    low, high = match.interval
    total = _results(match.wins, match.draws, match.losses)
    print(printable(f"Member {match.member} at step {match.step:,} against {opponent}: {total}."))
    print(f"  It got {match.score:.1%} of the points. The 95% interval is {low:.1%} to {high:.1%}.")
    for side, results in match.by_side.items():
        print(printable(f"  As {side}: {_results(*results)}"))
    if match.unfinished:
        print(f"{match.unfinished:,} games gave a NaN, crashed or never ended. They earn no points.")
    if match.reason:
        print(printable(match.reason))


def _results(wins: int, draws: int, losses: int) -> str:
    return f"{wins:,} won, {draws:,} drawn, {losses:,} lost"
