"""Holds an export to the policy that it was made from, and says why one is refused."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from corral.data.spaces import assemble
from corral.errors import CorralError
from corral.policy.acting import PopulationPolicy, Weights
from corral.policy.architecture import quickest_loader
from corral.policy.inputs import as_rows, with_mask
from corral.policy.spec import PolicySpec
from corral.policy.torch.export.freezing import Escape
from corral.policy.torch.export.inputs import Inputs, Seen, checked_batches, takes_mask
from corral.policy.trained import Trained

Runner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""Runs an export on the public leaves, any mask and any memory.

It gives the action's leaves, any next memory, and for discrete actions the probabilities.
"""

_FOR_OWN_CODE = (
    "An export holds only operations on tensors. In your networks, use torch.where or a mask in place of a branch, "
    "a loop or a length that depends on the observations or their number, and draw no random numbers. "
    "If the layers stay the same, you need not train again."
)
_TOLERANCE = 1e-3
_NUDGES = 24
_WEIGHT_NUDGE = 1e-5
_ROUNDINGS_PER_NUDGE = 8


class NotExportable(CorralError):
    """The policy cannot be written as a file that acts as it does."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Cannot export this policy, so nothing was written. {cause}".strip())


class Agreement(NamedTuple):
    error: float
    """The largest difference, relative to one plus the policy's own value."""
    real_rows: int
    """How many observations from training were among those checked."""


class Written(NamedTuple):
    agreement: Agreement
    usage: str
    """What a caller must know of its inputs and outputs, if anything."""


def require_agreement(
    trained: Trained, run: Runner, seen: Seen, remedy: str, has_probabilities: bool = True
) -> Agreement:
    """Refuse an export that answers otherwise than the policy, and give the `remedy`."""
    reference = _Reference(trained, has_probabilities)
    errors: list[float] = []
    real_rows = 0
    for inputs in checked_batches(trained.spec, seen):
        memory = np.zeros((inputs.rows, trained.spec.memory_width), np.float32)
        for _ in range(2 if memory.size else 1):
            try:
                expected = reference.answer(inputs.arrays, memory)
            except Exception:
                if inputs.is_real:
                    raise
                break  # The user's code need not take what its env never gives.
            errors.append(_checked_error(reference, run, inputs, memory, expected, remedy))
            if inputs.is_real and not real_rows:  # The first batch has the whole sample.
                real_rows = inputs.rows
            memory = np.roll(np.nan_to_num(expected.memory), 1, axis=0)
    if not errors:
        raise NotExportable("It fails on every made-up observation, so an export cannot be checked.")
    return Agreement(max(errors), real_rows)


def freezes(escape: Escape) -> NotExportable:
    return NotExportable(
        "This line takes a value that depends on the observation out of its tensor, and an export would keep "
        f"that value for ever:\n  {escape.line}\n{_FOR_OWN_CODE}"
    )


def advice(spec: PolicySpec, *sentences: str) -> str:
    """What to do about a refusal: these sentences, and one about any code of the user's."""
    return " ".join([*sentences, _FOR_OWN_CODE] if spec.own_code else sentences)


@contextlib.contextmanager
def refusing(form: str, spec: PolicySpec) -> Iterator[None]:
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
        raise NotExportable(f"As {form} it fails with {summary(error)}\n{advice(spec)}") from error
    finally:
        logging.disable(logging.NOTSET)


