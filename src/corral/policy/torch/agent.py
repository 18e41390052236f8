"""Runs the agent of a `corral.Algorithm`, which is written for one member, for a whole population."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions, nn

from corral.errors import ConfigError
from corral.policy.actions import Actions
from corral.policy.declared import DeclaredNetworks
from corral.policy.distributions import SCORED, scored_for
from corral.policy.factories import find
from corral.policy.parameters import Parts, Shapes
from corral.policy.torch.declared import declared_part
from corral.policy.torch.lazy import size_lazy_layers
from corral.policy.torch.members import stack_linear_layers
from corral.policy.torch.networks import Tensors
from corral.policy.torch.outputs import as_outputs, only_legal
from corral.policy.torch.private import map_tensors, validates_distributions, version
from corral.policy.torch.seeding import first_call
from corral.policy.torch.stacked import StackedModule, blaming, form_of, is_traced, unregistered_layers
from corral.policy.torch.state import KEEP_IN_A_BUFFER

PROGRESS = "progress"
"""Comes after the per-member settings in their table: the share of the run that is done."""
_RESERVED_NAMES = ("trunk", "normaliser")
"""Corral's own parts of a policy, which lie beside the agent's networks."""


class SettingValues:
    """What an algorithm sees as `self.settings`. It notes in `read` which names are read."""

    def __init__(
        self, values: Mapping[str, Any], read: set[str], columns: Mapping[str, int] = {}, row: Any = None
    ) -> None:
        """Those that have `columns` are read from a member's `row` of the settings' table."""
        self._values = values
        self._columns = columns
        self._row = row
        self._read = read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name in self._columns or name in self._values):
            raise AttributeError(f"there is no setting {name!r}. Add it to `defaults`")
        self._read.add(name)
        return self._row[self._columns[name]] if name in self._columns else self._values[name]


class StackedAgent:
    """A `corral.Algorithm` as pure functions of all members' parameters.

    A member's parameters are its networks, which are the agent's attributes, one after another.
    """

    def __init__(self, architecture: DeclaredNetworks) -> None:
        self._architecture = architecture
        self._spec = architecture.spec
        self._actions = architecture.actions
        self._observation_size = architecture.actor_inputs
        self._device = architecture.device
        self._first_values: Mapping[str, np.ndarray] = {}
        self._columns = {name: column for column, name in enumerate((*self._spec.member_settings, PROGRESS))}
        self.algorithm = find(self._spec.algorithm, "algorithm")
        if self._actions.is_mixed and self.algorithm.learns_from == "replay":
            raise ConfigError(
                f"This env's actions mix choices and continuous values, which {self.algorithm.__name__} cannot "
                "learn from replay. Set algo to ppo, or to one that learns from fragments."
            )
        self._act_takes_mask = "mask" in inspect.signature(self.algorithm.act).parameters
        self.read_settings: set[str] = set()
        """Those that the algorithm's code has read so far, outside `build`."""
        first = [self._spec.algorithm_settings[name] for name in self._spec.member_settings]
        self._first_settings = torch.tensor([*first, 0.0], device="cpu")
        with self.blaming("build"):
            self.module = StackedModule(
                "algorithm", self._build, self._call_on_blanks, self._spec, self._device
            )
        self.template: Any = self.module.template
        self._has_stacked_layers = False
        self._viewed: tuple[Tensor, Tensors] | None = None
        self.read_in_build: set[str] = vars(self.template)["settings"]._read
        """Settings that are baked into the networks, so that members cannot differ in them."""

        networks: dict[str, Shapes] = {}
        for name, shape in self.module.shapes.items():
            network, _, rest = name.partition(".")
            networks.setdefault(network, {})[rest] = shape
        declared = architecture.declared_parts.shapes if self._spec.declares_networks else {}
        # What is declared keeps its place. If it is unchanged it keeps the order of its tensors, as do its copies.
        networks = {name: {} for name in declared if name != "trunk"} | networks
        self.parts = Parts(
            {
                name: next((one for one in declared.values() if one == own), own)
                for name, own in networks.items()
            }
        )
        self.frozen = self.module.frozen
        self.trained = [
            network
            for network, shapes in self.parts.shapes.items()
            if self.parts.sizes[network]
            and any(f"{network}.{name}".rstrip(".") not in self.frozen for name in shapes)
        ]
        """The networks that have anything to learn. Target networks do not."""
        self.distribution_name = self._call_first()
        """Which of Corral's distributions `act` gives."""

    def initial(self, generator: np.random.Generator, declared: Mapping[str, np.ndarray] = {}) -> np.ndarray:
        """One member's flat parameters. `declared` has the first values of any declared parts."""
        self._first_values = declared
        flat = self.module.initial(generator)
        sizes = [math.prod(shape) for shape in self.module.shapes.values()]
        pieces = dict(zip(self.module.shapes, np.split(flat, np.cumsum(sizes)[:-1]), strict=True))
        return np.concatenate([pieces[name] for name, _, _ in self.parts.tensors()])

    def tensors(self, networks: Tensors) -> Tensors:
        """Views [P, *shape] by full name, of each network's parameters [P, size]. A lone member's have no P."""
        tensors = {}
        for network, shapes in self.parts.shapes.items():
            if not shapes:
                continue
            flat = networks[network]
            members = (len(flat),) if len(flat) > 1 else ()
            pieces = flat.split([math.prod(shape) for shape in shapes.values()], dim=1)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
                full_name = f"{network}.{name}".rstrip(".")
                view = piece.view((*members, *shape))
                tensors[full_name] = view.detach() if full_name in self.frozen else view
        return tensors

    def call(
        self,
        function: Callable[..., Any],
        tensors: Tensors,
        settings: Tensor,
        inputs: Any,
        copies: bool = True,
    ) -> Any:
        """`function(agent, inputs)` for each member, with that member's `tensors` and settings in the agent.

        `settings` is [P, settings], and `inputs` a tensor [P, ...] or a dict of them. The result is a tree of such.
        A function that may work in place needs `copies` of both.
        """
        if copies:
            settings, inputs = settings.clone(), map_tensors(torch.clone, inputs)

        def for_one(own_tensors: Tensors, own_settings: Tensor, own_inputs: Any) -> Any:
            self.put_in(own_tensors, own_settings)
            return function(self.template, own_inputs), self.module.state.returned(self.template, own_tensors)

        with without_validation():
            if settings.shape[0] > 1:
                if not self._has_stacked_layers:
                    stack_linear_layers(self.template)
                    self._has_stacked_layers = True
                result, buffers = self.module.over_members(for_one, tensors, settings, inputs)
            else:
                result, buffers = for_one(tensors, settings[0], map_tensors(lambda tensor: tensor[0], inputs))
                result = map_tensors(lambda tensor: tensor[None], result)
        self.module.state.keep(buffers, tensors)
        return result

    def outputs(
        self, parameters: Tensor, settings: Tensor, observations: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """[P, B, outputs] for the spec's distribution. An `act` that asks for the `mask` [P, B, options] gets it."""

        def act(agent: Any, own: Tensors) -> Tensor:
            return self._as_outputs(self.act(agent, **own), own["observation"].shape[0])[1]

        inputs = {"observation": observations[..., : self._observation_size]}
        if mask is not None:
            inputs["mask"] = mask
        return self.call(act, self._acting_tensors(parameters), settings, inputs)

    def has_method(self, name: str) -> bool:
        return callable(getattr(self.algorithm, name, None))

    @property
    def has_value(self) -> bool:
        return hasattr(self.template, "value")

    @property
    def value_takes_mask(self) -> bool:
        return self.has_value and "mask" in inspect.signature(self.algorithm.value).parameters

    def values(
        self,
        parameters: Tensor,
        settings: Tensor,
        observations: Tensor,
        mask: Tensor | None = None,
        method: str = "value",
    ) -> Tensor:
        """[P, B] from the critics' observations. A `value` that asks for the `mask` [P, B, options] gets it."""

        def value(agent: Any, own: Tensors) -> Tensor:
            observation = own.pop("observation")
            if self.value_takes_mask and not own:
                own["mask"] = allowing_all(self._actions, observation)
            result = getattr(agent, method)(observation, **own)
            if not isinstance(result, Tensor) or result.ndim != 1:
                raise self.mistake(method, f"returned {form_of(result)}. Return a tensor of shape (batch,)")
            return result

        inputs = {"observation": observations} | ({} if mask is None else {"mask": mask})
        return self.call(value, self.tensors(self.parts.split(parameters)), settings, inputs)

    @contextlib.contextmanager
    def forbidding_changes(self, method: str, agent: Any) -> Iterator[None]:
        """Refuse a method that changes anything in the agent but its buffers and modes.

        For a trial within `call`. What a method stored in the agent would be lost, or shared by all members.
        """

        def contents() -> dict[str, Any]:
            plain = {name: value for name, value in vars(agent).items() if not name.startswith("_")}
            within = {
                f"{name}.{key}": value
                for name, one in plain.items()
                for key, value in getattr(one, "__dict__", {}).items()
                if isinstance(value, float | np.ndarray | Tensor)
            }
            held = plain | within | dict(agent.named_buffers()) | dict(agent.named_parameters())
            saved = {"training", "settings._row", *self.module.state.buffers}
            unsaved = {name: one for name, one in held.items() if name not in saved}
            return {name: (one, isinstance(one, Tensor) and version(one)) for name, one in unsaved.items()}

        before = contents()
        yield
        for name, (value, changes) in contents().items():
            if name not in before or before[name][0] is not value or before[name][1] != changes:
                raise self.mistake(method, f"changes self.{name}, which would be lost. {KEEP_IN_A_BUFFER}")

    def masking(
        self, agent: Any, mask_of: Callable[[Tensor], Tensor | None]
    ) -> contextlib.AbstractContextManager[None]:
        """For `loss` within `call`: the agent's `act` and `value` work as they do when Corral calls them.

        They get copies of their arguments, and `act` is masked for observations whose mask is known.
        """

        def on_copies(method: str, *arguments: Any, **keywords: Any) -> Any:
            arguments, keywords = map_tensors(torch.clone, (arguments, keywords))
            return getattr(self.algorithm, method)(agent, *arguments, **keywords)

        def act(observation: Tensor, *rest: Any, **keywords: Any) -> Any:
            given = on_copies("act", observation, *rest, **keywords)
            mask = mask_of(observation)
            return given if mask is None else only_legal(self._actions, given, mask)

        critics = filter(self.has_method, ("value", "cost_value"))
        return overriding(
            agent, {"act": act} | {name: functools.partial(on_copies, name) for name in critics}
        )

    def require_repeatable_acting(self, parameters: Tensor, settings: Tensor, observations: Tensor) -> None:
        """Refuse an `act` that draws random numbers, or answers the same observations differently."""
        state = torch.get_rng_state()
        first, second = (self.outputs(parameters, settings, observations) for _ in range(2))
        if not (torch.equal(state, torch.get_rng_state()) and torch.allclose(first, second, equal_nan=True)):
            raise self.mistake(
                "act", "draws random numbers or keeps a state. Return a distribution: Corral samples from it"
            )

    def blaming(self, method: str, members: int = 1) -> contextlib.AbstractContextManager[None]:
        return blaming(f"{self.algorithm.__name__}.{method}", members)

    def mistake(self, method: str, problem: str) -> ConfigError:
        """An error that names the method of the user's class that has this problem."""
        return ConfigError(f"{self.algorithm.__name__}.{method} {problem}.")

    def _call_first(self) -> str:
        """Make the template's `first_call` of `act` and of any `value`. Returns the name of the distribution."""
        zeros = functools.partial(torch.zeros, device=self._device)
        own = {
            name: one.detach().float().flatten()
            for name, one in self.module.stored_tensors(self.template).items()
        }
        flat = torch.cat([own[name] for name, _, _ in self.parts.tensors()])[None]
        settings = self._first_settings.to(self._device)[None]
        self.put_in(self.tensors(self.parts.split(flat)), settings[0].clone())
        with without_validation(), torch.no_grad(), first_call(self._device):
            with self.blaming("act"):
                name, _ = self._as_outputs(self.act(self.template, zeros(3, self._observation_size)), 3)
            if self.has_value:
                with self.blaming("value"):
                    self.values(flat, settings, zeros(1, 3, self._architecture.critic_inputs))
        return name

    def _call_on_blanks(self, agent: Any) -> None:
        as_in_build, agent.settings = agent.settings, self._settings_in(self._first_settings.clone())
        with without_validation():
            size_lazy_layers(agent, self._spec)
        agent.settings = as_in_build

    def act(self, agent: Any, observation: Tensor, mask: Tensor | None = None) -> Any:
        """Within `call`: the agent's own distribution, which Corral has not yet masked."""
        if not self._act_takes_mask:
            return agent.act(observation)
        return agent.act(observation, mask=allowing_all(self._actions, observation) if mask is None else mask)

    def _build(self) -> nn.Module:
        architecture, actions = self._architecture, self._actions
        agent = self.algorithm()
        agent.settings = SettingValues(self._spec.algorithm_settings, set())
        agent.observation_size = self._observation_size
        agent.critic_observation_size = architecture.critic_inputs
        agent.discrete = not actions.continuous
        agent.action_size = max(actions.categories) if agent.discrete else actions.width
        agent.action_shape = (actions.width,) if actions.shape or not agent.discrete else ()
        agent.action_outputs = actions.options + actions.continuous
        agent.continuous_size = actions.continuous
        agent.bounded = not actions.categories and bool(actions.bounded.all())
        agent._to_distribution = lambda *outputs: SCORED[scored_for(actions)].to_torch(actions, *outputs)
        taken = []

        def declared(name: str) -> Any:
            taken.append(name)
            return declared_part(architecture, self._first_values, name)

        agent._declared = declared
        agent.build()
        for role in ("actor", "critic"):
            if role in self._spec.own_code and role not in taken:
                raise self.mistake(
                    "build", f"makes its own networks. Leave {role} out, or call super().build()"
                )
        if problem := unregistered_layers(agent):
            raise self.mistake("build", problem)
        if not any(parameter.requires_grad for parameter in agent.parameters()):
            raise self.mistake("build", "made nothing to train. Assign torch modules, as in self.actor = ...")
        for name in _RESERVED_NAMES:
            if hasattr(agent, name):
                raise self.mistake("build", f"sets self.{name}, which is a name of Corral's. Choose another")
        return agent

    def _acting_tensors(self, parameters: Tensor) -> Tensors:
        """As `tensors`, but kept from call to call, since a whole fragment is played with the same parameters."""
        if torch.is_grad_enabled() or is_traced():
            return self.tensors(self.parts.split(parameters))
        if self._viewed is None or self._viewed[0] is not parameters:
            self._viewed = parameters, self.tensors(self.parts.split(parameters))
        return self._viewed[1]

    def put_in(self, tensors: Tensors, settings: Tensor) -> None:
        """Put one member's tensors into the template."""
        self.module.put_in(tensors)
        vars(self.template)["settings"] = self._settings_in(settings)

    def _settings_in(self, row: Tensor) -> SettingValues:
        return SettingValues(self._spec.algorithm_settings, self.read_settings, self._columns, row)

    def _as_outputs(self, given: Any, batch: int) -> tuple[str, Tensor]:
        return as_outputs(self._actions, given, batch, functools.partial(self.mistake, "act"))


def allowing_all(actions: Actions, observation: Tensor) -> Tensor:
    """[B, options] the mask of a run that has none, for observations [B, ...]."""
    return torch.ones(observation.shape[0], actions.options, dtype=torch.bool, device=observation.device)


@contextlib.contextmanager
def overriding(agent: Any, methods: Mapping[str, Any]) -> Iterator[None]:
    """For a while, these functions take the place of the agent's methods."""
    vars(agent).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(agent)[name]


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """Turn off the argument checks of `torch.distributions` for a while.

    They branch on values, which `vmap` and CUDA graphs cannot follow.
    """
    before = validates_distributions()
    distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distributions.Distribution.set_default_validate_args(before)
