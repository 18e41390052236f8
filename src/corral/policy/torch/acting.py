"""Acting in torch, for the policies that have a trunk."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.errors import ConfigError
from corral.learning.optimisers import Tensors
from corral.policy.acting import PopulationPolicy, Weights
from corral.policy.normaliser import normalise
from corral.policy.parameters import Binder, Mlp
from corral.policy.spec import PolicySpec
from corral.policy.torch.networks import Padding, run_mlp
from corral.policy.torch.trunk import Trunk


class ActingNetwork:
    """Any policy as one pure function, from raw observations to the outputs that its distribution reads."""

    def __init__(self, spec: PolicySpec, device: str = "cpu") -> None:
        self._features = spec.features()
        self._mlp = Mlp(tuple(spec.sizes), spec.activation)
        self._trunk = Trunk(spec, device) if spec.has_trunk else None
        self._one_hots = {
            part.position: [torch.from_numpy(array).to(device) for array in vars(part.one_hot).values()]
            for part in self._features.flat
            if part.one_hot
        }
        self.positions = sorted(part.position for part in (*self._features.flat, *self._features.raw))  # type: ignore[attr-defined]
        """The leaves that it reads."""

    def __call__(self, weights: Tensors, observations: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Leaves [P, B, *shape], by position, and memory [P, B, M] give outputs [P, B, outputs] and the next memory.

        An episode starts with a memory of zeros. M is 0 for a policy without one.
        """
        dtype = weights["mean"].dtype if "mean" in weights else torch.float32
        parts = [memory[..., :0].to(dtype)]
        for part in self._features.flat:
            values = observations[part.position][..., None].flatten(2)
            if part.one_hot:
                choices, shown = self._one_hots[part.position]
                values = values.long()[..., choices] == shown
            parts.append(values.to(dtype))
        inputs = torch.cat(parts, dim=-1)
        if "mean" in weights:
            inputs = normalise(inputs, weights["mean"][:, None], weights["scale"][:, None])
        if self._trunk:
            if weights["trunk"].shape[1] != self._trunk.size:
                raise ConfigError(
                    f"This is not the encoder that was trained: the trunk has {self._trunk.size:,} parameters, "
                    f"and the weights {weights['trunk'].shape[1]:,}. Use the factory as it was in training."
                )
            raw = self._trunk.pick(observations)
            inputs, memory = self._trunk.step(weights["trunk"], inputs, raw, memory)
        return run_mlp(self._mlp, weights["parameters"][:, : self._mlp.size], inputs), memory


class TrunkPolicy(PopulationPolicy):
    def __init__(
        self, spec: PolicySpec, bind: Binder, members: np.ndarray, noise_keys: np.ndarray | None, device: str
    ) -> None:
        super().__init__(spec, bind, members, noise_keys)
        self._present, owners = np.unique(members, return_inverse=True)
        self._padding, self._device = Padding(owners, len(self._present), device), device
        self._network = ActingNetwork(spec, device)

    def load(self, weights: Weights) -> None:
        self._extra = weights["parameters"][self._members, self._mlp.end :]
        own = {
            name: torch.from_numpy(array[self._present]).to(self._device) for name, array in weights.items()
        }
        pad, unpad = self._padding.pad, self._padding.unpad

        def outputs(observations: Sequence[np.ndarray]) -> np.ndarray:
            with torch.no_grad():
                padded = {position: pad(observations[position]) for position in self._network.positions}
                result, memory = self._network(own, padded, pad(self.memory))
            self.memory[:] = unpad(memory)
            return unpad(result)

        self._outputs = outputs
