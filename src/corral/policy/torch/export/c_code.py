"""Records torch's operations on one observation as C loops over arrays of floats.

A tensor that depends on the inputs is a view of a local array, and any other is a constant. Whole numbers and
booleans are floats too.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.policy.torch.export import c_operations
from corral.policy.torch.export.check import NotExportable
from corral.policy.torch.private import DispatchMode, arguments_by_name, tree_leaves

_SHAPED_LIKE = re.compile(r"new_\w+|(zeros|ones|full|empty)_like")
"""The operations that read only the shape of their tensor."""
_COPIES = ("clone", "_to_copy", "_unsafe_view")


@dataclass
class Step:
    """The statements that fill one array."""

    array: str
    size: int
    lines: list[str] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    unknown: str = ""
    """The operation, if C has no form of it here. That matters only if an output depends on this step."""


class Recorder(DispatchMode):
    """Within it, each operation on a tensor that depends on the inputs adds a `Step`."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        """Constants that are views of these `weights` are named after them."""
        super().__init__()
        self._weight_names = {_memory(tensor): name for name, tensor in weights.items()}
        self._constant_names = {"policy_act"}
        self._steps: list[Step] = []
        # Holding each tensor keeps its memory from being used again.
        self._places: dict[int, tuple[str, int, Tensor]] = {}

    def bind(self, tensor: Tensor, array: str, start: int = 0) -> None:
        """From now on, this tensor's memory lies in that array, from `start`."""
        self._places[_memory(tensor)] = array, start, tensor

    def steps_for(self, outputs: Mapping[str, Sequence[Tensor]]) -> list[Step]:
        """All that it takes to fill each of these arrays with its tensors, one after another."""
        for array, tensors in outputs.items():
            step, start = Step(array, 0), 0
            self._steps.append(step)
            for tensor in tensors:
                target = _element(array, start, torch.empty(tensor.shape, device="cpu"))
                step.lines += _loops(tensor.shape, f"{target} = {self._read(tensor, tensor.shape)};")
                start += tensor.numel()
        needed, wanted = [], set(outputs)
        for step in reversed(self._steps):
            if step.array in wanted:
                wanted |= step.reads
                needed.append(step)
        if unknown := next((step.unknown for step in reversed(needed) if step.unknown), None):
            raise NotExportable(
                f"A C header holds MLPs, GRUs and LSTMs, and this policy uses torch's {unknown}. Export it as ONNX."
            )
        return needed[::-1]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = function.overloadpacket.__name__
        is_constant = not any(map(self._varies, tree_leaves((args, kwargs))))
        is_view = function.is_view or torch.Tag.inplace_view in function.tags
        if is_constant or is_view or _SHAPED_LIKE.fullmatch(operation):
            return function(*args, **kwargs)
        given = arguments_by_name(function, args, kwargs)
        if operation in c_operations.COMPOSED:
            with self:
                return c_operations.COMPOSED[operation](*given.values())
        if operation.endswith("_") and not self._varies(
            args[0]
        ):  # This call overwrites a constant that it reads.
            given["self"] = args[0].clone()
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.numel():
                self._record(operation.removesuffix("_"), given, tensor)
        return result

    def _record(self, operation: str, given: dict[str, Any], result: Tensor) -> None:
        if operation == "cat":
            given["tensors"] = [tensor for tensor in given["tensors"] if tensor.numel()]
            if len(given["tensors"]) == 1:
                operation, given = "clone", {"self": given["tensors"][0]}
        if operation in _COPIES and self._is_same(given["self"], result):
            array, start, _ = self._places[_memory(given["self"])]
            self.bind(result, array, start + given["self"].storage_offset() - result.storage_offset())
            return
        step = Step(f"x{len(self._steps)}", _memory_size(result))
        self._steps.append(step)
        write = self._writer(operation)
        lines = write(operation, given, result, step.array) if write and step.size == result.numel() else None
        if lines is None:
            step.unknown = operation.strip("_")
        step.lines = lines or []
        self.bind(result, step.array)

    def _writer(self, operation: str) -> Callable[..., list[str] | None] | None:
        if operation in c_operations.ELEMENTWISE or operation in _COPIES:
            return self._elementwise
        if operation in c_operations.REDUCTIONS:
            return self._reduction
        return {"mm": self._product, "cat": self._joined, "index": self._picked}.get(operation)

    def _elementwise(
        self, operation: str, given: dict[str, Any], result: Tensor, array: str
    ) -> list[str] | None:
        def text(value: Any) -> Any:
            return self._read(value, result.shape) if isinstance(value, Tensor | int | float) else value

        if operation in _COPIES:
            formula = c_operations.cast(text(given["self"]), given["self"].dtype, result.dtype)
        else:
            formula = c_operations.ELEMENTWISE[operation](*map(text, given.values()))
        return _loops(result.shape, f"{_element(array, 0, result)} = {formula};") if formula else None

    def _reduction(
        self, operation: str, given: dict[str, Any], result: Tensor, array: str
    ) -> list[str] | None:
        values, axes = given["self"], np.ravel(given.get("dim", ())).tolist()
        if len(axes) != 1 or axes[0] is None:
            return None
        moved = values.movedim(axes[0], -1)
        *outer, length = moved.shape
        first, take_in, last = c_operations.REDUCTIONS[operation]
        lines = [
            f"float {first};",
            f"for (int k = 0; k < {length}; k++) {{",
            f"    const float x = {self._read(moved, moved.shape, inner='k')};",
            f"    {take_in}",
            "}",
            f"{_element(array, 0, result.reshape(outer))} = {last};",
        ]
        return _loops(outer, *lines)

    def _product(self, _: str, given: dict[str, Any], result: Tensor, array: str) -> list[str] | None:
        """The weights are stored input by input. So the inner loop sums nothing, and compilers vectorise it."""
        inputs, weights = given["self"], given["mat2"]
        if self._varies(weights) or len(inputs) != 1:
            return None
        (count, width), table = weights.shape, self._constant(weights)

        def add(first: int, last: int, stride: int) -> list[str]:
            rows = [f"(k + {offset})" if offset else "k" for offset in range(stride)]
            terms = [
                f"{self._read(inputs[0], (count,), inner=row)} * {table}[{row} * {width} + i]" for row in rows
            ]
            return [
                f"for (int k = {first}; k < {last}; k += {stride})",
                f"    for (int i = 0; i < {width}; i++)",
                f"        {array}[i] += " + "\n            + ".join(terms) + ";",
            ]

        in_fours = count - count % 4
        return [
            *_loops((width,), f"{_element(array, 0, result[0])} = 0;"),
            *(add(0, in_fours, 4) if in_fours else []),
            *(add(in_fours, count, 1) if in_fours < count else []),
        ]

    def _joined(self, _: str, given: dict[str, Any], result: Tensor, array: str) -> list[str]:
        pieces, axis = given["tensors"], given["dim"]
        targets = result.split([piece.shape[axis] for piece in pieces], axis)
        return [
            line
            for piece, target in zip(pieces, targets, strict=True)
            for line in _loops(
                piece.shape, f"{_element(array, 0, target)} = {self._read(piece, piece.shape)};"
            )
        ]

    def _picked(self, _: str, given: dict[str, Any], result: Tensor, array: str) -> list[str] | None:
        values, indices = given["self"], given["indices"]
        if any(map(self._varies, indices)):
            return None
        source, start = self._places[_memory(values)][:2]
        self._steps[-1].reads.add(source)
        everywhere = torch.arange(_memory_size(values), device="cpu") + start
        places = everywhere.as_strided(values.shape, values.stride(), values.storage_offset())
        picked = self._read(torch.ops.aten.index(places, indices), result.shape)
        return _loops(result.shape, f"{_element(array, 0, result)} = {source}[(int){picked}];")

    def _read(self, value: Tensor | float, shape: Sequence[int], inner: str = "") -> str:
        """The element that `_loops` over this shape have reached. `inner` stands for the last axis's index."""
        if not isinstance(value, Tensor):
            return _operand(value)
        if self._varies(value):
            array, start, _ = self._places[_memory(value)]
            self._steps[-1].reads.add(array)
            return _element(array, start, value.expand(shape), inner)
        if (value == value.flatten()[0]).all():
            return _operand(value.flatten()[0].item())
        return _element(self._constant(value), 0, torch.empty(value.shape, device="cpu").expand(shape), inner)

    def _constant(self, tensor: Tensor) -> str:
        """The name of a new table with these values."""
        words = re.findall("[A-Za-z0-9]+", self._weight_names.get(_memory(tensor), "constant"))
        stem = "_".join(["policy", *words])
        names = itertools.chain([stem], (f"{stem}_{copy}" for copy in itertools.count(2)))
        name = next(name for name in names if name not in self._constant_names)
        self._constant_names.add(name)
        self._steps[-1].constants[name] = tensor.float().numpy().flatten()
        return name

    def _varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and _memory(value) in self._places

    def _is_same(self, source: Tensor, copy: Tensor) -> bool:
        keeps_values = c_operations.cast("", source.dtype, copy.dtype) == ""
        return keeps_values and source.is_contiguous() and copy.is_contiguous()


