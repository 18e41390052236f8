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
from corral.host.data.masks import KEY, MaskForm
from corral.host.data.spaces import Leaf, assemble, leaves, pick
from corral.host.data.tensors import torch_dtype
from corral.policy.architecture import Architecture
from corral.policy.loaded import Policy
from corral.policy.spec import PolicySpec
from corral.policy.torch.acting import ActingNetwork, env_actions
from corral.policy.trained import Trained

_TOLERANCE = 1e-3
_CHECKED_ROWS = 16

Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""Runs an export on the public leaves, any mask and any memory. Gives the action's leaves and any next memory."""


def _mask_leaves(spec: PolicySpec) -> list[int]:
    """Which of the public leaves make up the mask that the policy goes by."""
    public = leaves(spec.public_space) if spec.masked else []
    return [index for index, leaf in enumerate(public) if leaf.path[:1] == (KEY,)]


def _takes_mask(spec: PolicySpec) -> bool:
    """Whether the mask is an input of its own."""
    return spec.masked and not _mask_leaves(spec)


def _is_flat_dict(tree_leaves: Sequence[Leaf]) -> bool:
    return all(len(leaf.path) == 1 and isinstance(leaf.path[0], str) for leaf in tree_leaves)


def _names(root: str, tree_leaves: Sequence[Leaf]) -> list[str]:
    return [".".join([root, *map(str, leaf.path)]) for leaf in tree_leaves]


class _PlainOperations(torch.overrides.TorchFunctionMode):
    """Replaces operations that torch 2.6 cannot export with plainer ones that give the same."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.baddbmm and not kwargs:  # It needs a batch of fixed size.
            bias, inputs, weights = args
            return bias + torch.bmm(inputs, weights)
        result = function(*args, **(kwargs or {}))
        if function in (Tensor.to, Tensor.float):  # Their result cannot be written to.
            return result.clone()
        return result


class _Exported(torch.nn.Module):
    """The whole policy as one module, from a list of raw leaves to the leaves of the actions."""

    def __init__(self, trained: Trained, float32: bool) -> None:
        super().__init__()
        self._spec = trained.spec
        self._actions = trained.spec.actions()
        self._mask_form = MaskForm(trained.spec.action_space)
        self._network = ActingNetwork(Architecture(trained.spec))
        self._network.require_fitting(trained.weights)
        self._weights = {name: torch.tensor(array) for name, array in trained.weights.items()}
        self._float32 = float32
        if float32:
            self._weights = {name: tensor.float() for name, tensor in self._weights.items()}

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """As a `Runner`."""
        spec, actions = self._spec, self._actions
        memory = inputs[-1] if spec.memory_width else torch.zeros(inputs[0].shape[0], 0)
        positions = self._network.reader.positions
        observations = {position: inputs[index][None] for index, position in enumerate(positions)}
        if spec.masked:
            mask = self._mask(inputs)
            observations[spec.mask_position] = mask[None]
        with _PlainOperations():
            outputs, next_memory = self._network(self._weights, observations, memory[None])
        flat = env_actions(spec, outputs[0], torch.float32 if self._float32 else torch.float64)

        # A graph cannot raise. So it answers what is not finite, or has no legal action, with one in no space.
        is_sound = outputs[0].isfinite().all(dim=1, keepdim=True)
        for leaf in inputs:
            if leaf.is_floating_point():
                is_sound = is_sound & leaf[..., None].flatten(1).isfinite().all(dim=1, keepdim=True)
        if spec.masked:
            is_sound = is_sound & self._mask_form.has_legal(mask)[:, None]
        results = [
            self._as_leaf(leaf, flat[:, columns], actions.high[columns], is_sound)
            for leaf, columns in zip(actions.leaves, actions.columns, strict=True)
        ]
        return (*results, next_memory[0]) if spec.memory_width else tuple(results)

    def _mask(self, inputs: list[Tensor]) -> Tensor:
        parts = _mask_leaves(self._spec) or [len(self._network.reader.positions)]
        return torch.cat([inputs[index].flatten(1) != 0 for index in parts], dim=1)

    def _as_leaf(self, leaf: Leaf, values: Tensor, high: np.ndarray, is_sound: Tensor) -> Tensor:
        dtype = torch_dtype(leaf.dtype)
        outside = torch.nan if dtype.is_floating_point else torch.tensor(high + 1, dtype=values.dtype)
        values = torch.where(is_sound, values, outside)
        if not (self._float32 and dtype.is_floating_point):
            values = values.to(dtype)
        return values.reshape(-1, *leaf.shape)


class _Traced(torch.nn.Module):
    """Takes a flat Dict observation as a dict, and any other as one argument for each leaf. Gives actions alike."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        spec = trained.spec
        self.exported = _Exported(trained, float32=False)
        public = leaves(spec.public_space)
        self._keys = [leaf.path[0] for leaf in public] if _is_flat_dict(public) else []
        self._shapes = [leaf.shape for leaf in public]
        if _takes_mask(spec):
            self._shapes.append((spec.actions().options,))
        action = leaves(spec.action_space)
        self._action_keys = [leaf.path[0] for leaf in action] if _is_flat_dict(action) else []

    def arguments(self, arrays: list[np.ndarray]) -> tuple[Any, ...]:
        return _grouped(self._keys, [torch.from_numpy(array) for array in arrays])

    def arrays(self, results: Any) -> list[np.ndarray]:
        """What `forward` returned, as a `Runner` gives it."""
        grouped = results if isinstance(results, tuple) else (results,)
        return [tensor.numpy() for tensor in _ungrouped(self._action_keys, grouped)]

    def forward(self, *arguments: Any) -> Any:
        inputs = _ungrouped(self._keys, arguments)
        for index, shape in enumerate(self._shapes):
            # A trace checks no shapes, but this product fails on one that `reshape` would bend to fit.
            checked = inputs[index] * torch.ones(shape, dtype=torch.bool)
            inputs[index] = checked.reshape(-1, *shape)
        results = _grouped(self._action_keys, self.exported(inputs))
        return results if len(results) > 1 else results[0]


