"""The networks that a policy's spec declares, as torch modules for an algorithm's `build`."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from corral.policy.declared import DeclaredNetworks
from corral.policy.parameters import Mlp, Network, Parts
from corral.policy.torch.networks import OwnNetwork, run_layers
from corral.policy.torch.private import on_whole_stacks
from corral.policy.torch.stacked import named_tensors


class Layer(nn.Module):
    """The parameters of a linear layer. Its weights are [inputs, outputs], as the kernels have them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs, device="cpu"))
        self.bias = nn.Parameter(torch.zeros(outputs, device="cpu"))


class MlpModule(nn.ModuleList):
    """An `Mlp` for one member. Its items hold the layers' parameters."""

    def __init__(self, mlp: Mlp) -> None:
        super().__init__(Layer(*shape) for shape in mlp.layers)
        self._run = functools.partial(run_layers, mlp)

    def train(self, mode: bool = True) -> Self:
        """It has no modes, and setting them would slow a small gradient step."""
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        tensors: list[Any] = [tensor for layer in self for tensor in (layer.weight, layer.bias)]
        if inputs.ndim != tensors[0].ndim:
            return self.forward(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)
        # One batched product for all members, where the rule of `vmap` takes four passes.
        stacked = on_whole_stacks(self._run, inputs, *tensors)
        return self._run(inputs, *tensors) if stacked is None else stacked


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
        if name == "critic" and architecture.critic_columns:
            part.register_forward_pre_hook(lambda _, inputs: architecture.for_critic(*inputs))
    elif shapes:
        part = nn.Parameter(torch.zeros(shapes[""], device="cpu"))
    else:
        return None
    if name in first:
        tensors = dict(named_tensors(part)) if isinstance(part, nn.Module) else {"": part}
        layout = Parts({name: shapes})
        values = torch.tensor(np.broadcast_to(first[name], layout.size), device="cpu")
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
