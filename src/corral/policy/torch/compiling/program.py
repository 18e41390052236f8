"""Records a function of tensors on the CPU, compiles the recording, and runs it."""

import collections
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from corral.policy.architecture import Architecture
from corral.policy.torch.compiling.expressions import C_TYPES
from corral.policy.torch.compiling.guarded import Checkpoint, Guarded, kind_of, leaves_of
from corral.policy.torch.compiling.inspection import Unrepeatable, tensors_in
from corral.policy.torch.compiling.instructions import Block, Instruction, TorchCall, View
from corral.policy.torch.compiling.library import load
from corral.policy.torch.compiling.recorder import Recorder
from corral.policy.torch.compiling.source import Source
from corral.policy.torch.compiling.watch import PythonWatch
from corral.policy.torch.graphs import Graphed
from corral.policy.torch.private import copy_each, map_tensors, tracing, tree_map

_ALIGNMENT = 64
_MOST_PROGRAMS = 16


def compiled_where_possible(function: Callable[..., Any], architecture: Architecture) -> Guarded:
    """A function of these networks that changes nothing, compiled for the CPU or as a CUDA graph.

    If it cannot be recorded, it runs as it is.
    """
    device = architecture.device
    quick = Compiled(function, []) if device == "cpu" else Graphed(function, device)
    return Guarded(function, quick, [], PythonWatch(architecture), device)


class Compiled:
    """A function as one `Program` for each kind of call. A result is valid only until the next call.

    It repeats what the function did to tensors, and nothing else. `Guarded` makes sure that this is all.
    """

    def __init__(self, function: Callable[..., Any], changed: Sequence[Tensor]) -> None:
        """`changed` has all that the function changes in place."""
        self._function = function
        self._changed = changed
        self.programs: dict[tuple, Program] = {}

    def __call__(self, *arguments: Any) -> Any:
        kind = kind_of(arguments)
        if kind not in self.programs:
            if len(self.programs) == _MOST_PROGRAMS:
                raise Unrepeatable(f"it takes over {_MOST_PROGRAMS} forms, by its batch's size or by `every`")
            self.programs[kind] = self._compile(arguments)
        return self.programs[kind]([one for one in leaves_of(arguments) if isinstance(one, Tensor)])

    def _compile(self, arguments: tuple) -> "Program":
        fixed = map_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), arguments)
        inputs = [one for one in leaves_of(fixed) if isinstance(one, Tensor)]
        before, recorder = Checkpoint(self._changed, "cpu"), Recorder([*self._changed, *inputs])
        try:
            with tracing(), recorder.looking():
                result = self._function(*fixed)
        finally:
            before.restore()
        listing = recorder.listing
        return Program(listing.instructions, inputs, map_tensors(listing.view, result))


class Program:
    """Stretches of C++, and between them the operations that are left to torch. All work on memory that stays put."""

    def __init__(self, instructions: list[Instruction], inputs: list[Tensor], result: Any) -> None:
        """`result` is a tree of views."""
        returned = {view.block for view in _views_in(result)}
        instructions = _needed(instructions, returned)
        self._offsets, size = _placed(instructions, returned)
        self._temporaries = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
        blocks = [list(dict.fromkeys(view.block for view in one.views)) for one in instructions]
        users = collections.Counter(itertools.chain(*blocks))
        others = [block for block in users if not block.is_temporary]
        self._storages = [self._temporaries, *(block.storage for block in others)]
        self._table = (ctypes.c_void_p * len(self._storages))(*(one.data_ptr() for one in self._storages))
        slots = {block: slot for slot, block in enumerate(others, 1)}
        private = {block for block, count in users.items() if count == 1 and block.is_temporary} - returned

        def pointer(view: View) -> str:
            offset = self._offsets.get(view.block, 0) + view.offset * view.dtype.itemsize
            return f"({C_TYPES[view.dtype]}*)(at[{slots.get(view.block, 0)}] + {offset})"

        source = Source(pointer, private)
        steps: list[Any] = []
        for is_torchs, group in itertools.groupby(instructions, lambda one: isinstance(one, TorchCall)):
            run = list(group)
            steps += map(self._torch_call, run) if is_torchs else [source.add_stretch(run)]
        library = load(source.text())
        self._steps = [self._stretch(library[step]) if isinstance(step, str) else step for step in steps]
        self._inputs = inputs
        self._result = self._tensors(result)
        self._offsets.clear()  # Its blocks hold all the memory of the recording.

    def __call__(self, inputs: list[Tensor]) -> Any:
        copy_each(self._inputs, inputs)
        for step in self._steps:
            step()
        return self._result

    def _stretch(self, function: Any) -> Callable[[], None]:
        function.restype, table = ctypes.c_bool, self._table

        def run() -> None:
            if function(table, torch.get_num_threads()):
                raise IndexError(
                    "An index is out of range in compiled code. To see where, set compile to false."
                )

        return run

    def _torch_call(self, call: Any) -> Callable[[], Any]:
        args, kwargs, results = self._tensors((call.args, call.kwargs, call.results))
        operation = functools.partial(call.operation, *args, **kwargs)

        def run() -> None:
            given = operation()
            returned = [given] if isinstance(given, Tensor) else tensors_in(given)
            for place, tensor in results.items():
                tensor.copy_(returned[place])

        return run if results else operation

    def _tensors(self, tree: Any) -> Any:
        def tensor(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            storage = self._temporaries if view.block.is_temporary else view.block.storage
            offset = self._offsets.get(view.block, 0) // view.dtype.itemsize + view.offset
            return torch.empty(0, dtype=view.dtype, device="cpu").set_(
                storage, offset, view.shape, view.strides
            )

        return tree_map(tensor, tree, is_leaf=lambda one: isinstance(one, View))


def _views_in(tree: Any) -> list[View]:
    views: list[View] = []
    tree_map(views.append, tree, is_leaf=lambda one: isinstance(one, View))
    return [view for view in views if isinstance(view, View)]


def _needed(instructions: list[Instruction], returned: set[Block]) -> list[Instruction]:
    """Without those whose results nothing reads. Torch's all stay, since they may draw random numbers."""
    read, kept = set(returned), []
    for one in reversed(instructions):
        if isinstance(one, TorchCall) or any(
            not view.block.is_temporary or view.block in read for view in one.writes
        ):
            read.update(view.block for view in one.reads)
            kept.append(one)
    return kept[::-1]


def _placed(instructions: list[Instruction], returned: Iterable[Block]) -> tuple[dict[Block, int], int]:
    """Each temporary block's offset in one stretch of memory, and the size of that.

    A block takes the lowest place that is free while it is in use, which keeps the program in the caches.
    """
    uses = [[view.block for view in one.views if view.block.is_temporary] for one in instructions]
    uses.append([block for block in returned if block.is_temporary])
    last_use = {block: number for number, blocks in enumerate(uses) for block in blocks}
    offsets: dict[Block, int] = {}
    in_use: list[Block] = []
    for number, blocks in enumerate(uses):
        in_use = [block for block in in_use if last_use[block] >= number]
        for block in blocks:
            if block not in offsets:
                offsets[block] = _lowest_gap(sorted((offsets[one], one.size) for one in in_use), block.size)
                in_use.append(block)
    return offsets, max((offset + block.size for block, offset in offsets.items()), default=0)


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    """`taken` has offsets and sizes, in order."""
    free = 0
    for offset, length in taken:
        if free + size <= offset:
            break
        free = max(free, -(-(offset + length) // _ALIGNMENT) * _ALIGNMENT)
    return free
