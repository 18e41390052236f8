"""The `Playback` of the torch engine, which leaves its results on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.torch.acting import ActingNetwork, env_actions


class TorchPlayback:
    def __init__(self, architecture: Architecture, engine: Any) -> None:
        self._network = ActingNetwork(architecture)
        self._spec = architecture.spec
        self._engine = engine
        # Pictures take much room as floats.
        self._goes_by_steps = bool(architecture.spec.memory_width or architecture.features.raw)

    def __call__(
        self, weights: Weights, observations: Mapping[int, Any], ended: np.ndarray, memory: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        outputs, memories = self._outputs(weights, observations, ended, memory)
        return env_actions(self._spec, outputs, torch.float64), memories

    def _outputs(
        self, weights: Weights, observations: Mapping[int, Any], ended: np.ndarray, memory: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        upload = self._engine.upload
        with self._engine.active(), torch.no_grad():
            on_device = {name: upload(array) for name, array in weights.items()}
            seen = {position: upload(leaf) for position, leaf in observations.items()}
            memories = upload(memory)[:, :, None].repeat(1, 1, ended.shape[2] + 1, 1)
            if not self._goes_by_steps:
                at_once = {position: leaf.flatten(1, 2) for position, leaf in seen.items()}
                outputs, _ = self._network(on_device, at_once, memories[:, :, 1:].flatten(1, 2))
                return outputs.unflatten(1, ended.shape[1:]), memories
            each = []
            for step, ends in enumerate(upload(ended)[..., None].unbind(2)):
                now = {position: leaf[:, :, step] for position, leaf in seen.items()}
                outputs, after = self._network(on_device, now, memories[:, :, step])
                memories[:, :, step + 1] = after.masked_fill(ends, 0)
                each.append(outputs)
            return torch.stack(each, dim=2), memories
