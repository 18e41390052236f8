"""Replay on disk: immutable chunks in `snapshots/replay`, which a run's snapshots share.

Nothing here holds more than one piece of a replay at a time.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import secrets
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from corral import storage
from corral.data.shared import Arrays
from corral.errors import ConfigError, SnapshotError
from corral.learning.replay import OFFSET, PIECE_BYTES, TABLE, Replay, Span
from corral.runs.snapshots import read_details, write_arrays

Entry = Mapping[str, Any]
"""How a snapshot names a chunk: by its `file` and its `crc32`."""

_FOLDER = "replay"
_WRITER_RECORD = "replay.json"
_NAME = re.compile(r"\d+(-[0-9a-f]+)+\.safetensors")
_MERGED_BYTES = 1 << 20
_MERGED_CHUNKS = 16
"""So many chunks that are smaller than that together are written again as one, to keep a snapshot's list short."""


def check_chunks(snapshots: os.PathLike[str], entries: Iterable[Entry]) -> None:
    """Raise a `SnapshotError` unless these chunks of a `snapshots` folder are all there, and undamaged."""
    for entry in entries:
        file = storage.real_path(Path(snapshots, _FOLDER)) / entry["file"]
        if not _NAME.fullmatch(entry["file"]):
            raise SnapshotError(f"A snapshot is damaged: {entry['file']!r} is not the name of a chunk.")
        checksum = 0
        try:
            with file.open("rb") as stream:
                while block := stream.read(PIECE_BYTES):
                    checksum = zlib.crc32(block, checksum)
        except OSError as error:
            raise SnapshotError(f"Cannot read {file}: {error.strerror}.") from None
        if checksum != entry["crc32"]:
            raise SnapshotError(f"{file} is damaged: its checksum is wrong.")


@dataclasses.dataclass(eq=False)
class Mark:
    """Where replay stood at one step. It lasts for as long as someone holds it."""

    step: int
    written: np.ndarray
    entries: list[Entry] | None = None
    """The chunks that hold it as it was then, once they are written."""


class _Chunk(NamedTuple):
    entry: Entry
    last: np.ndarray
    """[P, N] the end of its span."""


