"""`corral train`."""

import argparse
from pathlib import Path
from typing import Any

from corral.algorithms.config import Config
from corral.cli import flags, topics
from corral.config import values
from corral.config.files import overlay, read_text
from corral.config.settings import checked
from corral.config.stored_defaults import choices_in, unsaved_in
from corral.errors import ConfigError
from corral.terminal import printable

_FIRST = (
    "algo",
    "preset",
    "steps",
    "minutes",
    "population",
    "pbt",
    "env_kwargs",
    "num_envs",
    "eval_steps",
    "seed",
    "out",
)
_EXAMPLES = """examples:
  corral train CartPole-v1 --steps 1e5                    One agent, with PPO.
  corral train Hopper-v5 --population 5 --eval-steps 5e4  Five seeds, evaluated as they learn.
  corral train my_envs:Reach --algo sac --out runs/reach  Your own env, from my_envs.py."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="Show every setting and its cause. Train nothing."
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.usage = "corral train ENV [--algo ALGO] [--steps N] [--population P] [--out DIR] [...]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"{_EXAMPLES}\n\n{topics.overview(_FIRST)}"
    parser.add_argument("env", nargs="?", metavar="ENV", help=Config.fields_by_key()["env"].metadata["help"])
    flags.add_settings(parser, _FIRST)
    parser.add_argument("--config", metavar="FILE", help="A TOML file with a key per flag. Flags win.")
    parser.add_argument(
        "--help-all", nargs="?", metavar="TOPIC", action=topics.FullHelp, help="Explain the other settings."
    )
    flags.add_trust(parser)
    others = [key for key in Config.fields_by_key() if key not in ("env", *_FIRST)]
    flags.add_settings(parser, others, hidden=True)


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    typed = flags.given_settings(arguments)
    if not arguments.config:
        return typed
    file = Path(checked("config", arguments.config, values.path))
    text = read_text(file)
    settings = overlay(choices_in(text, file), typed)
    written = {key.replace("-", "_") for key in settings}
    if missing := [key for key in unsaved_in(text) or _unsaved_by_run(file) if key not in written]:
        raise ConfigError(
            printable(
                f"The run that wrote {file} got its {' and '.join(missing)} from Python, which the file cannot "
                f"hold. Put such code in a module, and give {' and '.join(map(flags.flag_of, missing))}. "
                "To train without, use a copy of the file that lacks the comment on it."
            )
        )
    return settings


def _unsaved_by_run(file: Path) -> list[str]:
    """What the run's folder says, since an older file has no comment on it."""
    if file.name != "config.toml" or not file.with_name("run.json").is_file():
        return []
    from corral.runs.folder import RunFolder

    return [key for key in RunFolder(file.parent).unsaved() if "." not in key]


def run(arguments: argparse.Namespace) -> int:
    config = Config.from_mapping(settings_of(arguments))

    from corral.cli.display import Display
    from corral.training.dry_run import dry_run
    from corral.training.loop import train

    if arguments.dry_run:
        print(dry_run(config, trust=arguments.trust))
        return 0
    with Display() as display:
        result = train(config, display.show, trust=arguments.trust)
    display.conclude(result)
    return 0
