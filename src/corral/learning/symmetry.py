"""Learning from mirror images (Mittal et al. 2024): each step also teaches what its image would have taught.

A fragment gets more envs, which hold the images. A batch from replay has every other sample mirrored.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.config.networks import TaskMirrors
from corral.config.run import RunSettings
from corral.data.shared import Arrays
from corral.data.tensors import library_of, like, to_numpy
from corral.errors import ConfigError
from corral.learning.fragment import Fragment
from corral.learning.requests import OBSERVED
from corral.learning.shards import PER_ENV
from corral.policy.factories import find
from corral.policy.features import Features
from corral.policy.spec import PolicySpec

if TYPE_CHECKING:
    from corral.learning.mirror import Mirror

MEMORY = f"{PER_ENV}mirrored_memory"
"""[P, N, mirrors, M] what the policy would remember, had it seen each running episode in each mirror."""
_NEAR_LOG_RATIO = 2.0
_ALIKE_IN_IMAGES = ("reward", "terminated", "truncated", "valid")


def mirrors_of(config: RunSettings, spec: PolicySpec, device: str) -> "list[Mirror]":
    if not config.has_symmetry:
        return []
    from corral.learning.mirror import Mirror

    given = config.symmetry
    functions = given.each if isinstance(given, TaskMirrors) else [find(given, "symmetry")]
    return [Mirror(function, spec, device) for function in functions]


def with_images(fragment: Fragment, mirrors: "Sequence[Mirror]", state: Arrays) -> Fragment:
    """The fragment with more envs: after each member's own N, their N images in each mirror.

    An image keeps the probability with which its action was drawn. Its memory is right only at the first step.
    """
    if not mirrors:
        return fragment
    copies, own_envs = 1 + len(mirrors), fragment.reward.shape[1]
    members, envs, steps = ends = np.nonzero(fragment.ended)
    last_seen = [leaf[ends] for leaf in fragment.final_observations]
    finals = [repeated(leaf, copies) for leaf in fragment.final_observations]
    for copy, mirror in enumerate(mirrors, 1):
        mirror.check(fragment.observations)
        for table, images in zip(finals, mirror.observations(last_seen), strict=True):
            table[members, copy * own_envs + envs, steps] = images
    seen = [fragment.observations, *(mirror.observations(fragment.observations) for mirror in mirrors)]

    samples = fragment.extras["sample"]
    extras = {name: repeated(table, copies) for name, table in fragment.extras.items()}
    extras["sample"] = _side_by_side([samples, *(mirror.actions.samples(samples) for mirror in mirrors)])
    if MEMORY in state:
        first = extras["memory"][:, :, 0]
        kept = like(first, state[MEMORY].swapaxes(1, 2).reshape(len(first), -1, first.shape[-1]))
        # Where the policy's own memory was cleared, as after a crash or by PBT, so is the image's.
        first[:, own_envs:] = kept * (first[:, own_envs:] != 0).any(-1)[..., None]
    return dataclasses.replace(
        fragment,
        observations=[_side_by_side(leaf) for leaf in zip(*seen, strict=True)],
        final_observations=finals,
        extras=extras,
        infos={key: repeated(table, copies) for key, table in fragment.infos.items()},
        **{name: repeated(getattr(fragment, name), copies) for name in _ALIKE_IN_IMAGES},
    )


def remember_images(memory: Any, unrolled: Any, fragment: Fragment, state: Arrays) -> None:
    """Fill in the images' `memory` [P, envs, T, M] before each step, and keep their last for the next fragment.

    `unrolled` [P, envs, T + 1, M] is the memory after each observation of a fragment `with_images`.
    """
    members, own_envs, mirrors, width = state[MEMORY].shape
    memory[:, own_envs:, 1:] = like(memory, unrolled[:, own_envs:, :-2])
    is_step = np.ones((members, own_envs, memory.shape[2])) if fragment.padding is None else ~fragment.padding
    steps = np.tile(is_step.sum(axis=-1, dtype=int), mirrors)
    last = unrolled[np.arange(members)[:, None], own_envs + np.arange(steps.shape[1]), steps - 1]
    by_env = to_numpy(last).reshape(members, mirrors, own_envs, width).swapaxes(1, 2)
    np.copyto(state[MEMORY], by_env, where=is_step[..., None].any(axis=2, keepdims=True))


def shared_with_images(values: Any, copies: int, of_played: bool) -> Any:
    """Values [P, copies * N, T], each replaced by the mean over a step and its images, or by that `of_played`."""
    if copies == 1:
        return values
    by_copy = values.reshape(len(values), copies, -1, values.shape[2])
    return repeated(by_copy[:, 0] if of_played else by_copy.mean(1), copies)


def within_reach(log_ratio: Any, envs: int) -> Any:
    """[P, copies * N, T] the steps that were played, and the images in which the policy nearly acts as the mirror says.

    An agent that limps has another gait than its image. Pulled towards both at once, it would lose its own.
    """
    is_near = abs(log_ratio) < _NEAR_LOG_RATIO
    is_near[:, :envs] = True
    return is_near


def repeated(table: Any, copies: int) -> Any:
    """A table [P, N, ...] as one for the envs and their images."""
    return table if copies == 1 else _side_by_side([table] * copies)


class ReplayedImages:
    """Mirrors what replay holds. It makes observations of the features again, so that no image is ever stored."""

    def __init__(self, mirror: "Mirror", features: Features, dtype: np.dtype) -> None:
        """`dtype` holds the features without loss."""
        self._mirror = mirror
        self._features = features
        self._dtype = dtype
        kept = {part.position for part in features.flat} | {raw.position for raw in features.raw}
        self._lost = [position for position in range(len(features.leaves)) if position not in kept]
        for raw in features.raw:
            if raw.picture and raw.picture.shrink_factor > 1:
                raise ConfigError(
                    f"symmetry cannot mirror {raw.leaf.label('observation')} from replay, since Corral shrinks so "
                    "large a picture before it stores it. Shrink it in a wrapper, to under 128 pixels a side."
                )

    def check(self, observations: Sequence[Any]) -> None:
        """As `Mirror.check`. Replay does not hold the leaves that are ignored."""
        self._mirror.check(observations, self._lost)

    def with_images(self, features: Any) -> Any:
        """Features [P, N, T, F] for the normaliser: these, and then their images."""
        images = self._features.encode(
            self._mirror.observations(self._features.decode(features)), self._dtype
        )
        return _side_by_side([features, images])

    def mirror_half(self, batches: dict[str, Any], origin: Any) -> None:
        """Turn every other sample of tables [P, updates, B, ...] into its image.

        The features have had `origin` [P, 1, 1, F] taken off, unless that is None.
        """
        half = {name: table[:, :, 1::2] for name, table in batches.items()}
        half["actions"][:] = self._mirror.actions.samples(half["actions"])
        for prefix in ("", "next_"):
            self._mirror_observed(half, prefix, origin)
        if whole := [table for name, table in half.items() if name.startswith(OBSERVED)]:
            _overwrite(whole, self._mirror.observations(whole))

    def _mirror_observed(self, tables: dict[str, Any], prefix: str, origin: Any) -> None:
        features, stored = self._features, tables[f"{prefix}features"]
        raw = [tables[f"{prefix}raw.{index}"] for index in range(len(features.raw))]
        masks = [tables[f"{prefix}mask"]] if "mask" in tables else []
        leaves = features.decode(stored if origin is None else stored + origin, raw)
        images = self._mirror.observations([*leaves, *masks])
        encoded = features.encode(images, self._dtype)
        stored[:] = encoded if origin is None else encoded - origin
        _overwrite([*raw, *masks], [*(images[one.position] for one in features.raw), *images[len(leaves) :]])


def _overwrite(tables: Sequence[Any], images: Sequence[Any]) -> None:
    for table, image in zip(tables, images, strict=True):
        table[:] = image


def _side_by_side(tables: Sequence[Any]) -> Any:
    return library_of(tables[0]).concatenate(tables, axis=1)
