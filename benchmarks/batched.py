"""Populations on one batched simulator, `share`, and the cost of a simulator in another Python.

    python benchmarks/batched.py [ppo] [sac] [share] [crossing] [--python PATH] [--rounds N]

`--python` is the other interpreter. It needs only NumPy and gymnasium or gym, and defaults to this one.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from rounds import Contender, Tick, compare, print_table

import corral
from corral.devices.machine import usable_cores

MEMBERS, ROWS, PPO_STEPS, ROBOTS, WARM_UP_STEPS = 16, 64, 400_000, 64, 64
PPO = {"fragment_steps": 32, "minibatch": 256, "epochs": 4, "learning_rate": 2e-3}
SAC = {"hidden": (64, 64), "batch": 64, "warm_up_steps": WARM_UP_STEPS}
FOLDER = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
}


def config(algo: str, **settings: Any) -> corral.Config:
    if algo == "ppo":
        return corral.Config(env="vector/CartPole-v1", population=MEMBERS, num_envs=ROWS, ppo=PPO, **settings)
    env = "batched_envs:Pendulums"
    return corral.Config(env=env, algo="sac", population=ROBOTS, sac=SAC, log_steps=32, **settings)


def corral_training(tick: Tick, algo: str, python: str | None = None) -> None:
    steps = [0]

    def on_progress(run: Any) -> None:
        steps.append(run.step)
        tick((steps[-1] - steps[-2]) * (MEMBERS if algo == "ppo" else ROBOTS))

    corral.train(config(algo, steps=10**8, python=python), on_progress)


def peer_ppo(tick: Tick, threads: int) -> None:
    """One member, on its 64 rows of the same simulator in the same process. Sixteen in turn run at this rate."""
    import torch
    from stable_baselines3 import PPO as Peer
    from stable_baselines3.common.vec_env import VecEnv

    class Rows(VecEnv):
        close = get_attr = set_attr = env_method = env_is_wrapped = lambda *_: [None]

        def reset(self) -> np.ndarray:
            return simulator.reset(seed=0)[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> tuple:
            observations, rewards, terminated, truncated, _ = simulator.step(self.actions)
            infos = [{}] * ROWS
            for row in np.flatnonzero(truncated):
                infos[row] = {"terminal_observation": observations[row], "TimeLimit.truncated": True}
            return observations, rewards, terminated | truncated, infos

    torch.set_num_threads(threads)
    simulator = gymnasium.make_vec("CartPole-v1", ROWS)
    envs = Rows(ROWS, simulator.single_observation_space, simulator.single_action_space)
    steps, minibatch, epochs, rate = PPO.values()
    model = Peer("MlpPolicy", envs, rate, n_steps=steps, batch_size=minibatch, n_epochs=epochs, device="cpu")
    while True:
        model.learn(steps * ROWS, reset_num_timesteps=False)
        tick(steps * ROWS)


def peer_sac(tick: Tick, threads: int) -> None:
    """An agent per robot, each Stable-Baselines3's SAC, acting and updating in turn on one simulator."""
    import torch
    from batched_envs import Pendulums
    from stable_baselines3 import SAC as Peer
    from stable_baselines3.common.logger import Logger

    torch.set_num_threads(threads)
    simulator, spaces_from = Pendulums(ROBOTS), gymnasium.make("Pendulum-v1")
    shape = {"net_arch": list(SAC["hidden"])}
    agents = [Peer("MlpPolicy", spaces_from, buffer_size=10_000, policy_kwargs=shape) for _ in range(ROBOTS)]
    for agent in agents:
        agent.set_logger(Logger(None, []))
    observations = simulator.reset(seed=0)[0]
    for step in itertools.count():
        actions = np.stack([agent.predict(own)[0] for agent, own in zip(agents, observations, strict=True)])
        following, rewards, terminated, _, info = simulator.step(actions)
        for row, agent in enumerate(agents):
            outcome = (actions[row] / 2, rewards[row], terminated[row], [{}])
            agent.replay_buffer.add(observations[row], info.get("final_obs", following)[row], *outcome)
            if (
                step >= 4
            ):  # Its batches are drawn with replacement, so an update costs the same from the start.
                agent.train(1, SAC["batch"])
        observations = following
        if step >= 4:
            tick(ROBOTS)


