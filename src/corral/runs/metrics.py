"""Rows of metrics, as JSON lines and as TensorBoard events."""

import io
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from corral import storage

Row = Mapping[str, float]
"""Has `step` and `member`."""


class MetricsLog:
    """Each member is a TensorBoard run of its own, so that their curves share a chart."""

    def __init__(self, folder: os.PathLike[str], start_step: int) -> None:
        self._start_step = start_step
        self._folder, self._event_name = folder, f"events.out.tfevents.{time.time_ns() // 1000}.corral"

    def write(self, rows: Sequence[Row]) -> None:
        rows = [{key: value for key, value in row.items() if math.isfinite(value)} for row in rows]
        storage.append(
            Path(self._folder, "metrics.jsonl"), "".join(storage.to_json(row) + "\n" for row in rows).encode()
        )
        for row in rows:
            self._write_event(row)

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
