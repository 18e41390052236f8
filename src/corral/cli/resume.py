"""`corral resume`."""

import argparse

from corral.cli import flags
from corral.config.run import RESUMABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser, with_member=False)
    flags.add_settings(parser, RESUMABLE, show_defaults=False)


def run(arguments: argparse.Namespace) -> int:
    from corral.cli.display import Display
    from corral.training.loop import resume

    with Display() as display:
        result = resume(arguments.folder, arguments.snapshot, display.show, **flags.given_settings(arguments))
    display.conclude(result)
    return 0
