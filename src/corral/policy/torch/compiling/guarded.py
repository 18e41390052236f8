"""Lets a recording stand in for a function for as long as that is sure to do the same."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from corral.policy.torch.compiling.inspection import Inspection, Unrepeatable, tensors_in
from corral.policy.torch.compiling.watch import PythonWatch
from corral.policy.torch.private import map_tensors

_COMPARED_CALLS = (1, 2, 64, 4096)
"""On the CPU, these calls of each kind run both ways, and the results are compared."""
_TOLERANCE = 0.01
"""Of an array's norm. Rounding may put a sample on the other side of a ReLU or a clip."""


class Guarded:
    """Calls `quick`, a recording of `function`, until there is a reason not to. Then it calls `function`.

    The arguments are tensors, hashable values, or dicts of both. Their shapes and other values are a call's *kind*.

    The first call of each kind runs `function` under the watch. If that finds nothing, the call is undone and made
    again by `quick`. So all results come from one of the two, and a resumed run rounds as it would have.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        quick: Callable[..., Any],
        changed: Sequence[Tensor],
        watch: PythonWatch,
        device: str,
        on_stop: Callable[[str], None] = lambda reason: None,
    ) -> None:
        """`changed` has all that the function changes in place. `on_stop` is told why `quick` is given up."""
        self._function = function
        self.quick: Callable[..., Any] | None = quick
        self._changed = changed
        self._watch = watch
        self._device = device
        self._on_stop = on_stop
        self._checked_calls = _COMPARED_CALLS if device == "cpu" else (1,)
        self._calls: collections.Counter[tuple] = collections.Counter()

    def __call__(self, *arguments: Any) -> Any:
        if self.quick is None:
            return self._function(*arguments)
        kind = kind_of(arguments)
        self._calls[kind] += 1
        if self._calls[kind] in self._checked_calls:
            return self._checked(self.quick, arguments)
        return self.quick(*arguments)

    def look_for_changes(self) -> None:
        """Call it whenever other code of the user's may have run, such as a callback."""
        if self.quick is not None:
            self._watch.look_for_changes()
            if self._watch.obstacle:
                self._stop(self._watch.obstacle)

    def _checked(self, quick: Callable[..., Any], arguments: tuple) -> Any:
        before = Checkpoint(self._changed, self._device)
        with self._watch.watching():
            expected = self._function(*arguments)
        if self._watch.obstacle:
            self._stop(self._watch.obstacle)
            return expected
        expected, after = map_tensors(torch.clone, expected), Checkpoint(self._changed, self._device)
        try:
            before.restore()
            if self._device != "cpu":  # On the CPU, making the recording inspects it.
                with Inspection(self._changed, self._device).looking():
                    self._function(*arguments)
                before.restore()
                return quick(*arguments)
            result = quick(*arguments)
            if not all(
                map(_are_close, [*tensors_in(result), *self._changed], tensors_in([expected, after.copies]))
            ):
                raise Unrepeatable("its recording gives other numbers than your code")
            return result
        except Exception as error:  # The function itself has just run, so the recording is at fault.
            after.restore()
            self._stop(str(error) if isinstance(error, Unrepeatable) else f"recording it fails: {error!r}")
            return expected

    def _stop(self, reason: str) -> None:
        self.quick = None
        self._on_stop(reason)


class Checkpoint:
    """Some tensors and torch's generators as they are now."""

    def __init__(self, tensors: Sequence[Tensor], device: str) -> None:
        self._tensors = tensors
        self._device = device
        self.copies = [tensor.clone() for tensor in tensors]
        self._of_cpu = torch.get_rng_state()
        self._of_gpu = None if device == "cpu" else torch.cuda.get_rng_state(device)

    def restore(self) -> None:
        for tensor, copy in zip(self._tensors, self.copies, strict=True):
            tensor.copy_(copy)
        torch.set_rng_state(self._of_cpu)
        if self._of_gpu is not None:
            torch.cuda.set_rng_state(self._of_gpu, self._device)


def leaves_of(arguments: tuple) -> list[Any]:
    return [leaf for one in arguments for leaf in (one.values() if type(one) is dict else (one,))]


def kind_of(arguments: tuple) -> tuple:
    return tuple([(one.shape, one.dtype) if isinstance(one, Tensor) else one for one in leaves_of(arguments)])


def _are_close(found: Tensor, expected: Tensor) -> bool:
    """Values that are not finite, or nearly so, are left out: a member that diverges does so in its own way."""
    is_moderate = expected.double().abs() < 1e15
    found, expected = found.double()[is_moderate], expected.double()[is_moderate]
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm() + 1e-5)
