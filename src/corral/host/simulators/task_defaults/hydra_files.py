"""Reads the Hydra files of IsaacGymEnvs as they are without a command line, and without Hydra's global state."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

from ...envs import build
from .rl_games import of_rl_games

_DEFAULT = re.compile(r"\$\{resolve_default:([^,]*),.*\}")
_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")


def of_isaac_gym(folder: Path, task: str) -> dict[str, Any]:
    """`folder` is the package's `cfg`. The result is empty if it has no files for this task."""
    parameters, rows = read(folder, task, f"{task}PPO")
    return of_rl_games(parameters, rows) if parameters else {}


def read(folder: Path, task: str, training: str) -> tuple[dict[str, Any], Any]:
    """The `params` of a training file, and the number of envs in a task's file."""
    files = {"task": _composed(folder / "task", task), "train": _composed(folder / "train", training)}
    resolved = _resolved(files, files, ())
    return resolved["train"].get("params", {}), resolved["task"].get("env", {}).get("numEnvs")


def _composed(folder: Path, name: str) -> dict[str, Any]:
    """A file, laid over the files of the same folder that its `defaults` name. Empty if there is none."""
    file = folder / f"{name}.yaml"
    own = build.import_module("yaml").safe_load(file.read_text()) if file.is_file() else {}
    # An entry may also be `_self_`, a table that chooses from a group, or a schema, whose name starts with a slash.
    names = [base for base in own.pop("defaults", []) if isinstance(base, str) and base[0] not in "_/"]
    bases = [_composed(folder, base) for base in names]
    return functools.reduce(_merged, [*bases, own])


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(own, dict):
        return own
    return {**base, **{key: _merged(base.get(key), value) for key, value in own.items()}}


def _resolved(root: dict[str, Any], value: Any, path: tuple[str, ...]) -> Any:
    """With each reference replaced by its value. One that leads nowhere stays, to be listed as not taken."""
    if isinstance(value, dict):
        return {key: _resolved(root, part, (*path, key)) for key, part in value.items()}
    if default := _DEFAULT.fullmatch(str(value)):
        return build.import_module("yaml").safe_load(default[1])
    reference = _REFERENCE.fullmatch(str(value))
    if not reference:
        return value
    # Each leading dot goes up one level. With none, the path starts at the root.
    target = (*path[: -len(reference[1])], *reference[2].split("."))
    try:
        return _resolved(root, functools.reduce(lambda table, key: table[key], target, root), target)
    except (KeyError, TypeError, RecursionError):
        return value
