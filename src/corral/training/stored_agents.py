"""Opens the agent in the run folder that a setting names, such as `init` or `teacher`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from corral import storage
from corral.errors import ConfigError, SnapshotError
from corral.policy.trained import Trained
from corral.runs.folder import RunFolder
from corral.runs.trust import require_for_policy


class StoredAgent(NamedTuple):
    agent: Trained
    folder: str
    """The whole path of its run."""
    snapshot: str | None
    member: int


def stored_agent(
    setting: str,
    path: str,
    trust: bool,
    snapshot: str | None = None,
    member: int | None = None,
    code: Mapping[str, Any] = {},
) -> StoredAgent:
    """`path` is a run's folder or a snapshot's. `code` is the caller's own, which the folder then need not name."""
    folder = Path(path)
    if folder.parent.name == "snapshots" and storage.is_file(folder / "snapshot.json"):
        folder, snapshot = folder.parent.parent, snapshot or folder.name
    try:
        run = RunFolder.open(folder)
        saved = run.snapshots.open(snapshot)
        require_for_policy(run, saved, trust, **code)
        member = run.chosen_member(saved, member)
    except (ConfigError, SnapshotError) as error:
        raise type(error)(_about(setting, str(error))) from None
    if saved.policy.other_groups:
        names = ", ".join(group.group for group in saved.policy.groups)
        raise ConfigError(
            f"{setting} holds a policy for each of {names}, and a run starts from one. Choose it in Python, with "
            f"{setting}=corral.load(folder, agent={saved.policy.group!r}), or leave {setting} out."
        )
    agent = Trained.of_member(saved.policy, saved.groups["weights"], saved.groups["learner"], member)
    return StoredAgent(agent, str(storage.real_path(run.path)), snapshot, member)


def _about(setting: str, text: str) -> str:
    if setting != "init":
        return f"Cannot open the {setting}. {text}"
    text = re.sub(r"(?<= )snapshot=", "init_snapshot=", text.replace("--snapshot ", "--init-snapshot "))
    return f"Cannot start from init. {text}"