class Chunks:
    """Writes what is new in a replay, and deletes the chunks that nothing needs any more.

    Without a replay it writes and deletes nothing.
    """

    def __init__(
        self, snapshots: os.PathLike[str], replay: Replay | None, entries: Iterable[Entry] = ()
    ) -> None:
        """Fills the replay from `entries`, which must have passed `check_chunks`."""
        self._replay = replay
        self._files = _Files(snapshots)
        self._chunks: collections.deque[_Chunk] = collections.deque()
        """Those that hold the replay up to `_saved`, oldest first."""
        self._marks: weakref.WeakSet[Mark] = weakref.WeakSet()
        if replay:
            for entry in entries:
                for piece in _read_pieces(self._files.folder / entry["file"], replay):
                    replay.load(piece)
                self._chunks.append(_Chunk(entry, replay.written.copy()))
        self._saved = self._written()
        if not all(self._files.owns(chunk.entry["file"]) for chunk in self._chunks):
            # The run that wrote them may delete them, so this one writes its own.
            self._chunks.clear()
            self._saved[:] = 0
        self._small_since = self._saved
        self._small_count = 0
        """How many of the newest chunks, written since `_small_since`, may be merged."""

    def mark(self, step: int) -> Mark:
        """Note where replay stands, to `write` it later. Until then, call `protect_marks` before each fragment."""
        mark = Mark(step, self._written())
        self._marks.add(mark)
        return mark

    def protect_marks(self) -> None:
        """Write each mark that needs slots which the next fragment may overwrite."""
        if replay := self._replay:
            for mark in self._unwritten_marks():
                if replay.is_intact(replay.span(self._saved, mark.written), after_fragments=1):
                    return  # So are all later ones.
                self.write(mark.step, until=mark)

    def write(self, step: int, until: Mark | None = None) -> list[Entry]:
        """Write what is new, up to now or to a mark. Returns the chunks that a snapshot must name."""
        for mark in self._unwritten_marks():
            if until is None or mark.step <= until.step:
                mark.entries = self._write_up_to(mark.written, mark.step)
        if until and until.entries is not None:
            return until.entries
        return self._write_up_to(self._written(), step)

    def added(self, snapshot: Path, entries: Iterable[Entry]) -> None:
        """A snapshot with these chunks was written, perhaps over another. Set any aside before the first call."""
        if self._replay:
            self._files.hold(snapshot.name, entries)

    def removed(self, snapshot: Path) -> None:
        """A snapshot was deleted."""
        self.added(snapshot, ())

    def drop_unused(self) -> None:
        """Delete this run's chunks that no snapshot names, and that neither the next one nor a mark will."""
        if self._replay:
            marked = [entry for mark in self._marks for entry in mark.entries or ()]
            self._files.drop_unused(spared=[*(chunk.entry for chunk in self._chunks), *marked])

    def _unwritten_marks(self) -> list[Mark]:
        """Oldest first, which is the order in which they must be written."""
        return sorted((mark for mark in self._marks if mark.entries is None), key=lambda mark: mark.step)

    def _written(self) -> np.ndarray:
        return self._replay.written.copy() if self._replay else np.zeros(0, np.int64)

    def _write_up_to(self, written: np.ndarray, step: int) -> list[Entry]:
        replay = self._replay
        if replay and not np.array_equal(written, self._saved):
            self._write_span(replay, written, step)
            while (self._chunks[0].last <= written - replay.slots).all():
                self._chunks.popleft()
        return [chunk.entry for chunk in self._chunks]

    def _write_span(self, replay: Replay, written: np.ndarray, step: int) -> None:
        joined = Span(self._small_since, written)
        is_small = joined.size * replay.slot_bytes < _MERGED_BYTES and replay.is_intact(joined)
        merged = self._small_count if is_small and self._small_count >= _MERGED_CHUNKS else 0
        span = joined if merged else replay.span(self._saved, written)
        new = [_Chunk(self._files.write(step, piece), written) for piece in replay.pieces(span)]
        for _ in range(merged):
            self._chunks.pop()
        self._chunks.extend(new)
        self._saved = written
        if is_small:
            self._small_count += len(new) - merged
        else:
            self._small_since = written
            self._small_count = 0


