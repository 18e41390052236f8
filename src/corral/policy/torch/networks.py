"""Actors and critics in torch: Corral's MLP, or a module of the user's."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.data.tensors import sent_to, signed
from corral.errors import ConfigError
from corral.policy.factories import find
from corral.policy.parameters import BoundNetwork, Mlp, Network
from corral.policy.spec import PolicySpec
from corral.policy.torch.seeding import first_call
from corral.policy.torch.stacked import StackedModule, blaming, form_of, is_traced, unregistered_layers

Tensors = dict[str, Tensor]

_ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu_, "elu": nn.functional.elu, "silu": nn.functional.silu}


class OwnNetwork(StackedModule):
    """The module that the user's `factory(inputs, outputs)` builds."""

    def __init__(
        self, role: str, factory: Any, inputs: int, outputs: int, spec: PolicySpec, device: str
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self._device = device
        with blaming(f"The factory {role}(inputs, outputs)"):
            build = functools.partial(_built, role, find(factory, role), inputs, outputs)
            super().__init__(
                role, build, lambda module: module(torch.zeros(2, inputs, device="cpu")), spec, device
            )
        with blaming(f"The {role}, given a batch of shape (2, {inputs}),"), first_call(device):
            result = self.template(torch.zeros(2, inputs, device=device))
        if not isinstance(result, Tensor) or result.shape != (2, outputs):
            raise ConfigError(
                f"The {role} turned a batch of shape (2, {inputs}) into {form_of(result)}. "
                f"Return one tensor of shape (batch, {outputs})."
            )

    def _call_one(self, parameters: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensors]:
        """The module gets a copy of its input, since it may work in place."""
        return super()._call_one(parameters, *map(torch.clone, inputs))

    def require_stackable(self) -> None:
        zeros = functools.partial(torch.zeros, device=self._device)
        with blaming(f"The {self.role}", members=2):
            self(zeros(2, self.size), zeros(2, 3, self.inputs))


def _built(role: str, factory: Any, inputs: int, outputs: int) -> nn.Module:
    module = factory(inputs, outputs)
    if not isinstance(module, nn.Module):
        raise ConfigError(f"The {role} factory returned a {type(module).__name__}. Return a torch.nn.Module.")
    if problem := unregistered_layers(module):
        raise ConfigError(f"The {role} {problem}.")
    return module


def run(network: Network, parameters: Tensor, inputs: Tensor) -> Tensor:
    """Parameters [P, size] and inputs [P, B, inputs] give outputs [P, B, outputs].

    Inputs beyond the network's own are privileged, and are left out.
    """
    if inputs.shape[-1] > network.inputs:
        inputs = inputs[..., : network.inputs]
    if isinstance(network, OwnNetwork):
        return _without_bf16(network(parameters, inputs))
    assert isinstance(network, Mlp)
    # One split has one cheap backward step; a slice per layer would each fill a gradient of full size.
    shapes = network.shapes.values()
    pieces = parameters.split([math.prod(shape) for shape in shapes], dim=1)
    tensors = [piece.unflatten(1, shape) for piece, shape in zip(pieces, shapes, strict=True)]
    return run_layers(network, inputs, *tensors)


def run_layers(mlp: Mlp, inputs: Tensor, *tensors: Tensor) -> Tensor:
    """The outputs for inputs [B, inputs], from each layer's weights and biases. All may have a first axis P."""
    *hidden, last = zip(tensors[::2], tensors[1::2], strict=True)
    for weights, biases in hidden:
        inputs = _affine(inputs, weights, biases)
        if mlp.normalises_layers:
            inputs = _normalised(inputs)
        inputs = _ACTIVATIONS[mlp.activation](inputs)
    if inputs.dtype != torch.bfloat16 and not torch.is_autocast_enabled(inputs.device.type):
        return _affine(inputs, *last)
    # The last layer is cheap, and in bf16 a value near 1,000 could only move in steps of 4.
    with torch.autocast(inputs.device.type, enabled=False):
        return _affine(inputs.float(), *last)


def _affine(inputs: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    if inputs.ndim == 2:
        return torch.addmm(biases, inputs, weights)
    return torch.baddbmm(biases.unsqueeze(1), inputs, weights)


def _normalised(inputs: Tensor) -> Tensor:
    """Layer normalisation with no gain or shift. On the CPU it takes half the time if it is given some."""
    shape = inputs.shape[-1:]
    if inputs.is_cpu and not is_traced():
        return torch.layer_norm(inputs, shape, *_no_gain_or_shift(shape, inputs.dtype))
    return torch.layer_norm(inputs, shape)


@functools.cache
def _no_gain_or_shift(shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # They outlive this call, and the next may need gradients.
        return torch.ones(shape, dtype=dtype, device="cpu"), torch.zeros(shape, dtype=dtype, device="cpu")


def _without_bf16(outputs: Tensor) -> Tensor:
    return outputs.float() if outputs.dtype == torch.bfloat16 else outputs


class Padding:
    """Arranges rows [rows, ...] as [P, B, ...] on a device. Members with fewer rows than others get zeros."""

    def __init__(self, members: np.ndarray, population: int, device: str) -> None:
        """`members` [rows] is in rising order."""
        places = np.arange(len(members)) - np.searchsorted(members, members)
        self._shape = (population, int(places.max(initial=0)) + 1)
        self._device = device
        is_full = len(members) == math.prod(self._shape)
        self._index = None if is_full else (sent_to(device, members), sent_to(device, places))

    def pad(self, rows: np.ndarray | Tensor) -> Tensor:
        given = sent_to(
            self._device, rows if isinstance(rows, Tensor) else np.require(rows, requirements=["C", "W"])
        )
        if self._index is None:
            return given.reshape(*self._shape, *rows.shape[1:])
        padded = given.new_zeros((*self._shape, *rows.shape[1:]))
        signed(padded)[self._index] = signed(given)
        return padded

    def rows(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self._index is None else padded[self._index]

    def unpad(self, padded: Tensor) -> np.ndarray:
        return self.rows(padded).cpu().numpy()


def bind(network: Network, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
    """The torch engine's `NetworkLoader`."""
    own = torch.tensor(parameters, device="cpu")
    padding = Padding(members, len(parameters), "cpu")
    return lambda features: padding.unpad(run(network, own, padding.pad(features)))
