"""The entry of the doctor's worker: one env, taken through its phases one request at a time."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any

import numpy as np

from . import progress, spaces
from .batched import BatchedHost
from .build import IsBatched
from .envs import Host
from .shared import map_arrays
from .steps import step_layout

_STEPS = 5
_GL_RENDERER = 0x1F01


class Trial(Host):
    _batch: BatchedHost | None = None

    def build(self, count: int) -> dict[str, Any]:
        try:
            return super().build(count)
        except IsBatched as found:
            self._batch = BatchedHost(self.progress, self._recipes[0], found.make)
        description = self._batch.build(count)
        self.envs = [self._batch.simulator]
        return description

    def try_reset(self) -> None:
        if self._batch:
            description = self._batch.description
            layout = step_layout(description["observation_space"], description["action_space"])
            self._batch.attach(map_arrays(-1, layout, 1), True, "columns")
            return self._batch.reset(np.ones(1, bool), {"seed": 0})
        self.progress.enter(progress.RESET, 0)
        self._observation, _ = self.envs[0].reset(seed=0)

    def try_step(self) -> dict[str, Any]:
        if self._batch:
            return _describe(_step_batch(self._batch))
        env = self.envs[0]
        env.action_space.seed(0)
        for _ in range(_STEPS):
            self.progress.enter(progress.STEP, 0)
            self._observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                break
        return _describe([array for array in _arrays(self._observation) if _is_picture(array)])

    def try_render(self) -> dict[str, Any]:
        self.progress.enter(progress.CALL, 0)
        env = self.envs[0]
        frames = _arrays(env.call("call", "render", {0: ((), {})}) if self._batch else env.render())
        if not frames:
            raise ValueError("render() returned no image. The env needs render_mode='rgb_array'.")
        return _describe(frames)


def _step_batch(host: BatchedHost) -> list[np.ndarray]:
    """Takes a few steps with the action nearest to zero, and returns the pictures that were observed."""
    for position, leaf in enumerate(spaces.leaves(host.description["action_space"])):
        bounds = leaf.space.get("low", leaf.space.get("start", 0)), leaf.space.get("high")
        host.arrays[f"action.{position}"][:] = np.clip(0, *bounds)
    for _ in range(_STEPS):
        host.advance()
    return [
        array[0] for name, array in host.arrays.items() if name.startswith("obs.") and _is_picture(array[0])
    ]


def _arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, (dict, list, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in _arrays(part)]
    return [np.asarray(value.cpu() if hasattr(value, "cpu") else value)] if hasattr(value, "shape") else []


def _is_picture(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim >= 3


def _describe(images: list[np.ndarray]) -> dict[str, Any]:
    return {
        "black": any(not (image[..., :3] if image.shape[-1] == 4 else image).any() for image in images),
        "renderer": _opengl_renderer(),
        "backend": os.environ.get("MUJOCO_GL", ""),
    }


def _opengl_renderer() -> str:
    """What draws for this thread's current context, asked of a library that is loaded already."""
    for name in ("libOSMesa.so.8", "libOpenGL.so.0", "libGL.so.1"):
        with contextlib.suppress(OSError):
            get_string = ctypes.CDLL(name, os.RTLD_NOLOAD).glGetString
            get_string.restype = ctypes.c_char_p
            renderer = get_string(_GL_RENDERER)
            if renderer:
                return renderer.decode(errors="replace")
    return ""
