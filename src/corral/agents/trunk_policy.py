"""Acting in torch, for the policies that have a trunk."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corral.acting.features import Features
from corral.acting.layout import Binder, Mlp
from corral.acting.normaliser import normalise
from corral.acting.policy import PolicySpec, PopulationPolicy, Weights
from corral.agents.adam import Tensors
from corral.agents.networks import Padding, run_mlp
from corral.agents.trunk import Trunk
from corral.errors import ConfigError


class ActingNetwork:
    """Any policy as one pure function, from raw observations to the outputs that its distribution reads."""

    def __init__(self, spec: PolicySpec, device: str = "cpu") -> None:
        self._features = Features(spec.observation_space, spec.encoder)
        self._mlp = Mlp(tuple(spec.sizes), spec.activation)
        self._trunk = Trunk(spec, device) if spec.has_trunk else None
        self._one_hots = {
            index: [torch.from_numpy(array).to(device) for array in one_hot]
            for index, one_hot in self._features.one_hots.items()
            if one_hot
        }

    def __call__(
        self, weights: Tensors, observations: Sequence[Tensor], memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Leaves [P, B, *shape] and memory [P, B, M] give outputs [P, B, outputs] and the next memory.

        An episode starts with a memory of zeros. M is 0 for a policy without one.
        """
        parts = [memory[..., :0]]
        for index in self._features.one_hots:
            values = observations[index][..., None].flatten(2).float()
            if one_hot := self._one_hots.get(index):
                values = (values[..., one_hot[0]] == one_hot[1]).float()
            parts.append(values)
        inputs = torch.cat(parts, dim=-1)
        if "mean" in weights:
            inputs = normalise(inputs, weights["mean"][:, None], weights["scale"][:, None])
        if self._trunk:
            if weights["trunk"].shape[1] != self._trunk.size:
                raise ConfigError(
                    f"This is not the encoder that was trained: the trunk has {self._trunk.size:,} parameters, "
                    f"and the weights {weights['trunk'].shape[1]:,}. Use the factory as it was in training."
                )
            raw = self._features.pick_raw(observations)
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
        pad, unpad, public = self._padding.pad, self._padding.unpad, len(self.features.leaves)

        def outputs(observations: Sequence[np.ndarray]) -> np.ndarray:
            with torch.no_grad():
                result, memory = self._network(own, [*map(pad, observations[:public])], pad(self.memory))
            self.memory[:] = unpad(memory)
            return unpad(result)

        self._outputs = outputs
