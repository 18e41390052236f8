"""`corral doctor`."""

import argparse
import json
import shutil
import sys

from corral.cli import flags
from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import SimulatorConfig
from corral.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [ENV] [options] [-- COMMAND ...]"
    parser.epilog = (
        "With ENV or COMMAND, a failure is followed by one more run for each candidate fix. "
        "With --gpus, the exports and arguments for your own script are printed."
    )
    parser.set_defaults(command=())
    parser.add_argument("env", metavar="ENV", nargs="?", help="An env to import, build, reset and step.")
    parser.add_argument("--render", action="store_true", help="Also render a frame of ENV.")
    parser.add_argument(
        "--timeout-s", metavar="S", default=60, help="Seconds for one phase of ENV or one run of COMMAND. Default: 60."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags.add_settings(parser, ("gpus", "python", "env_kwargs"))


def run(arguments: argparse.Namespace) -> int:
    from corral.doctor.checkup import check_up
    from corral.doctor.text import as_text
    from corral.pool.incident import printable

    def announce(label: str) -> None:
        print(printable(f"Trying {label} ..."), file=sys.stderr)

    config, command = SimulatorConfig.from_mapping(flags.given_settings(arguments)), arguments.command
    if config.env and command:
        raise ConfigError("Give either ENV or -- COMMAND, not both.")
    if not config.env and (arguments.render or config.env_kwargs):
        raise ConfigError("--render and --env-kwargs need an ENV, as in: corral doctor Hopper-v5 --render")
    if command and not shutil.which(command[0]):
        raise ConfigError(f"{command[0]!r} is not a program. Write it as in: corral doctor -- python train.py")
    timeout_s = checked("timeout_s", arguments.timeout_s, values.positive)
    report = check_up(config, command, arguments.render, timeout_s, announce)
    print(json.dumps(report) if arguments.json else as_text(report))
    return 0 if report["healthy"] else 1
