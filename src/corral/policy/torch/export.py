"""One member's policy as ONNX or TorchScript, from raw observations to in-bounds actions.

A file is written only if it acts as the `corral.Policy` does.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral import storage
from corral.errors import ConfigError, CorralError
from corral.host.data.spaces import Leaf, assemble, leaves
from corral.policy.architecture import Architecture
from corral.policy.loaded import Policy
from corral.policy.torch.acting import ActingNetwork, env_actions
from corral.policy.trained import Trained

_TOLERANCE = 1e-3
_CHECKED_ROWS = 16

Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""Runs an export on the public leaves and any memory. Gives the action and any next memory."""


class _Exported(torch.nn.Module):
    def __init__(self, trained: Trained, float32: bool) -> None:
        super().__init__()
        self._spec = trained.spec
        self._network = ActingNetwork(Architecture(trained.spec))
        self._network.require_fitting(trained.weights)
        self._weights = {name: torch.tensor(array) for name, array in trained.weights.items()}
        self._float32 = float32
        if float32:
            self._weights = {name: tensor.float() for name, tensor in self._weights.items()}

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """The observation's public leaves, then the memory if there is one."""
        remembers = self._spec.memory_width > 0
        actions = self._spec.actions()
        memory = inputs[-1] if remembers else torch.zeros(inputs[0].shape[0], 0)
        observations = {
            position: inputs[index][None] for index, position in enumerate(self._network.reader.positions)
        }
        outputs, next_memory = self._network(self._weights, observations, memory[None])
        action = env_actions(self._spec, outputs[0], torch.float32 if self._float32 else torch.float64)

        # A graph cannot raise. So it answers what is not finite with an action that is in no space.
        is_sound = outputs[0].isfinite().all(dim=1, keepdim=True)
        for leaf in inputs:
            if leaf.is_floating_point():
                is_sound = is_sound & leaf[..., None].flatten(1).isfinite().all(dim=1, keepdim=True)
        dtype = getattr(torch, np.dtype(actions.leaf.dtype).name)
        outside = torch.nan if dtype.is_floating_point else torch.tensor(actions.high + 1, dtype=action.dtype)
        action = torch.where(is_sound, action, outside)
        if not (self._float32 and dtype.is_floating_point):
            action = action.to(dtype)
        action = action.reshape(-1, *actions.leaf.shape)
        return (action, next_memory[0]) if remembers else (action,)


class _Traced(torch.nn.Module):
    """Takes a flat Dict observation as a dict, and any other as one argument for each leaf."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.exported = _Exported(trained, float32=False)
        self._leaves = leaves(trained.spec.public_space)
        is_flat_dict = all(len(leaf.path) == 1 and isinstance(leaf.path[0], str) for leaf in self._leaves)
        self._keys = [leaf.path[0] for leaf in self._leaves] if is_flat_dict else []

    def arguments(self, arrays: list[np.ndarray]) -> tuple[Any, ...]:
        tensors = [torch.from_numpy(array) for array in arrays]
        if not self._keys:
            return tuple(tensors)
        return dict(zip(self._keys, tensors, strict=False)), *tensors[len(self._keys) :]

    def forward(self, *arguments: Any) -> Any:
        inputs = (
            [*(arguments[0][key] for key in self._keys), *arguments[1:]] if self._keys else list(arguments)
        )
        for index, leaf in enumerate(self._leaves):
            # A trace checks no shapes, but this product fails on one that `reshape` would bend to fit.
            checked = inputs[index] * torch.ones(leaf.shape, dtype=torch.bool)
            inputs[index] = checked.reshape(-1, *leaf.shape)
        results = self.exported(inputs)
        return results if len(results) > 1 else results[0]


def export_onnx(policy: Policy, file: Path, float32: bool = False) -> float:
    """Returns the largest difference from the policy's actions. With `float32`, every input is one."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ModuleNotFoundError:
        raise ConfigError("Export needs two more packages. Run: pip install onnxscript onnxruntime") from None
    remembers = policy.spec.memory_width > 0
    names = [".".join(["observation", *map(str, leaf.path)]) for leaf in leaves(policy.spec.public_space)]
    names += ["memory"] * remembers

    def as_given(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [array.astype(np.float32) for array in arrays] if float32 else arrays

    module = _Exported(policy.trained, float32).eval()
    with _quiet():
        program = torch.onnx.export(
            module,
            ([torch.from_numpy(array) for array in as_given(_first_inputs(policy, rows=3))],),
            input_names=names,
            output_names=["action", *["next_memory"] * remembers],
            dynamic_shapes=([{0: torch.export.Dim("batch")}] * len(names),),
            dynamo=True,
        )
    assert program is not None
    model = _without_provenance(program.model_proto)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    error = _require_agreement(
        policy, lambda arrays: session.run(None, dict(zip(names, as_given(arrays), strict=True)))
    )
    storage.write_atomically(file, model)
    return error


def export_torchscript(policy: Policy, file: Path) -> float:
    """Returns the largest difference from the policy's actions."""
    module = _Traced(policy.trained).eval()
    stream = io.BytesIO()
    with _quiet(), torch.no_grad():
        torch.jit.save(
            torch.jit.trace(module, module.arguments(_first_inputs(policy, rows=3)), check_trace=False),
            stream,
        )
        loaded = torch.jit.load(io.BytesIO(stream.getvalue()))

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        results = loaded(*module.arguments(arrays))
        return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]

    error = _require_agreement(policy, run)
    storage.write_atomically(file, stream.getvalue())
    return error


def _first_inputs(policy: Policy, rows: int, seed: int = 0) -> list[np.ndarray]:
    """Made-up public leaves, and any memory as it is at an episode's start."""
    generator = np.random.default_rng(seed)
    inputs = [_example(leaf, rows, generator) for leaf in leaves(policy.spec.public_space)]
    width = policy.spec.memory_width
    return [*inputs, np.zeros((rows, width), np.float32)] if width else inputs


def _require_agreement(policy: Policy, run: Runner) -> float:
    """Play two steps, so that the memory is checked too. Returns the largest relative difference of the actions."""
    spec = policy.spec
    policy.reset()
    errors = []
    memory: list[np.ndarray] = []
    for step in range(2):
        inputs = _first_inputs(policy, _CHECKED_ROWS, seed=step + 1)
        if memory:
            inputs[-1] = memory[0]
        action, *memory = run(inputs)
        public = iter(inputs)
        all_leaves = (None if reading.privileged else next(public) for reading in spec.readings)
        expected = policy(assemble(spec.observation_space, all_leaves)).astype(float)
        errors.append(np.max(np.abs(action - expected) / (1 + np.abs(expected))))
    error = float(np.max(errors))
    if not error <= _TOLERANCE:
        raise CorralError(
            f"The export's actions differ from the policy's by {error:.2g}, so nothing was written."
        )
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
