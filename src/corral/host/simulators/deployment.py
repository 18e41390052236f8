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
    commands = task.command_manager
    term = commands.get_term("motion") if "motion" in commands.active_terms else None
    tracks = all(hasattr(getattr(term, "motion", None), name) for name in _MOTION)
    motion = {name: to_numpy(getattr(term.motion, name)) for name in _MOTION} if term and tracks else {}
    try:
        exporter = importlib.import_module("mjlab.rl.exporter_utils")
        values = exporter.get_base_metadata(task, _RUN_PATH)
    except (
        Exception
    ):  # It describes only a "robot" whose actions are joint positions. mjlab too goes on without.
        return {"metadata": {}, "motion": motion}
    if term and tracks:
        values.update(anchor_body_name=term.cfg.anchor_body_name, body_names=list(term.cfg.body_names))
    texts = {
        key: exporter.list_to_csv_str(one) if isinstance(one, list) else str(one)
        for key, one in values.items()
    }
    return {"metadata": texts, "motion": motion}
