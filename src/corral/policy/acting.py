"""A population's policy: raw observations in, actions out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.host.data.shared import Arrays, Layout
from corral.policy.distributions import DISTRIBUTIONS, Draws
from corral.policy.normaliser import normalise
from corral.policy.parameters import Binder, Mlp
from corral.policy.spec import PolicySpec

Weights = Arrays
"""All that acting needs, each with a leading member axis: `parameters` (the network, then the distribution's
extra values), `trunk` if there is one, and `mean` and `scale` if observations are normalised."""


class PopulationPolicy:
    """Acts for rows that belong to the given members."""

    def __init__(
        self, spec: PolicySpec, bind: Binder, members: np.ndarray, noise_keys: np.ndarray | None = None
    ) -> None:
        """`members` [rows] indexes the weights. `noise_keys` [rows] is needed only for sampling."""
        self.features = spec.features()
        self.actions = spec.actions()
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
            normalise(self.features.encode(observations, mean.dtype), mean, scale)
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

    def outputs(self, observations: Sequence[Any]) -> np.ndarray:
        """[rows, outputs] of the network, which the distribution reads. This advances the memory."""
        return self._outputs(observations)

    def best_actions(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's most likely action."""
        samples = self._kind.mode(self.actions, outputs)
        return self.actions.for_env(samples).astype(self.actions.leaf.dtype)


def extras_layout(spec: PolicySpec) -> Layout:
    """What `PopulationPolicy.act` gives beside the actions, for one row and one step."""
    layout: Layout = {"sample": ((spec.actions().width,), "f4"), "log_probability": ((), "f4")}
    return layout | ({"memory": ((spec.memory_width,), "f4")} if spec.memory_width else {})
