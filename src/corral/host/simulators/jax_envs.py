"""What simulators in JAX have in common. Their arrays become torch tensors by DLPack, on the same device."""

from __future__ import annotations

import os
from typing import Any

from ..batched import vector
from ..envs import build


def import_jax() -> Any:
    # JAX would take most of the GPU's memory at its start, and leave none for learning.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return build.import_module("jax", "jax")


class JaxEnv:
    """A vector env around pure functions. A subclass has `start(key)` and `advance(actions)`."""

    single_observation_space: Any
    single_action_space: Any

    def __init__(self, request: vector.BuildRequest, limit: int) -> None:
        self.num_envs = request.rows
        self.max_episode_steps = limit
        self.metadata = {"autoreset_mode": vector.SAME_STEP}
        self._jax = import_jax()
        self._torch = build.import_module("torch", "torch")
        self._key = self._jax.random.PRNGKey(request.seed or 0)
        self.device = self.as_tensors(self._jax.numpy.zeros(1)).device

    def start(self, key: Any) -> Any:
        """Begin all episodes, and return their observations."""
        raise NotImplementedError

    def advance(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        raise NotImplementedError

    def warm_up(self) -> None:
        """Compiling may take minutes, which only `start_timeout_s` allows."""
        self.reset()
        sample = self._torch.as_tensor(self.single_action_space.sample(), device=self.device)
        self.step(sample.new_zeros((self.num_envs, *sample.shape)))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            self._key = self._jax.random.PRNGKey(seed)
        return self.as_tensors(self.start(self.next_key())), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        # JAX reads its arguments later, so it must not get a buffer that is used again.
        narrow = actions.to(
            self._torch.float32 if actions.is_floating_point() else self._torch.int32, copy=True
        )
        # JAX would reuse the last result's memory while torch may still be reading it, so it is held until now.
        self._result = self.advance(self.as_array(narrow))
        return self._result

    def next_key(self) -> Any:
        self._key, key = self._jax.random.split(self._key)
        return key

    def as_array(self, tensor: Any) -> Any:
        return self._jax.dlpack.from_dlpack(tensor.contiguous())

    def as_tensors(self, tree: Any) -> Any:
        return self._jax.tree.map(self._torch.from_dlpack, tree)
