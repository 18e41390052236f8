"""Keeps hold of a folder itself, whatever becomes of its name."""

import dataclasses
import fcntl
import os
import sys
import weakref
from pathlib import Path

from corral import storage


class Anchor:
    """A path that leads to the same folder after it was moved, and never to another that took its name."""

    def __init__(self, folder: Path) -> None:
        with storage.writing(folder):
            self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, self._descriptor)

    def __fspath__(self) -> str:
        if sys.platform == "linux":
            # The kernel follows this at each use, so even a move in mid-save is safe.
            return f"/proc/self/fd/{self._descriptor}"
        name = os.fsdecode(fcntl.fcntl(self._descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return name if self._is_at(name) else os.devnull  # Nothing can be written below that.

    @property
    def location(self) -> Path | None:
        """Where the folder is now. None if it was deleted."""
        name = storage.real_path(self)
        return name if self._is_at(name) else None

    def _is_at(self, name: str | Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), Path(name).stat())
        except OSError:
            return False


@dataclasses.dataclass(frozen=True)
class Inside:
    """An entry of a folder, looked up anew at each use."""

    folder: os.PathLike[str]
    name: str

    def __fspath__(self) -> str:
        return str(Path(self.folder, self.name))
