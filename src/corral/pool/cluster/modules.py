"""Brings the user's own modules to other nodes. Installed packages have to be installed there."""

import dataclasses
import importlib.machinery
import re
import site
import sys
from collections.abc import Iterable
from pathlib import Path

from corral.errors import warn
from corral.host import own_modules

LIMIT_BYTES = 100 << 20
_IMPORT = re.compile(rb"^\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Modules:
    files: dict[tuple[str, str], bytes]
    """By the folder of the search path that each is in, and its path from there."""
    folder: Path
    """The user's current folder."""

    def install(self, scratch: Path) -> tuple[list[str], Path]:
        """On a node: the folders to import from, and the one to run in.

        Where the node sees the same files, they are used in place, so that they find what lies beside them.
        """
        originals = {Path(*key): data for key, data in self.files.items()}
        folder = self.folder if self.folder.is_dir() else scratch
        if all(file.is_file() and file.read_bytes() == data for file, data in originals.items()):
            return [*dict.fromkeys(root for root, _ in self.files)], folder
        for (_, name), data in self.files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(data)
        return [str(scratch)], folder


def gather(names: Iterable[object]) -> Modules:
    """The local modules among `names` (as `module:name`) or already imported, and the local ones they import."""
    installed = [Path(one).resolve() for one in (sys.prefix, sys.base_prefix, site.getusersitepackages())]
    roots = [Path(entry).resolve() for entry in [*own_modules.search_path(), ""]]
    local = [str(root) for root in roots if not _is_installed(root, installed)]
    pending = [
        *(name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name),
        *sys.modules,
    ]
    seen, files, room = {"corral", "__main__"}, dict[tuple[str, str], bytes](), LIMIT_BYTES
    for name in (one.partition(".")[0] for one in pending):  # The list grows on the way.
        spec = None if name in seen else importlib.machinery.PathFinder.find_spec(name, local)
        seen.add(name)
        # A plain folder, such as `gym/` of results, does not hide an installed package of that name.
        if spec is None or (spec.origin is None and importlib.machinery.PathFinder.find_spec(name) != spec):
            continue
        if _is_loaded_from_elsewhere(name, spec):  # The current folder may hold a stranger's `csv.py`.
            continue
        top = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
        own = [file for file in (top, *top.rglob("*")) if file.is_file() and _is_wanted(file, top)]
        if (size := sum(file.stat().st_size for file in own)) > room:
            message = (
                f"{top} is not sent to other nodes: the limit is {LIMIT_BYTES >> 20} MB. Install it there."
            )
            warn(message)
            continue
        room -= size
        for file in own:
            files[str(top.parent), str(file.relative_to(top.parent))] = data = file.read_bytes()
            for found in _IMPORT.findall(data) if file.suffix == ".py" else ():
                pending += re.findall(r"[\w.]+", b" ".join(found).decode())
    return Modules(files, Path.cwd())


def _is_loaded_from_elsewhere(name: str, spec: importlib.machinery.ModuleSpec) -> bool:
    if name not in sys.modules or spec.origin is None:
        return False
    file = getattr(sys.modules[name], "__file__", None)
    return not file or Path(file).resolve() != Path(spec.origin).resolve()


def _is_installed(root: Path, prefixes: list[Path]) -> bool:
    return root.name in ("site-packages", "dist-packages") or any(
        root.is_relative_to(prefix / "lib") or root == prefix / "bin" for prefix in prefixes
    )


def _is_wanted(file: Path, top: Path) -> bool:
    return not any(part.startswith((".", "__pycache__")) for part in file.relative_to(top).parts)
