"""RLtools on the standard workloads. It needs a Python of its own, without torch: see wide.py."""

import fcntl
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from rounds import Tick

ENDLESS = 10**9
STEPS_PER_TICK = 32
WARM_UP_STEPS = 256


def make_env(name: str) -> gymnasium.Env:
    env = gymnasium.make(name)
    if (env.action_space.high != 1).any():  # RLtools acts in [-1, 1].
        env = gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env.reset(seed=0)
    return env


def rltools_training(
    tick: Tick, env: str, algo: str, build: str, width: int = 64, shape: dict[str, int] | None = None
) -> None:
    """It compiles each workload at its first use, and keeps the result under the name `build`."""
    import rltools

    def built(algorithm: Any, **own: Any) -> Any:
        with Path(rltools.__file__).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Contenders start together, and two must not compile one build.
            return algorithm(**settings, **own).State(0)

    settings: dict[str, Any] = {
        "env_factory": lambda: make_env(env),
        "interface_name": build,
        "enable_evaluation": False,
        "force_blas": True,  # Else it would quietly fall back on plain loops.
        "ACTOR_HIDDEN_DIM": width,
        "CRITIC_HIDDEN_DIM": width,
        "STEP_LIMIT": ENDLESS,
    }
    if algo == "ppo":
        assert shape
        trainer = built(
            rltools.PPO,
            N_ENVIRONMENTS=shape["envs"],
            ON_POLICY_RUNNER_STEPS_PER_ENV=shape["fragment_steps"],
            N_EPOCHS=shape["epochs"],
            BATCH_SIZE=shape["minibatch"],
            ACTOR_ACTIVATION_FUNCTION="TANH",
            CRITIC_ACTIVATION_FUNCTION="TANH",
            ACTION_ENTROPY_COEFFICIENT=0.0,
        )
        while True:
            trainer.step()
            tick(shape["envs"] * shape["fragment_steps"])

    trainer = built(
        rltools.SAC,
        ACTOR_BATCH_SIZE=width,
        CRITIC_BATCH_SIZE=width,
        N_WARMUP_STEPS=WARM_UP_STEPS,
        REPLAY_BUFFER_CAP=10**6,
    )
    for _ in range(WARM_UP_STEPS):
        trainer.step()
    while True:
        for _ in range(STEPS_PER_TICK):
            trainer.step()
        tick(STEPS_PER_TICK)
