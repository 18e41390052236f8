"""Notices the operations on tensors that a recording cannot repeat, such as those that hand a value to Python."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from corral.policy.torch.compiling.purity import is_users
from corral.policy.torch.private import DispatchMode, arguments_by_name, tree_leaves, written_arguments

_READS = {
    *("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__complex__"),
    *("__repr__", "__format__", "__dlpack__", "__reduce_ex__", "apply_", "map_"),
}
_FROM_NUMBERS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_CHANGES_OF_MEMORY = {"resize_", "resize_as_", "set_"}
_READS_A_VALUE = "reads a tensor's value in Python, as .item() and an if do"


class Unrepeatable(Exception):
    """A function cannot be repeated without its Python. The message says why."""


class Inspection(DispatchMode):
    """Notes the first obstacle within `looking`, and lets the code run on."""

    def __init__(self, changed: Iterable[Tensor], device: str) -> None:
        """The code may write to the `changed` tensors, and to those that it makes."""
        super().__init__()
        self.obstacle: str | None = None
        self._is_on_cpu = device == "cpu"
        self._writable = set(map(address_of, changed))
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """Raises `Unrepeatable` at its end, after it has put back any other tensor that the code wrote to."""
        try:
            with _PythonReads(self), self:
                yield
        finally:
            for tensor, before in reversed(self._overwritten):
                tensor.detach().copy_(before)
        if self.obstacle:
            raise Unrepeatable(self.obstacle)

    def note(self, deed: str) -> None:
        self.obstacle = self.obstacle or f"{_place()} {deed}"

    def __torch_dispatch__(self, operation: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        arguments = arguments_by_name(operation, args, kwargs or {})
        written = tensors_in([arguments[name] for name in written_arguments(operation)])
        for tensor in written:
            if tensor.numel() and address_of(tensor) not in self._writable:
                self.note("changes a tensor that is no buffer of your networks")
                self._overwritten.append((tensor, tensor.clone()))
        result = operation(*args, **kwargs or {})
        given, results = tensors_in(arguments), tensors_in(result)
        if deed := self._unrepeatable(operation, arguments, given, results):
            self.note(deed)
        if not self.obstacle:
            # A tensor made from Python's numbers enters as `lift_fresh`, whose result is its argument.
            known = set() if name_of(operation) == "lift_fresh" else set(map(address_of, given))
            made = [tensor for tensor in results if address_of(tensor) not in known]
            self._writable.update(map(address_of, made))
            self._record(operation, args, kwargs or {}, result, written, made)
        return result

    def _record(
        self,
        operation: Any,
        args: tuple,
        kwargs: dict,
        result: Any,
        written: list[Tensor],
        made: list[Tensor],
    ) -> None:
        """For a subclass: an operation has run, which has `written` some tensors and `made` others."""

    def _unrepeatable(
        self, operation: Any, arguments: dict[str, Any], given: list[Tensor], results: list[Tensor]
    ) -> str | None:
        name, tags = name_of(operation), operation.tags
        if torch.Tag.data_dependent_output in tags:
            return _READS_A_VALUE
        has_masks = any(
            one.dtype in (torch.bool, torch.uint8) for one in tensors_in(arguments.get("indices"))
        )
        if has_masks if name == "index" else torch.Tag.dynamic_output_shape in tags:
            return "makes a tensor whose shape depends on values, as indexing with a mask does"
        if torch.Tag.nondeterministic_seeded in tags:
            if arguments.get("generator") is not None:
                return "draws from a generator of its own"
            if not self._is_on_cpu and any(one.is_cpu for one in results):
                return "draws random numbers on the CPU"
        is_unusual = any(
            one.layout != torch.strided or one.is_nested or one.is_complex() for one in given + results
        )
        if is_unusual or name in _CHANGES_OF_MEMORY or name.startswith(("_pack_padded", "_efficientzero")):
            return f"calls {name}, which cannot be recorded"
        return None


class _PythonReads(TorchFunctionMode):
    """Some calls read a tensor's memory with no operation that an `Inspection` would see."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _READS or _takes_as_numbers(name, [*args, *kwargs.values()]):
            self._inspection.note(_READS_A_VALUE)
        if function is torch.nn.functional.one_hot and (classes := [*args, *kwargs.values(), -1][1]) > 0:
            # Torch's own checks the range in Python's way.
            choices = args[0][..., None]
            return choices.new_zeros((*args[0].shape, classes)).scatter(-1, choices, 1)
        if function is torch.autograd.grad:
            with self._noting_methods():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    @contextlib.contextmanager
    def _noting_methods(self) -> Iterator[None]:
        """Torch turns this mode off within a call. But a backward pass runs the user's hooks and `Function`s."""

        def noting(method: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                self._inspection.note(_READS_A_VALUE)
                return method(*args, **kwargs)

            return call

        with contextlib.ExitStack() as stack:
            for name in _READS:
                stack.enter_context(mock.patch.object(Tensor, name, noting(getattr(Tensor, name))))
            yield


def _takes_as_numbers(name: str, arguments: list[Any]) -> bool:
    """Whether a call reads tensors as it would read numbers, as in `torch.tensor([x, y])`."""
    if name in _FROM_NUMBERS:
        return any(isinstance(one, list | tuple) and tensors_in(one) for one in arguments)
    if name in ("__getitem__", "__setitem__"):
        index = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
        return any(isinstance(one, list | tuple) and tensors_in(one) for one in index)
    return name == "tensor_split" and len(tensors_in(arguments)) > 1


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def address_of(tensor: Tensor) -> int:
    """That of all the memory that it is a view of."""
    return tensor.untyped_storage().data_ptr()


def name_of(operation: Any) -> str:
    return operation.overloadpacket.__name__


def _place() -> str:
    """The innermost line of the user's that is running within the inspected function."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    while frame and not frame.f_globals.get("__name__", "").startswith(__package__ or ""):
        if is_users(frame.f_globals.get("__name__")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "a layer or its gradient"
