"""Acting that never leaves its device: tensors in, tensors out, and no wait in between."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.data.tensors import torch_dtype
from corral.policy import noise
from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.distributions import DISTRIBUTIONS
from corral.policy.torch.acting import ActingNetwork
from corral.policy.torch.compiling.guarded import Guarded
from corral.policy.torch.compiling.watch import PythonWatch
from corral.policy.torch.graphs import graphed
from corral.policy.torch.networks import Tensors
from corral.policy.warm_up import warm_up_noise, warm_up_samples


class ChosenActions(NamedTuple):
    action: Any
    """For the env: a tensor [rows, *shape], or a dict or tuple of them."""
    extras: Tensors
    """[P, N, ...] each, as `extras_layout` lists them."""


class DeviceActing:
    """Acts for P members that have N consecutive rows each. It draws the same noise as `PopulationPolicy`."""

    def __init__(
        self,
        architecture: Architecture,
        noise_keys: np.ndarray,
        in_precision: Callable[[], Any],
    ) -> None:
        """`noise_keys` is [P, N]. `in_precision` gives the context in which the networks run."""
        device = self._device = architecture.device
        actions = self._actions = architecture.actions
        self._spec = architecture.spec
        self._deviations = architecture.deviations
        self._shape = noise_keys.shape
        self._keys = noise.keys_on(device, noise_keys.flatten())
        self._kind = DISTRIBUTIONS[architecture.spec.distribution]
        self._network = ActingNetwork(architecture)
        self._in_precision = in_precision
        self._weights: Tensors = {}
        self._radius, self._centre, self._low, self._high = (
            torch.tensor(array, dtype=torch.float64, device=device)
            for array in (actions.radius, actions.centre, actions.low, actions.high)
        )
        self._rounded = torch.tensor(actions.rounded, device=device) if actions.rounded.any() else None
        self._action_dtypes = [torch_dtype(leaf.dtype) for leaf in actions.leaves]
        self.memory = torch.zeros((*self._shape, architecture.spec.memory_width), device=device)
        self._choose_quickly = graphed(self._choose, device)
        if device != "cpu" and self._spec.own_code:
            watch = PythonWatch(architecture)
            self._choose_quickly = Guarded(self._choose, self._choose_quickly, [self.memory], watch, device)

    def begin(self, weights: Weights, first_step: int, steps: int) -> None:
        """Take the weights for a fragment, and draw its noise."""
        if isinstance(self._choose_quickly, Guarded):
            self._choose_quickly.look_for_changes()
        for name, array in weights.items():
            if name not in self._weights:
                self._weights[name] = torch.tensor(array, device=self._device)
            else:  # In place, because the graph reads these tensors.
                self._weights[name].copy_(torch.from_numpy(array))
        draws = noise.Draws(self._keys, first_step, steps, self._spec.noise_steps)
        self._noise = self._kind.noise(self._actions, draws).unflatten(0, self._shape)
        is_warming_up = "random" in weights and weights["random"].any()
        self._random = (
            warm_up_noise(self._actions, draws, self._spec.masked).unflatten(0, self._shape)
            if is_warming_up
            else None
        )

    def act(self, observations: Sequence[Tensor], starts: Tensor, step: int) -> ChosenActions:
        """`starts` [rows] is true at an episode's first observation. The result lasts until the next call."""
        read = self._network.needed(observations)
        random = None if self._random is None else self._random[:, :, step]
        with torch.no_grad():
            return self._choose_quickly(read, starts, self._noise[:, :, step], random)

    def _choose(
        self, observations: dict[int, Tensor], starts: Tensor, unit: Tensor, random: Tensor | None
    ) -> ChosenActions:
        by_member = {position: leaf.unflatten(0, self._shape) for position, leaf in observations.items()}
        extras = {}
        memory = self.memory
        if memory.numel():
            memory = extras["memory"] = memory.masked_fill(starts.reshape(*self._shape, 1), 0)
        with self._in_precision():
            outputs, memory = self._network(self._weights, by_member, memory)
        if memory.numel():
            self.memory.copy_(memory)

        log_std = self._weights["parameters"][:, -self._deviations :]  # Read only if it `has_log_std`.
        sample, extras["log_probability"] = self._kind.sample_with(
            self._actions, outputs.float(), log_std, unit
        )
        if random is not None:
            random = warm_up_samples(self._actions, random, by_member.get(self._spec.mask_position))
            sample = torch.where(self._weights["random"][:, None] == 1, random.float(), sample)
        return ChosenActions(self._for_env(sample), extras | {"sample": sample})

    def _for_env(self, samples: Tensor) -> Any:
        """As `Actions.for_env`, and then in the form that the env takes."""
        flat = torch.addcmul(self._centre, samples.double(), self._radius).fmax(self._low).fmin(self._high)
        if self._rounded is not None:
            flat = torch.where(self._rounded, flat.round(), flat)
        pairs = zip(self._actions.as_leaves(flat.flatten(0, 1)), self._action_dtypes, strict=True)
        return self._actions.as_tree([leaf.to(dtype) for leaf, dtype in pairs])
