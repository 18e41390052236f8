"""A Sphinx extension that replaces each `<!-- generated: NAME -->` in a page with Markdown made from the code."""

import argparse
import importlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import Field

from sphinx.application import Sphinx

from corral.algorithms.config import Config
from corral.algorithms.own.settings import FromFragmentsConfig, FromReplayConfig
from corral.algorithms.registry import ALGORITHMS
from corral.cli import COMMANDS, flags, topics
from corral.config.algorithms import AlgorithmConfig
from corral.devices.known_errors import KnownError, table

_OWN_ALGORITHMS = {
    "Your own algorithm, from fragments": FromFragmentsConfig,
    "Your own algorithm, from replay": FromReplayConfig,
}


def settings() -> Iterator[str]:
    fields = Config.fields_by_key()
    for topic, keys in topics.by_topic().items():
        if topic in ALGORITHMS:
            yield from _algorithm(f"`{topic}`", ALGORITHMS[topic].settings)
        else:
            yield f"## `{topic}`"
            yield _settings_table({key: fields[key] for key in ["env"] * (topic == "run") + keys})
    for title, kind in _OWN_ALGORITHMS.items():
        yield from _algorithm(title, kind)


def commands() -> Iterator[str]:
    """Each one's own arguments. Its settings are only named, since the tables above explain them."""
    fields = Config.fields_by_key()
    for name, (module, summary) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"corral.cli.{module}").add_arguments(parser)
        own = [one for one in parser._actions if one.dest not in fields or not one.option_strings]
        keys = [one.dest for one in parser._actions if one not in own]
        yield f"### `corral {name}`"
        yield summary
        yield _table(["Argument", "Meaning"], [[_usage(one), _plain(one.help or "")] for one in own])
        if len(keys) > len(fields) / 2:
            yield "It also takes the settings above."
        elif keys:
            yield f"It also takes {', '.join(f'`{flags.flag_of(key)}`' for key in keys)}."


def known_errors() -> Iterator[str]:
    by_cause: dict[str, list[KnownError]] = {}
    for error in table():
        by_cause.setdefault(error.cause, []).append(error)
    for errors in by_cause.values():
        yield "\n".join(["```text", *(error.string for error in errors), "```"])
        yield f"{_plain(errors[0].cause)} **Fix:** {_plain(errors[0].fix)}"


def _algorithm(title: str, kind: type[AlgorithmConfig]) -> Iterator[str]:
    yield f"## {title}"
    yield _settings_table(kind.fields_by_key())
    ranges = [
        [f"`{name}`", f"{one['low']:g}", f"{one['high']:g}", one["scale"]]
        for name, one in kind.default_search.items()
    ]
    yield _table(["By default, PBT searches", "From", "To", "Scale"], ranges)


def _settings_table(fields: Mapping[str, Field]) -> str:
    return _table(["Setting", "Default", "Meaning"], [_setting(key, field) for key, field in fields.items()])


def _setting(key: str, field: Field) -> list[str]:
    """Where a default depends on something, the help ends by saying it in words."""
    meaning, _, in_words = field.metadata["help"].partition(" Default: ")
    default = field.metadata["default"]
    usual = "not set" if default in (None, (), {}) else flags.as_typed(default)
    per_member = " *Members may differ.*" if field.metadata["item"] else ""
    return [f"`{key}`", _plain(in_words.removesuffix(".") or usual), _plain(meaning) + per_member]


def _usage(argument: argparse.Action) -> str:
    value = [] if argument.nargs == 0 else [str(argument.metavar or argument.dest.upper())]
    return f"`{' '.join([*argument.option_strings[:1], *value])}`"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def _plain(text: str) -> str:
    """Help is plain text with `code`, so nothing else in it may count as Markdown."""
    return re.sub(r"(`.*?`)|([*_|<\[])", lambda found: found[1] or f"\\{found[2]}", text)


def _fill_in(app: Sphinx, page: str, source: list[str]) -> None:
    parts = {"settings": settings, "commands": commands, "known_errors": known_errors}
    text = source[0].replace("](../CHANGELOG.md", "](changelog.md")  # The page that includes it.
    source[0] = re.sub(r"<!-- generated: (\w+) -->", lambda found: "\n\n".join(parts[found[1]]()), text)


def setup(app: Sphinx) -> None:
    app.connect("source-read", _fill_in)
