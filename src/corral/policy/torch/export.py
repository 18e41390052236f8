"""One member's policy as ONNX, from raw observations to in-bounds actions."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral import storage
from corral.errors import ConfigError, CorralError
from corral.host.data.spaces import Leaf, leaves
from corral.policy.acting import Weights
from corral.policy.spec import PolicySpec
from corral.policy.torch.acting import ActingNetwork

_TOLERANCE = 1e-4
_CHECKED_ROWS = 16


class _Exported(torch.nn.Module):
    def __init__(self, spec: PolicySpec, weights: Weights, member: int) -> None:
        super().__init__()
        self._spec, self._network, self._actions = spec, ActingNetwork(spec), spec.actions()
        self._weights = {name: torch.tensor(array[member, None]) for name, array in weights.items()}

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """The observation's public leaves, then the memory if there is one."""
        remembers, actions = self._spec.memory_width > 0, self._actions
        memory = inputs[-1] if remembers else torch.zeros(inputs[0].shape[0], 0)
        observations = {
            position: inputs[index][None] for index, position in enumerate(self._network.positions)
        }
        outputs, next_memory = self._network(self._weights, observations, memory[None])
        if actions.categories:
            samples = torch.stack(
                [part.argmax(-1) for part in outputs[0].split(list(actions.categories), -1)], -1
            )
        else:
            means = outputs[0, :, : actions.width]
            samples = means.tanh() if self._spec.distribution == "squashed" else means
        radius, centre, low, high = map(
            torch.tensor, (actions.radius, actions.centre, actions.low, actions.high)
        )
        action = torch.minimum(torch.maximum(samples.double() * radius + centre, low), high)
        dtype = getattr(torch, np.dtype(actions.leaf.dtype).name)
        # A graph cannot raise. So it answers what is not finite with an action that is in no space.
        is_sound = outputs[0].isfinite().all(dim=1, keepdim=True)
        for leaf in inputs:
            if leaf.is_floating_point():
                is_sound = is_sound & leaf[..., None].flatten(1).isfinite().all(dim=1, keepdim=True)
        if dtype.is_floating_point:
            action = torch.where(is_sound, action, torch.nan)
        else:
            action = torch.where(is_sound, action.round(), high + 1)
        action = action.to(dtype).reshape(-1, *actions.leaf.shape)
        return (action, next_memory[0]) if remembers else (action,)


def export(spec: PolicySpec, weights: Weights, member: int, file: Path) -> float:
    """Write the file only if onnxruntime agrees with torch on it. Returns their largest difference."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ModuleNotFoundError:
        raise ConfigError("Export needs two more packages. Run: pip install onnxscript onnxruntime") from None
    module, generator = _Exported(spec, weights, member).eval(), np.random.default_rng(0)
    own = leaves(spec.public_space)
    remembers = spec.memory_width > 0
    names = [".".join(["observation", *map(str, leaf.path)]) for leaf in own] + ["memory"] * remembers

    def examples(rows: int) -> list[np.ndarray]:
        memory = generator.uniform(-1, 1, (rows, spec.memory_width)).astype(np.float32)
        return [_example(leaf, rows, generator) for leaf in own] + [memory] * remembers

    with _quiet():
        batch = torch.export.Dim("batch")
        program = torch.onnx.export(
            module,
            ([torch.from_numpy(array) for array in examples(3)],),
            input_names=names,
            output_names=["action", *["next_memory"] * remembers],
            dynamic_shapes=([{0: batch}] * len(names),),
            dynamo=True,
        )
    assert program is not None
    model, inputs = _without_provenance(program.model_proto), examples(_CHECKED_ROWS)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = module([torch.from_numpy(array) for array in inputs])
    results = zip(session.run(None, dict(zip(names, inputs, strict=True))), expected, strict=True)
    error = max(
        float(np.max(np.abs(one - other.double().numpy()) / (1 + np.abs(one)))) for one, other in results
    )
    if not error <= _TOLERANCE:
        raise CorralError(
            f"onnxruntime's actions differ from torch's by {error:.2g}, so nothing was written."
        )
    storage.write_atomically(file, model)
    return error


def _without_provenance(model: Any) -> bytes:
    """The model's bytes. The exporter notes a stack trace at each node, which holds this machine's paths."""
    for node in [*model.graph.node, *(node for function in model.functions for node in function.node)]:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return model.SerializeToString()


def _example(leaf: Leaf, rows: int, generator: np.random.Generator) -> np.ndarray:
    space, shape = leaf.space, (rows, *leaf.shape)
    if space["kind"] != "Box":
        return (space.get("start", 0) + generator.integers(2, size=shape)).astype(leaf.dtype)
    low, high = space["low"].astype(float), space["high"].astype(float)
    centre = np.clip(0, low, high)
    return generator.uniform(np.maximum(low, centre - 255), np.minimum(high, centre + 255), shape).astype(
        leaf.dtype
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports its stages, and optional packages that are missing."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
