"""The report's section on self-play: who beats whom."""

from collections.abc import Iterable, Mapping
from typing import Any

from corral.reporting.log import Log
from corral.reporting.markup import text
from corral.reporting.page import table

_FEWEST_GAMES = 3


def section(log: Log) -> Iterable[str]:
    """Nothing for a run without self-play."""
    if not log.config.self_play:
        return
    yield f"<h2>Who beats whom in {text(log.name)}</h2>"
    if league := log.details.get("league"):
        yield (
            "<p>Each member's share of the points against each opponent, in its recent games "
            f"up to step {log.details['step']:,}. A blank stands for fewer than {_FEWEST_GAMES} games. "
            "The untrained policy has a rating of 0, and a lead of 400 means ten times the points.</p>"
        )
        header = ["Opponent", "Rating", *(f"Member {member}" for member in log.members)]
        yield table(header, (_row(league, column, log.members) for column in range(len(league["players"]))))


def _row(league: Mapping[str, Any], column: int, members: list[int]) -> list[str]:
    player = league["players"][column]
    age = "" if player["step"] is None else f" at step {player['step']:,}"
    results = [(league["points"][member][column], league["games"][member][column]) for member in members]
    shares = [f"{points / games:.0%}" if games >= _FEWEST_GAMES else "" for points, games in results]
    return [f"Member {player['member']}{age}", f"{player['rating']:,.0f}", *shares]
