"""Sets aside what a run wrote after the snapshot from which it goes on. None of it is erased."""

import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from corral import storage
from corral.runs.folder import RunFolder
from corral.runs.store import step_in_name

_LEFT_BY_A_KILL = re.compile(r"\.(step|best)-\d+(\.replaced)?\.partial")


def rewind(run: RunFolder, step: int, logged_step: int, by_kind: Mapping[str, float]) -> None:
    """Move to `snapshots/abandoned-*` all that is from after `step`, and any damaged snapshot at it.

    Rows of metrics and videos stay only up to `logged_step`, and some kinds of event up to a step of their own.
    """
    store, top = run.snapshots, Path(run)
    aside = store.folder / f"abandoned-{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6:06d}"
    with storage.writing(aside):
        for path in store.oldest_first():
            if step_in_name(path) > step or (step_in_name(path) == step and not store.is_sound(path)):
                _move(path, aside)
        for video in top.glob("videos/step-*.mp4"):
            if (found := re.fullmatch(r"step-(\d+)", video.stem)) and int(found[1]) > logged_step:
                _move(video, aside / "videos")
        _split_log(top / "metrics.jsonl", aside, logged_step, {})
        _split_log(top / "events.jsonl", aside, step, {"video": logged_step, **by_kind})
    for entry in store.folder.iterdir():
        if _LEFT_BY_A_KILL.fullmatch(entry.name):
            shutil.rmtree(entry, ignore_errors=True)


def _move(path: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.move(path, folder / path.name)


def _split_log(file: Path, aside: Path, step: int, by_kind: Mapping[str, float]) -> None:
    """The later lines are in their new place before they leave the old one."""
    if not os.path.lexists(file):
        return
    staying: list[bytes] = []
    leaving: list[bytes] = []
    for line in file.read_bytes().splitlines():
        (leaving if _is_later(line, step, by_kind) else staying).append(line + b"\n")
    if leaving:
        aside.mkdir(exist_ok=True)
        storage.write_atomically(aside / file.name, b"".join(leaving))
    storage.write_atomically(file, b"".join(staying))


def _is_later(line: bytes, step: int, by_kind: Mapping[str, float]) -> bool:
    """Whether a line is from after the step. So is a record that a kill cut short, but not a note of the user's."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith((b"{", b"\0"))
    is_timed = isinstance(record, dict) and storage.is_number(record.get("step"))
    return is_timed and record["step"] > by_kind.get(str(record.get("event")), step)
