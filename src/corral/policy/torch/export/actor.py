"""The policy as one torch module, from raw observations to in-bounds actions. Every export is a recording of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.masks import MaskForm
from corral.data.spaces import Leaf
from corral.data.tensors import torch_dtype
from corral.policy.actions import Actions
from corral.policy.architecture import Architecture
from corral.policy.torch.acting import ActingNetwork, env_actions
from corral.policy.torch.export.inputs import mask_leaves
from corral.policy.torch.export.weights import NamedWeights, ReadingByName
from corral.policy.trained import Trained

_WHOLE_IN_FLOAT32 = 1 << 24


class Actor(torch.nn.Module):
    """From the public leaves, any mask and any memory, to what a `Runner` gives. With `float32`, inputs are that."""

    def __init__(self, trained: Trained, float32: bool) -> None:
        super().__init__()
        architecture = Architecture(trained.spec)
        self._spec = trained.spec
        self._actions = architecture.actions
        self._mask_form = MaskForm(trained.spec.action_space)
        self._network = ActingNetwork(architecture)
        self._network.require_fitting(trained.weights)
        self._float32 = float32
        self._action_dtype = torch.float32 if float32 or _fit_float32(self._actions) else torch.float64
        self.weights = NamedWeights(trained, architecture, float32)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        spec, actions = self._spec, self._actions
        memory = inputs[-1] if spec.memory_width else torch.zeros(inputs[0].shape[0], 0, device="cpu")
        positions = self._network.reader.positions
        observations = {position: inputs[index][None] for index, position in enumerate(positions)}
        if spec.masked:
            mask = self._mask(inputs)
            observations[spec.mask_position] = mask[None]
        with ReadingByName(self.weights), _PlainOperations():
            stacked, next_memory = self._network(self.weights.flat, observations, memory[None])
        outputs = stacked[0]
        flat = env_actions(spec, outputs, self._action_dtype)

        # A graph cannot raise. So it answers what is not finite, or has no legal action, with one in no space.
        fault = _nan_unless_finite([outputs, *inputs])
        if spec.masked:
            fault = torch.where(self._mask_form.has_legal(mask)[:, None], fault, torch.nan)
        results = [
            self._as_leaf(leaf, flat[:, columns], actions.high[columns], fault)
            for leaf, columns in zip(actions.leaves, actions.columns, strict=True)
        ]
        if spec.memory_width:
            results.append(next_memory[0])
        if actions.categories:
            each = outputs[:, : actions.options].split(list(actions.categories), dim=1)
            results.append(torch.cat([logits.softmax(dim=1) for logits in each], dim=1) + fault)
        return tuple(results)

    def _mask(self, inputs: list[Tensor]) -> Tensor:
        parts = mask_leaves(self._spec) or [len(self._network.reader.positions)]
        return torch.cat([inputs[index].flatten(1).bool() for index in parts], dim=1)

    def _as_leaf(self, leaf: Leaf, values: Tensor, high: np.ndarray, fault: Tensor) -> Tensor:
        dtype = torch_dtype(leaf.dtype)
        if dtype.is_floating_point:
            values = (values + fault).to(torch.float32 if self._float32 else dtype)
        else:
            values = torch.where(
                fault == 0, values, torch.tensor(high + 1, dtype=values.dtype, device="cpu")
            ).to(dtype)
        return values if len(leaf.shape) == 1 else values.reshape(-1, *leaf.shape)


class _PlainOperations(torch.overrides.TorchFunctionMode):
    """Replaces operations with plainer ones that give the same, and that all of torch's exporters take."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.baddbmm and not kwargs:  # It needs a batch of fixed size.
            bias, inputs, weights = args
            is_one_layer = all(
                type(size) is int and size == 1 for size in (weights.shape[0], *bias.shape[:2])
            )
            if is_one_layer:  # With `@` on three axes, torch 2.6 cannot always leave the batch's size open.
                return (torch.mm(inputs[0], weights[0]) + bias[0, 0])[None]
            return bias + torch.bmm(inputs, weights)
        if function is Tensor.unflatten and len(args) == 3:  # The older exporter fixes the batch's size.
            tensor, axis, sizes = args
            axis %= tensor.ndim
            return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])
        if (
            function is Tensor.movedim and len(args) == 3
        ):  # It also mistakes an axis that counts from the end.
            return function(args[0], *(np.mod(axes, args[0].ndim).tolist() for axes in args[1:]))
        result = function(*args, **(kwargs or {}))
        if function in (Tensor.to, Tensor.float):  # Their result cannot be written to.
            return result.clone()
        return result


def _nan_unless_finite(tensors: Sequence[Tensor]) -> Tensor:
    """[batch, 1] zero for the rows that are finite in all these tensors [batch, ...], and NaN for the others."""
    rows = [one if one.ndim == 2 else one[..., None].flatten(1) for one in tensors if one.is_floating_point()]
    first, *others = ((one * 0).sum(dim=1, keepdim=True).float() for one in rows)
    return sum(others, first)


def _fit_float32(actions: Actions) -> bool:
    """Whether float32 holds every action. Many runtimes have no float64."""
    choices = slice(len(actions.categories))
    reach = np.abs([actions.low[choices], actions.high[choices]]).max(initial=0)
    boxes = [leaf for leaf in actions.leaves if leaf.space["kind"] == "Box"]
    return bool(reach < _WHOLE_IN_FLOAT32) and all(np.can_cast(leaf.dtype, "f4") for leaf in boxes)
