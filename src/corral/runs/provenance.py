"""Compares the code and the simulators that a run was trained on with those of another run, or of today."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral import storage
from corral.errors import warn
from corral.runs.folder import RunFolder


def are_alike(first: RunFolder, second: RunFolder) -> bool:
    """Whether nothing shows that two runs had other code for their envs, or other versions of their simulators."""
    return not _differences(first.record()["provenance"], second.record()["provenance"])


def tell_of_changes(run: RunFolder, description: Mapping[str, Any]) -> None:
    """Warn if the env that a pool has built and described is not the one that the run last trained on."""
    if changes := changes_in(run, description):
        warn(f"The env is not the one that {run.path} was trained on: {'; '.join(changes)}.")


def changes_in(run: RunFolder, description: Mapping[str, Any]) -> list[str]:
    """How that env differs."""
    return _differences(run.record()["provenance"], description["provenance"])


def edited_files(run: RunFolder) -> list[str]:
    """The same without an env, as far as the files that it was made of are still in their places."""
    then = run.record()["provenance"]
    now = {
        name: of_file(Path(one["file"]))
        for name, one in then.items()
        if storage.is_file(str(one.get("file")))
    }
    return _differences(then, now)


def of_file(file: Path) -> dict[str, str]:
    """What a worker would say of a module."""
    return {"file": str(file), "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}


def _differences(then: Mapping[str, Mapping[str, str]], now: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Of the modules that both have. A file that has only moved is the same."""
    changes = []
    for module in sorted(then.keys() & now.keys()):
        old, new = then[module], now[module]
        if "version" in old and "version" in new and old["version"] != new["version"]:
            changes.append(f"{module} is version {new['version']}, and was {old['version']}")
        elif "sha256" in old and "sha256" in new and old["sha256"] != new["sha256"]:
            is_in_place = old.get("file") == new.get("file")
            change = "has changed" if is_in_place else f"differs from {old.get('file')}"
            changes.append(f"{new.get('file')} {change}")
    return changes
