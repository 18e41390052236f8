"""`corral replay`."""

import argparse
import faulthandler

from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if the episode fails again, and 0 if it does not."
    parser.add_argument("incident", metavar="INCIDENT", help="A file such as DIR/incidents/0001.json.")
    parser.add_argument(
        "--inline",
        action="store_true",
        help="Run the env in this very process, for gdb or pdb. A crash ends it.",
    )
    flags.add_settings(
        parser, ("env", "env_kwargs", "wrappers", "gpus", "python", "step_timeout_s"), show_defaults=False
    )
    flags.add_trust(parser)


def run(arguments: argparse.Namespace) -> int:
    from corral.pool.replay import play_again, prepared

    incident, changes = prepared(arguments.incident, flags.given_settings(arguments), arguments.trust)
    length = (
        f" Its episode has {incident.episode['actions'][0]['shape'][0]} actions." if incident.episode else ""
    )
    print(f"Recorded: {incident.headline}.{length}", flush=True)
    if arguments.inline:
        faulthandler.enable()
        changes |= {"backend": "inline", "gpus": ()}
    failure = play_again(incident, changes)
    if failure is None:
        print("The failure did not come back. It may depend on earlier episodes, other envs or the machine.")
        return 0
    again = failure.incident
    is_same = (again.phase, again.cause, again.signal) == (incident.phase, incident.cause, incident.signal)
    print(again, "The failure came back." if is_same else "It failed again, but in another way.", sep="\n")
    if failure.__cause__:  # Left uncaught, so that pdb stops where the env raised it.
        raise failure.__cause__
    return 1
