"""What a policy's parameters are, and which of them acting needs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from corral import fused
from corral.policy.declared import DeclaredNetworks
from corral.policy.distributions import DISTRIBUTIONS
from corral.policy.parameters import BoundNetwork, Mlp, Network, NetworkLoader, Parts, bind_fused
from corral.policy.spec import Fingerprint

if TYPE_CHECKING:
    from corral.policy.torch.agent import StackedAgent
    from corral.policy.torch.stacked import StackedModule


class Architecture(DeclaredNetworks):
    """A policy's networks: those that its spec declares, or after the trunk the agent of a `corral.Algorithm`."""

    @property
    def has_log_std(self) -> bool:
        return DISTRIBUTIONS[self.spec.distribution].has_log_std

    @property
    def deviations(self) -> int:
        """How many log standard deviations follow the actor's parameters."""
        return self.actions.continuous if self.has_log_std else 0

    @functools.cached_property
    def agent(self) -> "StackedAgent | None":
        if self.spec.algorithm is None:
            return None
        from corral.policy.torch.agent import StackedAgent

        agent = StackedAgent(self)
        self.spec.require_constants(agent.module.constants)
        return agent

    @functools.cached_property
    def parts(self) -> Parts:
        """What lies where in a member's flat vector. A part that the policy lacks is empty."""
        if self.agent:
            return Parts({**self.agent.parts.shapes, "trunk": self.trunk.shapes if self.trunk else {}})
        return self.declared_parts

    @property
    def frozen(self) -> set[str]:
        """The full names of the tensors that no gradient changes, such as a module's buffers."""
        return {prefix + name for prefix, module in self.modules.items() for name in module.frozen}

    @property
    def buffers(self) -> set[str]:
        """Those among them that a module may change by itself."""
        return {prefix + name for prefix, module in self.modules.items() for name in module.state.buffers}

    @property
    def counters(self) -> dict[str, Any]:
        """Those buffers that are not floating-point, with their dtypes."""
        modules = self.modules.items()
        return {prefix + name: dtype for prefix, one in modules for name, dtype in one.state.counters.items()}

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Calls within run in training mode, and write the buffers that they change into the parameters."""
        with contextlib.ExitStack() as stack:
            for module in self.modules.values():
                stack.enter_context(module.state.learning())
            yield

    @functools.cached_property
    def modules(self) -> dict[str, Any]:
        """Each `StackedModule`, by what comes before its tensors' names in their full names."""
        trunk = {"trunk.encoder.": self.trunk.encoder} if not self.lone_memory and self.trunk else {}
        if self.agent:
            return {"": self.agent.module, **trunk}
        copies = self.spec.critics
        critics = [f"critic.{copy}." for copy in range(copies)] if copies > 1 else ["critic."]
        networks = {"actor.": self.actor, **dict.fromkeys(critics, self.critic)}
        return {prefix: one for prefix, one in networks.items() if not isinstance(one, Mlp)} | trunk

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
        return self.agent.module if role == "algorithm" and self.agent else getattr(self, role)

    def require_stackable(self, members: int) -> None:
        """Refuse modules of the user's that cannot run for that many members at once."""
        stacked: list[Any] = [self.trunk] if self.features.raw and members > 1 else []
        if self.spec.actor is not None and members > 1:
            stacked.append(self.actor)
        if self.spec.critic is not None and members * self.spec.critics > 1:
            stacked.append(self.critic)
        for network in stacked:
            network.require_stackable()


def quickest_loader() -> NetworkLoader:
    return bind_fused if fused.instruction_set() else bind_torch


def bind_torch(network: Network, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
    from corral.policy.torch.networks import bind

    return bind(network, parameters, members)