def summary(error: BaseException) -> str:
    """The first line of an error's first cause."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


class _Answer(NamedTuple):
    table: np.ndarray
    """[rows, columns] all that a `Runner` gives, side by side."""
    memory: np.ndarray
    is_finite: np.ndarray
    """[rows] false where the network overflows, so that the policy has no action."""


class _Reference:
    """Acts as a loaded policy does, for any batch and memory."""

    def __init__(self, trained: Trained, has_probabilities: bool) -> None:
        self._has_probabilities = has_probabilities
        self._spec = trained.spec
        self._weights = trained.weights
        self._acting = PopulationPolicy(trained.spec, quickest_loader(), np.zeros(1, int))
        self._acting.load(trained.weights)

    def answer(self, arrays: list[np.ndarray], memory: np.ndarray) -> _Answer:
        spec, acting = self._spec, self._acting
        remaining = iter(arrays)
        all_leaves = (None if reading.privileged else next(remaining) for reading in spec.readings)
        observation = assemble(spec.observation_space, all_leaves)
        mask = next(remaining) if takes_mask(spec) else None
        rows = with_mask(spec, as_rows(spec, observation, lambda _, given: given), observation, mask)
        acting.seat(np.zeros(rows.size, int), np.zeros(rows.size, np.uint64), memory.copy())
        with np.errstate(all="ignore"):
            outputs = acting.outputs(rows.leaves)
            logits = np.split(outputs.astype(float), np.cumsum(acting.actions.categories, dtype=int), axis=1)[
                :-1
            ]
            shares = [np.exp(own - own.max(axis=1, keepdims=True)) for own in logits]
            probabilities = [
                own / own.sum(axis=1, keepdims=True) for own in shares if self._has_probabilities
            ]
            table = _side_by_side([*acting.best_actions(outputs), acting.memory, *probabilities])
        return _Answer(table, acting.memory, np.isfinite(outputs).all(axis=1))

    def rounding_range(self, arrays: list[np.ndarray], memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest tables that another order of arithmetic might give.

        Rounding alone decides between two choices that are nearly tied, and grows with inputs that are huge.
        """
        generator = np.random.default_rng(0)
        tables = []
        try:
            for _ in range(_NUDGES):
                self._acting.load(_nudged_weights(self._weights, generator))
                tables.append(self.answer([_nudged(array, generator) for array in arrays], memory).table)
        finally:
            self._acting.load(self._weights)
        spread = np.ptp(tables, axis=0)
        return np.min(tables, axis=0) - spread, np.max(tables, axis=0) + spread


def _checked_error(
    reference: _Reference, run: Runner, inputs: Inputs, memory: np.ndarray, expected: _Answer, remedy: str
) -> float:
    origin = "that the run saw" if inputs.is_real else "from within the observation space"
    batch = f"a batch of {inputs.rows:,} observations {origin}"
    try:
        found = _side_by_side(run([*inputs.arrays, memory] if memory.size else inputs.arrays))
    except Exception as error:
        raise NotExportable(f"The export fails on {batch}, with {summary(error)}\n{remedy}") from error
    if found.shape != expected.table.shape:
        raise NotExportable(f"The export gives {len(found):,} actions for {batch}.\n{remedy}")

    with np.errstate(invalid="ignore"):
        errors = np.abs(found - expected.table) / (1 + np.abs(expected.table))
    errors[~expected.is_finite] = 0
    agrees = errors <= _TOLERANCE
    if not agrees.all():
        if not np.array_equal(reference.answer(inputs.arrays, memory).table, expected.table, equal_nan=True):
            raise NotExportable(f"It answers the same observations differently each time.\n{remedy}")
        low, high = reference.rounding_range(inputs.arrays, memory)
        if wrong := np.count_nonzero(~(agrees | ((low <= found) & (found <= high))).all(axis=1)):
            raise NotExportable(f"The export differs from the policy on {wrong:,} of {batch}.\n{remedy}")
    return float(errors[agrees].max(initial=0))


def _nudged_weights(weights: Weights, generator: np.random.Generator) -> Weights:
    return weights | {
        name: (array * (1 + _WEIGHT_NUDGE * generator.uniform(-1, 1, array.shape))).astype(array.dtype)
        for name, array in weights.items()
        if name in ("parameters", "trunk")
    }


def _nudged(array: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Floats move away from zero, so that each keeps its whole part. An array that may be a mask stays."""
    if array.dtype.kind != "f" or np.isin(array, (0, 1)).all():
        return array
    rounding = np.finfo(np.promote_types(array.dtype, np.float32)).eps
    return (array * (1 + _ROUNDINGS_PER_NUDGE * rounding * generator.random(array.shape))).astype(array.dtype)


def _side_by_side(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(
        [array.reshape(len(array), -1) for array in arrays if array.size], axis=1, dtype=float
    )
