"""A `Config` as the plain data that a run folder holds."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from corral.config import values
from corral.config.run import ALGORITHMS, Config
from corral.config.settings import Settings, checked
from corral.pool.recipes import import_name, written_down

FROM_PYTHON = ("env", "env_kwargs", "wrappers", "encoder")
"""What a run folder may be unable to write down."""
_STAND_INS = {"env": "given from Python", "encoder": "given:from Python"}


def as_written(config: Config) -> dict[str, Any]:
    """Every setting that is set and in use. One that only Python can hold is None."""
    named = {"num_envs": config.envs_per_member, "encoder": import_name(config.encoder)}
    settings = _as_mapping(config) | named | written_down(config, config.env)
    unused = ["out", *(name for name in ALGORITHMS if name != config.algo)]
    return {key: value for key, value in settings.items() if key not in unused}


def parsed(settings: Mapping[str, Any], unsaved: Collection[str]) -> Config:
    """Stored settings as a `Config` to look at. What could not be written down has a stand-in."""
    stand_ins = {key: value for key, value in _STAND_INS.items() if key in unsaved}
    config = Config.from_mapping({**stand_ins, **settings, "env_kwargs": {}})
    # A `Config` refuses arguments that were left out, since no env could be built from it.
    object.__setattr__(
        config, "env_kwargs", checked("env_kwargs", settings.get("env_kwargs", {}), values.table)
    )
    return config


def _as_mapping(settings: Settings) -> dict[str, Any]:
    fields = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {
        key: _as_mapping(value) if isinstance(value, Settings) else value
        for key, value in fields.items()
        if value is not None
    }
