"""Masked PPO beside sb3-contrib's MaskablePPO, on Taxi and on the scheduling env of examples/.

    python benchmarks/masks.py returns [--seeds N] [--steps N] [--envs taxi scheduling]
    python benchmarks/masks.py speed [--rounds N]

It needs `pip install sb3-contrib`. Both sides have 16 envs x 128 steps, and otherwise their default settings,
which are 10 epochs and minibatches of 64. The returns take about 15 minutes on one core, mostly the peer's.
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
from rounds import Contender, Tick, compare, print_table
from training import corral_training, ticking_callback

import corral
from corral.devices.machine import usable_cores

sys.path.append(str(Path(__file__).parents[1] / "examples"))

ENVS = {"taxi": "Taxi-v4", "scheduling": "scheduling:Scheduling"}
EPISODES = 200
PEER_BATCHES = {"1 env": (1, 2048), "16 envs": (16, 128)}
"""Its own default and Corral's, as envs and steps."""

Act = Callable[[Any, np.ndarray], Any]
"""From an observation and its mask to the most likely action."""


class MaskFromInfo(gymnasium.Wrapper):
    """MaskablePPO reads a mask only from a method."""

    def reset(self, **arguments: Any) -> Any:
        observation, self._info = self.env.reset(**arguments)
        return observation, self._info

    def step(self, action: Any) -> Any:
        *results, self._info = self.env.step(action)
        return *results, self._info

    def action_masks(self) -> np.ndarray:
        return self._info["action_mask"]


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


def peer_model(name: str, batch: str, threads: int = 1, processes: bool = False, seed: int = 0) -> Any:
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(threads)
    count, steps = PEER_BATCHES[batch]
    factories = [lambda: make(name)] * count
    envs = SubprocVecEnv(factories, "fork") if processes else DummyVecEnv(factories)
    return MaskablePPO("MlpPolicy", envs, n_steps=steps, seed=seed, device="cpu")


def train_peer(name: str, steps: int, seed: int, batch: str) -> Act:
    model = peer_model(name, batch, seed=seed).learn(steps)
    return lambda observation, mask: model.predict(observation, action_masks=mask, deterministic=True)[0]


def corral_speed(tick: Tick, name: str) -> None:
    corral_training(tick, ENVS[name], "ppo", action_mask=True)


def peer_speed(tick: Tick, name: str, threads: int, processes: bool) -> None:
    peer_model(name, "16 envs", threads, processes).learn(10**8, callback=ticking_callback(tick))


def print_returns(names: list[str], steps: int, seeds: int, batches: list[str]) -> None:
    def cell(name: str, train: Callable[..., Act], *rest: str) -> str:
        returns = [score(name, train(name, steps, seed, *rest)) for seed in range(seeds)]
        return f"**{statistics.median(returns):.2f}** ({', '.join(f'{one:.2f}' for one in returns)})"

    rows = [
        [name, f"{steps:,}", cell(name, train_corral), *(cell(name, train_peer, batch) for batch in batches)]
        for name in names
    ]
    print_table(["Env", "Steps", "Corral", *(f"MaskablePPO, {batch}" for batch in batches)], rows)


def print_speeds(names: list[str], rounds: int) -> None:
    rows = []
    for name in names:
        peers = [
            Contender(peer_speed, {"name": name, "threads": threads, "processes": processes})
            for threads, processes in dict.fromkeys([(1, False), (usable_cores(), False), (1, True)])
        ]
        results = compare({"Corral": [Contender(corral_speed, {"name": name})], "peer": peers}, rounds, 1.0)
        ratio = results.ratio("Corral", "peer")
        rows.append(
            [name, f"{results.rate('Corral'):,.0f}", f"{results.rate('peer'):,.0f} (**{ratio:.1f}x**)"]
        )
    print_table(["Steps/s", "Corral", "MaskablePPO"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["returns", "speed"])
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=[*ENVS])
    parser.add_argument("--peer-batches", nargs="*", choices=PEER_BATCHES, default=["16 envs"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "speed":
        print_speeds(arguments.envs, arguments.rounds)
    else:
        print_returns(arguments.envs, arguments.steps, arguments.seeds, arguments.peer_batches)


if __name__ == "__main__":
    main()
