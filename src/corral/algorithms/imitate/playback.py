"""Runs a policy over steps that have already been taken."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.torch.acting import ActingNetwork


class Playback:
    def __init__(self, architecture: Architecture, engine: Any) -> None:
        self.network = ActingNetwork(architecture)
        self._engine = engine
        # Pictures take much room as floats.
        self._goes_by_steps = bool(architecture.spec.memory_width or architecture.features.raw)

    def __call__(
        self, weights: Weights, observations: Mapping[int, Any], ended: np.ndarray, memory: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """The outputs [P, N, T, outputs], and the memory before each step and after the last [P, N, T + 1, M].

        Args:
            observations: by position, the leaves [P, N, T, ...] that it reads, and any mask.
            ended: [P, N, T] the steps after which the memory is cleared.
            memory: [P, N, M] from before the first step.
        """
        upload = self._engine.upload
        with self._engine.active(), torch.no_grad():
            on_device = {name: upload(array) for name, array in weights.items()}
            seen = {position: upload(leaf) for position, leaf in observations.items()}
            memories = upload(memory)[:, :, None].repeat(1, 1, ended.shape[2] + 1, 1)
            if not self._goes_by_steps:
                at_once = {position: leaf.flatten(1, 2) for position, leaf in seen.items()}
                outputs, _ = self.network(on_device, at_once, memories[:, :, 1:].flatten(1, 2))
                return outputs.unflatten(1, ended.shape[1:]), memories
            each = []
            for step, ends in enumerate(upload(ended)[..., None].unbind(2)):
                now = {position: leaf[:, :, step] for position, leaf in seen.items()}
                outputs, after = self.network(on_device, now, memories[:, :, step])
                memories[:, :, step + 1] = after.masked_fill(ends, 0)
                each.append(outputs)
            return torch.stack(each, dim=2), memories
