"""What a symmetry function does to actions, as a table.

So it also applies to what is no action of the env's: unclipped samples, means, logits and masks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from corral.data.reordering import Reordering
from corral.data.tensors import is_tensor, like
from corral.errors import ConfigError
from corral.policy.actions import Actions

Images = Callable[[np.ndarray], np.ndarray]
"""The images of flat actions [n, width], both in the env's units."""
_TOLERANCE = 1e-4


class ActionMirror:
    def __init__(self, actions: Actions, mirrored: Images) -> None:
        self._actions = actions
        self._first_options = np.cumsum([0, *actions.categories])[:-1]
        self._columns, self.outputs = _tabulated(actions, mirrored)
        """What it does to a sample's columns, and to an actor's outputs: each option, and then each mean."""

    def samples(self, samples: Any) -> Any:
        """The images of a policy's samples [..., width]."""
        images = self._columns.like(samples)(samples)
        if choices := len(self._actions.categories):
            chosen = images[..., :choices] + like(
                samples, self._first_options[self._columns.source[:choices]]
            )
            options = like(samples, self.outputs.source)[
                chosen.long() if is_tensor(chosen) else chosen.astype(int)
            ]
            images[..., :choices] = options - like(samples, self._first_options)
        return images

    def masks(self, masks: Any) -> Any:
        return masks[..., like(masks, self.outputs.source[: self._actions.options])]

    def check(self, mirrored: Images, count: int) -> None:
        """On so many random actions, the function must be its own inverse, and do what the table says."""
        actions, generator = self._actions, np.random.default_rng(0)
        choices = len(actions.categories)
        samples = generator.uniform(-1, 1, (count, actions.width))
        samples[:, :choices] = generator.integers(actions.categories, size=(count, choices))
        given = actions.for_env(samples)
        images = mirrored(given)
        require_inverse("action", given, mirrored(images))
        expected = actions.for_env(self.samples(actions.as_samples(given)))
        is_wrong = ~np.isclose(images, expected, rtol=_TOLERANCE, atol=_TOLERANCE * actions.radius).all(
            axis=1
        )
        if is_wrong.any():
            before, after = (
                np.array2string(one[is_wrong][0], precision=3, threshold=12) for one in (given, images)
            )
            raise ConfigError(
                f"symmetry turns the action {before} into {after}. It must do the same in every observation, and "
                "stay within the action space: options may swap, and continuous values may swap or turn round "
                "within their bounds."
            )


def require_inverse(label: str, given: np.ndarray, again: np.ndarray) -> None:
    """`again` is what has become of values [n, ...] that were mirrored twice."""
    if np.array_equal(given, again):  # As floats, thousands of pictures would take gigabytes.
        return
    given = given.astype(float)
    is_wrong = ~np.isclose(given, again, rtol=_TOLERANCE, atol=_TOLERANCE * np.abs(given).max(axis=0) + 1e-6)
    if is_wrong.any():
        place = tuple(np.argwhere(is_wrong)[0].tolist())
        raise ConfigError(
            f"symmetry is not its own inverse: mirrored twice, {label}{list(place[1:]) or ''} goes from "
            f"{given[place]:g} to {float(again[place]):g}. Let the entries swap in pairs, each pair with one sign."
        )


def _tabulated(actions: Actions, mirrored: Images) -> tuple[Reordering, Reordering]:
    """The tables of columns and of outputs, from what becomes of actions that differ from one in a single column."""
    choices = len(actions.categories)
    values = [*(np.arange(size) for size in actions.categories), *[np.arange(2)] * actions.continuous]
    probes = np.zeros((sum(map(len, values)), actions.width))
    edges = np.cumsum([len(own) for own in values])
    for column, own in enumerate(values):
        probes[edges[column] - len(own) : edges[column], column] = own
    given = actions.for_env(probes)
    before, after = (np.split(actions.as_samples(one), edges[:-1]) for one in (given, mirrored(given)))

    source, sign, offset = np.arange(actions.width), np.ones(actions.width), np.zeros(actions.width)
    options = np.arange(actions.options)
    first_options = np.cumsum([0, *actions.categories])
    for column, (own, image) in enumerate(zip(before, after, strict=True)):
        target = int(np.ptp(image, axis=0).argmax())
        if not np.ptp(image[:, target]) or (target < choices) != (column < choices):
            continue
        source[target] = column
        if column < choices:
            chosen = image[:, target].round().clip(0, actions.categories[target] - 1).astype(int)
            options[first_options[column] : first_options[column + 1]] = first_options[target] + chosen
            continue
        sign[target] = np.sign(image[1, target] - image[0, target])
        if not actions.bounded[target - choices]:  # Bounds must meet bounds, and so centres meet centres.
            offset[target] = image[0, target] - sign[target] * own[0, column]
    outputs = Reordering.of(
        np.concatenate([options, source[choices:] - choices + actions.options]),
        np.concatenate([np.ones(actions.options), sign[choices:]]),
        np.concatenate([np.zeros(actions.options), offset[choices:]]),
    )
    return Reordering.of(source, sign, offset), outputs
