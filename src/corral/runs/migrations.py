"""Reads the settings that an older format stored, so that a stored run goes on as it did."""

from collections.abc import Mapping
from typing import Any

from corral.config.files import overlay

ADDED_SETTINGS: Mapping[int, Mapping[str, Any]] = {
    2: {"conventions": 1, "limit_outliers": False},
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
