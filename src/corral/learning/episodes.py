"""How episodes' results become a score, in training and in evaluation: missing numbers, and failures."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from corral.data.shared import Arrays
from corral.host.infos.info_numbers import FLAG
from corral.host.infos.packing import UNSCORED

_USUAL_FLAGS = ("is_success", "success")
"""By the conventions of Gymnasium-Robotics and of ManiSkill these are flags, though many envs give them as 1.0."""
_RARE_FAILURES = 0.1
"""A member may fail in this much more of its episodes than another, and still be ranked by its score."""
_FEWEST_FAILURES = 3


class InfoMeans(NamedTuple):
    means: dict[str, float]
    counts: dict[str, int]
    """For each key that some episodes lack and that is no flag, how many its mean is over."""
    episodes: tuple[dict[str, float], ...]
    """Each one's numbers, with 0 for a flag that it lacks."""


def info_means(infos: Sequence[Mapping[str, float]]) -> InfoMeans:
    """Average the numbers of some episodes' last infos, as the hosts give them. A failed episode's is empty."""
    columns, flags = unmarked(info_columns(infos))
    columns.pop(UNSCORED, None)
    columns |= {name: false_if_missing(columns[name]) for name in flags & columns.keys()}
    averaged = {name: mean_and_count(values) for name, values in sorted(columns.items())}
    return InfoMeans(
        means={name: float(mean) for name, (mean, count) in averaged.items() if count},
        counts={name: int(count) for name, (_, count) in averaged.items() if 0 < count < len(infos)},
        episodes=tuple(
            {name: float(values[index]) for name, values in columns.items() if not np.isnan(values[index])}
            for index in range(len(infos))
        ),
    )


def info_columns(infos: Sequence[Mapping[str, float]]) -> Arrays:
    """By key, [episodes] with NaN where one lacks it."""
    names = sorted({name for info in infos for name in info})
    return {name: np.array([info.get(name, np.nan) for info in infos], float) for name in names}


def unmarked(columns: Mapping[str, np.ndarray]) -> tuple[Arrays, set[str]]:
    """The columns under the infos' own keys, and which of those are flags."""
    found: Arrays = {}
    for key, values in columns.items():
        name = key.removeprefix(FLAG)
        found[name] = np.fmax(found[name], values) if name in found else values
    flags = {key.removeprefix(FLAG) for key in columns if key.startswith(FLAG)}
    return found, flags | (found.keys() & _USUAL_FLAGS)


def false_if_missing(flags: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(flags), 0.0, flags)


def mean_and_count(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of those along the last axis that are not NaN. The mean of none is NaN."""
    is_known = ~np.isnan(values)
    count = is_known.sum(axis=-1)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(is_known, values, 0).sum(axis=-1) / count, count


def fails_more(failures: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """[P] whether a member's episodes fail more often than another's, beyond chance and beyond the rare crash.

    Such a member is ranked below the others whatever its score, since nobody knows what its failures hide.
    """
    if not failures.any():
        return np.zeros(len(failures), bool)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = failures / episodes
        pooled = np.add.outer(failures, failures) / np.add.outer(episodes, episodes)
        errors = np.sqrt(pooled * (1 - pooled) * np.add.outer(1 / episodes, 1 / episodes))
    is_clearly_more = np.subtract.outer(shares, shares) > np.maximum(2 * errors, _RARE_FAILURES)
    return np.asarray(is_clearly_more.any(axis=1) & (failures >= _FEWEST_FAILURES))
