"""Reads back what a run has logged."""

import collections

import numpy as np

from corral import storage
from corral.config.population import score_name
from corral.runs.charts import Curve
from corral.runs.folder import RunFolder

MOST_MEMBERS = 32


class Log:
    """What one run has logged so far."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.settings = folder.settings()
        self.events = list(storage.read_lines(folder.path / "events.jsonl"))
        points: dict[str, dict[int, list]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for row in storage.read_lines(folder.path / "metrics.jsonl"):
            for key, value in row.items():
                points[key][row["member"]] += (row["step"], value)
        self.curves: dict[str, dict[int, Curve]] = {
            key: {member: (np.array(pairs[::2]), np.array(pairs[1::2])) for member, pairs in own.items()}
            for key, own in points.items()
        }
        rank_by = self.settings.get("rank_by", "return")
        scores = self.curves.get("return_mean" if rank_by == "return" else score_name(rank_by), {})
        latest = max((steps[-1] for steps, _ in scores.values()), default=0)
        self.finals = {
            member: values[-1] for member, (steps, values) in scores.items() if steps[-1] == latest
        }
        """What the members are ranked by. One that was just replaced, or has diverged, has none."""
        ranked = sorted(self.curves.get("step", {}), key=lambda member: -self.finals.get(member, -np.inf))
        self.members = sorted(ranked[:MOST_MEMBERS])
        self.best = "none yet"
        if self.finals:
            named = "" if rank_by == "return" else f"{rank_by} "
            self.best = f"{named}{self.finals[ranked[0]]:,.2f} (member {ranked[0]})"
        self.incidents = [event for event in self.events if event["event"] == "incident"]
