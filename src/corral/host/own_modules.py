"""Lets the current folder serve the modules that the user names, and no others.

On `sys.path` the folder would also answer for `csv` or `torch`, and it may be someone else's. So a marker holds
its place there, which ordinary imports pass over, and which workers inherit with the rest of the path.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_MARK = "<own modules>"


def marker(folder: Path) -> str:
    """The entry for `sys.path` that stands for this folder."""
    return str(folder / _MARK)


def search_path() -> list[str]:
    """`sys.path`, with each marker's folder in its place."""
    return [str(Path(entry).parent) if _is_marker(entry) else entry for entry in sys.path]


def allow(module: str) -> None:
    """Let a marked folder serve a module that the user has named, and all that this module imports."""
    name = module.partition(".")[0]
    if name in sys.modules or not name.isidentifier() or not any(map(_is_marker, sys.path)):
        return
    if _in_marked_folder(name):
        _Finder.names.add(name)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        # Last, for what the user's code has a library import: a registered entry point, or a class in a pickle.
        sys.path += [folder for folder in search_path() if folder not in sys.path]


class _Finder:
    names: set[str] = set()  # noqa: RUF012
    """The top-level modules that have come from a marked folder."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None or not (name in cls.names or _importing_package() in cls.names):
            return None
        spec = _in_marked_folder(name)
        if spec:
            cls.names.add(name)
        return spec


def _in_marked_folder(name: str) -> ModuleSpec | None:
    """The module, if it is a marked folder that has it first."""
    spec = PathFinder.find_spec(name, search_path())
    places = [*(spec.submodule_search_locations or [str(spec.origin)])] if spec else []
    return spec if any(marker(Path(place).parent) in sys.path for place in places) else None


def _importing_package() -> str:
    """That of the code whose import is under way."""
    frame: Any = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and not module.startswith(("importlib", "_frozen_importlib")):
            return module.partition(".")[0]
        frame = frame.f_back
    return ""


def _is_marker(entry: object) -> bool:
    return isinstance(entry, str) and entry.endswith(_MARK)
