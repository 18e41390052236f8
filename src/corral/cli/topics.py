"""The help of `corral train`: the first flags in full, and the others by topic."""

import argparse
import inspect
import textwrap
from collections.abc import Collection
from typing import Any

from corral.algorithms.config import Config
from corral.cli import flags
from corral.config.settings import suggestion

_GENERAL = "run"
_WIDTH = 100


def by_topic() -> dict[str, list[str]]:
    """Every setting that has a flag. Its topic is its algorithm, or the module of `config` that declares it."""
    topics: dict[str, list[str]] = {_GENERAL: []}
    for key in sorted(Config.fields_by_key(), key=lambda key: "." in key):
        if key != "env":
            topics.setdefault(key.rpartition(".")[0] or _declared_in(key), []).append(key)
    return topics


def overview(shown: Collection[str]) -> str:
    """Names the flags that are not `shown`."""
    lines = ["More settings. `--help-all TOPIC` explains those of a topic, and `--help-all` all of them."]
    for topic, keys in by_topic().items():
        names = [flags.flag_of(key) for key in keys if key not in shown]
        if "." in keys[0]:
            names = [f"{names[0]} and {len(names) - 1} more"]
        lines += textwrap.wrap(
            " ".join(names),
            _WIDTH,
            initial_indent=f"  {topic:<12}",
            subsequent_indent=" " * 14,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


class FullHelp(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        topics = by_topic()
        if values is not None and values not in topics:
            parser.error(
                f"there is no topic {values!r}.{suggestion(values, topics)} There are: {', '.join(topics)}."
            )
        full = argparse.ArgumentParser(prog=parser.prog, usage=parser.usage, add_help=False)
        for topic in [values] if values else topics:
            has_lists = any(Config.fields_by_key()[key].metadata["item"] for key in topics[topic])
            title = f"{topic} (X... is one value, or one per member)" if has_lists else topic
            flags.add_settings(full.add_argument_group(title), topics[topic])
        full.print_help()
        parser.exit()


def _declared_in(key: str) -> str:
    declarers = [kind for kind in Config.__mro__ if key in inspect.get_annotations(kind)]
    package, _, module = declarers[-1].__module__.rpartition(".")
    return module if package == "corral.config" else _GENERAL
