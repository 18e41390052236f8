"""Masked PPO beside sb3-contrib's MaskablePPO, on Taxi and on the scheduling env of examples/.

    python benchmarks/masks.py [--seeds N] [--steps N] [--envs taxi scheduling]

It needs `pip install sb3-contrib`. Both sides have 16 envs x 128 steps, and otherwise their default settings,
which are 10 epochs and minibatches of 64. It takes about 15 minutes on one core, mostly the peer's.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from fresh_episodes import mean_return
from own_code import MaskFromInfo
from rounds import print_table

import corral

sys.path.append(str(Path(__file__).parents[1] / "examples"))

ENVS = {"taxi": "Taxi-v4", "scheduling": "scheduling:Scheduling"}
EPISODES = 200
PEER_BATCHES = {"1 env": (1, 2048), "16 envs": (16, 128)}
"""Its own default and Corral's, as envs and steps."""

Act = Callable[[Any, np.ndarray], Any]
"""From an observation and its mask to the most likely action."""


def make(name: str) -> Any:
    from scheduling import Scheduling

    return Scheduling() if name == "scheduling" else MaskFromInfo(gymnasium.make(ENVS[name]))


def score(name: str, act: Act) -> float:
    """The mean return over episodes that are the same for everyone."""
    env = make(name)
    return mean_return(env, lambda observation: int(act(observation, env.action_masks())), EPISODES)


def train_corral(name: str, steps: int, seed: int) -> Act:
    with tempfile.TemporaryDirectory() as out:
        config = corral.Config(
            env=ENVS[name], action_mask=True, steps=steps, seed=seed, workers=1, threads=1, out=out
        )
        policy = corral.load(corral.train(config).folder, snapshot="last")
    return lambda observation, mask: policy(observation, mask=mask)


def train_peer(name: str, steps: int, seed: int, batch: str) -> Act:
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(1)
    count, fragment_steps = PEER_BATCHES[batch]
    envs = DummyVecEnv([lambda: make(name)] * count)
    model = MaskablePPO("MlpPolicy", envs, n_steps=fragment_steps, seed=seed, device="cpu").learn(steps)
    return lambda observation, mask: model.predict(observation, action_masks=mask, deterministic=True)[0]


def print_returns(names: list[str], steps: int, seeds: int, batches: list[str]) -> None:
    def cell(name: str, train: Callable[..., Act], *rest: str) -> str:
        returns = [score(name, train(name, steps, seed, *rest)) for seed in range(seeds)]
        return f"**{statistics.median(returns):.2f}** ({', '.join(f'{one:.2f}' for one in returns)})"

    rows = [
        [name, f"{steps:,}", cell(name, train_corral), *(cell(name, train_peer, batch) for batch in batches)]
        for name in names
    ]
    print_table(["Env", "Steps", "Corral", *(f"MaskablePPO, {batch}" for batch in batches)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=[*ENVS])
    parser.add_argument("--peer-batches", nargs="*", choices=PEER_BATCHES, default=["16 envs"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    print_returns(arguments.envs, arguments.steps, arguments.seeds, arguments.peer_batches)


if __name__ == "__main__":
    main()
