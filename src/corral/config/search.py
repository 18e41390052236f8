"""Search spaces and schedules: tables that name the settings in which members differ."""

import math
from collections.abc import Mapping
from typing import Any

from corral.config import values
from corral.config.algorithms import AlgorithmConfig
from corral.config.settings import checked, suggestion
from corral.errors import ConfigError

SCALES = ("linear", "log", "one-minus-log", "integer", "choice")
_SHAPES = (
    "num_envs",
    "memory",
    "memory_size",
    "memory_layers",
    "encoder",
    "channels",
    "kernel_sizes",
    "strides",
)
SHAPING = "shaping."
"""The start of a name that is one of the env's reward weights, and not one of the algorithm's settings."""

Range = Mapping[str, Any]
"""A `scale`, with `low` and `high`, or with `choices`."""
Space = Mapping[str, Range]

_MOST_SETTINGS = 256
_finite = values.number(-math.inf)


def parse_space(table: Mapping[str, Any], algorithm: AlgorithmConfig) -> dict[str, Range]:
    """In the order of their names, so that the order in which they were typed does not change a run."""
    named = _by_name("search", table, algorithm)
    return {name: _range(f"search.{name}", *named[name]) for name in sorted(named)}


def parse_schedule(entries: tuple[Mapping[str, Any], ...], algorithm: AlgorithmConfig) -> tuple[dict, ...]:
    parsed: list[dict[str, Any]] = []
    for entry in entries:
        if "step" not in entry:
            raise ConfigError("An entry of schedule has no step. Give each the step from which it holds.")
        step = checked("schedule.step", entry["step"], values.whole(0))
        if parsed and step <= parsed[-1]["step"]:
            raise ConfigError(
                f"schedule has step {step:,} after {parsed[-1]['step']:,}. Make the steps rise."
            )
        named = _by_name("schedule", {key: one for key, one in entry.items() if key != "step"}, algorithm)
        parsed.append({"step": step, **{key: checked(f"schedule.{key}", *one) for key, one in named.items()}})
        for name in named:
            if name.startswith(SHAPING) and (parsed[0]["step"] or name not in parsed[0]):
                raise ConfigError(
                    f"schedule changes {name}, which has no first value. Give it one at step 0."
                )
    return tuple(parsed)


def contains(bounds: Range, value: float) -> bool:
    return value in bounds["choices"] if "choices" in bounds else bounds["low"] <= value <= bounds["high"]


def _by_name(
    table: str, entries: Mapping[str, Any], algorithm: AlgorithmConfig
) -> dict[str, tuple[Any, values.Parser]]:
    """Each entry with its setting's parser. `ppo.clip` and `clip` are one name, dotted or in a nested table."""
    fields = algorithm.fields_by_key()
    known = algorithm.tunables()
    flat = []
    for key, entry in entries.items():
        nests = f"{key}." in (SHAPING, algorithm.prefix) and isinstance(entry, Mapping)
        flat += [(f"{key}.{inner}", one) for inner, one in entry.items()] if nests else [(key, entry)]
    if len(flat) > _MOST_SETTINGS:
        raise ConfigError(f"{table} names {len(flat):,} settings. Use at most {_MOST_SETTINGS}.")
    named = {}
    for key, entry in flat:
        name = key if key.startswith(SHAPING) else key.replace("-", "_").removeprefix(algorithm.prefix)
        field = fields.get(algorithm.prefix + name)
        if name in named:
            raise ConfigError(f"{table} names {name} twice. Remove one.")
        if name not in known and not name.startswith(SHAPING):
            if field and field.metadata["item"]:
                problem = f"is off. Give {algorithm.prefix}{name} a first value."
            elif field or name in _SHAPES:
                problem = (
                    "is the same for all members, since they share the shapes of their networks and batches."
                )
            else:
                problem = f"is no setting of {algorithm.prefix[:-1]}.{suggestion(name, known)}"
            raise ConfigError(
                f"{table} names {key}, which {problem} Members can differ in {', '.join(known)} and {SHAPING}NAME."
            )
        named[name] = entry, setting_parser(algorithm, name)
    return named


def setting_parser(algorithm: AlgorithmConfig, name: str) -> values.Parser:
    """For one member's value of a setting, or of a reward weight."""
    field = algorithm.fields_by_key().get(algorithm.prefix + name)
    return field.metadata["item"] if field else _finite


def _range(key: str, entry: Any, parse: values.Parser) -> Range:
    keys = set(entry) - {"scale"} if isinstance(entry, Mapping) else None
    if keys not in ({"low", "high"}, {"choices"}):
        raise ConfigError(
            f'{key} is {entry!r}. Use {{ low = 1e-5, high = 1e-3, scale = "log" }}, or {{ choices = [0.1, 0.2] }}.'
        )
    if "choices" in entry:
        checked(f"{key}.scale", entry.get("scale", "choice"), values.choice("choice"))
        choices = sorted(set(checked(f"{key}.choices", entry["choices"], values.listed(parse))))
        if len(choices) < 2:
            raise ConfigError(f"{key}.choices leaves nothing to choose. Give at least two values.")
        return {"scale": "choice", "choices": choices}
    low, high = (checked(f"{key}.{name}", entry[name], parse) for name in ("low", "high"))
    allowed = ("integer",) if isinstance(low, int) else SCALES[:-1]
    typed = str(entry.get("scale", allowed[0])).replace("_", "-")
    scale = checked(f"{key}.scale", typed, values.choice(*allowed))
    problems = {
        "low must be below high": low >= high,
        "a log scale needs low above 0": scale == "log" and low <= 0,
        "a one-minus-log scale needs high below 1": scale == "one-minus-log" and high >= 1,
        "an integer scale needs whole numbers": scale == "integer" and bool(low % 1 or high % 1),
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise ConfigError(f"{key} goes from {low:g} to {high:g}, but {found[0]}.")
    return {"scale": scale, "low": low, "high": high}
