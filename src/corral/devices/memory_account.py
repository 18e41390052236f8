"""Adds up the memory that a run will take, so that one which cannot fit is refused before it allocates it."""

import collections
import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from corral.errors import ConfigError


class Use(enum.Enum):
    """What memory is for. That decides how many copies of it a run holds, and where."""

    ENVS = enum.auto()
    NETWORKS = enum.auto()
    """Parameters and the optimiser's moments."""
    STATE = enum.auto()
    """The rest of a learner's state, which stays on the host."""
    REPLAY = enum.auto()
    DEMONSTRATIONS = enum.auto()
    """Every learner holds all of them."""
    UPDATE = enum.auto()
    """Fragments, batches and gradients."""
    ACTING = enum.auto()
    """The weights that the policies act with."""


class Need(NamedTuple):
    """One copy of something large."""

    purpose: str
    use: Use
    size_bytes: float
    fix: str
    """How to need less."""


class Budget(NamedTuple):
    """The host's memory, or a GPU's."""

    name: str
    available_bytes: float
    copies: Mapping[Use, float]
    """How many it holds of each need."""


class MemoryAccount:
    """All of a run's needs, against what was available when it began.

    Asking the system before each allocation would not do: pages count as used only once they are written.
    """

    def __init__(self, budgets: Iterable[Budget] = (), needs: Iterable[Need] = ()) -> None:
        """Without a budget it refuses nothing. `needs` are checked with the first that are reserved."""
        self._budgets = list(budgets)
        self._needs = list(needs)

    def reserve(self, needs: Iterable[Need]) -> None:
        """Add needs that are about to be allocated, and refuse if the total so far does not fit."""
        self._needs += needs
        for budget in self._budgets:
            sizes: dict[tuple[str, str], float] = collections.defaultdict(float)
            for need in self._needs:
                sizes[need.purpose, need.fix] += need.size_bytes * budget.copies.get(need.use, 0)
            total = sum(sizes.values())
            if total > budget.available_bytes:
                (purpose, fix), largest = max(sizes.items(), key=lambda item: item[1])
                raise ConfigError(
                    f"{purpose} would need about {_gigabytes(largest)} of {budget.name}, and the whole run "
                    f"{_gigabytes(total)}, but {_gigabytes(budget.available_bytes)} is available. {fix}"
                )


def gpu_budget(available_bytes: float) -> Budget:
    """For the GPU on which a learner runs."""
    return Budget(
        "the GPU's memory", available_bytes, {Use.NETWORKS: 1, Use.REPLAY: 1, Use.DEMONSTRATIONS: 1}
    )


def _gigabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.2f} GB"
