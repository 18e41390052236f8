"""A population's policy at work: raw observations in, actions out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.data.shared import Arrays, Layout
from corral.data.tensors import to_numpy
from corral.policy.architecture import Architecture
from corral.policy.distributions import DISTRIBUTIONS, for_users, masked
from corral.policy.memory import bind_memory
from corral.policy.noise import Draws
from corral.policy.normaliser import LIMIT, normalise
from corral.policy.parameters import NetworkLoader, bind_fused
from corral.policy.spec import PolicySpec
from corral.policy.warm_up import warm_up_noise, warm_up_samples

Weights = Arrays
"""All that acting needs, each with a leading member axis:

- `parameters`: the actor's and then any log standard deviations, or a `corral.Algorithm`'s;
- `trunk`, if there is one;
- `mean` and `scale`, if observations are normalised, and any `limit` at which each feature is then clipped;
- `held`, which is added last: a trained policy's values for features that never varied, else 0;
- `settings`, for a `corral.Algorithm`;
- `random`, for learners that warm up: 1 while actions are to be uniformly random.
"""
Outputs = Callable[[np.ndarray, np.ndarray | None], np.ndarray]
"""From normalised features [rows, F] and any action mask to the outputs [rows, outputs] that a distribution reads."""
NumpyActor = Callable[[Weights, NetworkLoader, np.ndarray], Outputs]
"""Stands in for the `act` of a built-in `corral.Algorithm`, without torch. Its last argument is each row's member."""


