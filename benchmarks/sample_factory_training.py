"""Sample Factory's APPO on the PPO workload. It needs a Python of its own: see training.py."""

import os
import sys
from typing import Any

import psutil
from rounds import Tick


def make_env(*_: Any, **__: Any) -> Any:
    """Its Gymnasium is older than HalfCheetah-v5. v4 has the same model, observations and rewards."""
    import gymnasium

    return gymnasium.make("HalfCheetah-v4")


def sample_factory_training(tick: Tick, workers: int, splits: int, serial: bool, batched: bool) -> None:
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner
    from sf_examples.mujoco.train_mujoco import parse_mujoco_cfg

    class Ticks(AlgoObserver):
        def on_training_step(self, *_: Any) -> None:
            try:
                tick(16 * 128)
            except SystemExit:
                for process in psutil.Process().children(recursive=True):
                    process.kill()
                os._exit(0)

    settings = {
        "env": "cheetah",
        "device": "cpu",
        "with_wandb": False,
        "async_rl": not serial,
        "serial_mode": serial,
        "batched_sampling": batched,
        "num_workers": workers,
        "num_envs_per_worker": 16 // workers,
        "worker_num_splits": splits,
        "rollout": 64,  # It cannot exceed a minibatch, so each env gives two to the 2,048 samples of an update.
        "num_epochs": 10,
        "batch_size": 64,
        "num_batches_per_epoch": 16 * 128 // 64,
        "actor_critic_share_weights": False,
        "kl_loss_coeff": 0,
        "learning_rate": 3e-4,
        "lr_schedule": "constant",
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
