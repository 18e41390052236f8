"""One snapshot: named arrays in safetensors, and a JSON record with their checksum. Nothing is pickled."""

import dataclasses
import os
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from corral import storage
from corral.data.shared import Arrays
from corral.data.spaces import Description
from corral.errors import SnapshotError
from corral.policy.held_inputs import holding_in_all_groups
from corral.policy.readings import Reading
from corral.policy.spec import OWN_CODE, PolicySpec
from corral.pool.recipes import import_name
from corral.runs import migrations


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshot:
    step: int
    policy: PolicySpec
    best_member: int
    groups: Mapping[str, Arrays]
    """`weights` is all that acting needs; the other groups are for going on with training."""
    details: Mapping[str, Any]

    @property
    def acting_weights(self) -> Arrays:
        """With which all members act as their loaded policies do."""
        return holding_in_all_groups(self.groups["weights"], self.groups["learner"], self.policy)


def write_snapshot(folder: Path, snapshot: Snapshot) -> None:
    """Write a snapshot's folder, which appears whole or not at all.

    It takes the place of any that has its name, and takes over the files that a user has put there.
    """
    partial = folder.with_name(f".{folder.name}.partial")
    replaced = folder.with_name(f".{folder.name}.replaced.partial")
    arrays = {
        f"{group}/{name}": array for group, own in snapshot.groups.items() for name, array in own.items()
    }
    with storage.writing(folder):
        try:
            partial.mkdir(parents=True, exist_ok=True)
            record = {
                "step": snapshot.step,
                "best_member": snapshot.best_member,
                "policy": _policy_to_json(snapshot.policy),
                **snapshot.details,
            }
            record["state_crc32"] = write_arrays(partial / "state.safetensors", arrays)
            storage.write_record(partial / "snapshot.json", {**record, "crc32": _checksum(record)})
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for kept in replaced.glob("*"):
            if not os.path.lexists(folder / kept.name):
                kept.rename(folder / kept.name)
        shutil.rmtree(replaced, ignore_errors=True)
        storage.flush_folder(folder.parent)


def read_details(folder: Path) -> dict[str, Any]:
    """A snapshot's record, without its arrays."""
    record = storage.read_record(folder / "snapshot.json")
    del record["format"]
    if record.pop("crc32", None) != _checksum(record):
        raise SnapshotError(f"{folder / 'snapshot.json'} is damaged: its checksum is wrong.")
    return record


def read_snapshot(folder: Path) -> Snapshot:
    record = read_details(folder)
    groups: dict[str, Arrays] = {}
    for key, array in read_arrays(folder / "state.safetensors", record.pop("state_crc32")).items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = array
    policy = record.pop("policy")
    return Snapshot(
        step=record.pop("step"),
        policy=policy_from_json(policy),
        best_member=record.pop("best_member"),
        groups=migrations.arrays(policy, groups),
        details=record,
    )


def write_arrays(file: Path, arrays: Arrays) -> int:
    """Write arrays as a safetensors file, and return its checksum."""
    data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    storage.write_atomically(file, data)
    return zlib.crc32(data)


def read_arrays(file: Path, checksum: int) -> Arrays:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise SnapshotError(f"Cannot read {file}: {error.strerror}.") from None
    if zlib.crc32(data) != checksum:
        raise SnapshotError(f"{file} is damaged: its checksum is wrong.")
    return safetensors.numpy.load(data)


def _checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(storage.to_json(record).encode())


def code_names(policy: PolicySpec) -> dict[str, str]:
    """By role, the import name of each piece of the user's code in the policy, or "" if it has none."""
    code = {role: getattr(policy, role) for role in OWN_CODE}
    return {role: import_name(source) or "" for role, source in code.items() if source is not None}


def _policy_to_json(policy: PolicySpec) -> dict[str, Any]:
    return (
        vars(policy)
        | code_names(policy)
        | {
            "observation_space": _space_to_json(policy.observation_space),
            "action_space": _space_to_json(policy.action_space),
            "readings": [vars(reading) for reading in policy.readings],
            "other_groups": [_policy_to_json(other) for other in policy.other_groups],
        }
    )


def policy_from_json(plain: Mapping[str, Any]) -> PolicySpec:
    fields = dict(plain)
    fields["observation_space"] = _space_from_json(plain["observation_space"])
    fields["action_space"] = _space_from_json(plain["action_space"])
    fields = migrations.policy(fields)
    fields["readings"] = [Reading(**reading) for reading in fields["readings"]]
    fields["algorithm_settings"] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in plain.get("algorithm_settings", {}).items()
    }
    fields["agents"] = tuple(plain.get("agents", ()))
    fields["other_groups"] = tuple(map(policy_from_json, plain.get("other_groups", ())))
    return PolicySpec(**fields)


def _space_to_json(space: Description) -> dict[str, Any]:
    """A space as plain data.

    Arrays become text, which keeps infinities, and a single value where all are equal.
    """
    plain = dict(space)
    for name, value in space.items():
        if isinstance(value, np.ndarray):
            values = value.astype(float if name in ("low", "high") else int)
            plain[name] = (values.flat[0] if len(np.unique(values)) == 1 else values).astype(str).tolist()
    return plain | ({"parts": [_space_to_json(part) for part in space["parts"]]} if "parts" in space else {})


def _space_from_json(plain: Mapping[str, Any]) -> Description:
    space = dict(plain)
    for name, kind in {"low": float, "high": float, "n": int, "nvec": int, "start": int}.items():
        if name in plain:
            space[name] = np.array(plain[name]).astype(kind)
    return space | (
        {"parts": [_space_from_json(part) for part in plain["parts"]]} if "parts" in plain else {}
    )
