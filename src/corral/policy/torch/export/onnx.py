"""The policy as ONNX."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from corral import storage
from corral.errors import ConfigError
from corral.policy.deployment import Deployment
from corral.policy.torch.export.check import Written, advice, freezes, refusing, require_agreement
from corral.policy.torch.export.inputs import Seen, example
from corral.policy.torch.export.interfaces import Interface, interface_for
from corral.policy.torch.export.torchscript import frozen_by_a_trace
from corral.policy.torch.export.weights import plain_name
from corral.policy.trained import Trained

try:
    import onnx
    import onnxruntime
    import onnxscript  # noqa: F401  (torch's exporter needs it)
except ModuleNotFoundError:
    raise ConfigError("Export needs two more packages. Run: pip install onnxscript onnxruntime") from None

_USUAL_OPSET = 18
"""That of mjlab and Isaac Lab, and the lowest of torch's present exporter. Its older one writes those below."""
_OPSETS = range(11, onnx.defs.onnx_opset_version() + 1)
_FOR_FLOAT32 = "If float32 cannot hold the observations' digits, leave out --float32."


def export_onnx(
    trained: Trained, file: Path, seen: Seen, float32: bool, opset: int | None, deployment: Deployment | None
) -> Written:
    """Write the policy as ONNX, checked on the observations that were `seen`. With `float32`, every input is one."""
    opset = _USUAL_OPSET if opset is None else opset
    if opset not in _OPSETS:
        raise ConfigError(f"--opset is {opset}. Choose one from {_OPSETS[0]} to {_OPSETS[-1]}.")
    spec = trained.spec
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would print each error that it also raises.
    options.intra_op_num_threads = 1
    with refusing("ONNX" if opset == _USUAL_OPSET else f"ONNX of opset {opset}", spec):
        interface = interface_for(trained, float32, deployment)
        model = _recorded(interface, trained, seen, opset)
        _make_plain(model, opset)
        onnx.helper.set_model_props(model, interface.metadata)
        contents = model.SerializeToString()
        session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
        remedy = advice(spec, _FOR_FLOAT32) if float32 else advice(spec)
        agreement = require_agreement(trained, functools.partial(interface.run, session), seen, remedy)
    storage.write_atomically(file, contents)
    return Written(agreement, interface.usage)


def _recorded(interface: Interface, trained: Trained, seen: Seen, opset: int) -> Any:
    arrays = example(trained.spec, seen)
    given = interface.as_inputs(arrays if interface.takes_batches else [array[:1] for array in arrays])
    arguments = ([torch.from_numpy(np.array(array)) for array in given],)
    names: dict[str, Any] = {"input_names": interface.input_names, "output_names": interface.output_names}
    export: Callable[..., Any] = functools.partial(
        torch.onnx.export, interface, arguments, opset_version=opset, **names
    )
    try:
        frozen = frozen_by_a_trace(trained, arrays)
    except Exception:  # ONNX holds some things that TorchScript does not, such as `torch.cond`.
        frozen = None

    if opset < _USUAL_OPSET:
        if frozen:
            raise freezes(frozen)
        batched = [*interface.input_names, *interface.output_names] if interface.takes_batches else []
        stream = io.BytesIO()
        with _silenced():
            export(stream, dynamo=False, dynamic_axes={name: {0: "batch"} for name in batched})
        return onnx.load_from_string(stream.getvalue())

    # With no bound, torch 2.6 fixes the size at the example's.
    batch = {0: torch.export.Dim("batch", max=2**31 - 1)}
    shapes = ([batch] * len(given),) if interface.takes_batches else None
    if frozen:  # This exporter follows some uses of `.item()`. At others, some versions fall back on a trace.
        try:
            torch.export.export(interface, arguments, dynamic_shapes=shapes, strict=False)
        except Exception as error:
            raise freezes(frozen) from error
    return export(dynamo=True, dynamic_shapes=shapes, optimize=True).model_proto


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """When the older exporter fails, its C++ prints the whole graph."""
    standard_output = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(standard_output, 1)
        os.close(standard_output)


def _make_plain(model: Any, opset: int) -> None:
    """Give the weights their own names, and leave only what the oldest IR version for this opset has.

    That drops the exporter's stack traces too, which hold this machine's paths.
    """
    graph = model.graph
    written = {entry.domain: entry.version for entry in model.opset_import}[""]
    if written != opset:  # The exporter only logs that it could not convert.
        raise ConfigError(f"This version of torch cannot write opset {opset}. Leave --opset out.")
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])

    names = {one.name: plain_name(one.name) for one in graph.initializer if "/" in one.name}
    nodes = list(_nodes_in([graph, *model.functions]))
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
    for value in [*graph.initializer, *graph.value_info]:
        value.name = names.get(value.name, value.name)
    for part in [graph, *nodes, *graph.input, *graph.output, *graph.initializer, *graph.value_info]:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _nodes_in(graphs: list[Any]) -> Iterator[Any]:
    """With those within branches and loops."""
    for node in (node for graph in graphs for node in graph.node):
        yield node
        yield from _nodes_in([attribute.g for attribute in node.attribute])
