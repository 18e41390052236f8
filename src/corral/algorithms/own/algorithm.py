"""`corral.Algorithm`: what a researcher subclasses."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from corral.errors import ConfigError


class Algorithm(torch.nn.Module):
    """An RL algorithm for one agent, in plain torch. Corral runs it for a whole population.

    A subclass says what it `learns_from`, and writes `build`, `act` and `loss`. docs/extending.md is the guide.
    It may also write these, which each return a tensor [batch]:

    - `value(critic_observation)`: Corral estimates advantages with it, and a loaded policy offers it.
    - `rewards(batch)`: the rewards to learn from, in the env's units.
    - `costs(batch)` and `cost_value(critic_observation)`: a second signal, which gets advantages of its own.
    """

    learns_from: ClassVar[str]
    """Either "fragments", for each policy's own fresh steps, or "replay", for a store of old ones."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Its own settings, and other defaults for Corral's. Members may differ in those that are floats."""

    loss_order: ClassVar[tuple[str, ...]] = ("loss",)
    """The methods that make up a gradient step. Each is as `loss`, and meets the networks that the one before moved."""

    settings: Any
    """The settings as attributes. Outside `build` each float is this member's, as a tensor."""
    observation_size: int
    """The number of features."""
    critic_observation_size: int
    """Larger than `observation_size` if the env has privileged observations."""
    action_size: int
    """How many continuous values an action has, or how many options a choice."""
    action_shape: tuple[int, ...]
    """Of one action in a batch. It is () only for a Discrete space."""
    action_outputs: int
    """How many outputs `action_distribution` takes: a logit for each option, and then each continuous value's mean."""
    continuous_size: int
    """How many of an action's values are continuous."""
    discrete: bool
    """Whether all the actions are choices."""
    bounded: bool
    """Whether every continuous value has both bounds, which are then at -1 and 1."""

    def build(self) -> None:
        """Create the networks, as attributes. It is called for each member, with torch's generator seeded."""
        raise NotImplementedError

    def act(self, observation: Tensor) -> torch.distributions.Distribution:
        """The distribution of actions for observations [batch, observation_size].

        That is a Normal, a Categorical, or what `action_distribution` gives.

        Training samples from it. Evaluation and export take its most likely action.
        With action masks, Corral rules out the illegal options. To see them too, add a parameter `mask`.
        """
        raise NotImplementedError

    def loss(self, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """What one gradient step lowers: one number for all networks, or by a network's name one for each."""
        raise NotImplementedError

    def action_distribution(
        self, outputs: Tensor, log_std: Tensor | None
    ) -> torch.distributions.Distribution:
        """The distribution of whole actions, for any action space, from a network's outputs [batch, action_outputs].

        `log_std` has the logarithms of the continuous values' deviations: [continuous_size], or that for each sample.
        """
        return self._to_distribution(outputs, log_std)

    def every(self, steps: int) -> bool:
        """In `loss`: whether this gradient step's number, counted from 0, is a multiple of `steps`."""
        if isinstance(steps, Tensor) or not isinstance(steps, int) or steps < 1:
            raise ConfigError(f"every takes a whole number of at least 1, not {steps!r}.")
        return self._notes.is_due(steps)

    def follow(self, target: torch.nn.Module, network: torch.nn.Module, share: float | Tensor) -> None:
        """In `loss`: after this gradient step, move a target network this share of the way to a network."""
        names = {child: name for name, child in self.named_children()}
        if target not in names or network not in names:
            raise ConfigError("follow takes two networks that build made attributes, as in self.critic.")
        self._notes.follows[names[target], names[network]] = share + torch.zeros_like(self.settings.progress)

    def prioritise(self, priorities: Tensor) -> None:
        """In `loss`: from now on, draw the batch's transitions from replay in proportion to these numbers [batch].

        `batch.weight` then has their importance weights.
        """
        self._notes.prioritise(priorities)

    def log(self, **values: Tensor) -> None:
        """In `loss`: add the means of these tensors to the metrics."""
        for name, value in values.items():
            if not isinstance(value, Tensor):
                raise ConfigError(
                    f"log takes tensors, but {name} is a {type(value).__name__}. Leave out .item()."
                )
            self._notes.log(name, value.detach().float())

    def _log_usual(self, **values: Tensor) -> None:
        """As `log`, for a built-in class. What a subclass has logged under the same name stays."""
        self.log(**{name: value for name, value in values.items() if name not in self._notes.logged})

    _per_sample: ClassVar[tuple[str, ...]] = ()
    """A built-in class's methods that return [batch]. The trial holds a subclass to that."""
    _broadcasts: ClassVar[bool] = False
    """Whether a built-in class's losses also take all members at once, along a first axis of every tensor."""
    _notes: Any
    _to_distribution: Callable[..., Any]
    _declared: Callable[[str], Any]
    """In the `build` of PPO and SAC: a network or a parameter, by name, as the run's settings describe it."""
