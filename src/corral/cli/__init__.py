"""The `corral` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`.

A module imports what is slow inside `run`, so that help and usage errors are instant.
"""

import argparse
import contextlib
import importlib
import io
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from corral.cli.command_line import hide_secrets
from corral.config.settings import suggestion
from corral.errors import ConfigError, CorralError, CorralWarning
from corral.host import own_modules
from corral.terminal import fill_closed_descriptors, forgiving_output, printable
from corral.version import VERSION

COMMANDS = {
    "train": ("train", "Train one agent or a population."),
    "spread": ("spread", "Train one population with PBT across a Ray cluster."),
    "resume": ("resume", "Go on with a run from its latest snapshot."),
    "eval": ("evaluate", "Score a trained agent on fresh episodes."),
    "record": ("record", "Write a trained agent's episodes as a Minari dataset."),
    "report": ("report", "Write one HTML page about some runs."),
    "export": ("export", "Write a trained policy as ONNX, TorchScript or C, or its PBT schedule as TOML."),
    "doctor": ("doctor", "Check GPUs and drivers, or find the fix for a failing env or script."),
    "replay": ("replay", "Play the episode of a recorded crash again."),
    "tune": ("tune", "Find the fastest numbers of workers and envs."),
}
"""Each command's module and summary."""
_ANSWER_IN_PRINT = ("eval", "doctor", "tune")
"""The commands that have failed if what they print is lost."""


def main(words: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is 0 if done, 1 if the run or a check failed, 2 for bad usage, and 128 + N after signal N.
    """
    is_whole_process = words is None
    words = list(sys.argv[1:] if words is None else words)
    fill_closed_descriptors()
    with forgiving_output() as losses:
        status = _dispatch(words)
        if status > 128 and is_whole_process:
            _ignore_repeated_signal(status - 128)
        sys.stdout.flush()
        if losses and not isinstance(losses[0], BrokenPipeError) and words[0] in _ANSWER_IN_PRINT:
            _tell(f"error: Cannot write to standard output: {losses[0].strerror}.")
            return status or 1
        return status


def _ignore_repeated_signal(number: int) -> None:
    """The run is saved, and a signal that is sent again should not change the exit status."""
    if number != signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="corral", description="Train RL agents on many simulators at once.")
    parser.add_argument("--version", action="version", version=f"corral {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    if not words or words[0] not in COMMANDS:
        if words and not words[0].startswith("-"):
            parser.error(f"there is no command {words[0]!r}.{suggestion(words[0], COMMANDS)}")
        parser.parse_args(words or ["--help"])
    module_name, _ = COMMANDS[words[0]]
    module = importlib.import_module(f"corral.cli.{module_name}")
    subparser = commands.choices[words[0]]
    module.add_arguments(subparser)
    takes_command = subparser.get_default("command") is not None
    if takes_command and "--" in words:  # argparse would not say where it stood.
        subparser.set_defaults(command=words[words.index("--") + 1 :])
        words = words[: words.index("--")]
    arguments, unknown = subparser.parse_known_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):  # A folder's name must not end a run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    hide_secrets(arguments)
    try:
        if unknown:
            raise ConfigError(
                f"{unknown[0]!r} is not an argument of {subparser.prog}.{_hint(unknown[0], subparser, arguments)}"
            )
        with _own_modules_first(), warnings.catch_warnings():
            warnings.simplefilter("always", CorralWarning)
            warnings.showwarning = _show_warning
            return module.run(arguments)
    except CorralError as error:
        _tell("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt as interrupt:
        _tell("\n".join([_headline(interrupt), *getattr(interrupt, "__notes__", [])]))
        return 128 + getattr(interrupt, "number", signal.SIGINT)


@contextlib.contextmanager
def _own_modules_first() -> Iterator[None]:
    """A module that the user names is looked for in the current folder before anywhere else."""
    before = list(sys.path)
    with contextlib.suppress(FileNotFoundError):  # The current folder may be gone.
        sys.path.insert(0, own_modules.marker(Path.cwd()))
    try:
        yield
    finally:
        sys.path[:] = before


def _headline(interrupt: KeyboardInterrupt) -> str:
    name = getattr(interrupt, "name", "SIGINT")
    return "Interrupted." if name == "SIGINT" else f"Interrupted by {name}."


def _hint(word: str, command: argparse.ArgumentParser, arguments: argparse.Namespace) -> str:
    """A sentence on what to write in place of an unknown argument."""
    flag = word.partition("=")[0]
    known = command._option_string_actions
    if flag.endswith("seeds") and "--population" in known:  # The nearest flag, --seed, would train only one.
        return " To train N seeds, give --population N."
    of_algorithm = f"--{getattr(arguments, 'algo', None) or 'ppo'}.{flag.lstrip('-')}"
    if of_algorithm in known:
        return f" Did you mean {of_algorithm}?"
    return suggestion(flag.removeprefix("--"), known, "--") or f" See `{command.prog} --help`."


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _tell(f"warning: {message}")


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
