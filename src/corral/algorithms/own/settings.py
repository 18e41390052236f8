"""The settings of a subclass of `corral.Algorithm`: Corral's for its kind, and those in its `defaults`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.config import values
from corral.config.adam import AdamConfig
from corral.config.algorithms import (
    MOST_EPOCHS,
    AlgorithmConfig,
    OnPolicyConfig,
    PerMember,
    ReplayConfig,
    between,
    rate_schedule,
    tunable,
)
from corral.config.settings import checked, setting
from corral.errors import ConfigError

PREFIX = "algo_settings."


def sequence_steps() -> Any:
    return setting(16, values.whole(1), "With memory: how many steps gradients reach back.")


def _gradient_limit() -> Any:
    return tunable(None, values.positive, "Each loss's gradient is clipped to this. Default: it is not.")


@dataclass(frozen=True, kw_only=True)
class FromFragmentsConfig(OnPolicyConfig, AdamConfig):
    prefix: ClassVar[str] = PREFIX

    epochs: int = setting(1, values.whole(1, MOST_EPOCHS), "Passes over each fragment.")
    minibatch: int = setting(256, values.whole(1), "Samples per gradient step.")
    sequence_steps: int = sequence_steps()
    max_gradient_norm: PerMember | None = _gradient_limit()

    def for_many_rows(self, envs: int) -> dict[str, Any]:
        return super().for_many_rows(envs) | {"minibatch": 8 * envs}


@dataclass(frozen=True, kw_only=True)
class FromReplayConfig(ReplayConfig, AdamConfig):
    prefix: ClassVar[str] = PREFIX
    default_search: ClassVar[Mapping[str, Any]] = {
        **ReplayConfig.default_search,
        "learning_rate": between(3e-5, 3e-3, "log"),
    }

    learning_rate: PerMember = tunable(3e-4, values.number(0), "Adam's step size.")
    learning_rate_schedule: str = rate_schedule("constant")
    max_gradient_norm: PerMember | None = _gradient_limit()

    @property
    def needs_torch(self) -> bool:
        return super().needs_torch or self.max_gradient_norm is not None


def with_defaults(
    base: type[AlgorithmConfig], defaults: Mapping[str, Any], owner: str
) -> type[AlgorithmConfig]:
    """A subclass of `base` with these defaults. A name that it does not have becomes a new setting."""
    known = {field.name: field.metadata for field in base._declared()}
    fields = []
    for name, default in defaults.items():
        label = f"{owner}.defaults[{name!r}]"
        if name in known:
            old = known[name]
            default = checked(label, default, old["item"] or old["parse"])
            field = setting(default, old["parse"], old["help"], many=old["many"], item=old["item"])
        elif (
            not str(name).isidentifier() or name.startswith("_") or name == "progress" or hasattr(base, name)
        ):
            raise ConfigError(f"{label} cannot be a setting's name. Choose another.")
        else:
            field = _new_setting(label, default)
        fields.append((name, Any, field))
    namespace: dict[str, Any] = {"prefix": PREFIX, "authors": frozenset(defaults)}
    return dataclasses.make_dataclass(
        owner, fields, bases=(base,), namespace=namespace, frozen=True, kw_only=True
    )


def _new_setting(label: str, default: Any) -> Any:
    if isinstance(default, float):
        return tunable(checked(label, default, _any_number), _any_number, "")
    if isinstance(default, tuple | list) and all(isinstance(one, int) for one in default):
        return setting(tuple(default), values.listed(_any_whole_number, commas=True), "", many=True)
    parsers: dict[type, values.Parser] = {bool: values.switch, int: _int_as_its_default, str: str}
    if type(default) not in parsers:
        raise ConfigError(f"{label} is {default!r}. Use a float, an int, a bool, text, or a tuple of ints.")
    return setting(default, parsers[type(default)], "")


def _int_as_its_default(value: Any) -> int:
    try:
        return _any_whole_number(value)
    except ValueError:
        raise ValueError(
            "a whole number, as its default is. For a float, write the default with a point"
        ) from None


_any_number = values.number(-math.inf)
_any_whole_number = values.whole(-(2**53) + 1)
