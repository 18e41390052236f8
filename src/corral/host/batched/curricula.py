"""How far a batched simulator's curriculum has come, as data from which a new simulator goes on."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Iterator, Mapping

import numpy as np

from ...data.tensors import like, to_numpy
from ..envs import build
from ..single import own_state

GET, SET = "get curriculum", "set curriculum"
"""The operations of a call."""

_COUNTER = "common_step_counter"
_TERRAIN = ("terrain_levels", "terrain_types", "env_origins")
_LEVEL_CHANGERS = ("update_env_origins", "_update_terrain_curriculum", "update_terrain_level")
"""The method of Isaac Lab and mjlab, of legged_gym, and of Isaac Gym."""
_OWN = "own"
_MOST_OWN_BYTES = 16 << 20
_OTHER_SIZE = (
    "The simulator has another number of envs than when its terrain levels were saved, so those start afresh."
)


def has_curriculum(env: Any) -> bool:
    return own_state.keeps_state(env) or _counter_owner(env) is not None or _terrain(env) is not None


def state_of(env: Any) -> dict[str, np.ndarray]:
    state: dict[str, np.ndarray] = {}
    if (owner := _counter_owner(env)) is not None:
        state[_COUNTER] = np.array([int(getattr(owner, _COUNTER))])
    if (terrain := _terrain(env)) is not None:
        state.update({name: to_numpy(getattr(terrain, name)).copy() for name in _TERRAIN})
    if take := own_state.method(env, own_state.GET):
        state[_OWN] = np.frombuffer(own_state.as_json(take(), _MOST_OWN_BYTES), np.uint8)
    return state


def restore(simulator: Any, state: Mapping[str, Any]) -> None:
    env = simulator.env
    if _COUNTER in state and (owner := _counter_owner(env)) is not None:
        setattr(owner, _COUNTER, int(state[_COUNTER][0]))
    terrain = _terrain(env)
    if terrain is not None and _TERRAIN[0] in state:
        for name in _TERRAIN:
            target, values = getattr(terrain, name), state[name].copy()
            if tuple(target.shape) != values.shape:
                simulator.say(_OTHER_SIZE)
                break
            target[:] = like(target, values)
    if _OWN in state and (give := own_state.method(env, own_state.SET)):
        give(json.loads(state[_OWN].tobytes()))


@contextlib.contextmanager
def held_still(env: Any) -> Iterator[None]:
    """Keep a terrain curriculum from changing its levels.

    At a reset it judges how far each robot has walked, and in a new simulator none has.
    """
    terrain = _terrain(env)
    names = [name for name in _LEVEL_CHANGERS if hasattr(terrain, name)]
    for name in names:
        setattr(terrain, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name in names:
            delattr(terrain, name)


def _counter_owner(env: Any) -> Any:
    return next((layer for layer in build.layers(env) if _COUNTER in vars(layer)), None)


def _terrain(env: Any) -> Any:
    """Isaac Lab and mjlab keep the levels in the scene's terrain, and legged_gym in the task."""
    task = build.layers(env)[-1]
    places = (getattr(getattr(task, "scene", None), "terrain", None), task)
    return next(
        (one for one in places if all(getattr(one, name, None) is not None for name in _TERRAIN)), None
    )
