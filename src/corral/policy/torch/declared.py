"""The networks that a policy's spec declares, as torch modules for an algorithm's `build`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from corral.policy.declared import DeclaredNetworks
from corral.policy.parameters import Mlp, Network, Parts
from corral.policy.torch.networks import ACTIVATIONS, OwnNetwork
from corral.policy.torch.private import on_whole_stacks
from corral.policy.torch.stacked import named_tensors


class Layer(nn.Module):
    """A linear layer whose weights are [inputs, outputs], as the kernels have them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            return self.bias + inputs @ self.weight
        operands = (self.bias, inputs, self.weight)
        stacked = on_whole_stacks(_stacked_affine, *operands)
        return torch.addmm(*operands) if stacked is None else stacked


class MlpModule(nn.ModuleList):
    """An `Mlp` for one member. Its items are the linear layers."""

    def __init__(self, mlp: Mlp) -> None:
        super().__init__(Layer(*shape) for shape in mlp.layers)
        self._activation = ACTIVATIONS[mlp.activation]
        self._normalises_layers = mlp.normalises_layers

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self
        for layer in hidden:
            inputs = layer(inputs)
            if self._normalises_layers:
                inputs = nn.functional.layer_norm(inputs, inputs.shape[-1:])
            inputs = self._activation(inputs)
        if not torch.is_autocast_enabled(inputs.device.type):
            return last(inputs)
        # In bf16, a value near 1,000 could only move in steps of 4.
        with torch.autocast(inputs.device.type, enabled=False):
            return last(inputs.float())


def _stacked_affine(biases: Tensor, inputs: Tensor, weights: Tensor) -> Tensor:
    """One batched product for all members, where the rule of `vmap` takes four passes."""
    return torch.baddbmm(biases.unsqueeze(1), inputs, weights)


def declared_part(
    architecture: DeclaredNetworks, first: Mapping[str, np.ndarray], name: str
) -> nn.Module | nn.Parameter | None:
    """One part of the declared layout, such as `actor`, with its values in `first`, if any. None if it is empty."""
    shapes = architecture.declared_parts.shapes[name]
    part: nn.Module | nn.Parameter
    if name == "critic" and architecture.spec.critics > 1:
        copies = range(architecture.spec.critics)
        part = nn.ModuleList(_module(architecture, architecture.critic, name) for _ in copies)
    elif name in ("actor", "critic"):
        part = _module(architecture, getattr(architecture, name), name)
    elif shapes:
        part = nn.Parameter(torch.zeros(shapes[""]))
    else:
        return None
    if name in first:
        tensors = dict(named_tensors(part)) if isinstance(part, nn.Module) else {"": part}
        layout = Parts({name: shapes})
        values = torch.tensor(np.broadcast_to(first[name], layout.size))
        for key, (_, shape, columns) in zip(shapes, layout.tensors(), strict=True):
            if key in tensors and tensors[key].is_floating_point():
                tensors[key].detach().copy_(values[columns].view(shape))
    return part


def _module(architecture: DeclaredNetworks, network: Network, role: str) -> nn.Module:
    if isinstance(network, Mlp):
        return MlpModule(network)
    factory = getattr(architecture.spec, role)
    own = OwnNetwork(role, factory, network.inputs, network.outputs, architecture.spec, architecture.device)
    own.state.set_mode(learns=True)
    module = own.template
    # The user's module may work in place, and under autocast it may answer in bf16.
    module.register_forward_pre_hook(lambda _, inputs: tuple(map(torch.clone, inputs)))
    module.register_forward_hook(lambda _, inputs, outputs: outputs.float())
    return module
