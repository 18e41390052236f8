"""A batched simulator made of pure functions in JAX.

On a GPU its arrays become torch tensors by DLPack, and stay there. On the CPU they become NumPy's, and need no torch.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, NamedTuple

import numpy as np

from ...data.tensors import is_tensor, like, to_numpy
from ..batched import vector
from ..envs import build


def import_jax() -> Any:
    # JAX would take most of the GPU's memory at its start, and leave none for learning.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = build.import_module("jax", "jax")
    # Every step is waited for at once, and handing a small one to another thread takes as long as the step.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


class Functions(NamedTuple):
    """An env whose arguments and results all have a leading axis for the rows. It never resets a row by itself."""

    reset: Callable[[Any], tuple[Any, Any]]
    """From keys to the observation and the state."""
    step: Callable[[Any, Any, Any], tuple]
    """From keys, the state and actions to the observation, state, reward, terminated, truncated and info.

    `truncated` is None if `terminated` is also set at the time limit.
    """
    action_space: Any
    observation_space: Any = None
    """None to take it from the observation's shapes and dtypes."""
    limit: int | None = None
    render: Callable[[Any], np.ndarray] | None = None
    """From one row's state to a picture."""


class JaxEnv:
    """Counts the time limit, and resets rows in the step that ends them.

    Drawing first states can cost much more than a step. So each row keeps a spare one, and all get new spares only
    when a row ends that has used its own. No first state is used twice.
    """

    def __init__(self, functions: Functions, rows: int, seed: int | None) -> None:
        jax = self._jax = import_jax()
        self._functions = functions
        self.num_envs = rows
        self.max_episode_steps = functions.limit
        self.metadata = {"autoreset_mode": vector.SAME_STEP, "partial_reset": True}
        self.render_mode = "rgb_array" if functions.render else None
        self.task_defaults: dict[str, Any] = {}
        self._key = self._placed(jax.random.PRNGKey(seed or 0))
        self._nobody = self._placed(np.zeros(rows, bool))
        self._bridge = _ToNumpy() if self._nobody.device.platform == "cpu" else _ToTorch(jax)
        self.episode_length_buf = self._handed_out(self._placed(np.zeros(rows, np.int32))) * 0
        self.device = self.episode_length_buf.device if is_tensor(self.episode_length_buf) else None
        self._draw, self._step, self._renew = map(jax.jit, (self._drawn, self._stepped, self._renewed))

        observation, _ = self.reset()
        self.single_observation_space = functions.observation_space or _space_of(observation)
        self.single_action_space = functions.action_space
        self._warm_up()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        mask = (options or {}).get("reset_mask")
        if seed is not None:
            self._key = self._placed(self._jax.random.PRNGKey(seed))
        if mask is None:
            self._draw_spares()
            self._present, self._used = self._spares, ~self._nobody
            self.episode_length_buf[:] = 0
        else:
            self._begin_afresh(self._placed(mask.copy()))
            self.episode_length_buf *= like(self.episode_length_buf, ~mask)
        return self._handed_out(self._present[0]), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        arguments = self._jax.tree.map(self._bridge.inwards, (actions, self.episode_length_buf))
        self._key, self._present, self._used, ended, lacks_spare, outcome = self._step(
            self._key, self._present[1], *arguments, self._spares, self._used
        )
        if np.asarray(lacks_spare):
            self._begin_afresh(ended)
        # JAX would reuse the last result's memory while torch may still be reading it, so it is held until now.
        self._result = self._handed_out((self._present[0], *outcome))
        ages, *rest = self._result[1:]
        self.episode_length_buf[:] = ages
        return (self._result[0], *rest)

    def render(self) -> np.ndarray | None:
        """The first row."""
        state = self._jax.tree.map(lambda leaf: leaf[0] if self._has_rows(leaf) else leaf, self._present[1])
        return self._functions.render(state) if self._functions.render else None

    def _warm_up(self) -> None:
        """Compiling may take minutes, which only `start_timeout_s` allows."""

        def zeros(sample: Any) -> Any:
            return like(self.episode_length_buf, np.zeros((self.num_envs, *sample.shape), sample.dtype))

        actions = self._jax.tree.map(zeros, self.single_action_space.sample())
        for _ in range(2):  # A step may give its state other dtypes than a reset does.
            self.step(actions)
            self._begin_afresh(self._nobody)

    def _draw_spares(self) -> None:
        self._key, self._spares = self._draw(self._key)

    def _begin_afresh(self, rows: Any) -> None:
        self._draw_spares()
        self._present, self._used = self._renew(rows, self._spares, self._present), rows

    def _drawn(self, key: Any) -> tuple[Any, Any]:
        key, keys = self._split(key)
        with self._full_precision():
            return key, self._strongly_typed(self._functions.reset(keys))

    def _stepped(self, key: Any, state: Any, actions: Any, ages: Any, spares: Any, used: Any) -> tuple:
        key, keys = self._split(key)
        with self._full_precision():
            observation, state, reward, terminated, truncated, info = self._functions.step(
                keys, state, actions
            )
        if reward.shape != ages.shape:
            raise build.Refusal(
                f"This JAX env's reward has the shape {reward.shape[1:]}, and must be one number. For a Jumanji "
                "env with several agents, return it in jumanji.wrappers.MultiToSingleWrapper."
            )
        at_limit = ages + 1 >= self.max_episode_steps if self.max_episode_steps else self._nobody
        if truncated is None:
            terminated, truncated = (terminated != 0) & ~at_limit, at_limit
        else:
            terminated, truncated = terminated != 0, (truncated != 0) | at_limit
        ended = terminated | truncated
        present = self._renewed(ended, spares, (observation, state))
        outcome = ((ages + 1) * ~ended, reward, terminated, truncated, {**info, "final_obs": observation})
        return key, present, used | ended, ended, (used & ended).any(), outcome

    def _renewed(self, rows: Any, spares: Any, present: Any) -> Any:
        def chosen(spare: Any, own: Any) -> Any:
            if not self._has_rows(own):
                return own
            return self._jax.numpy.where(rows.reshape(-1, *[1] * (own.ndim - 1)), spare, own)

        return self._strongly_typed(self._jax.tree.map(chosen, spares, present))

    def _has_rows(self, leaf: Any) -> bool:
        """Warp's contacts do not: all rows share them."""
        return np.shape(leaf)[:1] == (self.num_envs,)

    def _split(self, key: Any) -> tuple[Any, Any]:
        """In two stages, so that the compiler drops the rows' keys if the env does not use them."""
        following, own = self._jax.random.split(key)
        return following, self._jax.random.split(own, self.num_envs)

    def _full_precision(self) -> Any:
        """On a GPU, JAX would round products to TF32, which spoils physics."""
        is_set = self._jax.config.jax_default_matmul_precision is not None
        return contextlib.nullcontext() if is_set else self._jax.default_matmul_precision("highest")

    def _strongly_typed(self, tree: Any) -> Any:
        """What was made from a Python number has a weak type, for which a step would be compiled again."""
        return self._jax.tree.map(
            lambda leaf: leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf, tree
        )

    def _placed(self, array: Any) -> Any:
        """Tied to its device, as arrays from torch are. Each mixture of tied and loose ones would be compiled."""
        return self._jax.device_put(array, self._jax.numpy.zeros(()).device)

    def _handed_out(self, tree: Any) -> Any:
        return self._jax.tree.map(self._bridge.outwards, tree)


class _ToTorch:
    def __init__(self, jax: Any) -> None:
        self._jax = jax
        self._torch = build.import_module("torch", "torch")
        self.outwards = self._torch.from_dlpack

    def inwards(self, tensor: Any) -> Any:
        # JAX reads its arguments later, so it must not get a buffer that is used again.
        narrow = self._torch.float32 if tensor.is_floating_point() else self._torch.int32
        return self._jax.dlpack.from_dlpack(tensor.to(narrow, copy=True).contiguous())


class _ToNumpy:
    outwards = staticmethod(np.array)
    """A copy, since JAX's own memory cannot be written to."""

    def inwards(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def _space_of(observation: Any) -> Any:
    """One row's, with no bounds but those of its dtypes."""
    spaces = build.import_module("gymnasium.spaces", "gymnasium")
    if isinstance(observation, dict):
        return spaces.Dict({key: _space_of(value) for key, value in observation.items()})
    if isinstance(observation, (tuple, list)):
        return spaces.Tuple(map(_space_of, observation))
    dtype = to_numpy(observation[:0]).dtype
    low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(dtype.kind) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    return spaces.Box(low, high, tuple(observation.shape[1:]), dtype)
