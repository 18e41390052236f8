"""What Isaac Lab and mjlab have in common: observations in named groups, and time limits in seconds."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import numpy as np

from ...data.spaces import AS_PREPARED, Description, Leaf, assemble, describe, has_open_side, leaves, pick
from ...data.tensors import loaded_torch, map_leaves
from ..batched import curricula, vector
from ..envs import build
from . import env_settings

FINALS = "final_obs"


def configure(
    config: Any, request: vector.BuildRequest, settings: dict[str, Any], physics_step_s: Callable[[], float]
) -> None:
    """`settings` name fields of the task's configuration, with dots for the nested ones."""
    config.scene.num_envs = request.rows
    if request.seed is not None:
        config.seed = request.seed
    env_settings.apply(config, settings, request.task)
    if config.scene.num_envs < request.rows:
        raise build.Refusal(
            f"env_kwargs has scene.num_envs={config.scene.num_envs}, but {request.rows} envs are needed. "
            "Leave it out, and set num_envs."
        )
    # Last, because the settings may change how long a step is. The steps are counted by rounding up.
    if request.limit:
        config.episode_length_s = (request.limit - 0.5) * physics_step_s() * config.decimation


def asks_for_play(settings: dict[str, Any]) -> bool:
    """Take out the setting that asks for the task's configuration for showing a policy, which has less noise."""
    play = settings.pop("play", False)
    if play not in (True, False):
        raise build.Refusal(f"env_kwargs has play={play!r}. Use true or false.")
    return bool(play)


def call_before(owner: Any, name: str, function: Callable[[], None]) -> None:
    """From now on, call `function` whenever this method of this one object is entered."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def preceded(*arguments: Any, **keywords: Any) -> Any:
        function()
        return method(*arguments, **keywords)

    setattr(owner, name, preceded)


class Adapter(vector.Adapter):
    differs_by_position = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.task = build.layers(env)[-1]
        """The env inside all wrappers."""
        self._example: Any = None
        """A real observation."""
        self._tasks_own: tuple[Any, Any] | None = None
        """With wrappers: the last step's observation and final observation, as the task itself gave them."""
        if self.task is not env:
            self._keep_own_observations()

    def warm_up(self) -> None:
        """Warp compiles its kernels on first use. That takes minutes, which only `start_timeout_s` allows."""
        counted = self.task.common_step_counter
        _, space = self.spaces()
        zeros = (np.zeros((self.rows, *leaf.shape), leaf.dtype) for leaf in leaves(space))
        with curricula.held_still(self.env), self.stepping():
            self.reset(None, None)
            self._example = self.step(assemble(space, zeros))[0]
        self.task.common_step_counter = counted

    def spaces(self) -> tuple[Description, Description]:
        observation = _describe(self.find("single_observation_space"))
        for leaf in leaves(observation):
            if leaf.path not in self.open_floats:
                with contextlib.suppress(LookupError, TypeError):  # The host says what does not fit.
                    _fit(leaf, pick(self._example, leaf.path))
        return observation, _describe(self.find("single_action_space"))

    def time_limit(self) -> int | None:
        return int(self.find("max_episode_length"))

    def reset(self, seed: int | None, options: Any) -> tuple[Any, dict]:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, terminated, truncated, info = super().step(actions)
        if self._tasks_own and not _is_same(observation, self._tasks_own[0]):
            # A wrapper changes observations. It would miss the first of a row that is reset on request.
            self.partial_reset &= self.autoreset == vector.DISABLED
            if _is_same(info.get(FINALS), self._tasks_own[1]):
                info = {key: value for key, value in info.items() if key != FINALS}
        if self.is_for_learner and getattr(self.find("cfg"), "is_finite_horizon", False):
            terminated = terminated | truncated  # Nothing follows the end of such a task.
        return observation, reward, terminated, truncated, info

    def reset_rows(self, mask: np.ndarray, options: Any) -> tuple[Any, dict]:
        # Gymnasium's wrappers do not pass `env_ids` on.
        return self.task.reset(env_ids=self.on_device(np.flatnonzero(mask)))

    def _keep_own_observations(self) -> None:
        step = self.task.step

        def step_and_keep(action: Any) -> Any:
            result = step(action)
            self._tasks_own = map_leaves(lambda leaf: leaf, (result[0], result[-1].get(FINALS)))
            return result

        self.task.step = step_and_keep


def _is_same(tree: Any, other: Any) -> bool:
    """Whether both hold the very same tensors."""
    if isinstance(tree, dict) and isinstance(other, dict):
        return tree.keys() == other.keys() and all(_is_same(tree[key], other[key]) for key in tree)
    return tree is other


def _fit(leaf: Leaf, example: Any) -> None:
    """These tasks declare every observation as open floats, whether it holds a camera's bytes or its scaled images."""
    if leaf.space["kind"] != "Box":
        return
    if getattr(example, "dtype", None) is loaded_torch().uint8:
        bounds = {side: leaf.space[side].clip(0, 255).astype(np.uint8) for side in ("low", "high")}
        leaf.space.update(bounds, dtype=np.dtype(np.uint8).str)
    elif len(leaf.shape) >= 3 and has_open_side(leaf.space):
        leaf.space[AS_PREPARED] = True


def _describe(space: Any) -> Description:
    """mjlab has space classes of its own, in which a bound may be one number."""
    description = describe(space)
    for leaf in leaves(description):
        for bound in {"low", "high"} & leaf.space.keys():
            leaf.space[bound] = np.broadcast_to(leaf.space[bound], leaf.shape).astype(leaf.dtype)
    return description
