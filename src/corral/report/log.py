"""Reads back what a run has logged."""

import collections

import numpy as np

from corral import storage
from corral.config.population import score_name
from corral.report.charts import Curve
from corral.runs.folder import RunFolder
from corral.runs.stored_settings import as_written

MOST_MEMBERS = 32
_EVENT_FIELDS: dict[str, dict[str, type]] = {
    "start": {"engine": str, "device": str, "workers": list},
    "resume": {"engine": str, "device": str, "workers": list},
    "incident": {"summary": str, "file": str},
    "copy": {"member": int, "donor": int, "donor_group": int, "donor_step": int},
    "skipped": {"reason": str},
}
"""What the report reads of each kind of event."""


def _is_event(record: dict) -> bool:
    """Whether a line is as Corral writes it. One that was added or changed by hand may not be."""
    kind = record.get("event")
    if not (isinstance(kind, str) and all(storage.is_number(record.get(key)) for key in ("step", "time"))):
        return False
    return all(isinstance(record.get(key), expected) for key, expected in _EVENT_FIELDS.get(kind, {}).items())


class Log:
    """What one run has logged so far."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        config = folder.trained_config()
        self.settings = as_written(config)
        self.events = list(filter(_is_event, storage.read_lines(folder.path / "events.jsonl")))
        points: dict[str, dict[int, list]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for row in storage.read_lines(folder.path / "metrics.jsonl"):
            numbers = {key: value for key, value in row.items() if storage.is_number(value)}
            if "step" in numbers and isinstance(numbers.get("member"), int):
                for key, value in numbers.items():
                    points[key][row["member"]] += (row["step"], float(value))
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
        self.merits = {member: config.rank_sign * score for member, score in self.finals.items()}
        """The same, with the sign under which higher is better."""
        ranked = sorted(self.curves.get("step", {}), key=lambda member: -self.merits.get(member, -np.inf))
        self.members = sorted(ranked[:MOST_MEMBERS])
        self.best = "none yet"
        if self.finals:
            named = "" if rank_by == "return" else f"{rank_by} "
            self.best = f"{named}{self.finals[ranked[0]]:,.2f} (member {ranked[0]})"
        times = [values[0] for _, values in self.curves.get("time", {}).values()]
        self.started = min([*times, *(event["time"] for event in self.events)], default=0)
        self.incidents = [event for event in self.events if event["event"] == "incident"]
