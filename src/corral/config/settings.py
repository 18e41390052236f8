"""The base of every group of settings: declared once, then parsed alike from Python, TOML and flags."""

import dataclasses
import difflib
import functools
import itertools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from corral.config.values import Parser, native
from corral.errors import ConfigError

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 400
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = 32


def setting(
    default: Any, parse: Parser, explanation: str, *, many: bool = False, item: Parser | None = None
) -> Any:
    """Declare a field. A default of None means "not set".

    `many` lets its flag take several words. `item` marks a per-member setting, and parses one member's value.
    """
    metadata = {"parse": parse, "help": explanation, "many": many, "item": item, "default": default}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def section(kind: type["Settings"]) -> Any:
    """Declare a nested group, which may be given as an instance or as a mapping."""

    def parse(value: Any) -> Settings:
        if not isinstance(value, kind | Mapping):
            raise ValueError("a table of settings")
        return value if isinstance(value, Settings) else kind.from_mapping(value)

    return dataclasses.field(default_factory=kind, metadata={"parse": parse, "section": kind})


def checked(name: str, value: Any, parse: Parser) -> Any:
    """The parsed value, or a `ConfigError` that names the setting and says what to use."""
    try:
        return parse(native(value))
    except ConfigError:
        raise
    except ValueError as expected:
        raise ConfigError(f"{name} is {_SHORT.repr(value)}. Use {expected}.") from None


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the nearest known word, or nothing. A `prefix` that all have is not compared."""
    nearest = difflib.get_close_matches(word, [one.removeprefix(prefix) for one in known], n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Parses and checks every field at construction, so no instance is ever invalid."""

    prefix: ClassVar[str] = ""

    given: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)
    """The names of the settings that were passed, even at their usual values. It is no setting itself."""

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        """Note which settings are passed.

        `dataclasses.replace` passes its changes, and then all the other fields, of which `given` is the first.
        """
        made = super().__new__(cls)
        if settings:
            vars(made)["_passed"] = [*itertools.takewhile(lambda name: name != "given", settings)]
        return made

    def __post_init__(self) -> None:
        object.__setattr__(self, "given", tuple(sorted({*self.given, *vars(self).pop("_passed", ())})))
        for field in self._declared():
            value = getattr(self, field.name)
            if value is None and field.metadata.get("default", ...) is None:
                continue
            object.__setattr__(
                self, field.name, checked(self.prefix + field.name, value, field.metadata["parse"])
            )

    def as_dict(self) -> dict[str, Any]:
        """Every setting's value by its name. A section stays an object."""
        return {field.name: getattr(self, field.name) for field in self._declared()}

    def chosen(self) -> dict[str, Any]:
        """The settings that were given, or have other than their usual values. No default changes these."""
        usual = {one.name: one.metadata["default"] for one in self._declared() if "default" in one.metadata}
        own = {name: getattr(self, name) for name in usual}
        return {name: value for name, value in own.items() if name in self.given or value != usual[name]}

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, **changes)

    @classmethod
    @functools.cache
    def _declared(cls) -> tuple[dataclasses.Field, ...]:
        return tuple(field for field in dataclasses.fields(cls) if field.name != "given")

    @classmethod
    @functools.cache
    def fields_by_key(cls) -> Mapping[str, dataclasses.Field]:
        """Every setting by its full key, such as `ppo.clip`."""
        found: dict[str, dataclasses.Field] = {}
        for field in cls._declared():
            nested = field.metadata.get("section")
            found.update(nested.fields_by_key() if nested else {cls.prefix + field.name: field})
        return found

    @classmethod
    def usual(cls, key: str) -> Any:
        """A setting's default."""
        return cls.fields_by_key()[key].metadata["default"]

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Build from keys as users type them: `num-envs` and `num_envs` are the same key."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        # `dataclasses.asdict` includes `given`, which may since have been through JSON or YAML.
        was_given = values.pop("given") if isinstance(values.get("given"), tuple | list) else None
        if unknown := values.keys() - {field.name for field in cls._declared()}:
            key = min(unknown)
            nested = [known for known in cls.fields_by_key() if known.endswith(f".{key}")]
            of_algorithm = [known for known in nested if known == f"{values.get('algo')}.{key}"]
            known = of_algorithm or nested[:1] or cls.fields_by_key()
            hint = suggestion(key, known, cls.prefix) or " See `corral train --help-all`."
            raise ConfigError(f"There is no setting {cls.prefix + key!r}.{hint}")
        return cls(**values) if was_given is None else cls(given=tuple(map(str, was_given)), **values)
