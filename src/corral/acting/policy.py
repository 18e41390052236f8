"""A population's policy: raw observations in, actions out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.acting.actions import Actions
from corral.acting.distributions import DISTRIBUTIONS, Draws
from corral.acting.features import Features
from corral.acting.layout import Binder, Mlp
from corral.acting.normaliser import normalise
from corral.errors import ConfigError
from corral.host.shared import Arrays, Layout
from corral.host.spaces import Description, for_policy, signature

Weights = Arrays
"""All that acting needs, each with a leading member axis: `parameters` (the network, then the distribution's
extra values), `trunk` if there is one, and `mean` and `scale` if observations are normalised."""


@dataclass(frozen=True)
class PolicySpec:
    """The shape of a policy, as plain data."""

    observation_space: Description
    action_space: Description
    sizes: Sequence[int]
    activation: str
    distribution: str
    encoder: str | Callable = "flat"
    """flat, cnn, or the user's factory. In a snapshot that is its import name, or "" if it has none."""
    channels: Sequence[int] = ()
    memory: str = "none"
    memory_size: int = 0

    def require_spaces(self, description: Mapping[str, Any]) -> None:
        """Refuse an env that is not like the one this policy was trained on."""
        for name in ("observation_space", "action_space"):
            if signature(for_policy(description[name])) != signature(getattr(self, name)):
                raise ConfigError(
                    f"The env's {name} is not the one that was trained on. Use the same env and wrappers."
                )

    @property
    def has_trunk(self) -> bool:
        """Whether anything comes before the MLP. Only then does acting need torch."""
        return self.encoder != "flat" or self.memory != "none"

    @property
    def memory_width(self) -> int:
        return {"none": 0, "gru": 1, "lstm": 2}[self.memory] * self.memory_size


class PopulationPolicy:
    """Acts for rows that belong to the given members."""

    def __init__(
        self, spec: PolicySpec, bind: Binder, members: np.ndarray, noise_keys: np.ndarray | None = None
    ) -> None:
        """`members` [rows] indexes the weights. `noise_keys` [rows] is needed only for sampling."""
        self.features, self.actions = (
            Features(spec.observation_space, spec.encoder),
            Actions(spec.action_space),
        )
        self.memory = np.zeros((len(members), spec.memory_width), np.float32)
        """Each row's recurrent state. Acting changes it in place; the owner may put shared memory here."""
        self._mlp = Mlp(tuple(spec.sizes), spec.activation)
        self._kind = DISTRIBUTIONS[spec.distribution]
        self._bind, self._members, self._noise_keys = bind, members, noise_keys
        self._outputs: Callable[[Sequence[np.ndarray]], np.ndarray]

    def load(self, weights: Weights) -> None:
        network = self._bind(self._mlp, weights["parameters"], self._members)
        self._extra = weights["parameters"][self._members, self._mlp.end :]
        if "mean" not in weights:
            self._outputs = lambda observations: network(self.features.encode(observations))
            return
        mean, scale = weights["mean"][self._members], weights["scale"][self._members]
        self._outputs = lambda observations: network(
            normalise(self.features.encode(observations), mean, scale)
        )

    def begin(self, first_step: int, steps: int) -> None:
        """Draw the noise for a fragment."""
        assert self._noise_keys is not None
        self._distribution = self._kind(self.actions, self._extra, Draws(self._noise_keys, first_step, steps))

    def act(self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int) -> tuple[list, Arrays]:
        extras: dict[str, Any] = {}
        if self.memory.size:
            self.memory[starts] = 0
            extras["memory"] = self.memory.copy()
        extras["sample"], extras["log_probability"] = self._distribution.sample(
            self._outputs(observations), step
        )
        return [self.actions.for_env(extras["sample"])], extras

    def best_actions(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        """Each row's most likely action."""
        samples = self._kind.mode(self.actions, self._outputs(observations))
        return self.actions.for_env(samples).astype(self.actions.leaf.dtype)


def extras_layout(spec: PolicySpec) -> Layout:
    """What `PopulationPolicy.act` gives beside the actions, for one row and one step."""
    layout: Layout = {"sample": ((Actions(spec.action_space).width,), "f4"), "log_probability": ((), "f4")}
    return layout | ({"memory": ((spec.memory_width,), "f4")} if spec.memory_width else {})