def _grouped(keys: Sequence[str], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """With the first tensors in a dict under these keys, if there are any."""
    return (dict(zip(keys, tensors, strict=False)), *tensors[len(keys) :]) if keys else tuple(tensors)


def _ungrouped(keys: Sequence[str], values: Sequence[Any]) -> list[Tensor]:
    return [*(values[0][key] for key in keys), *values[1:]] if keys else list(values)


def export_onnx(policy: Policy, file: Path, float32: bool = False) -> float:
    """Write the policy as ONNX.

    Returns the largest difference from the policy's actions. With `float32`, every input is one.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ModuleNotFoundError:
        raise ConfigError("Export needs two more packages. Run: pip install onnxscript onnxruntime") from None
    spec = policy.spec
    input_names = _names("observation", leaves(spec.public_space))
    output_names = _names("action", leaves(spec.action_space))
    if _takes_mask(spec):
        input_names.append(KEY)
    if spec.memory_width:
        input_names.append("memory")
        output_names.append("next_memory")

    def as_given(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [array.astype(np.float32) for array in arrays] if float32 else arrays

    module = _Exported(policy.trained, float32).eval()
    # With no bound, torch 2.6 fixes the size at the example's.
    batch = torch.export.Dim("batch", max=2**31 - 1)
    with _quiet():
        program = torch.onnx.export(
            module,
            ([torch.from_numpy(array) for array in as_given(_first_inputs(policy, rows=3))],),
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=([{0: batch}] * len(input_names),),
            dynamo=True,
            optimize=True,
        )
    assert program is not None
    model = _without_provenance(program.model_proto)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    error = _require_agreement(
        policy, lambda arrays: session.run(None, dict(zip(input_names, as_given(arrays), strict=True)))
    )
    storage.write_atomically(file, model)
    return error


def export_torchscript(policy: Policy, file: Path) -> float:
    """Write the policy as TorchScript. Returns the largest difference from the policy's actions."""
    module = _Traced(policy.trained).eval()
    stream = io.BytesIO()
    with _quiet(), torch.no_grad():
        arguments = module.arguments(_first_inputs(policy, rows=3))
        torch.jit.save(torch.jit.trace(module, arguments, check_trace=False, strict=False), stream)
        loaded = torch.jit.load(io.BytesIO(stream.getvalue()))
    error = _require_agreement(policy, lambda arrays: module.arrays(loaded(*module.arguments(arrays))))
    storage.write_atomically(file, stream.getvalue())
    return error


def _first_inputs(policy: Policy, rows: int, seed: int = 0) -> list[np.ndarray]:
    """Made-up public leaves and any mask, and any memory as it is at an episode's start."""
    spec, generator = policy.spec, np.random.default_rng(seed)
    inputs = [_example(leaf, rows, generator) for leaf in leaves(spec.public_space)]
    if spec.masked:
        scores = [generator.random((rows, size)) for size in spec.actions().categories]
        mask = np.concatenate([own >= own.mean(axis=1, keepdims=True) for own in scores], axis=1)
        if _takes_mask(spec):
            inputs.append(mask)
        for index in _mask_leaves(spec):
            own, mask = np.split(mask, [inputs[index][0].size], axis=1)
            inputs[index][:] = own.reshape(inputs[index].shape)
    return [*inputs, np.zeros((rows, spec.memory_width), np.float32)] if spec.memory_width else inputs


def _require_agreement(policy: Policy, run: Runner) -> float:
    """Play two steps, so that the memory is checked too. Returns the largest relative difference of the actions."""
    spec = policy.spec
    action_leaves = leaves(spec.action_space)
    policy.reset()
    errors = []
    memory: list[np.ndarray] = []
    for step in range(2):
        inputs = _first_inputs(policy, _CHECKED_ROWS, seed=step + 1)
        if memory:
            inputs[-1] = memory[0]
        results = run(inputs)
        memory = list(results[len(action_leaves) :])
        remaining = iter(inputs)
        all_leaves = (None if reading.privileged else next(remaining) for reading in spec.readings)
        observation = assemble(spec.observation_space, all_leaves)
        action = policy(observation, mask=next(remaining) if _takes_mask(spec) else None)
        for leaf, found in zip(action_leaves, results, strict=False):
            expected = pick(action, leaf.path).astype(float)
            errors.append(np.max(np.abs(found - expected) / (1 + np.abs(expected))))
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
    values = generator.uniform(np.maximum(low, centre - 255), np.minimum(high, centre + 255), shape)
    return values.astype(leaf.dtype)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports its stages, and optional packages that are missing."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
