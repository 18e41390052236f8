"""Reads back what a run has logged."""

import array
import collections
import itertools
import math
from pathlib import Path

import numpy as np

from corral import storage
from corral.config.population import score_name
from corral.reporting.charts import Curve
from corral.reporting.comparison import Entry
from corral.reporting.results import Outcome, count_keys, luck_key
from corral.runs.folder import RunFolder

MOST_MEMBERS = 32
_EVERY_EVALUATION_HAS = "eval_crashed"
_ROWS_AT_ONCE = 256
_LARGEST = 1e300
"""Larger values are drawn as this, so that sums of them stay finite."""
_EVENT_FIELDS: dict[str, dict[str, type]] = {
    "start": {"engine": str, "device": str, "workers": list},
    "resume": {"engine": str, "device": str, "workers": list},
    "incident": {"summary": str, "file": str},
    "copy": {"member": int, "donor": int, "donor_group": int, "donor_step": int},
    "skipped": {"reason": str},
    "chosen": {"member": int, "reason": str},
    "diverged": {"member": int},
    "video": {"member": int, "earned": float},
}
"""What the report reads of each kind of event."""


def _is_event(record: dict) -> bool:
    """Whether a line is as Corral writes it. One that was added or changed by hand may not be."""
    kind = record.get("event")
    if not (isinstance(kind, str) and all(storage.is_number(record.get(key)) for key in ("step", "time"))):
        return False
    return all(isinstance(record.get(key), expected) for key, expected in _EVENT_FIELDS.get(kind, {}).items())


def _diverged(events: list[dict]) -> dict[int, int]:
    members = {}
    for event in events:
        if event["event"] == "diverged":
            members[event["member"]] = event["step"]
        elif event["event"] == "copy":
            members.pop(event["member"], None)
    return members


class Log(Entry):
    """What one run has logged so far."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        super().__init__(folder, name)
        self.events = list(filter(_is_event, storage.read_lines(folder.path / "events.jsonl")))
        self.incidents = [event for event in self.events if event["event"] == "incident"]
        self.diverged = _diverged(self.events)
        """The members that have no finite weights now, each with the step since which."""
        self.curves = _read_curves(folder.path / "metrics.jsonl")
        """By key and member."""
        self.step = int(max((steps[-1] for steps, _ in self.curves.get("step", {}).values()), default=0))
        rank_by = self.config.rank_by
        usual = "rating" if self.config.self_play else "return_mean"
        self.ranked_by = usual if rank_by == "return" else score_name(rank_by)
        """The key of what the members are ranked by."""
        _, finals = self._latest(self.ranked_by)
        self.merits = {member: self.config.rank_sign * score for member, score in finals.items()}
        """Higher is better. A member that was just replaced, or has diverged, has none."""
        ranked = sorted(self.curves.get("step", {}), key=lambda member: -self.merits.get(member, -np.inf))
        if self.details.get("step") == self.step:  # The run's own choice also weighs failures.
            ranked.sort(key=lambda member: member != self.details.get("best_member"))
        self.chosen = ranked[0] if ranked else None
        self.members = sorted(
            sorted(ranked)[:MOST_MEMBERS] if self.members_are_seeds else ranked[:MOST_MEMBERS]
        )
        """Those whose curves are drawn."""
        self._clock = self._training_time()

    def outcome(self, key: str) -> Outcome:
        step, values = self._latest(key)
        members = self.curves["step"]
        counts = {member: {"diverged": int(member in self.diverged)} for member in members}
        for name, count_key in count_keys(key).items():
            for member, count in self._at(count_key, step).items():
                counts[member][name] = int(count)
        return Outcome(
            step=step,
            scores={member: values.get(member, math.nan) for member in members},
            chosen=self._chosen_at(step),
            merit=max(self.merits.values(), default=-math.inf),
            counts=counts,
            seed=self.config.seed,
            luck=float(self.luck(key, step)),
        )

    def should_have(self, key: str) -> bool:
        """Whether the run has logged a metric, or has scored episodes that could have given it."""
        if key.startswith("eval_"):
            return bool({key, _EVERY_EVALUATION_HAS} & self.curves.keys())
        return key in self.curves or (key.startswith("info/") and "return_mean" in self.curves)

    def curve_with_gaps(self, key: str, member: int) -> Curve:
        """A member's curve, with NaN at each evaluation that lacks the key, and from a divergence on."""
        nothing = (np.zeros(0), np.zeros(0))
        steps, values = self.curves.get(key, {}).get(member, nothing)
        evaluated, _ = self.curves.get(_EVERY_EVALUATION_HAS, {}).get(member, nothing)
        gaps = np.setdiff1d(evaluated if key.startswith("eval_") else [], steps)
        if member in self.diverged:
            gaps = np.append(gaps, self.diverged[member])
            is_earlier = steps < self.diverged[member]
            steps, values = steps[is_earlier], values[is_earlier]
        steps, values = np.append(steps, gaps), np.append(values, gaps * np.nan)
        order = np.argsort(steps, kind="stable")
        return steps[order], values[order]

    def luck(self, key: str, steps: np.ndarray | int) -> np.ndarray:
        """How far shared episodes may have moved a metric at these steps. Training shares none. NaN is unknown."""
        if not key.startswith("eval_"):
            return np.zeros(np.shape(steps))
        curves = self.curves.get(luck_key(key), {}).values()
        if not curves:
            return np.full(np.shape(steps), np.nan)
        return np.asarray(np.interp(steps, *max(curves, key=lambda curve: len(curve[0]))))

    def over_time(self, key: str) -> float:
        """The mean of a timing, in which each row counts for as long as it took."""
        steps, values = self.curves.get(key, {}).get(0, (np.zeros(0), np.zeros(0)))
        lengths_s = np.diff(self.seconds_at(steps), prepend=0)
        return float(values @ lengths_s / lengths_s.sum()) if lengths_s.any() else 0.0

    def seconds_at(self, steps: np.ndarray | float) -> np.ndarray:
        """How long the run had trained by these steps."""
        return np.asarray(np.interp(steps, *self._clock))

    def _latest(self, key: str) -> tuple[int, dict[int, float]]:
        """The last step that has the key, and each member's value there.

        For an evaluation it is the last one, even if all its episodes failed or lacked the key.
        """
        marks = [key, _EVERY_EVALUATION_HAS] if key.startswith("eval_") else [key]
        latest = max(
            (steps[-1] for mark in marks for steps, _ in self.curves.get(mark, {}).values()), default=0
        )
        found = self._at(key, latest)
        # Under PBT, what a member scored before it diverged may live on in its copies.
        since = self.diverged if self.config.pbt else dict.fromkeys(self.diverged, 0)
        return int(latest), {m: value for m, value in found.items() if latest < since.get(m, math.inf)}

    def _at(self, key: str, step: float) -> dict[int, float]:
        """The values of the members that logged the key at this step."""
        curves = self.curves.get(key, {})
        return {m: float(values[steps == step][-1]) for m, (steps, values) in curves.items() if step in steps}

    def _chosen_at(self, step: int) -> int | None:
        """Who had the chosen member's weights in the row of this step. None if that was in another group."""
        member = self.chosen
        copies = [event for event in self.events if event["event"] == "copy"]
        # The copies of one round come after its row, and all take the weights from before the round.
        before = self.step
        for copy in reversed(copies):
            if copy["member"] == member and step <= copy["step"] < before:
                member = copy["donor"] if copy["donor_group"] == self.config.seed else None
                before = copy["step"]
        return member

    def _training_time(self) -> Curve:
        """Seconds by step, without start-up and the pauses before each resume."""
        steps, times = next(iter(self.curves.get("time", {}).values()), (np.zeros(0), np.zeros(0)))
        before = np.append(times[:1], times[:-1])
        for event in self.events:
            row = np.searchsorted(steps, event["step"], side="right")
            if event["event"] in ("start", "resume") and row < len(steps):
                before[row] = event["time"]
        return np.append(0, steps), np.append(0, np.maximum(times - before, 0).cumsum())


