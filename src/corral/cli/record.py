"""`corral record`."""

import argparse

from corral.cli import flags
from corral.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser)
    parser.add_argument("--episodes", metavar="N", default=10, help="Default: 10.")
    parser.add_argument(
        "--out",
        dest="dataset",
        metavar="PATH",
        required=True,
        help="A new folder. Under Minari's own, ~/.minari/datasets, the rest of the path is the dataset's id.",
    )
    parser.add_argument(
        "--sample", action="store_true", help="Take sampled actions, not the most likely ones."
    )
    parser.add_argument("--max-episode-steps", dest="eval_max_episode_steps", metavar="N", help="Time limit.")
    overrides = ("seed", "env", "env_kwargs", "num_envs", "workers", "backend", "gpus", "python")
    flags.add_settings(parser, overrides, show_defaults=False)
    flags.add_trust(parser)


def run(arguments: argparse.Namespace) -> int:
    from corral.training.evaluation.recording import record

    chosen = {name: getattr(arguments, name) for name in ("member", "snapshot", "trust")}
    chosen |= {"deterministic": not arguments.sample, **flags.given_settings(arguments)}
    done = record(arguments.folder, arguments.dataset, arguments.episodes, **chosen)
    print(
        printable(
            f"Wrote {done.episodes:,} episodes of member {done.member} at step {done.step:,} to "
            f"{done.folder}: {done.steps:,} steps, with a mean return of {done.mean_return:,.2f}."
        )
    )
    if done.failed:
        print(f"{done.failed:,} more crashed, or gave a NaN or an infinity, and were left out.")
    if done.reason:
        print(printable(done.reason))
    return 0
