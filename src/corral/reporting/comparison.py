"""Sorts runs into groups that repeat one experiment with other seeds, and finds the settings in which those differ."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from corral.algorithms.config import OWN_SECTION, Config
from corral.config.run import RESUMABLE
from corral.config.search import SHAPING
from corral.errors import SnapshotError
from corral.reporting.files import is_inside
from corral.runs import provenance
from corral.runs.commands import Command
from corral.runs.folder import RunFolder
from corral.runs.snapshots import read_details
from corral.runs.stored_settings import as_flat
from corral.terminal import printable

_SHAPE_RESULTS = (
    *("steps", "minutes", "workspace", "callbacks", "precision", "demonstrations"),
    *("eval_env_kwargs", "best_by", "best_order"),
)
_BESIDE_THE_POINT = {"seed", *RESUMABLE} - {*_SHAPE_RESULTS}
_NOT_SET = "not set"


class Entry:
    """One run in a comparison."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = folder.trained_config()
        self.details = _newest_details(folder)
        """The record of its newest snapshot. Empty if it has none."""
        self.members_are_seeds = _members_are_seeds(self.details, self.config)
        self.compared = _compared(self.config)
        """The settings that bear on its results, by their full keys."""
        self._command = Command.read(folder.path)
        code = self._command.code if self._command else {}
        self.compared |= {key: code[key]["name"] for key in folder.unsaved() if key in code}
        self.checksums = {key: one["checksum"] for key, one in code.items()}
        """Of its code, by setting, where that may change under the same name."""
        self._is_known = {*folder.unsaved()} <= code.keys()

    def was_given(self, key: str) -> bool:
        """Whether a setting was the user's choice. In the run of an older Corral, any may have been."""
        searched = f"search.{key.removeprefix(f'{self.config.section}.')}"
        return self._command is None or bool({key, searched} & self._command.settings.keys())

    def repeats(self, other: "Entry") -> bool:
        """Whether it is the same experiment with another seed."""
        if self.config.seed == other.config.seed:
            return False
        if self.config.workspace:
            return self.config.workspace == other.config.workspace
        free = {"population": None} if self.members_are_seeds else {}
        are_comparable = (
            self._is_known and other._is_known and self.members_are_seeds == other.members_are_seeds
        )
        have_same_settings = self.compared | free == other.compared | free
        have_same_code = all(other.checksums.get(key, own) == own for key, own in self.checksums.items())
        are_alike = have_same_code and provenance.are_alike(self.folder, other.folder)
        return are_comparable and have_same_settings and are_alike


@dataclasses.dataclass(eq=False)
class RunGroup:
    runs: list[Entry]
    differences: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Its value of each setting in which the groups differ."""
    title: str = ""
    """What to call it, if not by its runs."""

    @property
    def name(self) -> str:
        if self.title:
            return self.title
        first, *others = (run.name for run in self.runs)
        return f"{first} and {len(others)} more" if len(others) > 1 else " and ".join([first, *others])

    def value_of(self, key: str) -> Any:
        values = list(dict.fromkeys(run.compared.get(key, _NOT_SET) for run in self.runs))
        return values[0] if len(values) == 1 else ", ".join(map(str, values))


def names_of(folders: Sequence[RunFolder]) -> list[str]:
    """Their paths, without the part that all share. A number alone, such as a seed, would read as a count."""
    named = [folder.path.parent if folder.path.name.isdigit() else folder.path for folder in folders]
    root = os.path.commonpath([path.parent for path in named])
    return [printable(os.path.relpath(folder.path, root)) for folder in folders]


def grouped(runs: Sequence[Entry]) -> list[RunGroup]:
    groups: list[RunGroup] = []
    for run in runs:
        home = next((group for group in groups if all(map(run.repeats, group.runs))), None)
        if home:
            home.runs.append(run)
        else:
            groups.append(RunGroup([run]))
    sections = {run.config.section for run in runs}
    for key in dict.fromkeys(key for run in runs for key in run.compared):
        # An algorithm's settings are compared only among the runs of that algorithm.
        section = key.partition(".")[0]
        rivals = [
            group for group in groups if section not in sections or group.runs[0].config.section == section
        ]
        if len({group.value_of(key) for group in rivals}) > 1:
            for group in groups:
                group.differences[key] = group.value_of(key) if group in rivals else ""
    return groups


def _compared(config: Config) -> dict[str, Any]:
    """A searched setting counts as its range, since the values that members drew from it follow from the seed."""
    settings = {key: value for key, value in as_flat(config).items() if key not in _BESIDE_THE_POINT}
    for name, bounds in config.search.items():
        del settings[f"search.{name}"]
        span = bounds.get("choices") or f"{bounds['low']:g} to {bounds['high']:g} ({bounds['scale']})"
        key = name if name.startswith(SHAPING) else f"{config.section}.{name}"
        settings[key] = f"searched: {span}"
    return settings


def _newest_details(folder: RunFolder) -> dict[str, Any]:
    for path in reversed(folder.snapshots.listed()):
        if is_inside(folder.path, f"snapshots/{path.name}/snapshot.json"):
            with contextlib.suppress(SnapshotError):
                return read_details(path)
    return {}


def _members_are_seeds(details: Mapping[str, Any], config: Config) -> bool:
    """Whether the members differ only in their randomness. A snapshot also knows if they were steered apart."""
    if "members_are_seeds" in details:
        return details["members_are_seeds"]
    # Only its class could tell which settings of a user's algorithm are per member, and a report imports none.
    return config.section != OWN_SECTION and config.members_are_seeds
