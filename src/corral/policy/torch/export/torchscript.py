"""The policy as TorchScript."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral import storage
from corral.data.spaces import Leaf, leaves
from corral.policy.torch.export.actor import Actor
from corral.policy.torch.export.check import Written, advice, freezes, refusing, require_agreement
from corral.policy.torch.export.freezing import Escape, TraceWatch, first_frozen
from corral.policy.torch.export.inputs import PROBABILITIES, Seen, about_memory, example, takes_mask
from corral.policy.trained import Trained


def export_torchscript(trained: Trained, file: Path, seen: Seen) -> Written:
    """Write the policy as TorchScript, checked on the observations that were `seen`."""
    stream = io.BytesIO()
    with refusing("TorchScript", trained.spec):
        module, arrays = _Traced(trained).eval(), example(trained.spec, seen)
        traced, frozen = module.trace(arrays)
        if frozen:
            raise freezes(frozen)
        # A file holds every buffer, so it is traced again without those that nothing has read.
        graph = traced.inlined_graph
        module.actor.weights.keep_only({node.s("name") for node in graph.findAllNodes("prim::GetAttr")})
        torch.jit.save(module.trace(arrays)[0], stream)
        run = functools.partial(module.run, torch.jit.load(io.BytesIO(stream.getvalue())))
        agreement = require_agreement(trained, run, seen, advice(trained.spec))
    storage.write_atomically(file, stream.getvalue())
    return Written(agreement, about_memory(trained.spec))


def frozen_by_a_trace(trained: Trained, arrays: list[np.ndarray]) -> Escape | None:
    """The first place at which the user's code takes a value out of a tensor that depends on these inputs."""
    return _Traced(trained).eval().trace(arrays)[1] if trained.spec.own_code else None


class _Traced(torch.nn.Module):
    """Takes a flat Dict observation as a dict, and any other as one argument for each leaf. Gives actions alike.

    `probabilities` is a method of its own, so that a call returns nothing but the action and any memory.
    """

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        spec = trained.spec
        self.actor = Actor(trained, float32=False)
        public = leaves(spec.public_space)
        self._keys = [leaf.path[0] for leaf in public] if _is_flat_dict(public) else []
        self._shapes = [leaf.shape for leaf in public]
        if takes_mask(spec):
            self._shapes.append((spec.actions().options,))
        action = leaves(spec.action_space)
        self._action_keys = [leaf.path[0] for leaf in action] if _is_flat_dict(action) else []
        self._has_memory = bool(spec.memory_width)
        self._has_choices = bool(spec.actions().categories)

    def forward(self, *arguments: Any) -> Any:
        results = self._results(arguments)
        grouped = _grouped(self._action_keys, results[:-1] if self._has_choices else results)
        return grouped if len(grouped) > 1 else grouped[0]

    def probabilities(self, *arguments: Any) -> Any:
        results = self._results(arguments)
        return (results[-1], results[-2]) if self._has_memory else results[-1]

    def trace(self, arrays: list[np.ndarray]) -> tuple[Any, Escape | None]:
        """The traced module, and the first place at which it has frozen a value."""
        tensors = [torch.from_numpy(array) for array in arrays]
        arguments = _grouped(self._keys, tensors)
        methods = dict.fromkeys(["forward", PROBABILITIES] if self._has_choices else ["forward"], arguments)
        with torch.no_grad(), TraceWatch(tensors) as watch:
            traced = torch.jit.trace_module(self, methods, check_trace=False, strict=False)
        return traced, first_frozen(watch.escapes, lambda: self(*arguments), tensors)

    def run(self, traced: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The traced module as a `Runner`."""
        arguments = _grouped(self._keys, [torch.from_numpy(array) for array in arrays])
        results = traced(*arguments)
        tensors = _ungrouped(self._action_keys, results if isinstance(results, tuple) else (results,))
        if self._has_choices:
            probabilities = traced.probabilities(*arguments)
            tensors.append(probabilities[0] if self._has_memory else probabilities)
        return [tensor.detach().numpy() for tensor in tensors]

    def _results(self, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        inputs = _ungrouped(self._keys, arguments)
        for index, shape in enumerate(self._shapes):
            # A trace checks no shapes, but this product fails on one that `reshape` would bend to fit.
            checked = inputs[index] * torch.ones(shape, dtype=torch.bool, device="cpu")
            inputs[index] = checked.reshape(-1, *shape)
        return self.actor(inputs)


def _grouped(keys: Sequence[str], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """With the first tensors in a dict under these keys, if there are any."""
    return (dict(zip(keys, tensors, strict=False)), *tensors[len(keys) :]) if keys else tuple(tensors)


def _ungrouped(keys: Sequence[str], values: Sequence[Any]) -> list[Tensor]:
    return [*(values[0][key] for key in keys), *values[1:]] if keys else list(values)


def _is_flat_dict(tree_leaves: Sequence[Leaf]) -> bool:
    return all(len(leaf.path) == 1 and isinstance(leaf.path[0], str) for leaf in tree_leaves)
