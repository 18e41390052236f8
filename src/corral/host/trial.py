"""The entry of the doctor's worker: one env, taken through its phases one request at a time."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from typing import Any

import numpy as np

from ..data.history import history_layout
from ..data.shared import map_arrays
from ..data.steps import step_layout
from . import progress
from .audit import GamePlayer, RowDriver
from .batched.host import BatchedHost
from .envs.build import IsBatched
from .single.host import Host

_STEPS = 5
_GL_RENDERER = 0x1F01


class Trial(Host):
    """The env is stepped by the code that training uses, so both find the same faults."""

    _batch: BatchedHost | None = None

    def build(self, count: int) -> dict[str, Any]:
        try:
            return super().build(count)
        except IsBatched as found:
            self._batch = BatchedHost(self.progress, self._recipes[0], found.make)
        description = self._batch.build(count)
        self.envs = [self._batch.simulator]
        return description

    def try_reset(self) -> dict[str, Any]:
        host = self._batch or self
        description = host.description
        layout = step_layout(description["observation_space"], description["action_space"])
        host.record_into(map_arrays(-1, history_layout(description, 1, 1), 1))
        host.attach(map_arrays(-1, layout, 1), True, "training")
        self._player = GamePlayer(host) if description.get("game") else RowDriver(host)
        self._player.reset()
        return {"faults": self._player.notices}

    def try_step(self) -> dict[str, Any]:
        for _ in range(_STEPS):
            self._player.step()
        return _describe([array for array in self._player.observations() if _is_picture(array)])

    def try_render(self) -> dict[str, Any]:
        self.progress.enter(progress.CALL, 0)
        env = self.envs[0]
        frames = _arrays(env.call("call", "render", {0: ((), {})}) if self._batch else env.render())
        if not frames:
            raise ValueError("render() returned no image. The env needs render_mode='rgb_array'.")
        return _describe(frames)

    def measure(self) -> dict[str, Any]:
        return self._player.measure()

    def try_another(self) -> None:
        """Build a second env in this process, unless training never would."""
        if not self._batch and type(self.envs[0]).__name__ != "HabitatEnv":
            self._recipes = [self._recipes[0]] * 2
            super().build(2)

    def try_close(self) -> float:
        """Close the envs, and return the seconds that took. The worker stays."""
        start = time.monotonic()
        self.close()
        self.envs = []
        return time.monotonic() - start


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
