"""Sample Factory's APPO on the large-batch workload. It needs a Python of its own: see wide.py."""

import os
import sys
from typing import Any

import psutil
from rounds import Tick


def make_env(*_: Any, **__: Any) -> Any:
    """Its Gymnasium is older than HalfCheetah-v5. v4 has the same model, observations and rewards."""
    import gymnasium

    return gymnasium.make("HalfCheetah-v4")


def sample_factory_training(tick: Tick, shape: dict[str, int], layout: dict[str, Any]) -> None:
    """Its actor and critic share their layers, which is half of Corral's arithmetic."""
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner
    from sf_examples.mujoco.train_mujoco import parse_mujoco_cfg

    samples = shape["envs"] * shape["fragment_steps"]

    class Ticks(AlgoObserver):
        def on_training_step(self, *_: Any) -> None:
            try:
                tick(samples)
            except SystemExit:
                for process in psutil.Process().children(recursive=True):
                    process.kill()
                os._exit(0)

    settings = {
        "env": "cheetah",
        "device": "cpu",
        "with_wandb": False,
        **layout,
        "num_envs_per_worker": shape["envs"] // layout["num_workers"],
        # It cannot exceed a minibatch, so an env may give several to one update.
        "rollout": min(shape["fragment_steps"], shape["minibatch"]),
        "num_epochs": shape["epochs"],
        "batch_size": shape["minibatch"],
        "num_batches_per_epoch": samples // shape["minibatch"],
        "train_for_env_steps": 10**9,
        "save_every_sec": 10**6,
        "heartbeat_reporting_interval": 10**6,  # It is stopped while others are timed.
    }
    sys.argv[1:] = [f"--{name}={value}" for name, value in settings.items()]
    register_env("cheetah", make_env)
    _, runner = make_runner(parse_mujoco_cfg())
    runner.register_observer(Ticks())
    runner.init()
    runner.run()
