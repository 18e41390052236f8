"""Runs a policy over steps that have already been taken."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from corral.learning.engines import Engine
from corral.policy.acting import PopulationPolicy, Weights
from corral.policy.architecture import Architecture
from corral.policy.distributions import DISTRIBUTIONS


class Playback(Protocol):
    def __call__(
        self, weights: Weights, observations: Mapping[int, Any], ended: np.ndarray, memory: np.ndarray
    ) -> tuple[Any, Any]:
        """The most likely actions [P, N, T, width] in the env's units, and the memory [P, N, T + 1, M].

        The memory is that before each step, and after the last.

        Args:
            observations: by position, the leaves [P, N, T, ...] that it reads, and any mask.
            ended: [P, N, T] the steps after which the memory is cleared.
            memory: [P, N, M] from before the first step.
        """


def playback_of(architecture: Architecture, engine: Engine) -> Playback:
    if engine.name == "fused":
        return ArrayPlayback(architecture, engine)
    from corral.algorithms.imitate.torch_playback import TorchPlayback

    return TorchPlayback(architecture, engine)


class ArrayPlayback:
    """Acts again as an actor does, step by step. So it needs torch only for networks that acting needs it for."""

    def __init__(self, architecture: Architecture, engine: Engine) -> None:
        self._spec = architecture.spec
        self._bind = engine.acting
        self._policy: PopulationPolicy | None = None

    def __call__(
        self, weights: Weights, observations: Mapping[int, Any], ended: np.ndarray, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        members, envs, steps = ended.shape
        rows = members * envs
        policy = self._policy or PopulationPolicy(self._spec, self._bind, np.repeat(np.arange(members), envs))
        self._policy = policy
        policy.load(weights)
        policy.memory[:] = memory.reshape(policy.memory.shape)
        by_row = {at: leaf.reshape(rows, *leaf.shape[2:]) for at, leaf in observations.items()}
        positions = self._spec.mask_position + self._spec.masked
        outputs, memories = [], [policy.memory.copy()]
        for step, ends in enumerate(ended.reshape(rows, steps).T):
            leaves = [by_row[at][:, step] if at in by_row else None for at in range(positions)]
            outputs.append(policy.outputs(leaves))
            policy.forget(ends)
            memories.append(policy.memory.copy())
        each = np.stack(outputs, axis=1).reshape(rows * steps, -1)
        actions = policy.actions.for_env(DISTRIBUTIONS[self._spec.distribution].mode(policy.actions, each))
        memory = np.stack(memories, axis=1).reshape(members, envs, steps + 1, memory.shape[-1])
        return actions.reshape(members, envs, steps, -1), memory
