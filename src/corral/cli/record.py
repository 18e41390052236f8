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
    from corral.runs import choice
    from corral.runs.dataset_writer import DatasetWriter
    from corral.runs.folder import RunFolder
    from corral.runs.trust import require_for_evaluation
    from corral.training.evaluation.recording import record

    writer = DatasetWriter(arguments.dataset)
    folder = RunFolder.open(arguments.folder)
    saved = folder.snapshots.open(arguments.snapshot)
    settings = flags.given_settings(arguments)
    require_for_evaluation(folder, saved, arguments.trust, settings)
    member = folder.chosen_member(saved, arguments.member)
    done = record(folder, saved, member, arguments.episodes, writer, settings, not arguments.sample)
    print(
        printable(
            f"Wrote {done.episodes:,} episodes of member {member} at step {choice.step_of(saved, member):,} to "
            f"{writer.folder}: {done.steps:,} steps, with a mean return of {done.mean_return:,.2f}."
        )
    )
    if done.failed:
        print(f"{done.failed:,} more crashed, or gave a NaN or an infinity, and were left out.")
    if reason := choice.reason(saved, member):
        print(printable(reason))
    return 0
