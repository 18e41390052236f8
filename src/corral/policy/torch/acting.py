"""Acting in torch, for every policy that the fused engine cannot run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.shared import Arrays
from corral.errors import ConfigError
from corral.policy.architecture import Architecture
from corral.policy.distributions import DISTRIBUTIONS, masked
from corral.policy.features import Features
from corral.policy.normaliser import LIMIT, normalise
from corral.policy.spec import PolicySpec
from corral.policy.torch.compiling.guarded import Guarded
from corral.policy.torch.compiling.program import compiled_where_possible
from corral.policy.torch.networks import Padding, Tensors, run
from corral.policy.torch.trunk import Trunk
from corral.policy.torch.values import action_values


class Reader:
    """Raw observations to the inputs of an actor, or of a critic: features, normaliser, trunk."""

    def __init__(
        self, features: Features, trunk: Trunk | None, device: str, for_critic: bool = False
    ) -> None:
        self._for_critic = for_critic
        self._features = features
        self._trunk = trunk
        self._one_hots = {
            part.position: (
                torch.from_numpy(part.one_hot.choices).to(device),
                torch.from_numpy(part.one_hot.values).to(device),
            )
            for part in features.flat
            if part.one_hot
        }
        self.positions = sorted(
            [part.position for part in features.flat] + [raw.position for raw in features.raw]
        )
        """Those of the leaves that it reads."""

    def __call__(
        self, weights: Tensors, observations: Mapping[int, Tensor], memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Leaves [P, B, *shape] by position and memory [P, B, M] give inputs [P, B, width] and the next memory.

        An episode starts with a memory of zeros. M is 0 for a policy without one.
        """
        dtype = weights["mean"].dtype if "mean" in weights else torch.float32
        pieces = [memory[..., :0].to(dtype)]
        for part in self._features.flat:
            values = observations[part.position][..., None].flatten(2)
            if part.one_hot:
                choices, shown = self._one_hots[part.position]
                values = values.long()[..., choices.to(values.device)] == shown.to(values.device)
            pieces.append(values.to(dtype))
        inputs = torch.cat(pieces, dim=-1)
        if "mean" in weights:
            limit = weights["limit"][:, None] if "limit" in weights else LIMIT
            inputs = normalise(inputs, weights["mean"][:, None], weights["scale"][:, None], limit)
        if "held" in weights:
            inputs = inputs + weights["held"][:, None]
        if self._trunk is None:
            return inputs, memory
        return self._trunk.step(
            weights["trunk"], inputs, self._trunk.pick(observations), memory, self._for_critic
        )


class DeclaredAgent:
    """Stands in for the `StackedAgent` of PPO, A3C or SAC, with the declared networks and no `vmap`."""

    has_value = True
    value_takes_mask = False

    def __init__(self, networks: Architecture) -> None:
        self._networks = networks

    def outputs(self, parameters: Tensor, settings: Any, inputs: Tensor, mask: Any) -> Tensor:
        actor = self._networks.actor
        return run(actor, parameters[:, : actor.size], inputs)

    def values(self, parameters: Tensor, settings: Any, inputs: Tensor, mask: Any) -> Tensor:
        networks = self._networks
        critics = parameters[:, networks.parts.columns("critic")]
        if not networks.spec.critics_read_action:
            return run(networks.critic, critics, networks.for_critic(inputs))[..., 0]
        action = networks.declared_kind.mode(
            networks.actions, self.outputs(parameters, settings, inputs, mask)
        )
        return action_values(networks.critic, critics, inputs, action).amin(dim=1)


class ActingNetwork:
    """Any policy as one pure function, from raw observations to the outputs that its distribution reads."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.agent: Any = architecture.agent or DeclaredAgent(architecture)
        self.reader = Reader(architecture.spec.features(), architecture.trunk, architecture.device)

    def __call__(
        self, weights: Tensors, observations: Mapping[int, Tensor], memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Outputs [P, B, outputs] and the next memory. The arguments are those of a `Reader`, with any mask."""
        inputs, memory = self.reader(weights, observations, memory)
        mask = observations.get(self._architecture.spec.mask_position)
        outputs = self.agent.outputs(weights["parameters"], weights.get("settings"), inputs, mask)
        return masked(outputs, mask), memory

    def needed(self, observations: Sequence[Any]) -> dict[int, Any]:
        """By position, the leaves that it reads, and any mask."""
        positions = [*self.reader.positions, *range(self._architecture.spec.mask_position, len(observations))]
        return {position: observations[position] for position in positions}

    def require_fitting(self, weights: Arrays) -> None:
        """Refuse weights of another size than the networks', as after a change to the user's code."""
        architecture = self._architecture
        if architecture.trunk:
            _require_size("encoder", architecture.trunk.size, weights["trunk"].shape[1])
        if architecture.agent:
            _require_size("algorithm", architecture.agent.parts.size, weights["parameters"].shape[1])
        else:
            stored = weights["parameters"].shape[1] - architecture.deviations
            _require_size("actor", architecture.actor.size, stored)


