"""A `Config` as the plain data that a run folder holds."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from corral.algorithms.config import OWN_SECTION, Config
from corral.algorithms.own.settings import FromReplayConfig
from corral.algorithms.record import AlgorithmRecord
from corral.algorithms.registry import ALGORITHMS
from corral.config import credentials, values
from corral.config.algorithms import AlgorithmConfig
from corral.config.env_kwargs import storable, with_arguments
from corral.config.literals import LEFT_OUT, to_literal
from corral.config.settings import Settings, checked
from corral.pool.recipes import import_name, import_names, written_down

CODE = ("encoder", "actor", "critic", "extra_loss", "symmetry", "algo")
"""The settings that may each hold one piece of the user's code."""
FROM_PYTHON = ("env", "env_kwargs", "member_env_kwargs", "wrappers", *CODE)
"""What a run folder may be unable to write down, beside the callbacks."""
_GIVEN = "given from Python"
_STAND_INS = {"env": _GIVEN, **dict.fromkeys(CODE, "given:from Python")}


def as_written(config: Config) -> dict[str, Any]:
    """Every setting that is set and in use. One that only Python can hold is None."""
    settings = _as_mapping(config) | written_down(config, config.env)
    settings |= {key: import_name(settings[key]) for key in CODE if key in settings}
    settings["num_envs"] = config.envs_per_member
    settings["callbacks"] = import_names(config.callbacks)
    settings["member_env_kwargs"] = as_literals(config.member_env_kwargs)
    if config.eval_env_kwargs:
        settings["eval_env_kwargs"] = to_literal(config.eval_env_kwargs)
    for key in ("init", "teacher"):
        if not isinstance(getattr(config, key), str | None):
            settings[key] = _GIVEN  # A resumed run needs to know only that there was one.
    unused = {"out", OWN_SECTION, *ALGORITHMS} - {config.section}
    return {key: value for key, value in settings.items() if key not in unused}


def as_shown(config: Config) -> dict[str, Any]:
    """The same with a placeholder for each secret, and with `eval_env_kwargs` as a table."""
    settings = as_written(config) | {"eval_env_kwargs": storable(config.eval_env_kwargs)}
    return with_arguments(settings, functools.partial(credentials.concealed, keep=False))


def as_flat(config: Config) -> dict[str, Any]:
    """The settings by full keys, such as `ppo.clip` and `env_kwargs.size`, to show. What is not plain data is text."""
    flat: dict[str, Any] = {}
    for key, value in as_shown(config).items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": _plain(one) for name, one in value.items()}
        else:
            flat[key] = _GIVEN if value is None else _plain(value)
    return flat


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | str):
        return value
    if value is LEFT_OUT:
        return _GIVEN
    return to_literal(list(value) if isinstance(value, tuple) else value) or _GIVEN


def as_literals(tables: Sequence[Mapping[str, Any]]) -> list[str | None] | None:
    """Each table as Python text. None if any has no such text."""
    texts = [to_literal(table) for table in tables]
    return texts if all(texts) else None


def parsed(settings: Mapping[str, Any], unsaved: Collection[str]) -> Config:
    """Stored settings as a `Config` to look at. None of the user's code is imported for it.

    What could not be written down has a stand-in.
    """
    stored = {key.replace("-", "_"): value for key, value in settings.items()}
    complete = {key: value for key, value in _STAND_INS.items() if key in unsaved} | stored
    # A `Config` refuses arguments that were left out, since no env could be built from it.
    arguments = checked("env_kwargs", complete.pop("env_kwargs", {}), values.table)
    kind = _WithoutAlgorithm if ":" in str(complete.get("algo")) else Config
    config = kind.from_mapping(complete)
    object.__setattr__(config, "env_kwargs", arguments)
    return config


class _WithoutAlgorithm(Config):
    """The settings of a run with the user's algorithm, which is never imported, and so checks nothing."""

    @property
    def record(self) -> AlgorithmRecord:
        return AlgorithmRecord(title=self.algo, settings=FromReplayConfig, make_learner=NotImplementedError)

    @property
    def algorithm(self) -> AlgorithmConfig:
        return self.record.settings()

    def _check_algorithm(self) -> None:
        pass

    def _check_search(self) -> None:
        pass


def _as_mapping(settings: Settings) -> dict[str, Any]:
    return {
        key: _as_mapping(value) if isinstance(value, Settings) else value
        for key, value in settings.as_dict().items()
        if value is not None
    }