def literal(value: float) -> str:
    """The shortest text from which a compiler gets this float32 exactly."""
    single = np.float32(value)
    if math.isnan(single):
        return "NAN"
    return f"{single!s}f" if math.isfinite(single) else str(single).replace("inf", "INFINITY")


def _operand(value: float) -> str:
    return f"({literal(value)})" if math.copysign(1, value) < 0 else literal(value)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _memory_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _indices(shape: Sequence[int]) -> dict[int, str]:
    """The loop variable of each axis that needs one."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return {axis: f"i{number or ''}" for number, axis in enumerate(axes)}


def _element(array: str, start: int, view: Tensor, inner: str = "") -> str:
    indices = _indices(view.shape) | ({view.ndim - 1: inner} if inner else {})
    strides = {index: view.stride(axis) for axis, index in indices.items() if view.stride(axis)}
    terms = [index if stride == 1 else f"{stride} * {index}" for index, stride in strides.items()]
    offset = start + view.storage_offset()
    return f"{array}[{' + '.join([str(offset), *terms] if offset or not terms else terms)}]"


def _loops(shape: Sequence[int], *body: str) -> list[str]:
    heads = [
        f"for (int {index} = 0; {index} < {shape[axis]}; {index}++)"
        for axis, index in _indices(shape).items()
    ]
    if len(body) == 1:
        return [" ".join([*heads, *body])]
    return [" ".join([*heads, "{"]), *(f"    {line}" for line in body), "}"]