def env_actions(spec: PolicySpec, outputs: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, width] the most likely actions in the env's units, computed in `dtype`.

    They are clipped to their bounds, but a gradient passes as if they were not.
    """
    actions = spec.actions()
    low, high = (
        _inner_bound(bound, towards, dtype).to(outputs.device)
        for bound, towards in ((actions.low, actions.high), (actions.high, actions.low))
    )
    radius, centre = (
        torch.tensor(array, dtype=dtype, device=outputs.device) for array in (actions.radius, actions.centre)
    )
    free = DISTRIBUTIONS[spec.distribution].mode(actions, outputs).to(dtype) * radius + centre
    clipped = torch.minimum(torch.maximum(free, low), high)
    if actions.rounded.any():
        clipped = torch.where(torch.tensor(actions.rounded, device=outputs.device), clipped.round(), clipped)
    return clipped.detach() + (free - free.detach()) if free.requires_grad else clipped


def _inner_bound(bound: np.ndarray, towards: np.ndarray, dtype: torch.dtype) -> Tensor:
    """The bound in `dtype`, rounded towards the other one."""
    rounded = bound.astype(np.float32 if dtype == torch.float32 else np.float64)
    is_outside = np.sign(rounded - bound) * np.sign(towards - bound) < 0
    inner = np.where(is_outside, np.nextafter(rounded, towards.astype(rounded.dtype)), rounded)
    return torch.tensor(inner, device="cpu")


def _require_size(role: str, built: int, stored: int) -> None:
    if built != stored:
        raise ConfigError(
            f"This is not the {role} that was trained: it has {built:,} parameters, and the weights {stored:,}. "
            "Use the code as it was in training."
        )


def _layout(weights: Tensors) -> dict[str, tuple]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}


class TorchRows:
    """An `ActingNetwork` for rows that belong to the given members, with arrays in and out."""

    def __init__(self, architecture: Architecture, members: np.ndarray, compiles: bool = False) -> None:
        """If it `compiles`, it acts through a compiled program on the CPU, and through a CUDA graph on a GPU."""
        self._device = architecture.device
        self._network = ActingNetwork(architecture)
        self._weights: Tensors = {}
        self._architecture = architecture
        self._compiles = compiles
        self._compiled: Guarded | None = None
        self.seat(members)

    def seat(self, members: np.ndarray) -> None:
        """Act for rows of these members from now on. The weights must be loaded after this."""
        self._present, owners = np.unique(members, return_inverse=True)
        self._padding = Padding(owners, len(self._present), self._device)

    def load(self, weights: Arrays) -> None:
        self._network.require_fitting(weights)
        given = {
            name: torch.from_numpy(array[self._present]).to(self._device) for name, array in weights.items()
        }
        if self._compiled and _layout(given) == _layout(self._weights):
            self._compiled.look_for_changes()
            for name, tensor in self._weights.items():  # A program reads them where they first were.
                tensor.copy_(given[name])
        else:
            self._weights = given
            if self._compiles:
                self._compiled = compiled_where_possible(self._outputs, self._architecture)

    def outputs(self, observations: Sequence[Any], memory: np.ndarray) -> np.ndarray:
        """[rows, outputs]. `memory` [rows, M] is advanced in place."""
        pad = self._padding.pad
        padded = {position: pad(leaf) for position, leaf in self._network.needed(observations).items()}
        with torch.no_grad():
            outputs, next_memory = (self._compiled or self._outputs)(padded, pad(memory))
        if memory.size:
            memory[:] = self._padding.unpad(next_memory)
        return self._padding.unpad(outputs)

    def _outputs(self, observations: dict[int, Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        return self._network(self._weights, observations, memory)
