"""`corral eval --against`."""

import argparse
import dataclasses

from corral.cli import flags
from corral.terminal import printable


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


def run(folder: str, arguments: argparse.Namespace) -> None:
    from corral.storage import to_json
    from corral.training.matches import USUAL_GAMES, play

    match = play(
        folder,
        arguments.against,
        USUAL_GAMES if arguments.episodes is None else arguments.episodes,
        member=arguments.member,
        snapshot=arguments.snapshot,
        deterministic=arguments.deterministic,
        video=arguments.video,
        **flags.given_settings(arguments),
    )
    if arguments.json:
        print(to_json(dataclasses.asdict(match)))
        return
    low, high = match.interval
    total = _results(match.wins, match.draws, match.losses)
    print(printable(f"Member {match.member} at step {match.step:,} against {arguments.against}: {total}."))
    print(f"  It got {match.score:.1%} of the points. The 95% interval is {low:.1%} to {high:.1%}.")
    for side, results in match.by_side.items():
        print(printable(f"  As {side}: {_results(*results)}"))
    if match.unfinished:
        print(f"{match.unfinished:,} games gave a NaN or never ended, and count for nobody.")


def _results(wins: int, draws: int, losses: int) -> str:
    return f"{wins:,} won, {draws:,} drawn, {losses:,} lost"
