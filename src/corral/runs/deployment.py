"""Keeps a task's `Deployment` in the run folder."""

from pathlib import Path

from corral import storage
from corral.errors import SnapshotError
from corral.policy.deployment import Deployment
from corral.runs.folder import RunFolder
from corral.runs.snapshots import read_arrays, write_arrays

_RECORD = "deployment.json"


def write_deployment(folder: RunFolder, deployment: Deployment) -> None:
    record: dict[str, object] = {
        "actor_groups": list(deployment.actor_groups),
        "metadata": dict(deployment.metadata),
        "motion": list(deployment.motion),
    }
    if deployment.motion:
        record["motion_crc32"] = write_arrays(Path(folder, "motion.safetensors"), deployment.motion)
    storage.write_record(Path(folder, _RECORD), record)


def read_deployment(folder: RunFolder) -> Deployment | None:
    file = folder.path / _RECORD
    if not storage.is_file(file):
        return None
    record = storage.read_record(file)
    try:
        tables = (
            read_arrays(folder.path / "motion.safetensors", record["motion_crc32"])
            if record["motion"]
            else {}
        )
        return Deployment(
            actor_groups=list(map(str, record["actor_groups"])),
            metadata={key: str(text) for key, text in record["metadata"].items()},
            motion={name: tables[name] for name in record["motion"]},
        )
    except (LookupError, TypeError, AttributeError):
        raise SnapshotError(f"{file} is damaged. Undo any edit, or restore it from a backup.") from None