def _read_curves(file: Path) -> dict[str, dict[int, Curve]]:
    columns = read_columns(file)
    if not {"member", "step"} <= columns.keys():
        return {}
    members, steps = columns["member"], columns["step"]
    order = np.lexsort((steps, members))
    order = order[(np.isfinite(members + steps) & (members == members.round()))[order]]
    members, steps = members[order], steps[order]
    curves = {}
    for key in list(columns):
        values = columns.pop(key)[order]
        known = ~np.isnan(values)
        owners, places, values = members[known], steps[known], values[known]
        starts = np.flatnonzero(np.diff(owners, prepend=np.nan) != 0).tolist()
        spans = itertools.pairwise([*starts, len(owners)])
        if own := {int(owners[start]): (places[start:end], values[start:end]) for start, end in spans}:
            curves[key] = own
    return curves


def read_columns(file: Path) -> dict[str, np.ndarray]:
    """By key, [rows] its values, with NaN where a row has none."""
    blocks = []
    count = 0
    for keys, alike in itertools.groupby(storage.read_lines(file), list):
        while rows := list(itertools.islice(alike, _ROWS_AT_ONCE)):
            values = _as_numbers(list(itertools.chain.from_iterable(map(dict.values, rows))))
            blocks.append((count, tuple(keys), values.reshape(len(rows), len(keys))))
            count += len(rows)
    columns: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(count, np.nan))
    by_keys = collections.defaultdict(list)
    for first, names, block in blocks:
        by_keys[names].append((np.arange(first, first + len(block)), block))
    for names, parts in by_keys.items():
        positions, table = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        for name, column in zip(names, table.T, strict=True):
            columns[name][positions] = column.clip(-_LARGEST, _LARGEST)
    return dict(columns)


def _as_numbers(values: list) -> np.ndarray:
    """NaN for what is none, which a line that someone added may have."""
    try:
        return np.frombuffer(array.array("d", values))
    except (TypeError, OverflowError):
        return np.array([value if storage.is_number(value) else np.nan for value in values], float)
