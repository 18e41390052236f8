"""Builds the networks that a policy's spec declares. Torch is imported only for those that need it."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.data.tensors import is_tensor, loaded_torch
from corral.policy.distributions import DISTRIBUTIONS, Distribution, scored_for
from corral.policy.memory import Memory, MemoryAlone
from corral.policy.parameters import Mlp, Network, Parts, Shapes
from corral.policy.spec import PolicySpec

if TYPE_CHECKING:
    from corral.policy.torch.trunk import Trunk


class DeclaredNetworks:
    """An optional trunk, an actor and its critics. Each is built when first used, so acting never builds a critic."""

    def __init__(self, spec: PolicySpec, device: str = "cpu") -> None:
        self.spec = spec
        self.device = device
        self.features = spec.features(with_privileged=True)
        self.actions = spec.actions()

    @functools.cached_property
    def trunk(self) -> "Trunk | None":
        if not self.spec.has_trunk:
            return None
        from corral.policy.torch.trunk import Trunk

        trunk = Trunk(self.spec, self.device)
        self.spec.require_constants(trunk.encoder.constants)
        return trunk

    @functools.cached_property
    def lone_memory(self) -> Memory | None:
        """The memory, if no encoder comes before it. The fused engine can then run it."""
        spec = self.spec
        if spec.memory == "none" or spec.encoder != "flat":
            return None
        return Memory(spec.memory, spec.features().size, spec.memory_size, spec.memory_layers)

    @functools.cached_property
    def trunk_form(self) -> "Trunk | MemoryAlone | None":
        """The trunk's widths, shapes and first parameters. They need torch only if there is an encoder."""
        return MemoryAlone(self.lone_memory) if self.lone_memory else self.trunk

    @property
    def actor_inputs(self) -> int:
        return self.trunk_form.width if self.trunk_form else self.features.size - self.features.privileged

    @property
    def critic_inputs(self) -> int:
        """The actor's inputs, the privileged features, and the outputs of any encoder of the critic's own."""
        own = self.trunk_form.critic_width if self.trunk_form else 0
        return self.actor_inputs + self.features.privileged + own

    @functools.cached_property
    def critic_columns(self) -> list[slice]:
        """Those of the `critic_inputs` that the declared critic reads. Empty if it reads all."""
        stretches = [
            (part.width, not self.spec.readings[part.position].actor_only) for part in self.features.flat
        ]
        if trunk := self.trunk_form:
            reads_encoder = not all(self.spec.readings[raw.position].actor_only for raw in self.features.raw)
            shared = [
                (trunk.memory_outputs, True),
                (trunk.encoder_width, reads_encoder and not trunk.critic_width),
            ]
            stretches = [*shared, *stretches, (trunk.critic_width, True)]
        widths, are_read = zip(*stretches, strict=True)
        is_read = np.repeat(are_read, widths)
        if is_read.all() or self.spec.critics_read_action:
            return []
        edges = np.flatnonzero(np.diff(is_read, prepend=False, append=False)).tolist()
        return list(map(slice, edges[::2], edges[1::2]))

    def for_critic(self, inputs: Any) -> Any:
        """What the declared critic reads of an array or tensor [..., critic_inputs].

        That may lack the memory's outputs, which come first.
        """
        if not self.critic_columns:
            return inputs
        lacking = self.critic_inputs - inputs.shape[-1]
        pieces = [
            inputs[..., max(one.start - lacking, 0) : one.stop - lacking] for one in self.critic_columns
        ]
        return loaded_torch().cat(pieces, dim=-1) if is_tensor(inputs) else np.concatenate(pieces, axis=-1)

    @functools.cached_property
    def actor(self) -> Network:
        outputs = self.declared_kind.outputs(self.actions)
        return self._network("actor", (self.actor_inputs, *self.spec.hidden, outputs))

    @functools.cached_property
    def critic(self) -> Network:
        read = sum(columns.stop - columns.start for columns in self.critic_columns) or self.critic_inputs
        inputs = read + (self.actions.width if self.spec.critics_read_action else 0)
        return self._network("critic", (inputs, *self.spec.critic_hidden, self.spec.critic_outputs))

    @functools.cached_property
    def declared_kind(self) -> type[Distribution]:
        """The distribution that reads the declared actor's outputs."""
        return DISTRIBUTIONS["squashed" if self.spec.critics_read_action else scored_for(self.actions)]

    @functools.cached_property
    def declared_parts(self) -> Parts:
        """The layout of the networks that the spec declares, which the kernels know."""
        trunk = {"trunk": self.trunk_form.shapes if self.trunk_form else {}}
        critics: Shapes = {
            f"{copy}.{name}" if self.spec.critics > 1 else name: shape
            for copy in range(self.spec.critics)
            for name, shape in self.critic.shapes.items()
        }
        log_std: Shapes = {"": (self.actions.continuous,)} if self.declared_kind.has_log_std else {}
        scalars: dict[str, Shapes] = {name: {"": (1,)} for name in self.spec.scalars}
        return Parts({"actor": self.actor.shapes, "log_std": log_std, "critic": critics, **trunk, **scalars})

    def _network(self, role: str, sizes: tuple[int, ...]) -> Network:
        factory = getattr(self.spec, role)
        if factory is None:
            return Mlp(sizes, self.spec.activation, self.spec.normalises_layers)
        from corral.policy.torch.networks import OwnNetwork

        network = OwnNetwork(role, factory, sizes[0], sizes[-1], self.spec, self.device)
        self.spec.require_constants(network.constants)
        return network
