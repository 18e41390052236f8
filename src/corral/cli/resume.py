"""`corral resume`."""

import argparse

from corral.cli import flags
from corral.config.run import RESUMABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser, with_member=False)
    flags.add_settings(parser, (*RESUMABLE, "env_kwargs"), show_defaults=False)
    flags.add_trust(parser)


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.cli import spread
    from corral.cli.display import Display
    from corral.runs.folder import group_names
    from corral.training.loop import resume

    if group_names(folder := storage.real_path(storage.given_path("DIR", arguments.folder))):
        chosen = {"snapshot": arguments.snapshot} if arguments.snapshot else {}
        return spread.follow(folder, {**chosen, **flags.given_settings(arguments)}, arguments.trust)
    with Display() as display:
        result = resume(
            arguments.folder,
            snapshot=arguments.snapshot,
            trust=arguments.trust,
            on_progress=display.show,
            **flags.given_settings(arguments),
        )
    display.conclude(result)
    return 0
