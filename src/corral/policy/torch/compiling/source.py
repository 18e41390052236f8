"""Writes instructions as C++. The text holds no address, so an equal function gives an equal text in every run."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from corral.policy.torch.compiling.expressions import C_TYPES
from corral.policy.torch.compiling.instructions import Block, Instruction, KernelCall, Loop, Reduction, View

_VALUES_FOR_THREADS = 1 << 15
_SHORTEST_VECTOR = 8
_THREADS = "#pragma omp parallel for num_threads(threads)"


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each view."""


class Source:
    """A function for each stretch of instructions, and one for each distinct loop, which those share."""

    def __init__(self, pointer: Callable[[View], str], private: Collection[Block]) -> None:
        """`pointer` gives a view's address, from the table `at`. Each of the `private` blocks has one user."""
        self._pointer = pointer
        self._private = private
        self._loops: dict[str, str] = {}
        self._stretches: list[str] = []

    def add_stretch(self, instructions: Sequence[Instruction]) -> str:
        """Returns the name of its function, which answers whether an index was out of range."""
        name = f"stretch_{len(self._stretches)}"
        body = "".join(f"  {self._statement(one)};\n" for one in instructions)
        self._stretches.append(
            f'extern "C" bool {name}(char** at, int threads) {{\n{body}  return has_failed();\n}}'
        )
        return name

    def text(self) -> str:
        loops = [f"[[gnu::noinline]] static void {name}{rest}" for rest, name in self._loops.items()]
        return "\n".join([*loops, *self._stretches, ""])

    def _statement(self, instruction: Instruction) -> str:
        if isinstance(instruction, KernelCall):
            return instruction.text.format(*map(self._pointer, instruction.views))
        assert isinstance(instruction, Loop | Reduction)
        views, lines = self._loop(instruction) if isinstance(instruction, Loop) else _reduction(instruction)
        # Views of one block may overlap, but then neither is written.
        parameters = [f"{C_TYPES[view.dtype]}* __restrict p{place}" for place, view in enumerate(views)]
        function = "\n".join([f"({', '.join([*parameters, 'int threads'])}) {{", *lines, "}"])
        name = self._loops.setdefault(function, f"loop_{len(self._loops)}")
        return f"{name}({', '.join([*map(self._pointer, views), 'threads'])})"

    def _loop(self, loop: Loop) -> tuple[list[View], list[str]]:
        """A value that is assigned stays in a variable, and is stored only if something outside may read it."""
        assigned: dict[View, str] = {}
        loaded: list[View] = []
        for one in loop.assignments:
            loaded += [source for source in one.sources if source not in assigned]
            assigned[one.target] = ""
        stored = [view for view in assigned if view.block not in self._private or view in loaded]
        views = list(dict.fromkeys(stored + loaded))
        axes = _axes(views, by=0)
        values = {view: _value(place, axes) for place, view in enumerate(views)}
        body = []
        for number, (target, expression, sources) in enumerate(loop.assignments):
            body.append(
                f"const {C_TYPES[target.dtype]} v{number} = {expression.format(*map(values.get, sources))};"
            )
            values[target] = f"v{number}"
        body += [f"{_value(place, axes)} = {values[view]};" for place, view in enumerate(stored)]
        return views, _nest(axes, body, takes_threads=True, takes_vectors=loop.fuses)


def _reduction(reduction: Reduction) -> tuple[list[View], list[str]]:
    target, expression, (source,) = reduction.assignment
    axes = _axes([target, source], by=1)
    total, term = _value(0, axes), expression.format(_value(1, axes))
    takes_threads = len(axes) > 1 and axes[0].strides[0] != 0
    if axes[-1].strides[0]:
        return [target, source], _nest(
            axes, [f"{total} = {_folded(reduction, total, term)};"], takes_threads, True
        )
    last = len(axes) - 1
    body = [
        f"auto total = {total};",
        *(["#pragma omp simd reduction(+:total)"] if reduction.fold == "sum" else []),
        f"for (long i{last} = 0; i{last} < {axes[-1].size}; ++i{last}) total = {_folded(reduction, 'total', term)};",
        f"{total} = total;",
    ]
    return [target, source], _nest(axes[:-1], body, takes_threads, False, axes[-1].size)


def _folded(reduction: Reduction, total: str, term: str) -> str:
    return f"{total} + {term}" if reduction.fold == "sum" else f"{reduction.fold}({total}, {term})"


def _axes(views: Sequence[View], by: int) -> list[_Axis]:
    """In the order of one view's memory, with neighbours joined where they are one run in every view."""
    each = [
        _Axis(size, tuple(view.strides[axis] for view in views)) for axis, size in enumerate(views[0].shape)
    ]
    axes: list[_Axis] = []
    for axis in sorted(each, key=lambda axis: -(axis.strides[by] or math.inf)):
        if axes and axes[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = _Axis(axes.pop().size * axis.size, axis.strides)
        axes.append(axis)
    return axes or [_Axis(1, (0,) * len(views))]


def _value(place: int, axes: Sequence[_Axis]) -> str:
    terms = [f"i{number} * {axis.strides[place]}" for number, axis in enumerate(axes) if axis.strides[place]]
    return f"p{place}[{' + '.join(terms) or 0}]"


def _nest(
    axes: Sequence[_Axis], body: list[str], takes_threads: bool, takes_vectors: bool, values_within: int = 1
) -> list[str]:
    is_large = values_within * math.prod(axis.size for axis in axes) >= _VALUES_FOR_THREADS
    lines = []
    for number, axis in enumerate(axes):
        is_vectors = takes_vectors and number == len(axes) - 1 and axis.size >= _SHORTEST_VECTOR
        if takes_threads and is_large and not number:
            lines.append(_THREADS.replace("for", "for simd") if is_vectors else _THREADS)
        elif is_vectors:
            lines.append("#pragma omp simd")
        lines.append(f"for (long i{number} = 0; i{number} < {axis.size}; ++i{number})")
    return [*lines, "{", *body, "}"]