def stepping(tick: Tick, way: str, rows: int, python: str | None = None, **kwargs: Any) -> None:
    """Counts steps of the whole simulator: `Still` with `kwargs`, or else CartPole."""
    from batched_envs import Still

    name = "batched_envs:Still" if kwargs else "vector/CartPole-v1"
    if way == "share":
        parts = corral.share(name, 4, num_envs=rows)
    elif way == "bare":
        parts = [Still(rows, **kwargs) if kwargs else gymnasium.make_vec("CartPole-v1", rows)]
    else:
        parts = [corral.make_vec(name, rows, env_kwargs=kwargs, python=python)]
    own = np.zeros(rows // len(parts), int)
    for part in parts:
        part.reset(seed=0)
    while True:
        for _ in range(5):
            if len(parts) == 1:
                parts[0].step(own)
                continue
            for part in parts:
                part.send(own)
            for part in parts:
                part.recv()
        tick(5)


def time_ppo(rounds: int, _: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        corral.train(config("ppo", steps=PPO_STEPS, out=f"{folder}/run"))
        seconds = time.perf_counter() - started
        scores = [
            corral.evaluate(f"{folder}/run", 20, member=member, snapshot="last").mean_return
            for member in range(MEMBERS)
        ]
    peers = [Contender(peer_ppo, {"threads": threads}) for threads in sorted({1, usable_cores()})]
    results = compare({"corral": [Contender(corral_training, {"algo": "ppo"})], "peer": peers}, rounds, 1.0)
    row = (
        f"{MEMBERS} x {PPO_STEPS:,} steps",
        f"{seconds:.1f} s",
        f"{min(scores):.0f}",
        *(f"{results.rate(name):,.0f}" for name in ("corral", "peer")),
        f"{results.ratio('corral', 'peer'):.1f}x",
    )
    print_table(("PPO on CartPole", "Whole run", "Worst return", "Steps/s", "SB3 in turn", "Ratio"), [row])


def time_sac(rounds: int, python: str) -> None:
    ways = {"own Python": None, "another Python": python}
    entries = {
        name: [Contender(corral_training, {"algo": "sac", "python": one}, variables=FOLDER)]
        for name, one in ways.items()
    }
    entries["loop"] = [Contender(peer_sac, {"threads": threads}) for threads in sorted({1, usable_cores()})]
    results = compare(entries, rounds, 1.0)
    rows = [(name, f"{results.rate(name):,.0f}", f"{results.ratio(name, 'loop'):.1f}x") for name in entries]
    print_table((f"{ROBOTS} SAC members", "Steps/s", "Against the loop"), rows)


def time_steps(title: str, cases: dict[str, tuple[dict, dict]], rounds: int) -> None:
    rows = []
    for name, pair in cases.items():
        entries = {str(index): [Contender(stepping, one, variables=FOLDER)] for index, one in enumerate(pair)}
        bare, through = (1000 / np.array(rates) for rates in compare(entries, rounds, 0.25).rates.values())
        rows.append((name, *(f"{np.median(ms):.3f}" for ms in (bare, through, through - bare))))
    print_table((title, "Bare, ms", "Through Corral, ms", "Added, ms"), rows)


def time_share(rounds: int, _: str) -> None:
    pair = ({"way": "bare", "rows": 1024}, {"way": "share", "rows": 1024})
    time_steps("share", {"1,024 CartPoles in 4 parts": pair}, 2 * rounds)


def time_crossing(rounds: int, python: str) -> None:
    sizes = {
        "1,024 vectors of 64 floats": {"rows": 1024, "shape": [64], "dtype": "float32"},
        "256 images of 128x128x3": {"rows": 256, "shape": [128, 128, 3], "dtype": "uint8"},
    }
    cases = {
        name: ({"way": "bare", **own}, {"way": "vec", "python": python, **own}) for name, own in sizes.items()
    }
    time_steps("From another Python", cases, rounds)


if __name__ == "__main__":
    parts = {"ppo": time_ppo, "sac": time_sac, "share": time_share, "crossing": time_crossing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[[], *parts])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    for part in given.parts or parts:
        parts[part](given.rounds, given.python)
