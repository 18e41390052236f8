"""The shape of a policy, as plain data."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.errors import ConfigError, CorralWarning
from corral.host.data.spaces import CRITIC, Description, Leaf, leaves
from corral.policy.actions import Actions
from corral.policy.features import Features
from corral.policy.readings import Reading, public_space

_BOUNDS = ("low", "high", "n", "nvec", "start")


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    observation_space: Description
    readings: Sequence[Reading]
    """One for each leaf of the observation."""
    action_space: Description
    conventions: int
    sizes: Sequence[int]
    activation: str
    distribution: str
    encoder: str | Callable = "flat"
    """flat, cnn, or the user's factory. In a snapshot that is its import name, or "" if it has none."""
    channels: Sequence[int] = ()
    memory: str = "none"
    memory_size: int = 0

    def features(self, with_privileged: bool = False) -> Features:
        return Features(self.observation_space, self.readings, self.conventions, with_privileged)

    def actions(self) -> Actions:
        return Actions(self.action_space, self.conventions)

    @property
    def public_space(self) -> Description:
        """What the policy itself observes."""
        return public_space(self.observation_space, self.readings)

    @property
    def has_trunk(self) -> bool:
        """Whether anything comes before the MLP. Only then does acting need torch."""
        return self.encoder != "flat" or self.memory != "none"

    @property
    def memory_width(self) -> int:
        return {"none": 0, "gru": 1, "lstm": 2}[self.memory] * self.memory_size

    def positions_in(self, description: Mapping[str, Any]) -> list[int | None]:
        """For each observation leaf, its position among an env's leaves, or None if it is privileged.

        An env that is not like the one that was trained on is refused. Privileged groups may differ.
        """
        trained = leaves(self.observation_space)
        hidden = {
            leaf.path for leaf, reading in zip(trained, self.readings, strict=True) if reading.privileged
        }
        public = {leaf.path for leaf in trained} - hidden
        found = leaves(description["observation_space"])
        shown = [one for one in found if one.path in public or not (one.path in hidden or CRITIC in one.path)]
        _require_alike("observation", [leaf for leaf in trained if leaf.path in public], shown)
        _require_alike("action", leaves(self.action_space), leaves(description["action_space"]))
        paths = [leaf.path for leaf in found]
        return [paths.index(leaf.path) if leaf.path in public else None for leaf in trained]


def _require_alike(root: str, trained: Sequence[Leaf], found: Sequence[Leaf]) -> None:
    """Refuse other keys, shapes or dtypes, and warn of other bounds."""
    trained_by_path = {leaf.path: leaf for leaf in trained}
    found_by_path = {leaf.path: leaf for leaf in found}
    for path, leaf in (found_by_path | trained_by_path).items():
        then, now = trained_by_path.get(path), found_by_path.get(path)
        if then is None or now is None or _form(then) != _form(now):
            raise ConfigError(
                f"The env's {root}_space is not the one that was trained on: {leaf.label(root)} was "
                f"{_form(then)}, and is now {_form(now)}. Use the same env, env_kwargs and wrappers."
            )
        for bound in _BOUNDS:
            if bound in then.space and not np.all(then.space[bound] == now.space[bound]):
                warnings.warn(
                    f"The {bound} of {leaf.label(root)} was {_briefly(then.space[bound])} in training, and is "
                    f"now {_briefly(now.space[bound])}. The policy goes by the first.",
                    CorralWarning,
                    stacklevel=2,
                )


def _form(leaf: Leaf | None) -> str:
    if leaf is None:
        return "missing"
    return f"a {leaf.space['kind']} of shape {tuple(leaf.shape)} and dtype {np.dtype(leaf.dtype).name}"


def _briefly(values: np.ndarray) -> str:
    distinct = np.unique(values)
    return f"{distinct[0]:g}" if len(distinct) == 1 else np.array2string(np.ravel(values), threshold=8)