class PopulationPolicy:
    """Acts for a batch of envs, called rows, each with the weights of the member that owns it."""

    def __init__(
        self,
        spec: PolicySpec,
        bind: NetworkLoader | None,
        members: np.ndarray,
        noise_keys: np.ndarray | None = None,
        device: str = "cpu",
        numpy_actor: NumpyActor | None = None,
        compiles: bool = False,
    ) -> None:
        """`members` [rows] indexes the weights. `noise_keys` [rows] is needed only for sampling.

        A plain MLP, or a `numpy_actor` in its place, runs through `bind` if there is one, and with the fused
        engine's so does a memory before it. Any other network runs in torch on `device`, and may be compiled.
        """
        self.features = spec.features()
        self.actions = spec.actions()
        self.memory = np.zeros((len(members), spec.memory_width), np.float32)
        """Each row's recurrent state. Acting changes it in place; the owner may put shared memory here."""
        self._spec = spec
        self._numpy_actor = numpy_actor
        self._architecture = Architecture(spec, device)
        self._kind = DISTRIBUTIONS[spec.distribution]
        self._bind = bind
        self._members = members
        self._noise_keys = noise_keys
        self._torch_rows = None
        binds_trunk = not spec.has_trunk or (self._architecture.lone_memory and bind is bind_fused)
        if not (bind and binds_trunk and spec.actor is None and spec.algorithm is None):
            from corral.policy.torch.acting import TorchRows

            self._torch_rows = TorchRows(self._architecture, members, compiles)

    def load(self, weights: Weights) -> None:
        self._weights = weights
        parameters = weights["parameters"]
        self._log_std = parameters[self._members, parameters.shape[1] - self._architecture.deviations :]
        self._is_random = weights["random"][self._members] == 1 if "random" in weights else np.zeros(1, bool)
        if self._torch_rows:
            self._torch_rows.load(weights)
            return
        assert self._bind is not None
        if self._numpy_actor:
            self._mlp = self._numpy_actor(weights, self._bind, self._members)
        else:
            actor = self._architecture.actor
            network = self._bind(actor, parameters[:, : actor.size], self._members)
            self._mlp = lambda features, _: network(features)
        memory = self._architecture.lone_memory
        self._remember = bind_memory(memory, weights["trunk"], self._members) if memory else None
        self._read: Callable[[Sequence[Any]], np.ndarray] = self.features.encode
        if "mean" in weights:
            encode = self.features.encode
            mean = weights["mean"][self._members]
            scale = weights["scale"][self._members]
            limit = weights["limit"][self._members] if "limit" in weights else LIMIT
            self._read = lambda observations: normalise(encode(observations, mean.dtype), mean, scale, limit)
        if "held" in weights:
            read, held = self._read, weights["held"][self._members]
            self._read = lambda observations: read(observations) + held

    def seat(self, members: np.ndarray, noise_keys: np.ndarray, memory: np.ndarray) -> None:
        """Act for other rows from now on, with the loaded weights."""
        self._noise_keys = noise_keys
        self.memory = memory
        if members.tobytes() != self._members.tobytes():
            self._members = members
            if self._torch_rows:
                self._torch_rows.seat(members)
            self.load(self._weights)

    def outputs(self, observations: Sequence[Any]) -> np.ndarray:
        """[rows, outputs] for the distribution, from the observation's leaves and any mask. It advances the memory."""
        if self._torch_rows:
            return self._torch_rows.outputs(observations, self.memory)
        mask = self._spec.mask_in(observations)
        inputs = self._read(observations)
        if self._remember:
            inputs, self.memory[:, None] = self._remember(inputs[:, None], self.memory, None)
            inputs = inputs[:, 0]
        return masked(self._mlp(inputs, mask), mask)

    def begin(self, first_step: int, steps: int) -> None:
        """Draw the noise for a fragment."""
        assert self._noise_keys is not None
        draws = Draws(self._noise_keys, first_step, steps, self._spec.noise_steps)
        self.distribution = self._kind(self.actions, self._log_std, draws)
        self._random = (
            warm_up_noise(self.actions, draws, self._spec.masked) if self._is_random.any() else None
        )

    def act(self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int) -> tuple[list, Arrays]:
        """Sample each row's action. Returns its leaves, and the extras that `extras_layout` lists."""
        extras: dict[str, Any] = {}
        if self.memory.size:
            self.memory[starts] = 0
            extras["memory"] = self.memory.copy()
        sample, extras["log_probability"] = self.distribution.sample(self.outputs(observations), step)
        if self._random is not None:
            mask = to_numpy(observations[-1]) if self._spec.masked else None
            sample = np.where(
                self._is_random, warm_up_samples(self.actions, self._random[:, step], mask), sample
            )
        extras["sample"] = sample
        return self.actions.as_leaves(self.actions.for_env(sample)), extras

    def forget(self, rows: np.ndarray | slice) -> None:
        """Clear the memory of these rows."""
        self.memory[rows] = 0

    def choose(self, observations: Sequence[Any]) -> list[np.ndarray]:
        """The leaves of each row's action in an evaluation."""
        return self.best_actions(self.outputs(observations))

    def best_actions(self, outputs: np.ndarray) -> list[np.ndarray]:
        """The leaves of each row's most likely action."""
        return self._as_env_takes(self._kind.mode(self.actions, outputs))

    def sampled_actions(self, outputs: np.ndarray, noise_keys: np.ndarray) -> list[np.ndarray]:
        """The leaves of an action for each row, drawn as in training."""
        distribution = self._kind(self.actions, self._log_std, Draws(noise_keys, first_step=0, steps=1))
        return self._as_env_takes(distribution.sample(outputs, 0)[0])

    def torch_distribution(self, outputs: Any, mask: Any) -> Any:
        """The distribution of actions in the env's units, from tensors. All rows must belong to one member."""
        log_std = outputs.new_tensor(self._log_std[0])
        return for_users(self._spec.distribution, self.actions, outputs, log_std, mask)

    def _as_env_takes(self, samples: np.ndarray) -> list[np.ndarray]:
        values = self.actions.as_leaves(self.actions.for_env(samples))
        return [own.astype(leaf.dtype) for leaf, own in zip(self.actions.leaves, values, strict=True)]


def extras_layout(spec: PolicySpec) -> Layout:
    """What `PopulationPolicy.act` gives beside the actions, for one row and one step."""
    layout: Layout = {"sample": ((spec.actions().width,), "f4"), "log_probability": ((), "f4")}
    return layout | ({"memory": ((spec.memory_width,), "f4")} if spec.memory_width else {})
