"""`corral doctor`."""

import argparse
import json
import sys

from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [ENV] [options] [-- COMMAND ...]"
    parser.epilog = (
        "With ENV or COMMAND, a failure is followed by one more run for each candidate fix. "
        "With --gpus, the exports and arguments for your own script are printed."
    )
    parser.set_defaults(command=())
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="An env to run, and to check against its contract."
    )
    parser.add_argument("--render", action="store_true", help="Also render a frame of ENV.")
    parser.add_argument(
        "--timeout-s",
        metavar="S",
        default=60,
        help="Seconds for one phase of ENV or one run of COMMAND. Default: 60.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags.add_settings(
        parser, ("gpus", "python", "env_kwargs", "wrappers", "max_episode_steps", "action_mask")
    )


def run(arguments: argparse.Namespace) -> int:
    from corral.diagnosis.checkup import DoctorConfig, check_up
    from corral.diagnosis.text import as_text
    from corral.terminal import printable

    def announce(label: str) -> None:
        print(printable(f"Trying {label} ..."), file=sys.stderr)

    own = {name: getattr(arguments, name) for name in ("command", "render", "timeout_s")}
    report = check_up(DoctorConfig(**flags.given_settings(arguments), **own), announce)
    print(json.dumps(report) if arguments.json else as_text(report))
    return 0 if report["healthy"] else 1
