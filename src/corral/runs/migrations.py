"""Reads what an older format stored, so that a stored run goes on as it did."""

from collections.abc import Mapping
from typing import Any

from corral.config.files import overlay
from corral.data.shared import Arrays

ADDED_SETTINGS: Mapping[int, Mapping[str, Any]] = {
    2: {
        "conventions": 1,
        "limit_outliers": False,
        "loop": "main",
        "task_defaults": False,
        "random_ages": False,
        "pbt_episodes": 0,
    },
}
"""For each format, the settings that it added, each with the value that runs had before there was a choice.

An algorithm's settings go in a nested table, as in `config.toml`.
"""


def migrated(settings: Mapping[str, Any], stored_format: int) -> dict[str, Any]:
    """Settings of `stored_format`, with those added since at their old values.

    Migrating twice changes nothing. So the settings are rewritten first and the record of their format
    second, and a kill between the two does no harm.
    """
    algorithm = settings.get("algo", "ppo")
    result = dict(settings)
    for added_in, old_values in ADDED_SETTINGS.items():
        if stored_format < added_in:
            relevant = {
                name: value
                for name, value in old_values.items()
                if name == algorithm or not isinstance(value, Mapping)
            }
            result = overlay(relevant, result)
    return result


def policy_of_format_1(
    policy: Mapping[str, Any], groups: Mapping[str, Arrays]
) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """A snapshot's policy and arrays in the present terms.

    Format 1 described only the actor, by all its `sizes`. The distribution "squashed" stood for all else that SAC
    has, and the last of its acting parameters said whether it was still warming up.
    """
    fields = dict(policy)
    _, *hidden, _ = fields.pop("sizes")
    fields |= {"hidden": hidden, "critic_hidden": hidden}
    groups = dict(groups)
    if fields["distribution"] == "squashed":
        fields |= {
            "critics": 2,
            "critics_read_action": True,
            "narrow_pictures": True,
            "scalars": ["log_temperature"],
        }
        for name in groups.keys() & {"weights", "next_weights"}:
            parameters = groups[name]["parameters"]
            groups[name] = groups[name] | {"parameters": parameters[:, :-1], "random": parameters[:, -1:]}
    return fields, groups
