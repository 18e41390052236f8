"""Builds the networks that a policy's spec describes. Torch is imported only for those that need it."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from corral import fused
from corral.policy.distributions import DISTRIBUTIONS
from corral.policy.parameters import Binder, BoundNetwork, Mlp, Network, Parts, Shapes, bind_fused
from corral.policy.spec import Fingerprint, PolicySpec

if TYPE_CHECKING:
    from corral.policy.torch.agent import StackedAgent
    from corral.policy.torch.stacked import StackedModule
    from corral.policy.torch.trunk import Trunk


class Architecture:
    """An optional trunk, and after it either an actor and its critics, or the agent of a `corral.Algorithm`.

    Each network is built when it is first used, so acting never builds a critic.
    """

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

    @property
    def has_log_std(self) -> bool:
        return DISTRIBUTIONS[self.spec.distribution].has_log_std

    @property
    def deviations(self) -> int:
        """How many log standard deviations follow the actor's parameters."""
        return self.actions.continuous if self.has_log_std else 0

    @property
    def actor_inputs(self) -> int:
        return self.trunk.width if self.trunk else self.features.size - self.features.privileged

    @property
    def critic_inputs(self) -> int:
        """The actor's inputs, and after them the privileged features."""
        return self.actor_inputs + self.features.privileged

    @functools.cached_property
    def actor(self) -> Network:
        outputs = DISTRIBUTIONS[self.spec.distribution].outputs(self.actions)
        return self._network("actor", (self.actor_inputs, *self.spec.hidden, outputs))

    @functools.cached_property
    def critic(self) -> Network:
        inputs = self.critic_inputs + (self.actions.width if self.spec.critics_read_action else 0)
        return self._network("critic", (inputs, *self.spec.critic_hidden, self.spec.critic_outputs))

    @functools.cached_property
    def agent(self) -> "StackedAgent | None":
        if self.spec.algorithm is None:
            return None
        from corral.policy.torch.agent import StackedAgent

        agent = StackedAgent(self.spec, self.actor_inputs, self.critic_inputs, self.device)
        self.spec.require_constants(agent.module.constants)
        return agent

    @functools.cached_property
    def parts(self) -> Parts:
        """What lies where in a member's flat vector. A part that the policy lacks is empty."""
        trunk = {"trunk": self.trunk.shapes if self.trunk else {}}
        if self.agent:
            return Parts({**self.agent.parts.shapes, **trunk})
        critics: Shapes = {
            f"{copy}.{name}" if self.spec.critics > 1 else name: shape
            for copy in range(self.spec.critics)
            for name, shape in self.critic.shapes.items()
        }
        log_std: Shapes = {"": (self.deviations,)} if self.has_log_std else {}
        scalars: dict[str, Shapes] = {name: {"": (1,)} for name in self.spec.scalars}
        return Parts({"actor": self.actor.shapes, "log_std": log_std, "critic": critics, **trunk, **scalars})

    @property
    def frozen(self) -> set[str]:
        """The full names of the tensors that no gradient changes, such as a module's buffers."""
        if self.agent:
            frozen = set(self.agent.frozen)
        else:
            copies = (
                [f"critic.{copy}" for copy in range(self.spec.critics)]
                if self.spec.critics > 1
                else ["critic"]
            )
            networks = {"actor": self.actor, **dict.fromkeys(copies, self.critic)}
            frozen = {
                f"{part}.{name}"
                for part, network in networks.items()
                for name in getattr(network, "frozen", ())
            }
        return frozen | {f"trunk.{name}" for name in (self.trunk.frozen if self.trunk else ())}

    @property
    def acting_columns(self) -> slice:
        """The parameters that acting needs, beside the trunk's."""
        return slice(0, self.agent.parts.size) if self.agent else self.parts.columns("actor", "log_std")

    @property
    def constants(self) -> dict[str, Fingerprint]:
        """As `PolicySpec.constants`, of the networks as they are built here."""
        modules = map(self.own_module, self.spec.own_code)
        return {name: fingerprint for module in modules for name, fingerprint in module.constants.items()}

    def own_module(self, role: str) -> "StackedModule":
        """The user's module in one of the roles of the spec's `own_code`."""
        if role == "encoder" and self.trunk:
            return self.trunk.encoder
        return self.agent.module if self.agent else getattr(self, role)

    def require_stackable(self, members: int) -> None:
        """Refuse modules of the user's that cannot run for that many members at once."""
        stacked: list[Any] = [self.trunk] if self.trunk and members > 1 else []
        if self.spec.actor is not None and members > 1:
            stacked.append(self.actor)
        if self.spec.critic is not None and members * self.spec.critics > 1:
            stacked.append(self.critic)
        for network in stacked:
            network.require_stackable()

    def _network(self, role: str, sizes: tuple[int, ...]) -> Network:
        factory = getattr(self.spec, role)
        if factory is None:
            return Mlp(sizes, self.spec.activation, self.spec.normalises_layers)
        from corral.policy.torch.networks import OwnNetwork

        network = OwnNetwork(role, factory, sizes[0], sizes[-1], self.device)
        self.spec.require_constants(network.constants)
        return network


def quickest_binder() -> Binder:
    return bind_fused if fused.instruction_set() else bind_torch


def bind_torch(network: Network, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
    from corral.policy.torch.networks import bind

    return bind(network, parameters, members, "cpu")
