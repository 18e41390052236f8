"""Whether memory learns: PPO on two POPGym tasks, with and without it, beside sb3-contrib's RecurrentPPO.

    python benchmarks/memory.py [--seeds 0 1 2] [--steps N] [--learning-rate RATE] [--trainers ...] [--tasks ...]

It needs `pip install popgym sb3-contrib`, and takes about 9 minutes on one core, mostly the peer's. All have 16 envs x
128 steps, minibatches of 256, normalised observations and rewards, and a falling rate. `gru-defaults` has Corral's
defaults with a rate of its own, and the others have 4 epochs and 64 units of memory.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from fresh_episodes import FIRST_SEED
from rounds import print_table

import corral

TASKS = ("RepeatPreviousEasy", "PositionOnlyCartPoleEasy")
PEER = "RecurrentPPO"
MEMORIES = {"none": ("none", 16), "gru": ("gru", 16), "lstm": ("lstm", 16), "lstm-long": ("lstm", 64)}
"""Each with its `sequence_steps`. The peer's gradients reach back to the start of the episode, or of the fragment."""
DEFAULTS, RATE_WITH_DEFAULTS = "gru-defaults", 2e-3
TRAINERS = (*MEMORIES, PEER, DEFAULTS)
EPISODES = 50

Act = Callable[[Any, bool], Any]
"""From an observation, and whether it starts an episode, to the most likely action."""


def env_id(task: str) -> str:
    return f"popgym:popgym-{task}-v0"


def settings_of(name: str, rate: float) -> dict[str, Any]:
    if name == DEFAULTS:
        return {"memory": "gru", "ppo": {"learning_rate": RATE_WITH_DEFAULTS}}
    memory, sequence_steps = MEMORIES[name]
    ppo = {"fragment_steps": 128, "epochs": 4, "minibatch": 256, "learning_rate": rate}
    if memory == "none":
        return {"ppo": ppo}
    return {"memory": memory, "memory_size": 64, "ppo": ppo | {"sequence_steps": sequence_steps}}


def train_corral(task: str, steps: int, seed: int, rate: float, name: str) -> Act:
    with tempfile.TemporaryDirectory() as out:
        usual = {"num_envs": 16, "backend": "inline", "threads": 1, "out": out}
        config = corral.Config(env=env_id(task), steps=steps, seed=seed, **settings_of(name, rate), **usual)
        policy = corral.load(corral.train(config).folder, snapshot="last")

    def act(observation: Any, starts: bool) -> Any:
        if starts:
            policy.reset()
        return policy(observation)

    return act


def train_peer(task: str, steps: int, seed: int, rate: float) -> Act:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    plain = DummyVecEnv([lambda: gymnasium.make(env_id(task))] * 16)
    envs = VecNormalize(plain, norm_obs=isinstance(plain.observation_space, gymnasium.spaces.Box))
    settings = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "policy_kwargs": {"lstm_hidden_size": 64}}
    model = RecurrentPPO("MlpLstmPolicy", envs, lambda left: rate * left, seed=seed, device="cpu", **settings)
    model.learn(steps)
    state = None

    def act(observation: Any, starts: bool) -> Any:
        nonlocal state
        action, state = model.predict(envs.normalize_obs(observation), state, np.array([starts]), True)
        return action[()]

    return act


def score(task: str, act: Act) -> float:
    """The mean return over episodes that are the same for everyone."""
    env, total = gymnasium.make(env_id(task)), 0.0
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=FIRST_SEED + episode)
        for step in itertools.count():
            observation, reward, terminated, truncated, _ = env.step(act(observation, step == 0))
            total += float(reward)
            if terminated or truncated:
                break
    return total / EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=102_400)
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    parser.add_argument("--trainers", nargs="+", default=TRAINERS, choices=TRAINERS)
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    chosen = parser.parse_args()

    def cell(task: str, trainer: str) -> str:
        scores = []
        for seed in chosen.seeds:
            run = (task, chosen.steps, seed, chosen.learning_rate)
            scores.append(score(task, train_peer(*run) if trainer == PEER else train_corral(*run, trainer)))
            print(f"{task}, {trainer}, seed {seed}: {scores[-1]:.3f}", flush=True)
        return f"{statistics.median(scores):.2f} ({min(scores):.2f} to {max(scores):.2f})"

    rows = [[task, *(cell(task, trainer) for trainer in chosen.trainers)] for task in chosen.tasks]
    print_table([f"Return after {chosen.steps:,} steps", *chosen.trainers], rows)


if __name__ == "__main__":
    main()
