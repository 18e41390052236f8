"""Who copies whom."""

import math
from dataclasses import dataclass

import numpy as np

STANDARD_ERRORS = 2.0
"""How far apart two scores must be, in standard errors of their difference, for a copy."""


@dataclass(frozen=True, kw_only=True)
class Standings:
    """What a round knows of the candidates, [members] each."""

    scores: np.ndarray
    errors: np.ndarray
    """The scores' standard errors. A member with NaN in either is not ranked."""
    diverged: np.ndarray
    outdated: np.ndarray
    """Whether the score is from an earlier round, as a slower or dead command's is."""


def select(standings: Standings, fraction: float, generator: np.random.Generator) -> dict[int, int]:
    """A donor for each member that is to be replaced. No donor is itself replaced.

    The worst `fraction` each draw from the best `fraction`, among those whose lead is beyond the noise. A
    diverged member takes any of the best. An outdated score had fewer steps behind it, so it counts only if it
    is good: otherwise dead members would fill the worst places, and shield the living.
    """
    scores, errors = standings.scores, standings.errors
    ranked = np.isfinite(scores) & np.isfinite(errors) & ~standings.diverged
    if (current := ranked & ~standings.outdated).any():
        ranked = current | (ranked & (scores > np.median(scores[current])))
    order = np.flatnonzero(ranked)[np.argsort(-scores[ranked], kind="stable")]
    count = min(math.ceil(fraction * len(order)), len(order) // 2)
    best, worst = order[: max(count, 1)], order[len(order) - count :]
    candidates = dict.fromkeys(np.flatnonzero(standings.diverged).tolist(), best)
    for member in worst.tolist():
        noise = STANDARD_ERRORS * np.hypot(errors[best], errors[member])
        candidates[member] = best[scores[best] - scores[member] > noise]
    return {
        member: int(generator.choice(donors))
        for member, donors in sorted(candidates.items())
        if len(donors) and not standings.outdated[member]
    }
