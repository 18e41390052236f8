"""Rows of metrics, as JSON lines and as TensorBoard events."""

import io
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from corral import storage

Row = Mapping[str, float]
"""Has `step` and `member`."""
_SPARE_LINES = 100
"""For notes that someone has added to the log."""


class MetricsLog:
    """Each member is a TensorBoard run of its own, so that their curves share a chart."""

    def __init__(self, folder: os.PathLike[str], start_step: int) -> None:
        self._start_step = start_step
        self._folder = folder
        self._event_name = f"events.out.tfevents.{time.time_ns() // 1000}.corral"
        self._latest: list[Row] = []

    def write(self, rows: Sequence[Row]) -> None:
        self._latest = [_finite(row) for row in rows]
        storage.append(Path(self._folder, "metrics.jsonl"), _as_lines(self._latest))
        for row in self._latest:
            self._write_event(row)

    def amend(self, additions: Sequence[Row]) -> None:
        """Add values to the latest rows."""
        file = Path(self._folder, "metrics.jsonl")
        written = len(_as_lines(self._latest))
        self._latest = [_finite({**row, **more}) for row, more in zip(self._latest, additions, strict=True)]
        with storage.writing(file), file.open("r+b") as stream:
            stream.seek(-written, os.SEEK_END)
            stream.write(_as_lines(self._latest))
            stream.truncate()
        for row in additions:
            self._write_event(_finite(row))

    def _write_event(self, row: Row) -> None:
        file = Path(self._folder, "tensorboard") / f"member-{row['member']}" / self._event_name
        events = [Event(wall_time=time.time(), step=int(row["step"]))]
        for key in row.keys() - {"step", "member"}:
            events[0].summary.value.add(tag=key, simple_value=row[key])
        if not file.exists():
            # The mark makes TensorBoard drop what an earlier attempt logged after this step.
            mark = Event(step=self._start_step + 1, session_log=SessionLog(status=SessionLog.START))
            events[:0] = [Event(wall_time=time.time(), file_version="brain.Event:2"), mark]
            with storage.writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
        stream = io.BytesIO()
        for event in events:
            RecordWriter(stream).write(event.SerializeToString())
        storage.append(file, stream.getvalue())


def last_rows(folder: os.PathLike[str], members: int) -> dict[str, np.ndarray]:
    """By name, [members] the values that were logged last. NaN where a member has none."""
    rows = [
        row
        for row in storage.read_lines(Path(folder, "metrics.jsonl"), last=members + _SPARE_LINES)
        if storage.is_number(row.get("step"))
        and type(row.get("member")) is int
        and 0 <= row["member"] < members
    ]
    columns: dict[str, np.ndarray] = {}
    latest = [row for row in rows if row["step"] == rows[-1]["step"]]
    for row in latest:
        for name in row.keys() - {"step", "member"}:
            if storage.is_number(row[name]):
                columns.setdefault(name, np.full(members, np.nan))[row["member"]] = row[name]
    return dict(sorted(columns.items()))


def _finite(row: Row) -> Row:
    return {key: value for key, value in row.items() if math.isfinite(value)}


def _as_lines(rows: Sequence[Row]) -> bytes:
    return "".join(storage.to_json(row) + "\n" for row in rows).encode()
