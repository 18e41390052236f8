"""One member's policy as ONNX or TorchScript, from raw observations to in-bounds actions.

For discrete actions it also gives their probabilities. A file is written only if it acts as the `corral.Policy` does.
"""

import contextlib
import functools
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
from corral.data.masks import KEY, MaskForm
from corral.data.spaces import Leaf, leaves
from corral.data.tensors import torch_dtype
from corral.errors import ConfigError, CorralError
from corral.policy.architecture import Architecture
from corral.policy.spec import PolicySpec
from corral.policy.torch.acting import ActingNetwork, env_actions
from corral.policy.torch.export_check import Agreement, NotExportable, require_agreement, summary
from corral.policy.torch.export_inputs import Seen, example, mask_leaves, takes_mask
from corral.policy.torch.freezing import Escape, TraceWatch, first_frozen
from corral.policy.trained import Trained

_PROBABILITIES = "probabilities"
_FOR_OWN_CODE = (
    "An export holds only operations on tensors. In your networks, use torch.where or a mask in place of a branch, "
    "a loop or a length that depends on the observations or their number, and draw no random numbers. "
    "If the layers stay the same, you need not train again."
)
_FOR_FLOAT32 = "If float32 cannot hold the observations' digits, leave out --float32."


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
    """The whole policy as one module, from a list of raw leaves to what a `Runner` gives."""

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
        if spec.memory_width:
            results.append(next_memory[0])
        if actions.categories:
            each = outputs[0, :, : actions.options].split(list(actions.categories), dim=1)
            probabilities = torch.cat([logits.softmax(dim=1) for logits in each], dim=1)
            results.append(torch.where(is_sound, probabilities, torch.nan))
        return tuple(results)

    def _mask(self, inputs: list[Tensor]) -> Tensor:
        parts = mask_leaves(self._spec) or [len(self._network.reader.positions)]
        return torch.cat([inputs[index].flatten(1) != 0 for index in parts], dim=1)

    def _as_leaf(self, leaf: Leaf, values: Tensor, high: np.ndarray, is_sound: Tensor) -> Tensor:
        dtype = torch_dtype(leaf.dtype)
        outside = torch.nan if dtype.is_floating_point else torch.tensor(high + 1, dtype=values.dtype)
        values = torch.where(is_sound, values, outside)
        if not (self._float32 and dtype.is_floating_point):
            values = values.to(dtype)
        return values.reshape(-1, *leaf.shape)


class _Traced(torch.nn.Module):
    """Takes a flat Dict observation as a dict, and any other as one argument for each leaf. Gives actions alike.

    `probabilities` is a method of its own, so that a call returns nothing but the action and any memory.
    """

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        spec = trained.spec
        self.exported = _Exported(trained, float32=False)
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
        methods = dict.fromkeys(["forward", _PROBABILITIES] if self._has_choices else ["forward"], arguments)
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
            checked = inputs[index] * torch.ones(shape, dtype=torch.bool)
            inputs[index] = checked.reshape(-1, *shape)
        return self.exported(inputs)


def _grouped(keys: Sequence[str], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """With the first tensors in a dict under these keys, if there are any."""
    return (dict(zip(keys, tensors, strict=False)), *tensors[len(keys) :]) if keys else tuple(tensors)


def _ungrouped(keys: Sequence[str], values: Sequence[Any]) -> list[Tensor]:
    return [*(values[0][key] for key in keys), *values[1:]] if keys else list(values)


def export_onnx(trained: Trained, file: Path, seen: Seen, float32: bool = False) -> Agreement:
    """Write the policy as ONNX, checked on the observations that were `seen`. With `float32`, every input is one."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ModuleNotFoundError:
        raise ConfigError("Export needs two more packages. Run: pip install onnxscript onnxruntime") from None
    spec = trained.spec
    input_names = _names("observation", leaves(spec.public_space))
    output_names = _names("action", leaves(spec.action_space))
    if takes_mask(spec):
        input_names.append(KEY)
    if spec.memory_width:
        input_names.append("memory")
        output_names.append("next_memory")
    if spec.actions().categories:
        output_names.append(_PROBABILITIES)

    def as_given(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [array.astype(np.float32) for array in arrays] if float32 else arrays

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        return session.run(None, dict(zip(input_names, as_given(arrays), strict=True)))

    arrays = example(spec, seen)
    arguments = ([torch.from_numpy(array) for array in as_given(arrays)],)
    # With no bound, torch 2.6 fixes the size at the example's.
    shapes = ([{0: torch.export.Dim("batch", max=2**31 - 1)}] * len(input_names),)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would print each error that it also raises.
    with _refusing("ONNX", spec):
        module = _Exported(trained, float32).eval()
        export = functools.partial(
            torch.export.export, module, arguments, dynamic_shapes=shapes, strict=False
        )
        _require_exportable(trained, arrays, export)
        program = torch.onnx.export(
            module,
            arguments,
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=shapes,
            dynamo=True,
            optimize=True,
        )
        assert program is not None
        model = _without_provenance(program.model_proto)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        agreement = require_agreement(trained, run, seen, _advice(spec, float32))
    storage.write_atomically(file, model)
    return agreement


def export_torchscript(trained: Trained, file: Path, seen: Seen) -> Agreement:
    """Write the policy as TorchScript, checked on the observations that were `seen`."""
    stream = io.BytesIO()
    with _refusing("TorchScript", trained.spec):
        module = _Traced(trained).eval()
        traced, frozen = module.trace(example(trained.spec, seen))
        if frozen:
            raise _freezes(frozen)
        torch.jit.save(traced, stream)
        run = functools.partial(module.run, torch.jit.load(io.BytesIO(stream.getvalue())))
        agreement = require_agreement(trained, run, seen, _advice(trained.spec))
    storage.write_atomically(file, stream.getvalue())
    return agreement


def _require_exportable(trained: Trained, arrays: list[np.ndarray], export: Callable[[], Any]) -> None:
    """Refuse a value that a trace freezes, unless the `export` can follow it, as it can some uses of `.item()`.

    Left to itself, the ONNX exporter of some versions of torch falls back on a trace.
    """
    try:
        _, frozen = _Traced(trained).eval().trace(arrays)
    except Exception:  # ONNX holds some things that TorchScript does not, such as `torch.cond`.
        return
    if frozen:
        try:
            export()
        except Exception as error:
            raise _freezes(frozen) from error


def _freezes(escape: Escape) -> NotExportable:
    return NotExportable(
        "This line takes a value that depends on the observation out of its tensor, and an export would keep "
        f"that value for ever:\n  {escape.line}\n{_FOR_OWN_CODE}"
    )


def _advice(spec: PolicySpec, float32: bool = False) -> str:
    sentences = [_FOR_FLOAT32] if float32 else []
    if spec.own_code:
        sentences.append(_FOR_OWN_CODE)
    return " ".join(sentences)


def _without_provenance(model: Any) -> bytes:
    """The model's bytes. The exporter notes a stack trace at each node, which holds this machine's paths."""
    for node in [*model.graph.node, *(node for function in model.functions for node in function.node)]:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return model.SerializeToString()


@contextlib.contextmanager
def _refusing(form: str, spec: PolicySpec) -> Iterator[None]:
    """Keep the exporter quiet, and turn its errors into a few lines. It prints its stages and whole graphs."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    except CorralError:
        raise
    except Exception as error:
        raise NotExportable(f"As {form} it fails with {summary(error)}\n{_advice(spec)}") from error
    finally:
        logging.disable(logging.NOTSET)
