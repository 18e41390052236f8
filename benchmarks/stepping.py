"""Ways to step envs with random actions, as contenders for `rounds.compare`. wide.py runs them.

Next-step auto-reset spends a call on each reset, which is no step, so those are not counted for anyone.
"""

import functools
import itertools
import pkgutil
from typing import Any

import gymnasium
import numpy as np
from rounds import Contender, Tick

import corral
from corral.devices.machine import usable_cores

# EnvPool's Pong defaults to small grey frames; these make it do the work of ALE/Pong-v5.
_PONG = {
    "img_height": 210,
    "img_width": 160,
    "gray_scale": False,
    "stack_num": 1,
    "repeat_action_probability": 0.25,
}


def make(env: str, **arguments: int) -> Any:
    """An env by its id, or a game by its factory's `module:name`."""
    if ":" in env:
        return pkgutil.resolve_name(env)()
    if env.startswith("MinAtar/") and env not in gymnasium.registry:
        pkgutil.resolve_name("minatar.gym:register_envs")()
    return gymnasium.make(f"ale_py:{env}" if env.startswith("ALE/") else env, **arguments)


def limit(env: str, count: int) -> list[Contender]:
    """The summed rate of one bare loop on each core, over so many envs in all."""
    cores = min(usable_cores(), count)
    loop = bare_turns if ":" in env else bare_loop
    return [Contender(loop, {"env": env, "count": count // cores}, copies=cores)]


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


def bare_turns(tick: Tick, env: str, count: int) -> None:
    """Legal moves in a game of turns, through the wrappers that it comes with."""
    numbers = itertools.cycle(np.random.default_rng(0).integers(1 << 20, size=4099).tolist())
    for game in itertools.cycle([make(env) for _ in range(count)]):
        game.reset()
        moves = 0
        while game.agents:
            observation, _, terminated, truncated, _ = game.last()
            legal = observation["action_mask"].nonzero()[0]
            game.step(None if terminated or truncated else legal[next(numbers) % len(legal)])
            moves += not (terminated or truncated)
        tick(moves)


def _actions(env: str, count: int) -> Any:
    space = make(env.removeprefix("vector/")).action_space
    return itertools.cycle([np.array([space.sample() for _ in range(count)]) for _ in range(64)])


def lock_step(tick: Tick, env: str, count: int, kind: str) -> None:
    if kind == "corral":
        envs = corral.make_vec(env, count)
    elif kind == "envpool":
        import envpool

        arguments = _PONG if "Pong" in env else {}
        envs = envpool.make_gymnasium(env.removeprefix("ALE/"), num_envs=count, **arguments)
    elif kind == "batched":
        envs = gymnasium.make_vec(env.removeprefix("vector/"), count)
    else:
        envs = getattr(gymnasium.vector, kind)([functools.partial(make, env)] * count)
    envs.reset()
    for actions in _actions(env, count):
        _, _, terminated, truncated, _ = envs.step(actions)
        tick(count - np.count_nonzero(terminated | truncated))


def first_ready(tick: Tick, env: str, count: int) -> None:
    envs, ready = corral.make_vec(env, count, autoreset_mode="SameStep"), count
    envs.reset()
    for actions in _actions(env, count):
        envs.send(actions[:ready])
        ready = len(envs.recv()[1])
        tick(ready)


def shared(tick: Tick, env: str, count: int) -> None:
    """One batched simulator in four parts."""
    parts = corral.share(env, 4, num_envs=count)
    for part in parts:
        part.reset(seed=0)
    for actions in _actions(env, count // len(parts)):
        for part in parts:
            part.send(actions)
        ends = [np.logical_or(*part.recv()[2:4]) for part in parts]
        tick(count - np.count_nonzero(ends))
