"""What `Policy.module()` gives: one agent as an ordinary torch module, for the user to train further."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.data.spaces import Leaf
from corral.data.tensors import to_numpy
from corral.errors import ConfigError
from corral.policy.architecture import Architecture
from corral.policy.distributions import for_users
from corral.policy.held_inputs import VARIATION, holding_constants
from corral.policy.inputs import Rows, as_rows, checked_array, with_mask
from corral.policy.normaliser import Moments, observation_weights, summarise
from corral.policy.torch.acting import ActingNetwork, Reader, env_actions
from corral.policy.torch.networks import Tensors
from corral.policy.torch.private import own_children
from corral.policy.torch.state import from_digits, to_digits
from corral.policy.torch.transforms import as_action
from corral.policy.trained import Trained

_SETTLED_COUNT = 1e6
"""The normaliser that a module was trained with counts as this many observations, if it has seen fewer. Otherwise
the first fragment would replace it, and the cloned weights would get inputs on another scale."""
_CACHED = ("_architecture", "_acting", "_critic_reader")


class PolicyModule(nn.Module):
    """From raw observations, as tensors or arrays, to the most likely actions in the env's units.

    With memory, every method also takes the `memory` [batch, width] before this step, which is zeros by default,
    and `forward` returns the next one beside the actions. A `mask` is as for a `corral.Policy`.

    It comes in eval mode, in which it acts as its policy does. After `train()`, dropout is on and buffers change.
    """

    def __init__(self, trained: Trained, make_policy: Callable[[Trained], Any]) -> None:
        super().__init__()
        self._trained = trained
        self._make_policy = make_policy
        architecture = self._architecture
        trained.require_size(architecture.parts.size)
        frozen = architecture.frozen
        self._counters = architecture.counters
        for name, tensor in self._tensors_in(torch.tensor(trained.parameters, device="cpu")).items():
            self._register(name, tensor.clone(), name in frozen)
        if "observation.mean" in trained.state:
            self.normaliser = nn.Module()
            for name, array in vars(Moments.within(trained.state, "observation")).items():
                self.normaliser.register_buffer(name, torch.tensor(array, device="cpu"))
        self.eval()

    def forward(self, observation: Any, memory: Tensor | None = None, mask: Any = None) -> Any:
        """Continuous actions are within their bounds, and have the gradient that they would have without them."""
        spec = self._trained.spec
        rows = with_mask(spec, self._rows(observation), observation, mask)
        outputs, next_memory = self._outputs(rows, memory)
        flat = env_actions(spec, outputs, torch.float32).reshape(*rows.batch, -1)
        action = as_action(self._architecture.actions, flat)
        return (action, next_memory) if spec.memory_width else action

    def distribution(
        self, observation: Any, memory: Tensor | None = None, mask: Any = None
    ) -> torch.distributions.Distribution:
        """As `Policy.distribution`, with gradients."""
        architecture, spec = self._architecture, self._trained.spec
        rows = with_mask(spec, self._rows(observation), observation, mask)
        outputs = self._outputs(rows, memory)[0].reshape(*rows.batch, -1)
        log_std = self.get_parameter("log_std") if architecture.has_log_std else None
        legal = spec.mask_in(rows.leaves)
        if legal is not None:
            legal = torch.as_tensor(legal, device=self._device).reshape(*rows.batch, -1)
        return for_users(spec.distribution, architecture.actions, outputs, log_std, legal)

    def value(self, observation: Any, memory: Tensor | None = None, mask: Any = None) -> Tensor:
        """As `Policy.value`, with gradients."""
        rows = self.for_value(self._rows(observation, for_critic=True), observation, mask)
        return self.value_of_rows(rows, memory)

    def fit_normaliser(self, observations: Any) -> None:
        """Normalise by the mean and variance of this batch from now on, if the policy normalises at all.

        The batch also says which inputs never vary, and so are ignored.
        """
        state = self._trained.state
        if not state.keys() & {"observation.mean", f"{VARIATION}.mean"}:
            return
        rows = as_rows(self._trained.spec, observations, checked_array, for_critic=True)
        mean, variance = summarise(self._architecture.features.encode(rows.leaves, np.float64)[None])
        moments = vars(Moments(np.full((1, 1), float(rows.size)), mean, variance))
        if "observation.mean" in state:
            for name, array in moments.items():
                self.normaliser.get_buffer(name).copy_(torch.from_numpy(array))
        if f"{VARIATION}.mean" in state:
            variation = {f"{VARIATION}.{name}": array for name, array in moments.items()}
            self._trained = dataclasses.replace(self._trained, state=state | variation)

    def as_policy(self) -> Any:
        """A `corral.Policy` with a copy of the present weights."""
        state = {**self._trained.state, **self._statistics(), "parameters": to_numpy(self._flat().detach())}
        if "observation.count" in state:
            state["observation.count"] = np.maximum(state["observation.count"], _SETTLED_COUNT)
        weights = {name: to_numpy(tensor.detach()) for name, tensor in self._weights(self._flat()).items()}
        return self._make_policy(Trained(self._trained.spec, weights, state))

    def for_value(self, rows: Rows, observation: Any, mask: Any) -> Rows:
        """The rows, with their mask if the value depends on it, as that of the best legal action does."""
        takes_mask = self._acting.agent.value_takes_mask
        return with_mask(self._trained.spec, rows, observation, mask) if takes_mask else rows

    def value_of_rows(self, rows: Rows, memory: Any) -> Tensor:
        agent = self._acting.agent
        if not agent.has_value:
            raise ConfigError(
                f"{agent.algorithm.__name__} has no method value, so this policy has no values."
            )
        with self._flat_in_mode() as flat:
            return self._values(flat, rows, memory)

    def _values(self, flat: Tensor, rows: Rows, memory: Any) -> Tensor:
        architecture = self._architecture
        weights = self._weights(flat, for_critic=True)
        leaves = self._by_position(rows)
        inputs, _ = self._critic_reader(weights, leaves, self._memory(rows, memory))
        mask = leaves.get(architecture.spec.mask_position)
        networks = flat[:, : architecture.parts.columns("trunk").start]
        values = self._acting.agent.values(networks, weights.get("settings"), inputs, mask)
        return values.reshape(rows.batch) / self._trained.reward_scale

    def __getstate__(self) -> dict[str, Any]:
        """The networks' templates are built again, so that the module can be copied and pickled."""
        return {name: value for name, value in super().__getstate__().items() if name not in _CACHED}

    @functools.cached_property
    def _architecture(self) -> Architecture:
        return Architecture(self._trained.spec)

    @functools.cached_property
    def _acting(self) -> ActingNetwork:
        return ActingNetwork(self._architecture)

    @functools.cached_property
    def _critic_reader(self) -> Reader:
        return Reader(self._architecture.features, self._architecture.trunk, "cpu", for_critic=True)

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _register(self, name: str, tensor: Tensor, is_frozen: bool) -> None:
        *path, last = name.split(".")
        holder: nn.Module = self
        for part in path:
            # An algorithm's network may be named like a method, such as `value`.
            holder = own_children(holder).setdefault(part, nn.Module())
        if is_frozen:
            holder.register_buffer(last, tensor)
        else:
            holder.register_parameter(last, nn.Parameter(tensor))

    def _flat(self) -> Tensor:
        """[1, size] all networks' parameters, as training keeps them."""
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        tensors |= {name: to_digits(tensors[name]) for name in self._counters}
        flat = torch.cat([tensors[name].flatten() for name in self._architecture.parts.all_shapes()])
        return flat[None].float()

    def _tensors_in(self, flat: Tensor) -> Tensors:
        """By name, from all networks' parameters [size]."""
        tensors = {
            name: flat[columns].reshape(shape) for name, shape, columns in self._architecture.parts.tensors()
        }
        return tensors | {name: from_digits(tensors[name], dtype) for name, dtype in self._counters.items()}

    @contextlib.contextmanager
    def _flat_in_mode(self) -> Iterator[Tensor]:
        """`_flat` for a call in this module's mode. In training mode it keeps what the call changes in buffers."""
        flat = self._flat()
        if not self.training:
            yield flat
            return
        with self._architecture.learning():
            yield flat
        changed = self._tensors_in(flat.detach()[0])
        for name, buffer in self.named_buffers():
            buffer.copy_(changed.get(name, buffer))

    def _statistics(self) -> dict[str, np.ndarray]:
        if "observation.mean" not in self._trained.state:
            return {}
        return {
            f"observation.{name}": to_numpy(tensor).astype(float)
            for name, tensor in self.normaliser.named_buffers()
        }

    def _weights(self, flat: Tensor, for_critic: bool = False) -> Tensors:
        architecture, stored = self._architecture, self._trained.weights
        features = architecture.features
        width = features.size if for_critic else features.size - features.privileged
        state = self._trained.state | self._statistics()
        normaliser = observation_weights(state, self._trained.spec, features)
        constants = {name: array[:, :width] for name, array in normaliser.items()}
        constants = holding_constants(constants, state, self._trained.spec, for_critic)
        if "settings" in stored:
            constants["settings"] = stored["settings"]
        weights = {name: torch.tensor(array, device=flat.device) for name, array in constants.items()}
        weights["parameters"] = flat[:, architecture.acting_columns]
        if architecture.trunk:
            weights["trunk"] = flat[:, architecture.parts.columns("trunk")]
        return weights

    def _outputs(self, rows: Rows, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        with self._flat_in_mode() as flat:
            outputs, next_memory = self._acting(
                self._weights(flat), self._by_position(rows), self._memory(rows, memory)
            )
        return outputs[0], next_memory[0]

    def _rows(self, observation: Any, for_critic: bool = False) -> Rows:
        def convert(leaf: Leaf, given: Any) -> Any:
            return given if isinstance(given, Tensor) else checked_array(leaf, given)

        return as_rows(self._trained.spec, observation, convert, for_critic)

    def _by_position(self, rows: Rows) -> dict[int, Tensor]:
        leaves = {position: leaf for position, leaf in enumerate(rows.leaves) if leaf is not None}
        return {
            position: torch.as_tensor(leaf, device=self._device)[None] for position, leaf in leaves.items()
        }

    def _memory(self, rows: Rows, given: Any) -> Tensor:
        shape = (rows.size, self._trained.spec.memory_width)
        memory = torch.as_tensor(np.zeros(shape, np.float32) if given is None else given, device=self._device)
        if memory.shape != shape:
            raise ConfigError(
                f"memory has shape {tuple(memory.shape)}. For these observations it must be {shape}."
            )
        return memory[None]
