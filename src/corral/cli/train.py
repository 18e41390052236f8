"""`corral train`."""

import argparse
from pathlib import Path
from typing import Any

from corral.algorithms.config import Config
from corral.cli import flags
from corral.config import values
from corral.config.files import overlay, read_settings
from corral.config.settings import checked

_FIRST = ("algo", "steps", "population", "pbt", "num_envs", "seed", "out")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "corral train ENV [--algo ALGO] [--steps N] [--population P] [--out DIR] [...]"
    parser.add_argument("env", nargs="?", metavar="ENV", help=Config.fields_by_key()["env"].metadata["help"])
    parser.add_argument("--config", metavar="FILE", help="A TOML file with a key per flag. Flags win.")
    flags.add_settings(
        parser,
        dict.fromkeys([*_FIRST, *(key for key in Config.fields_by_key() if key not in ("env", "schedule"))]),
    )


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    from_file = (
        read_settings(Path(checked("config", arguments.config, values.path))) if arguments.config else {}
    )
    return overlay(from_file, flags.given_settings(arguments))


def run(arguments: argparse.Namespace) -> int:
    config = Config.from_mapping(settings_of(arguments))

    from corral.cli.display import Display
    from corral.training.loop import train

    with Display() as display:
        result = train(config, display.show)
    display.conclude(result)
    return 0