class _Files:
    """The chunks' folder. It may be a link, and hold files of the user's, of other runs and of this run's copies.

    So a file is deleted only if its name has this run's tag, or if a snapshot named it and the folder is no link.
    """

    def __init__(self, snapshots: os.PathLike[str]) -> None:
        self._snapshots = snapshots
        self._users: collections.Counter[str] = collections.Counter()
        """By chunk, how many snapshots name it."""
        self._unused: set[str] = set()

    @property
    def folder(self) -> Path:
        return Path(self._snapshots, _FOLDER)

    def write(self, step: int, arrays: Arrays) -> Entry:
        with storage.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        # A run that was rewound passes the same steps again, so a step alone is no unique name.
        name = f"{step}-{self._tag}-{secrets.token_hex(6)}.safetensors"
        self._unused.add(name)
        return {"file": name, "crc32": write_arrays(self.folder / name, arrays)}

    def hold(self, snapshot: str, entries: Iterable[Entry]) -> None:
        """From now on, this snapshot names just these chunks."""
        before = self._named.pop(snapshot, [])
        if names := [entry["file"] for entry in entries]:
            self._named[snapshot] = names
        self._users.update(names)
        self._users.subtract(before)
        self._unused.difference_update(names)
        for name in {name for name in before if not self._users[name]}:
            del self._users[name]
            self._unused.add(name)

    def drop_unused(self, spared: Iterable[Entry]) -> None:
        if not self._named:  # No snapshot names a chunk yet, and all that was written is still wanted.
            return
        doomed = self._unused - {entry["file"] for entry in spared}
        self._unused -= doomed
        if doomed:
            self._add_unknown_snapshots(self._named)
        for name in doomed:
            if not self._users[name] and self.owns(name):
                with storage.writing(self.folder / name):
                    (self.folder / name).unlink(missing_ok=True)

    def owns(self, name: str) -> bool:
        """Whether a chunk that a snapshot names is this run's to delete."""
        if self._has_tag(name):
            return True
        is_shared = self.folder.is_symlink() or self.folder.is_mount()
        return not is_shared and bool(_NAME.fullmatch(name))

    def _has_tag(self, name: str) -> bool:
        """Whether this run gave the name to a chunk, or to one whose writing a kill cut short."""
        chunk = rf"\d+-{self._tag}-[0-9a-f]+\.safetensors"
        return bool(re.fullmatch(rf"{chunk}|\.{chunk}\.\d+\.partial", name))

    @functools.cached_property
    def _named(self) -> dict[str, list[str]]:
        """By snapshot, its chunks. The first look also finds what a kill left."""
        named: dict[str, list[str]] = {}
        if self._add_unknown_snapshots(named) and storage.is_folder(self.folder):
            self._unused.update(file.name for file in self.folder.iterdir() if self._has_tag(file.name))
        return named

    def _add_unknown_snapshots(self, named: dict[str, list[str]]) -> bool:
        """At any depth, as those that were set aside or that the user copied. Returns whether all could be read.

        A link may be a snapshot, but is not searched.
        """
        knows_all = True
        for parent, folders, _ in os.walk(self._snapshots):
            prefix = f"{os.path.relpath(parent, self._snapshots)}/".removeprefix("./")
            folders[:] = [one for one in folders if prefix + one not in named and prefix + one != _FOLDER]
            for folder in (one for one in folders if storage.is_file(Path(parent, one, "snapshot.json"))):
                try:
                    chunks = read_details(Path(parent, folder)).get("chunks", ())
                except SnapshotError:
                    knows_all = False
                    continue
                named[prefix + folder] = [entry["file"] for entry in chunks]
                self._users.update(named[prefix + folder])
        return knows_all

    @functools.cached_property
    def _tag(self) -> str:
        """Random, and in the name of each chunk that this run writes. A move keeps it, and a copy draws its own."""
        file = Path(self._snapshots, _WRITER_RECORD)
        inode = file.parent.stat().st_ino
        with contextlib.suppress(SnapshotError):
            record = storage.read_record(file)
            if record.get("inode") == inode and re.fullmatch("[0-9a-f]{16}", str(record.get("tag"))):
                return str(record["tag"])
        tag = secrets.token_hex(8)
        storage.write_record(file, {"tag": tag, "inode": inode})
        return tag


def _read_pieces(file: Path, replay: Replay) -> Iterator[Arrays]:
    """A chunk of any size in pieces for `Replay.load`."""
    with safetensors.safe_open(file, "numpy") as stored:
        names = stored.keys()
        shapes = {name: tuple(stored.get_slice(name).get_shape()) for name in names if name.startswith(TABLE)}
        span = {name: stored.get_tensor(name) for name in Span._fields}
        offset = stored.get_tensor(OFFSET) if OFFSET in names else np.zeros(1, np.int64)
    rows = shapes[f"{TABLE}outcomes"][0]
    expected = {TABLE + name: (rows, *shape) for name, (shape, _) in replay.layout.items()}
    if shapes != expected or span["last"].shape != replay.written.shape:
        raise ConfigError(
            "The snapshot's replay does not fit the run's settings. Undo any edits to config.toml, or to the "
            "env's spaces."
        )
    for start in range(0, rows, replay.piece_slots):
        stop = min(start + replay.piece_slots, rows)
        # The file is mapped, and what was read of it counts as memory until it is closed.
        with safetensors.safe_open(file, "numpy") as stored:
            tables = {
                name: stored.get_slice(name)[start:stop]
                if all(shape)
                else stored.get_tensor(name)[start:stop]
                for name, shape in shapes.items()
            }
        yield span | tables | {OFFSET: offset + start}
