"""A `Config` as the plain data that a run folder holds."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from corral.algorithms.config import OWN_SECTION, Config
from corral.algorithms.registry import ALGORITHMS
from corral.config import values
from corral.config.literals import to_literal
from corral.config.settings import Settings, checked
from corral.pool.recipes import import_name, import_names, written_down

CODE = ("encoder", "actor", "critic", "extra_loss", "algo")
"""The settings that may each hold one piece of the user's code."""
FROM_PYTHON = ("env", "env_kwargs", "member_env_kwargs", "wrappers", *CODE)
"""What a run folder may be unable to write down, beside the callbacks."""
_GIVEN = "given from Python"
_STAND_INS = {"env": _GIVEN, **dict.fromkeys(CODE, "given:from Python")}
_NEED_THE_ALGORITHM = ("algo", OWN_SECTION, "search", "schedule")


def as_written(config: Config) -> dict[str, Any]:
    """Every setting that is set and in use. One that only Python can hold is None."""
    settings = _as_mapping(config) | written_down(config, config.env)
    settings |= {key: import_name(settings[key]) for key in CODE if key in settings}
    settings["num_envs"] = config.envs_per_member
    settings["callbacks"] = import_names(config.callbacks)
    settings["member_env_kwargs"] = as_literals(config.member_env_kwargs)
    if config.eval_env_kwargs:
        settings["eval_env_kwargs"] = to_literal(config.eval_env_kwargs)
    if not isinstance(config.init, str | None):  # A resumed run needs to know only that there was one.
        settings["init"] = _GIVEN
    unused = {"out", OWN_SECTION, *ALGORITHMS} - {config.section}
    return {key: value for key, value in settings.items() if key not in unused}


def as_flat(config: Config) -> dict[str, Any]:
    """The settings by full keys, such as `ppo.clip` and `env_kwargs.size`, to show. What is not plain data is text."""
    settings = as_written(config)
    settings["eval_env_kwargs"] = config.eval_env_kwargs
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": _plain(one) for name, one in value.items()}
        else:
            flat[key] = _GIVEN if value is None else _plain(value)
    return flat


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | str):
        return value
    return to_literal(list(value) if isinstance(value, tuple) else value) or _GIVEN


def as_literals(tables: Sequence[Mapping[str, Any]]) -> list[str | None] | None:
    """Each table as Python text. None if any has no such text."""
    texts = [to_literal(table) for table in tables]
    return texts if all(texts) else None


def parsed(settings: Mapping[str, Any], unsaved: Collection[str]) -> Config:
    """Stored settings as a `Config` to look at. None of the user's code is imported for it.

    What could not be written down has a stand-in.
    """
    checkable = {key: value for key, value in _STAND_INS.items() if key in unsaved} | dict(settings)
    # A `Config` refuses arguments that were left out, since no env could be built from it.
    unchecked = {"env_kwargs": checked("env_kwargs", checkable.pop("env_kwargs", {}), values.table)}
    if ":" in str(checkable.get("algo")):
        for key in checkable.keys() & _NEED_THE_ALGORITHM:
            unchecked[key] = checked(key, checkable.pop(key), Config.fields_by_key()[key].metadata["parse"])
    config = Config.from_mapping(checkable)
    for key, value in unchecked.items():
        object.__setattr__(config, key, value)
    return config


def _as_mapping(settings: Settings) -> dict[str, Any]:
    fields = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {
        key: _as_mapping(value) if isinstance(value, Settings) else value
        for key, value in fields.items()
        if value is not None
    }
