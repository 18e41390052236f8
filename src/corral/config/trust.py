"""Decides whether what a stored file names may run. Corral signs each such thing when it writes the file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from corral.config import credentials, keyring, values
from corral.config.literals import to_literal
from corral.config.settings import checked
from corral.errors import ConfigError
from corral.terminal import printable, redacted

VARIABLE = "CORRAL_TRUST"
_IMPORTED = ("env", "wrappers", "encoder", "actor", "critic", "extra_loss", "symmetry", "algo", "callbacks")
_REACH_OUT = ("python", "workspace", "log_to")
_SHIPPED = (
    *("corral:PPO", "corral:SAC", "corral:TD3", "corral:DQN"),
    *(
        f"{package}.host.simulators.{adapter}:preprocess"
        for package in ("corral", "corral_host")
        for adapter in ("atari", "minigrid")
    ),
)
_MOST_CHARACTERS_SHOWN = 500


class Risk(NamedTuple):
    """One thing in a file that makes code run, or reaches beyond the run's folder."""

    key: str
    """Such as `env`, or `env_kwargs.xml_file`."""
    value: Any

    @property
    def text(self) -> str:
        return f"{self.key} = {to_literal(self.value) or repr(self.value)}"


FOLDER = Risk("folder", "")
"""Signed in every folder, so that even one that names no code can be told from a stranger's."""


def risks_in(settings: Mapping[str, Any], given: Mapping[str, Any] = {}) -> Iterator[Risk]:
    """Those of some parsed settings. What the caller has `given` takes the place of what is stored."""
    for key in [key for key in (*_IMPORTED, *_REACH_OUT) if settings.get(key) and key not in given]:
        for one in settings[key] if values.is_sequence(settings[key]) else [settings[key]]:
            if key in _REACH_OUT or (isinstance(one, str) and ":" in one and one not in _SHIPPED):
                yield Risk(key, one)
    if settings.get("backend") == "ray" and "backend" not in given:
        yield Risk("backend", "ray")
    for key in (*credentials.ARGUMENTS, "algo_settings"):
        stored, own = settings.get(key) or {}, given.get(key)
        # A table that is given is merged with the stored one, at every level.
        replaced = (
            [name for name in own if not values.is_table(own[name])] if isinstance(own, Mapping) else []
        )
        for table in [stored] if isinstance(stored, Mapping) else stored if own is None else []:
            for name, value in table.items():
                if name not in replaced and _may_name_something(value):
                    yield Risk(f"{key}.{name}", value)


def signatures_of(risks: Iterable[Risk]) -> list[str]:
    return sorted({keyring.sign(risk.text) for risk in risks})


def unsigned(risks: Iterable[Risk], *records: Mapping[str, Any]) -> list[Risk]:
    """The risks of which none of these stored records holds this user's signature."""
    held = [record.get("signatures") for record in records]
    signatures = [one for own in held if isinstance(own, list) for one in own]
    return [risk for risk in risks if not keyring.has_signed(risk.text, signatures)]


def is_granted(trust: bool) -> bool:
    return checked("trust", trust, values.switch) or os.environ.get(VARIABLE) == "1"


def refuse(place: object, risks: Sequence[Risk]) -> None:
    """List the risks and ask for trust, if there are any."""
    if not risks:
        return
    lines = [f"  {_shown(risk)}" for risk in risks]
    heading = (
        f"{place} names what follows, which would run or be used with your rights. "
        "Your Corral has not signed it: it is someone else's, was edited, or is from an older version."
    )
    way_out = f"If you trust it, add --trust, pass trust=True, or set {VARIABLE}=1."
    raise ConfigError(printable("\n".join([heading, *dict.fromkeys(lines), way_out])))


def _shown(risk: Risk) -> str:
    credentials.note({risk.key: risk.value})
    text = redacted(risk.text).encode("ascii", "backslashreplace").decode().replace("\n", "\\n")
    rest = len(text) - _MOST_CHARACTERS_SHOWN
    return text if rest <= 0 else f"{text[:_MOST_CHARACTERS_SHOWN]}... and {rest:,} more characters"


def _may_name_something(value: Any) -> bool:
    """Whether an argument could name a module, a file or a host. Numbers and single words cannot."""
    for leaf, name in credentials.leaves(value):
        if ":" in name:
            return True
        is_text_array = getattr(getattr(leaf, "dtype", None), "kind", "") in ("S", "U", "O")
        if isinstance(leaf, str):
            if not re.fullmatch(r"(\w[\w-]*)?", leaf):
                return True
        elif is_text_array or isinstance(leaf, bytes | bytearray | PurePath):
            return True
    return False
