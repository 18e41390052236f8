"""One member's policy as ONNX, from raw observations to in-bounds actions."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from corral import storage
from corral.acting.actions import Actions
from corral.acting.policy import PolicySpec, Weights
from corral.agents.trunk_policy import ActingNetwork
from corral.errors import ConfigError, CorralError
from corral.host.spaces import Leaf, leaves

_TOLERANCE = 1e-4


class _Exported(torch.nn.Module):
    def __init__(self, spec: PolicySpec, weights: Weights, member: int) -> None:
        super().__init__()
        self._spec, self._network, self._actions = spec, ActingNetwork(spec), Actions(spec.action_space)
        self._weights = {name: torch.tensor(array[member, None]) for name, array in weights.items()}

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """The observation's leaves, then the memory if there is one."""
        remembers, actions = self._spec.memory_width > 0, self._actions
        memory = inputs[-1] if remembers else torch.zeros(inputs[0].shape[0], 0)
        observations = [leaf[None] for leaf in inputs[: len(inputs) - remembers]]
        outputs, next_memory = self._network(self._weights, observations, memory[None])
        if actions.categories:
            samples = torch.stack(
                [part.argmax(-1) for part in outputs[0].split(list(actions.categories), -1)], -1
            )
        else:
            means = outputs[0, :, : actions.width]
            samples = means.tanh() if self._spec.distribution == "squashed" else means
        radius, centre, low, high = (
            torch.tensor(a, dtype=torch.float32)
            for a in (actions.radius, actions.centre, actions.low, actions.high)
        )
        action = torch.minimum(torch.maximum(samples.float() * radius + centre, low), high)
        dtype = torch.from_numpy(np.zeros(0, actions.leaf.dtype)).dtype
        action = (
            (action if dtype.is_floating_point else action.round()).to(dtype).reshape(-1, *actions.leaf.shape)
        )
        return (action, next_memory[0]) if remembers else (action,)


def export(spec: PolicySpec, weights: Weights, member: int, file: Path) -> float:
    """Write the file only if onnxruntime agrees with torch on it. Returns their largest difference."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ModuleNotFoundError:
        raise ConfigError("Export needs two more packages. Run: pip install onnxscript onnxruntime") from None
    module, generator = _Exported(spec, weights, member).eval(), np.random.default_rng(0)
    own = leaves(spec.observation_space)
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
    model, inputs = program.model_proto.SerializeToString(), examples(16)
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
