"""Flags made from settings. Their text goes to the same parsers as values from TOML and Python."""

import argparse
import re
from collections.abc import Iterable
from typing import Any

from corral.algorithms.config import Config
from corral.config import values
from corral.config.settings import checked


def add_settings(
    parser: argparse._ActionsContainer, keys: Iterable[str], show_defaults: bool = True, hidden: bool = False
) -> None:
    """Add a flag for each of these settings of `Config`."""
    fields = Config.fields_by_key()
    for key in keys:
        metadata = fields[key].metadata
        default = metadata["default"]
        options: dict[str, Any] = {}
        if metadata["parse"] is values.switch:
            options["action"] = _Switch
        else:
            last_word = re.split(r"[._]", key)[-1]
            options["metavar"] = "X" if metadata["item"] else last_word.upper()
        if metadata["many"]:
            options |= {"nargs": "+", "action": "extend"}
        elif default == ():  # A list of tables: each use of the flag gives one.
            options |= {"nargs": "+", "action": "append", "metavar": "KEY=VALUE"}
        is_unsaid = default not in (None, (), {}) and "Default:" not in metadata["help"]
        shown = f" Default: {as_typed(default)}." if show_defaults and is_unsaid else ""
        explanation = argparse.SUPPRESS if hidden else (metadata["help"] + shown).replace("%", "%%")
        parser.add_argument(flag_of(key), dest=key, help=explanation, **options)


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_run(parser: argparse.ArgumentParser, with_member: bool = True) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run folder.")
    add_snapshot(parser)
    if with_member:
        parser.add_argument("--member", metavar="M", help="Default: the best in training.")


def add_snapshot(parser: argparse.ArgumentParser) -> None:
    explanation = (
        "last, best, first, or a step. Default: the last, though a policy that proved clearly worse than an earlier "
        "one is only resumed, and not scored or exported."
    )
    parser.add_argument("--snapshot", metavar="WHICH", help=explanation)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="Run the code that someone else's folder or incident names."
    )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were typed, nested as in a TOML file."""
    fields = Config.fields_by_key()
    given: dict[str, Any] = {}
    for key, value in vars(arguments).items():
        if key in fields and value is not None:
            section, _, name = key.rpartition(".")
            # A table is parsed now, so that it adds to the file's table.
            is_table = fields[key].metadata["default"] == {}
            parsed = checked(key, value, fields[key].metadata["parse"]) if is_table else value
            table = given.setdefault(section, {}) if section else given
            table[name] = parsed
    return given


class _Switch(argparse.BooleanOptionalAction):
    """`--name` and `--no-name`; in a section, `--section.name` and `--section.no-name`."""

    def __init__(self, option_strings: list[str], **options: Any) -> None:
        super().__init__(option_strings, **options)
        section, dot, name = option_strings[0][2:].rpartition(".")
        self.option_strings = [option_strings[0], f"--{section}{dot}no-{name}"]

    def __call__(self, parser: Any, namespace: Any, _: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def as_typed(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
