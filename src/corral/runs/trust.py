"""What each use of a run folder would run. Call one of these before anything that the folder names is imported."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from corral import storage
from corral.collection.env_calls import SHAPING_METHOD
from corral.config.trust import FOLDER, Risk, is_granted, refuse, risks_in, signatures_of, unsigned
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot, code_names

_ONLY_IN_TRAINING = dict.fromkeys(("callbacks", "extra_loss", "symmetry", "workspace", "log_to", "backend"))


def require_for_policy(run: RunFolder, saved: Snapshot, trust: bool, **given: Any) -> None:
    """Before a stored policy is built. `given` is the caller's own `encoder`, `actor`, `critic` or `algo`, or None."""
    if not is_granted(trust):
        refuse(run.path, _unsigned_code(run, saved, given))


def require_for_evaluation(run: RunFolder, saved: Snapshot, trust: bool, given: Mapping[str, Any]) -> None:
    """Before a stored policy plays on the run's env. `given` are the caller's settings."""
    if not is_granted(trust):
        in_settings = run.unsigned_settings({**_ONLY_IN_TRAINING, **given})
        refuse(run.path, [*in_settings, *_unsigned_code(run, saved, given)])


def require_for_resuming(
    run: RunFolder, saved: Snapshot | None, trust: bool, given: Mapping[str, Any]
) -> None:
    """Before training goes on in the folder. `given` are the caller's settings."""
    if not is_granted(trust):
        refuse(run.path, unsigned_for_resuming(run, saved, given))


def unsigned_for_resuming(run: RunFolder, saved: Snapshot | None, given: Mapping[str, Any]) -> list[Risk]:
    in_snapshot = [*_unsigned_code(run, saved, given), *_unsigned_calls(saved)] if saved else []
    return [*run.unsigned_settings(given), *in_snapshot, *strangers_links(run.path, run.record())]


def signed(snapshot: Snapshot) -> Snapshot:
    """A snapshot of this process's own run, with the signatures of its code and its calls."""
    risks = [*_code_in(snapshot, {}), *_calls_as_one(snapshot)]
    return dataclasses.replace(snapshot, details={**snapshot.details, "signatures": signatures_of(risks)})


def strangers_links(folder: Path, record: Mapping[str, Any]) -> Iterator[Risk]:
    """The links through which training would write somewhere else, unless the folder's record is this user's."""
    if not unsigned([FOLDER], record):
        return
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in [*folders, *files]):
            if path.is_symlink() and not (target := storage.real_path(path)).is_relative_to(folder):
                yield Risk(f"the link {path.relative_to(folder)}", str(target))


def _unsigned_code(run: RunFolder, saved: Snapshot, given: Mapping[str, Any]) -> list[Risk]:
    return unsigned(_code_in(saved, given), saved.details, run.record())


def _code_in(snapshot: Snapshot, given: Mapping[str, Any]) -> Iterator[Risk]:
    own = {key: code for key, code in given.items() if callable(code) or ":" in str(code)}
    pending = [snapshot.policy]
    for policy in pending:  # The list grows on the way.
        pending += policy.other_groups
        names = {role.replace("algorithm", "algo"): name for role, name in code_names(policy).items()}
        yield from risks_in(names, own)


def _unsigned_calls(saved: Snapshot) -> list[Risk]:
    if not unsigned(_calls_as_one(saved), saved.details):
        return []
    by_method: dict[str, list[Any]] = {}
    for call in _calls(saved):
        by_method.setdefault(str(call.get("method")), []).append(call.get("arguments"))
    return [Risk(f"calls of the env's {method}", arguments) for method, arguments in by_method.items()]


def _calls_as_one(snapshot: Snapshot) -> list[Risk]:
    """A run may have made very many, so they share one signature."""
    calls = _calls(snapshot)
    return [Risk("calls", hashlib.sha256(storage.to_json(calls).encode()).hexdigest())] if calls else []


def _calls(snapshot: Snapshot) -> list[Mapping[str, Any]]:
    """All but Corral's own, which give the reward's weights to one known method."""
    calls = snapshot.details.get("calls") or ()
    return [call for call in calls if not (call.get("is_shaping") and call.get("method") == SHAPING_METHOD)]
