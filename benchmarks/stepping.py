"""`make_vec` beside Gymnasium, Stable-Baselines3 and EnvPool, with random actions.

    python benchmarks/stepping.py [ENV ...] [--envs 8 64] [--rounds N] [--policy-threads N]

Next-step auto-reset spends a call on each reset, which is no step, so those are not counted for anyone.

With --policy-threads, a 64x64 torch network runs on that many threads before each call, as in a trainer. Only
Corral and Gymnasium's sync env are then compared.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from limit import limit, make
from rounds import Contender, Tick, compare, print_table

import corral
from corral.devices.machine import usable_cores

ENVS = ("CartPole-v1", "HalfCheetah-v5", "ALE/Pong-v5")
# EnvPool's Pong defaults to small grey frames; these make it do the work of ALE/Pong-v5.
_PONG = {
    "img_height": 210,
    "img_width": 160,
    "gray_scale": False,
    "stack_num": 1,
    "repeat_action_probability": 0.25,
}


def _actions(env: str, count: int) -> Any:
    space = make(env).action_space
    return itertools.cycle([np.array([space.sample() for _ in range(count)]) for _ in range(64)])


def _policy(count: int, threads: int) -> Callable[[], object]:
    """Takes the time and the cores that a small policy would. Its output is not used."""
    import torch
    from torch import nn

    torch.set_num_threads(threads)
    network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
    return functools.partial(network.requires_grad_(False), torch.zeros(count, 16))


def lock_step(
    tick: Tick, env: str, count: int, kind: str, workers: int | None = None, policy_threads: int = 0
) -> None:
    factories = [functools.partial(make, env)] * count
    if kind == "corral":
        envs = corral.make_vec(env, count, workers=workers)
    elif kind == "envpool":
        import envpool

        envs = envpool.make_gymnasium(
            env.removeprefix("ALE/"), num_envs=count, **(_PONG if "Pong" in env else {})
        )
    else:
        envs = getattr(gymnasium.vector, kind)(factories)
    envs.reset()
    policy = _policy(count, policy_threads) if policy_threads else None
    for actions in _actions(env, count):
        if policy:
            policy()
        _, _, terminated, truncated, _ = envs.step(actions)
        tick(count - np.count_nonzero(terminated | truncated))


def first_ready(tick: Tick, env: str, count: int, workers: int) -> None:
    envs, ready = corral.make_vec(env, count, workers=workers, autoreset_mode="SameStep"), count
    envs.reset()
    for actions in _actions(env, count):
        envs.send(actions[:ready])
        ready = len(envs.recv()[1])
        tick(ready)


def sb3_processes(tick: Tick, env: str, count: int) -> None:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    envs = SubprocVecEnv([functools.partial(make, env)] * count, "fork")
    envs.reset()
    for actions in _actions(env, count):
        envs.step(actions)
        tick(count)


def compare_with_policy(env: str, count: int, threads: int, rounds: int) -> None:
    workload = {"env": env, "count": count, "policy_threads": threads}
    entries = {
        "Corral, step": [Contender(lock_step, {**workload, "kind": "corral"})],
        "Gymnasium sync": [Contender(lock_step, {**workload, "kind": "SyncVectorEnv"})],
    }
    results = compare(entries, rounds, 0.25)
    rows = [
        [name, f"{results.rate(name):,.0f}", f"{results.ratio('Corral, step', name):.2f}x"]
        for name in entries
    ]
    print_table([f"{count} x {env}, torch threads: {threads}", "Steps/s", "Corral's step"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ENVS)
    parser.add_argument("--envs", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--policy-threads", type=int, default=0)
    arguments = parser.parse_args()
    for count, env in itertools.product(arguments.envs, arguments.names):
        if arguments.policy_threads:
            compare_with_policy(env, count, arguments.policy_threads, arguments.rounds)
            continue
        size, cores = {"env": env, "count": count}, usable_cores()
        entries = {
            "Corral, step": [Contender(lock_step, {**size, "kind": "corral"})],
            "The limit": limit(env, count),
            "Corral, send and recv": [
                Contender(first_ready, {**size, "workers": n}) for n in (cores, 2 * cores)
            ],
        }
        if not arguments.no_peers:
            entries |= {
                "Gymnasium sync": [Contender(lock_step, {**size, "kind": "SyncVectorEnv"})],
                "Gymnasium async": [Contender(lock_step, {**size, "kind": "AsyncVectorEnv"})],
                "SB3 subprocess": [Contender(sb3_processes, size)],
                "EnvPool (C++ envs)": [Contender(lock_step, {**size, "kind": "envpool"})],
            }
        results = compare(entries, arguments.rounds, 0.25)
        rows = [
            [
                name,
                f"{results.rate(name):,.0f}",
                f"{results.ratio(name, 'The limit'):.0%}",
                f"{results.ratio('Corral, step', name):.2f}x",
            ]
            for name in entries
        ]
        print_table([f"{count} x {env}", "Steps/s", "Of the limit", "Corral's step"], rows)


if __name__ == "__main__":
    main()
