"""The contenders of per_minute.py. Each trains in a process of its own until its budget is spent, and is then scored.

python benchmarks/timed_trainers.py CONTENDER ENV SEED AMOUNT minutes|steps RESULT_FILE
"""

import collections
import functools
import importlib
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
from fresh_episodes import mean_return

EPISODES = 20
ENDLESS = 10**8

Policy = Callable[[np.ndarray], np.ndarray]


class Clock:
    """Counts from the start of this process, and keeps a curve of recent training returns."""

    def __init__(self, amount: float, unit: str) -> None:
        self._allowed_s = 60 * amount if unit == "minutes" else math.inf
        self.allowed_steps = int(amount) if unit == "steps" else None
        self._started = psutil.Process().create_time()
        self.recent: collections.deque[float] = collections.deque(maxlen=32)
        self.curve: list[tuple[float, float]] = []
        self.steps = 0

    def minutes_left(self) -> float:
        return (self._allowed_s - time.time() + self._started) / 60

    def has_time(self) -> bool:
        elapsed_s = time.time() - self._started
        if self.recent and elapsed_s >= (self.curve[-1][0] + 2 if self.curve else 0):
            self.curve.append((elapsed_s, statistics.mean(self.recent)))
        return elapsed_s < self._allowed_s and self.steps < (self.allowed_steps or ENDLESS)


class Counted(gymnasium.Wrapper):
    """Tells the clock of a peer's steps and returns."""

    def __init__(self, env: gymnasium.Env, clock: Clock) -> None:
        super().__init__(env)
        self._clock = clock
        self._earned = 0.0

    def step(self, action: np.ndarray) -> Any:
        _, reward, terminated, truncated, _ = result = super().step(action)
        self._clock.steps += 1
        self._earned += float(reward)
        if terminated or truncated:
            self._clock.recent.append(self._earned)
            self._earned = 0.0
        return result


def make_env(task: str) -> gymnasium.Env:
    return gymnasium.make(f"shimmy:{task}" if task.startswith("dm_control/") else task)


def corral_trainer(task: str, seed: int, clock: Clock, **settings: Any) -> Policy:
    """It hands over its newest policy. A budget of steps takes one core, since the result is the same on any number."""
    import corral

    if clock.allowed_steps:
        settings |= {"steps": clock.allowed_steps, "backend": "inline", "threads": 1}
    else:
        settings["minutes"] = clock.minutes_left()
    with tempfile.TemporaryDirectory() as folder:
        config = corral.Config(env=task, seed=seed, out=Path(folder, "run"), log_steps=2048, **settings)
        with corral.Training(config) as training:
            for run in training:
                clock.steps = run.step
                clock.recent = collections.deque(filter(np.isfinite, run.returns))
                if not clock.has_time():
                    break
            return training.policy()


def baselines_trainer(
    task: str, seed: int, clock: Clock, library: str, algorithm: str, envs: int = 1, **settings: Any
) -> Policy:
    """For Stable-Baselines3 and SBX. With several envs, observations are normalised as Corral's are."""
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    vector = DummyVecEnv([lambda: Counted(make_env(task), clock)] * envs)
    vector = VecNormalize(vector, norm_obs=envs > 1, norm_reward=algorithm == "PPO")
    trainer = getattr(importlib.import_module(library), algorithm)
    model = trainer("MlpPolicy", vector, seed=seed, device="cpu", **settings)
    model.learn(ENDLESS, callback=lambda *_: clock.has_time())
    return lambda observation: model.predict(vector.normalize_obs(observation), deterministic=True)[0]


