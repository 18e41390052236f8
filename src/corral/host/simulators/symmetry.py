"""Makes tables of the function in an rsl_rl task's `symmetry_cfg`. It needs the simulator, and learning then does not.

The function returns a batch followed by its images. What it does to numbered entries shows where each one goes.
"""

from __future__ import annotations

import inspect
import math
from typing import Any, Callable, Dict

import numpy as np

from ...data import spaces
from ...data.reordering import Reordering
from ...data.spaces import CRITIC, Description
from ...data.tensors import loaded_torch, to_numpy
from ..envs import build

Flat = Dict[tuple, np.ndarray]
"""Arrays [rows, width] by the path of an observation's leaf."""
_ACTION = ("corral/action",)
_ROWS = 5
"""One of zeros, one of numbered entries, and random ones on which the tables are checked."""


def described_defaults(simulator: Any) -> dict[str, Any]:
    """The task's defaults as plain data: with tables in the place of any function under `mirrors`."""
    defaults = simulator.find("task_defaults", None) or {}
    if "mirrors" not in defaults:
        return defaults
    # rsl_rl hands over its `VecEnv`: the task itself, or a wrapper that is good for `unwrapped` and `cfg`.
    env = build.layers(simulator.env)[-1]
    device = str(simulator.device or "cpu")
    observation, action = simulator.spaces()
    return {**defaults, "mirrors": _tabulated(defaults["mirrors"], env, observation, action, device)}


def _tabulated(function: Any, env: Any, observation: Description, action: Description, device: str) -> Any:
    """For each mirror, the fields of a `TabulatedMirror` as plain data. If there can be none, the reason as text."""
    widths = {leaf.path: math.prod(leaf.shape) for leaf in spaces.leaves(observation)}
    given = _probes({**widths, _ACTION: math.prod(action["shape"])})
    try:
        images = _images(_found(function), env, observation, given, device)
        copies = [dict(zip(images, own)) for own in zip(*images.values())]
        mirrors = [_tables(given, copy) for copy in copies[1:]]
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    plain = [{path: tuple(part.tolist() for part in table) for path, table in one.items()} for one in mirrors]
    return [{"action": one.pop(_ACTION), "observation": one} for one in plain] or "It returns no image."


def _found(function: Any) -> Callable[..., Any]:
    """rsl_rl also takes `module:name` and `module.name`."""
    if not isinstance(function, str):
        return function
    return build.look_up(str(function) if ":" in function else ":".join(function.rsplit(".", 1)))


def _probes(widths: dict[tuple, int]) -> Flat:
    generator = np.random.default_rng(0)
    probes = {path: generator.standard_normal((_ROWS, width)) for path, width in widths.items()}
    for probe in probes.values():
        probe[0], probe[1] = 0, 1 + np.arange(probe.shape[1])
    return probes


def _images(function: Callable[..., Any], env: Any, space: Description, given: Flat, device: str) -> Flat:
    """[copies, rows, width] each. Before version 3, rsl_rl passes one group at a time."""
    torch, leaves = loaded_torch(), spaces.leaves(space)

    def tensor(path: tuple, shape: tuple) -> Any:
        return torch.tensor(given[path], dtype=torch.float32, device=device).reshape(_ROWS, *shape)

    tensors, actions = {leaf.path: tensor(leaf.path, leaf.shape) for leaf in leaves}, tensor(_ACTION, (-1,))
    if "obs_type" in inspect.signature(function).parameters:
        found = {}
        for path, group in tensors.items():
            kind = CRITIC if CRITIC in path else "policy"
            found[path], found[_ACTION] = function(env=env, obs=group, actions=actions.clone(), obs_type=kind)
    else:
        tree = spaces.assemble(space, iter(tensors.values()))
        tensordict = build.import_module("tensordict", "tensordict")
        groups = tensordict.TensorDict(
            tree if isinstance(tree, dict) else {"policy": tree}, batch_size=[_ROWS]
        )
        mirrored, action_images = function(env=env, obs=groups, actions=actions)
        found = {path: spaces.pick(mirrored, path or ["policy"]) for path in tensors}
        found[_ACTION] = action_images
    return {path: to_numpy(one).reshape(-1, *given[path].shape) for path, one in found.items()}


def _tables(given: Flat, images: Flat) -> dict[tuple, Reordering]:
    tables = {}
    for path, image in images.items():
        numbers = image[1] - image[0]
        source = (np.abs(numbers).round() - 1).clip(0, image.shape[1] - 1)
        table = tables[path] = Reordering.of(source, np.sign(numbers), image[0])
        if not np.allclose(table(given[path]), image, rtol=1e-4, atol=1e-4):
            raise ValueError("it does more than swap the entries of a group and turn their signs.")
        if not np.allclose(table(image), given[path], rtol=1e-4, atol=1e-4):
            raise ValueError("it is not its own inverse.")
    return tables
