"""`corral tune`."""

import argparse

from corral.algorithms.config import Config
from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=Config.fields_by_key()["env"].metadata["help"])
    parser.add_argument("--seconds", default=2, help="How long to time each combination. Default: 2.")
    parser.add_argument(
        "--vector", action="store_true", help="Time make_vec with random actions, not training."
    )
    fixed = (
        "algo",
        "population",
        "num_envs",
        "workers",
        "env_kwargs",
        "wrappers",
        "max_episode_steps",
        "action_mask",
        "gpus",
        "python",
    )
    flags.add_settings(parser, fixed, show_defaults=False)


def run(arguments: argparse.Namespace) -> int:
    config = Config.from_mapping(flags.given_settings(arguments))

    from corral.training.tuning import TuningTrial, tune

    def show(trial: TuningTrial) -> None:
        print(
            f"{trial.workers:>4} workers {trial.num_envs:>5} envs {trial.steps_per_s:>12,.0f} steps/s",
            flush=True,
        )

    best = tune(config, arguments.seconds, vector=arguments.vector, on_progress=show)
    print(f"Best: --workers {best.workers} --num-envs {best.num_envs}")
    if arguments.vector:
        print(f"In Python: corral.make_vec(..., num_envs={best.num_envs}, workers={best.workers})")
    else:
        print(
            "The number of envs also sets how much data each update sees, so it can change what is learned."
        )
    return 0
