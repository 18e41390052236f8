"""`corral eval`."""

import argparse
import dataclasses

from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser)
    parser.add_argument("--episodes", metavar="N", default=10, help="Episodes to play. Default: 10.")
    parser.add_argument("--video", metavar="FILE", help="Record the first episode, as .mp4 or .gif.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--max-episode-steps", dest="eval_max_episode_steps", metavar="N", help="Time limit.")
    overrides = ("seed", "env", "env_kwargs", "num_envs", "workers", "backend", "gpus", "python")
    flags.add_settings(parser, overrides, show_defaults=False)


def run(arguments: argparse.Namespace) -> int:
    from corral.storage import to_json
    from corral.terminal import printable
    from corral.training.evaluation import evaluate
    from corral.training.evaluator import STEP_CAP

    result = evaluate(
        arguments.folder,
        arguments.episodes,
        member=arguments.member,
        snapshot=arguments.snapshot,
        video=arguments.video,
        **flags.given_settings(arguments),
    )
    if arguments.json:
        print(to_json(dataclasses.asdict(result)))
        return 0
    print(
        f"Member {result.member} at step {result.step:,}: return {result.mean_return:,.2f} "
        f"+/- {result.std_return:,.2f} over {result.episodes} episodes of {result.mean_length:,.1f} steps on average."
    )
    for key, value in result.info.items():
        print(printable(f"  {key} at the last step: {value:.4g}"))
    if result.capped:
        print(
            f"{result.capped} episodes were stopped at {STEP_CAP:,} steps. Set a limit with --max-episode-steps."
        )
    return 0
