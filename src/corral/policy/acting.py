"""A population's policy at work: raw observations in, actions out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.host.data.shared import Arrays, Layout
from corral.policy.architecture import Architecture
from corral.policy.distributions import DISTRIBUTIONS, Draws, random_samples
from corral.policy.normaliser import normalise
from corral.policy.parameters import Binder
from corral.policy.spec import PolicySpec

Weights = Arrays
"""All that acting needs, each with a leading member axis:

- `parameters`: the actor's and then any log standard deviations, or a `corral.Algorithm`'s;
- `trunk`, if there is one;
- `mean` and `scale`, if observations are normalised;
- `settings`, for a `corral.Algorithm`;
- `random`, for learners that warm up: 1 while actions are to be uniformly random.
"""


class PopulationPolicy:
    """Acts for rows that belong to the given members."""

    def __init__(
        self,
        spec: PolicySpec,
        bind: Binder | None,
        members: np.ndarray,
        noise_keys: np.ndarray | None = None,
        device: str = "cpu",
    ) -> None:
        """`members` [rows] indexes the weights. `noise_keys` [rows] is needed only for sampling.

        A plain MLP runs through `bind` if there is one, and any other network in torch on `device`.
        """
        self.features = spec.features()
        self.actions = spec.actions()
        self.memory = np.zeros((len(members), spec.memory_width), np.float32)
        """Each row's recurrent state. Acting changes it in place; the owner may put shared memory here."""
        self.outputs: Callable[[Sequence[Any]], np.ndarray]
        """From the observation's leaves to what the distribution reads, [rows, outputs]. It advances the memory."""
        self._architecture = Architecture(spec, device)
        self._kind = DISTRIBUTIONS[spec.distribution]
        self._bind = bind
        self._members = members
        self._noise_keys = noise_keys
        self._torch_rows = None
        if not (bind and spec.acts_with_plain_mlp):
            from corral.policy.torch.acting import TorchRows

            self._torch_rows = TorchRows(self._architecture, members)

    def load(self, weights: Weights) -> None:
        parameters = weights["parameters"]
        deviations = self.actions.width if self._kind.has_log_std else 0
        self._log_std = parameters[self._members, parameters.shape[1] - deviations :]
        self._is_random = weights["random"][self._members] == 1 if "random" in weights else np.zeros(1, bool)
        if torch_rows := self._torch_rows:
            torch_rows.load(weights)
            self.outputs = lambda observations: torch_rows.outputs(observations, self.memory)
            return
        assert self._bind is not None
        actor, encode = self._architecture.actor, self.features.encode
        network = self._bind(actor, parameters[:, : actor.size], self._members)
        if "mean" not in weights:
            self.outputs = lambda observations: network(encode(observations))
            return
        mean = weights["mean"][self._members]
        scale = weights["scale"][self._members]
        self.outputs = lambda observations: network(normalise(encode(observations, mean.dtype), mean, scale))

    def begin(self, first_step: int, steps: int) -> None:
        """Draw the noise for a fragment."""
        assert self._noise_keys is not None
        draws = Draws(self._noise_keys, first_step, steps)
        self.distribution = self._kind(self.actions, self._log_std, draws)
        self._random = random_samples(self.actions, draws) if self._is_random.any() else None

    def act(self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int) -> tuple[list, Arrays]:
        extras: dict[str, Any] = {}
        if self.memory.size:
            self.memory[starts] = 0
            extras["memory"] = self.memory.copy()
        sample, extras["log_probability"] = self.distribution.sample(self.outputs(observations), step)
        if self._random is not None:
            sample = np.where(self._is_random, self._random[:, step], sample)
        extras["sample"] = sample
        return [self.actions.for_env(sample)], extras

    def best_actions(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's most likely action."""
        samples = self._kind.mode(self.actions, outputs)
        return self.actions.for_env(samples).astype(self.actions.leaf.dtype)

    def sampled_actions(self, outputs: np.ndarray, noise_keys: np.ndarray) -> np.ndarray:
        """An action for each row, drawn as in training."""
        distribution = self._kind(self.actions, self._log_std, Draws(noise_keys, first_step=0, steps=1))
        samples, _ = distribution.sample(outputs, 0)
        return self.actions.for_env(samples).astype(self.actions.leaf.dtype)

    def torch_distribution(self, outputs: Any) -> Any:
        """In the env's units, from a tensor of outputs, if all rows belong to one member."""
        return self._kind.in_env_units(self.actions, outputs, outputs.new_tensor(self._log_std[0]))


def extras_layout(spec: PolicySpec) -> Layout:
    """What `PopulationPolicy.act` gives beside the actions, for one row and one step."""
    layout: Layout = {"sample": ((spec.actions().width,), "f4"), "log_probability": ((), "f4")}
    return layout | ({"memory": ((spec.memory_width,), "f4")} if spec.memory_width else {})
