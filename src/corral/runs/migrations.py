"""Puts what an older format stored into the present terms. No other module knows the formats apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.config.files import overlay
from corral.config.networks import ENCODERS
from corral.data.shared import Arrays
from corral.data.spaces import Leaf, leaves
from corral.policy.readings import SMALLEST_SIDE, leaf_name, sides_of

_OFF_IN_FORMAT_1 = {"limit_outliers": False, "task_defaults": False}
"""The first would need arrays that its snapshots lack, and the second would clip its actions."""


def migrated(stored: Mapping[str, Any], stored_format: int) -> dict[str, Any]:
    """Settings of `stored_format` in the present terms.

    Migrating twice changes nothing. So the settings are rewritten first and the record of their format
    second, and a kill between the two does no harm.
    """
    settings = dict(stored)
    if stored_format < 3 and not settings.get("pbt"):
        settings.pop("pbt_episodes", None)
    return overlay(_OFF_IN_FORMAT_1, settings) if stored_format == 1 else settings


def policy(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a stored `PolicySpec`, in the present terms.

    Format 2 had one number for what the weights mean, which was 1 where they meant what they did in format 1.
    """
    fields = _policy_of_format_1(stored) if "sizes" in stored else dict(stored)
    if "conventions" not in fields:
        return fields
    is_as_format_1 = fields.pop("conventions") == 1
    fields["scales_open_actions"] = not is_as_format_1
    fields["readings"] = [dict(reading) for reading in fields["readings"]]
    for reading in fields["readings"]:
        reading["ambiguity"] = reading.pop("doubt", "")
        reading["keeps_every_pixel"] = not (is_as_format_1 and reading["kind"] == "picture")
        reading["rounds_to_float32"] = is_as_format_1
        reading["cuts_fractions"] = True
    return fields


def arrays(stored_policy: Mapping[str, Any], stored: Mapping[str, Arrays]) -> dict[str, Arrays]:
    """A snapshot's groups of arrays, in the present terms."""
    groups = dict(stored)
    if "sizes" in stored_policy and stored_policy["distribution"] == "squashed":
        # In format 1, the last of SAC's acting parameters said whether it was still warming up.
        for name in groups.keys() & {"weights", "next_weights"}:
            parameters = groups[name]["parameters"]
            groups[name] = groups[name] | {"parameters": parameters[:, :-1], "random": parameters[:, -1:]}
    if "scores" in groups:
        groups["scores"] = _with_room_for_each_env(groups["scores"])
    return groups


def _policy_of_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """It described only the actor, by all its `sizes`. The distribution "squashed" stood for all else that SAC has."""
    fields = dict(stored)
    _, *hidden, _ = fields.pop("sizes")
    readings = [_reading_of_format_1(leaf, fields["encoder"]) for leaf in leaves(fields["observation_space"])]
    fields |= {"hidden": hidden, "critic_hidden": hidden, "readings": readings, "conventions": 1}
    if fields["distribution"] == "squashed":
        fields |= {
            "critics": 2,
            "critics_read_action": True,
            "narrow_pictures": True,
            "scalars": ["log_temperature"],
        }
    return fields


def _reading_of_format_1(leaf: Leaf, encoder: str) -> dict[str, Any]:
    """It stored no readings, and only the leaves that the policy reads."""
    name, shape = leaf_name(leaf), leaf.shape
    if encoder not in ENCODERS:
        return {"name": name, "kind": "encoder"}
    if encoder == "cnn" and leaf.space["kind"] == "Box" and 2 <= len(shape) <= 4:
        channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        if min(sides_of(shape, channels_last)) >= SMALLEST_SIDE:
            return {"name": name, "kind": "picture", "channels_last": channels_last}
    is_choice = leaf.space["kind"] in ("Discrete", "MultiDiscrete")
    return {"name": name, "kind": "one-hot" if is_choice else "vector"}


def _with_room_for_each_env(scores: Arrays) -> Arrays:
    """Format 1 kept 32 episodes of a member, however many envs it had. Episode n lies at n modulo the width."""
    members, envs = scores["running.return"].shape
    width = scores["recent.return"].shape[1]
    if width >= envs:
        return scores
    played = scores["episodes"] + scores.get("failed_episodes", 0)
    latest = played[:, None] - 1 - np.arange(width)
    widened = {name: np.full((members, envs), np.nan) for name in scores if name.startswith("recent.")}
    for name, recent in widened.items():
        np.put_along_axis(recent, latest % envs, np.take_along_axis(scores[name], latest % width, 1), 1)
    return scores | widened
