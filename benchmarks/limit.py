"""The limit: the summed rate of one bare `env.step` loop per core, over the same number of envs."""

import itertools

import gymnasium
from rounds import Contender, Tick

from corral.devices.machine import usable_cores


def make(env: str, **arguments: int) -> gymnasium.Env:
    return gymnasium.make(f"ale_py:{env}" if env.startswith("ALE/") else env, **arguments)


def bare_loop(tick: Tick, env: str, count: int) -> None:
    envs = [make(env) for _ in range(count)]
    for seed, one in enumerate(envs):
        one.reset(seed=seed)
    for actions in itertools.cycle([[one.action_space.sample() for one in envs] for _ in range(64)]):
        for one, action in zip(envs, actions, strict=True):
            _, _, terminated, truncated, _ = one.step(action)
            if terminated or truncated:
                one.reset()
        tick(count)


def limit(env: str, count: int) -> list[Contender]:
    cores = min(usable_cores(), count)
    return [Contender(bare_loop, {"env": env, "count": count // cores}, copies=cores)]