def rltools_trainer(task: str, seed: int, clock: Clock, **settings: Any) -> Policy:
    """It compiles at its first use of a task. Run it once for a few seconds, so that this is not counted."""
    import rltools

    def in_unit_actions() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(Counted(make_env(task), clock), np.float32(-1), np.float32(1))
        env.reset(seed=seed)
        return env

    name = "".join(filter(str.isalnum, f"timed{task}{settings}"))[:120]
    limits = {"STEP_LIMIT": ENDLESS, "REPLAY_BUFFER_CAP": 10**6, "EPISODE_STEP_LIMIT": 1000}
    built = rltools.SAC(
        in_unit_actions, interface_name=name, enable_evaluation=False, force_blas=True, **limits, **settings
    )
    state = built.State(seed)
    while clock.has_time():
        state.step()
    highest = make_env(task).action_space.high
    return lambda observation: highest * state.action(observation.astype(np.float32))


_SMALL_SAC = {
    "envs": 8,
    "train_freq": 16,
    "gradient_steps": 32,
    "n_steps": 3,
    "batch_size": 128,
    "learning_rate": 1e-3,
    "learning_starts": 5000,
    "policy_kwargs": {"net_arch": [128, 128]},
}
"""As much of the shape of Corral's preset as the peers can take."""
_WIDE_CRITICS = {
    "n_steps": 1,
    "batch_size": 256,
    "policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [512, 512]}},
}
"""Towards CrossQ's own shape, whose critics of 2,048 units get few updates in minutes on a CPU."""
_SB3 = functools.partial(baselines_trainer, library="stable_baselines3")
_SBX = functools.partial(baselines_trainer, library="sbx")

CONTENDERS: dict[str, Callable[[str, int, Clock], Policy]] = {
    "corral-fast": functools.partial(corral_trainer, algo="sac", preset="fast"),
    "corral-sac": functools.partial(corral_trainer, algo="sac"),
    "corral-ppo": corral_trainer,
    "sb3-sac": functools.partial(_SB3, algorithm="SAC", learning_starts=5000),
    "sb3-sac-small": functools.partial(_SB3, algorithm="SAC", **_SMALL_SAC),
    "sb3-ppo": functools.partial(
        _SB3, algorithm="PPO", envs=16, n_steps=128, policy_kwargs={"log_std_init": -1}
    ),
    "sbx-sac": functools.partial(
        _SBX, algorithm="SAC", learning_starts=5000, train_freq=32, gradient_steps=32
    ),
    "sbx-sac-small": functools.partial(_SBX, algorithm="SAC", policy_delay=2, **_SMALL_SAC),
    "sbx-crossq-small": functools.partial(_SBX, algorithm="CrossQ", **_SMALL_SAC),
    "sbx-crossq-far": functools.partial(_SBX, algorithm="CrossQ", gamma=0.995, **_SMALL_SAC),
    "sbx-crossq-one-step": functools.partial(_SBX, algorithm="CrossQ", **_SMALL_SAC | {"n_steps": 1}),
    "sbx-crossq-wide": functools.partial(_SBX, algorithm="CrossQ", **_SMALL_SAC | _WIDE_CRITICS),
    "sbx-tqc-small": functools.partial(_SBX, algorithm="TQC", policy_delay=2, **_SMALL_SAC),
    "rltools-sac": functools.partial(rltools_trainer, N_WARMUP_STEPS=5000),
    "rltools-sac-small": functools.partial(
        rltools_trainer,
        N_WARMUP_STEPS=5000,
        ACTOR_HIDDEN_DIM=128,
        CRITIC_HIDDEN_DIM=128,
        CRITIC_TRAINING_INTERVAL=4,
        CRITIC_TARGET_UPDATE_INTERVAL=4,
        ACTOR_TRAINING_INTERVAL=8,
    ),
}


def fresh_return(policy: Policy, task: str) -> float:
    """The mean over the same fresh episodes for every contender."""
    return mean_return(make_env(task), policy, EPISODES)


def main(contender: str, task: str, seed: str, amount: str, unit: str, file: str) -> None:
    clock = Clock(float(amount), unit)
    policy = CONTENDERS[contender](task, int(seed), clock)
    result = {"return": fresh_return(policy, task), "steps": clock.steps, "curve": clock.curve}
    Path(file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
