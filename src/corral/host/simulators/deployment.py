"""What the exporters of mjlab and Isaac Lab read from a task. A run keeps it, so that exporting needs no simulator."""

from __future__ import annotations

import importlib
from typing import Any

from ...data.tensors import to_numpy
from ..envs import build
from . import packages_of

_MOTION = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")
_RUN_PATH = "local"
"""What mjlab writes for a run that is not on W&B."""


def deployment_of(env: Any) -> dict[str, Any] | None:
    """The ONNX file's `metadata`, and any reference `motion`. None for an env of any other library."""
    task = build.layers(env)[-1]
    packages = packages_of(task)
    if "mjlab" in packages:
        return _of_mjlab(task)
    return {"metadata": {}, "motion": {}} if "isaaclab" in packages else None


def _of_mjlab(task: Any) -> dict[str, Any]:
    command = _motion_command(task)
    motion = {name: to_numpy(getattr(command.motion, name)) for name in _MOTION} if command else {}
    # It describes only a "robot" whose actions are joint positions. Where it fails, mjlab too goes on without.
    try:
        exporter = importlib.import_module("mjlab.rl.exporter_utils")
        values = exporter.get_base_metadata(task, _RUN_PATH)
    except Exception:
        return {"metadata": {}, "motion": motion}
    if command:
        values.update(anchor_body_name=command.cfg.anchor_body_name, body_names=list(command.cfg.body_names))

    def as_text(value: Any) -> str:
        return exporter.list_to_csv_str(value) if isinstance(value, list) else str(value)

    return {"metadata": {key: as_text(value) for key, value in values.items()}, "motion": motion}


def _motion_command(task: Any) -> Any:
    """That of a tracking task, or None."""
    commands: Any = getattr(task, "command_manager", None)
    command = commands.get_term("motion") if "motion" in getattr(commands, "active_terms", ()) else None
    return command if all(hasattr(getattr(command, "motion", None), name) for name in _MOTION) else None
