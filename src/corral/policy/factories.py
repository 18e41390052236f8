"""Finds the user's own code: an encoder, an actor, a critic, a loss, an algorithm or a callback."""

from typing import Any

from corral.data.refusal import Refusal
from corral.errors import ConfigError
from corral.host.envs.build import look_up


def find(source: Any, role: str) -> Any:
    """The object that `module:name` names. Anything else is that object already."""
    if not isinstance(source, str):
        return source
    if not source:
        keyword = "algo" if role == "algorithm" else role
        raise ConfigError(
            f"This run's {role} had no import name. Pass it again, as {keyword}=... in Python. "
            "For the commands, define it in a module of its own before you train."
        )
    try:
        return look_up(source)
    except Refusal as refusal:
        raise ConfigError(f"Cannot find the {role}. {refusal}") from None
