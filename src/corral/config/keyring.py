"""This user's private store: the key with which Corral signs its files, and the secrets that it leaves out of them."""

import contextlib
import hmac
import json
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

_KEY = "signing-key"
_LENT = "CORRAL_KEYRING"

_lent: dict[str, str] = json.loads(os.environ.pop(_LENT, "{}"))
"""The entries that came from the command that started this one, perhaps on a node with another home."""
_unwritten: dict[str, str] = {}
"""The entries that no folder would take. They last as long as this process."""


def sign(text: str) -> str:
    """A signature of the text that only this user can make."""
    return _signature(keep(_KEY, secrets.token_hex(32)), text)


def has_signed(text: str, signatures: Iterable[object]) -> bool:
    """Whether one of `signatures` is this user's, of this text."""
    own = [_signature(key, text) for key in _copies(_KEY)]
    return any(one in own for one in signatures)


def read(name: str) -> str | None:
    return next(_copies(name), None)


def keep(name: str, text: str) -> str:
    """Store an entry, unless there is one of that name already. Returns the one that stands."""
    if name in _lent:
        return _lent[name]
    for folder in _folders(create=True):
        with contextlib.suppress(OSError):
            if not (folder / name).exists():
                _write_once(folder / name, text)
            if stored := _text_in(folder / name):
                return stored
    return _unwritten.setdefault(name, text)


def lend(names: Iterable[str]) -> dict[str, str]:
    """The variables that let another `corral` process sign as this user, and read these entries."""
    entries = {name: read(name) for name in names} | {_KEY: keep(_KEY, secrets.token_hex(32))}
    return {_LENT: json.dumps({name: text for name, text in entries.items() if text})}


def _signature(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(errors="backslashreplace"), "sha256").hexdigest()[:32]


def _copies(name: str) -> Iterator[str]:
    stored = [_text_in(folder / name) for folder in _folders(create=False)]
    return filter(None, [_lent.get(name), *stored, _unwritten.get(name)])


def _folders(create: bool) -> Iterator[Path]:
    """The usual place, and then one among the temporary files, for a home that is read-only or missing."""
    with contextlib.suppress(OSError, RuntimeError):
        chosen = Path(os.environ.get("XDG_DATA_HOME", ""))
        if chosen.is_absolute() or Path.home().is_dir():
            usual = (chosen if chosen.is_absolute() else Path.home() / ".local/share") / "corral"
            if create:
                usual.mkdir(0o700, parents=True, exist_ok=True)
            yield usual
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"corral-user-{os.geteuid()}")
        if create:
            spare.mkdir(0o700, exist_ok=True)
        status = spare.lstat()  # Anyone could have made it first.
        if status.st_uid == os.geteuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077:
            yield spare


def _write_once(file: Path, text: str) -> None:
    """The file appears whole, for its owner only. Of two processes that race, the first wins."""
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".") as partial:
        partial.write(text.encode())
        partial.flush()
        os.fsync(partial.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(partial.name, file)


def _text_in(file: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return file.read_text(encoding="utf-8")
    return None
