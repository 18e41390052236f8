"""The shape of a policy, as plain data."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from corral.config.networks import ENCODERS
from corral.data import games
from corral.data.masks import without_mask
from corral.data.spaces import CRITIC, Description, Leaf, bounded, categories, leaves
from corral.errors import ConfigError, warn
from corral.policy.actions import Actions
from corral.policy.factories import find
from corral.policy.features import Features
from corral.policy.readings import Reading, public_space

OWN_CODE = ("encoder", "actor", "critic", "algorithm")
"""The fields that may hold the user's code. A snapshot has its import name, or "" if it has none."""
_NOT_CODE = (None, *ENCODERS)
_CHOICES = ("n", "nvec", "start")

Fingerprint = Sequence[float]
"""A few random projections of an array. Unlike a checksum, they survive another machine's rounding."""
_FINGERPRINT_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """All that is needed to build a policy's networks again. A snapshot stores it beside the weights."""

    observation_space: Description
    """The env's own."""
    readings: Sequence[Reading]
    """One for each leaf of the observation."""
    action_space: Description
    masked: bool = False
    """Whether it was trained with an action mask, which then follows the observation's leaves as one more."""
    action_bound: float | None = None
    action_clip: float | None = None
    """How far from 0 the task let continuous actions go in training. It scales nothing."""
    scales_open_actions: bool = True
    """Whether an action with one bound is centred inside that bound, and scaled to its size."""
    ignores_constants: bool = False
    """Whether the normaliser gives 0 for a feature that has not varied in training, whatever its value."""
    distribution: str = ""
    noise_steps: int = 1
    """While it trains: the most steps for which a part of its exploration noise stays the same."""
    activation: str = ""
    hidden: Sequence[int] = ()
    critic_hidden: Sequence[int] = ()
    normalises_layers: bool = False
    critics: int = 1
    critic_outputs: int = 1
    """More than one are the logits of a distribution of returns."""
    critics_read_action: bool = False
    scalars: Sequence[str] = ()
    """The names of single parameters beside the networks, such as a temperature."""
    is_student: bool = False
    """Whether `--algo imitate` trained it. A run that starts from it then takes care not to undo that."""
    actor: Any = None
    critic: Any = None
    """The user's factories, which take the place of the MLPs."""
    algorithm: Any = None
    """The subclass of `corral.Algorithm` whose `act` acts. None where the declared actor does."""
    algorithm_settings: Mapping[str, Any] = field(default_factory=dict)
    member_settings: Sequence[str] = ()
    """Those of its settings in which members may differ, in the order of their table."""
    layers: Sequence[Any] = ()
    """For a subclass of PPO or SAC: each part's tensors with their shapes, so that `init` can do without the class."""
    encoder: str | Callable = "flat"
    """flat, cnn, grid, residual, or the user's factory."""
    channels: Sequence[int] = ()
    kernel_sizes: Sequence[int] = ()
    strides: Sequence[int] = ()
    """Empty for the encoder's own. The last of each holds for all further layers."""
    critic_has_cnn: bool = False
    """Whether the critic reads pictures through a CNN of its own, and not through the actor's."""
    narrow_pictures: bool = False
    """Whether the CNN ends in few features, beside which a critic still notices an action."""
    memory: str = "none"
    memory_size: int = 0
    memory_layers: int = 1
    normaliser_margin: float = 0.0
    """If not 0, it is added to each feature's deviation, and normalised features are not clipped."""
    constants: Mapping[str, Fingerprint] = field(default_factory=dict)
    """Of the arrays in the user's networks that are not saved but built again, by names such as `encoder.table`."""
    saves_counters: bool = False
    """Whether integer buffers that count are among the parameters. If not, a module that has any stays in eval mode."""
    zeroes_padded_tokens: bool = True
    """Whether torch's TransformerEncoder acts by its fast path, which gives zeros for padding, as learning does not."""
    group: str = ""
    agents: Sequence[str] = ()
    """In a game: the name of the first group, which all the above is about, and the agents that share its policy."""
    other_groups: Sequence["PolicySpec"] = ()

    @property
    def groups(self) -> list["PolicySpec"]:
        """Each group's own spec."""
        return [replace(self, other_groups=()), *self.other_groups]

    def group_of(self, agent: str | None) -> int:
        """The number of an agent's group, or of the group of that name. None stands for an only one."""
        if agent is None and not self.other_groups:
            return 0
        if not self.agents:
            raise ConfigError("agent is for a run on an env with several agents. Leave it out.")
        groups = self.groups
        numbers = {one.group: number for number, one in enumerate(groups)}
        numbers |= {name: number for number, one in enumerate(groups) for name in one.agents}
        if agent not in numbers:
            problem = f"has {len(groups)} policies" if agent is None else f"has no agent {agent!r}"
            raise ConfigError(f"This run {problem}. Set agent to one of: {', '.join(numbers)}.")
        return numbers[agent]

    @property
    def wraps_observation(self) -> bool:
        """Whether an agent's own observation may have been put into a Dict, to lie beside the game's state."""
        return bool(self.agents) and list(self.observation_space.get("keys", ())) == [games.OWN, CRITIC]

    def features(self, with_privileged: bool = False) -> Features:
        return Features(self.observation_space, self.readings, with_privileged)

    def readings_for(self, space: Description) -> dict[str, Reading]:
        """By name, its readings of those leaves that `space` has too, in the same shape."""
        shapes = {leaf.path: tuple(leaf.shape) for leaf in leaves(space)}
        own = zip(leaves(self.observation_space), self.readings, strict=True)
        return {reading.name: reading for leaf, reading in own if shapes.get(leaf.path) == tuple(leaf.shape)}

    def actions(self) -> Actions:
        return Actions(
            bounded(self.action_space, self.action_bound), self.scales_open_actions, self.action_clip
        )

    @property
    def mask_position(self) -> int:
        return len(self.readings)

    def mask_in(self, observations: Sequence[Any]) -> Any:
        """The mask among an observation's leaves, or None."""
        return observations[-1] if len(observations) > len(self.readings) else None

    @property
    def public_space(self) -> Description:
        """What the policy itself observes."""
        public = public_space(self.observation_space, self.readings)
        return public["parts"][0] if self.wraps_observation else public

    @property
    def has_trunk(self) -> bool:
        """Whether anything comes before the actor."""
        return self.encoder != "flat" or self.memory != "none"

    @property
    def declares_networks(self) -> bool:
        """Whether it describes an actor and critics, as for PPO, A3C, SAC and their subclasses."""
        return bool(self.activation)

    @property
    def own_code(self) -> list[str]:
        """The roles in which it has the user's code."""
        return [role for role in OWN_CODE if getattr(self, role) not in _NOT_CODE]

    def with_code(self, **code: Any) -> Self:
        """With the user's code, by role, in the place of its stored names. What the policy does not use is ignored."""
        given = {role: source for role, source in code.items() if source not in _NOT_CODE}
        used = {role: source for role, source in given.items() if getattr(self, role) not in _NOT_CODE}
        return replace(self, **used, other_groups=tuple(one.with_code(**code) for one in self.other_groups))

    def require_code_for_acting(self) -> None:
        """Refuse a policy whose encoder, actor or algorithm cannot be imported."""
        for role in self.own_code:
            if role != "critic":
                find(getattr(self, role), role)

    def require_constants(self, built: Mapping[str, Fingerprint]) -> None:
        if name := changed_constant(self.constants, built):
            raise ConfigError(
                f"This is not the network that was trained: {name} now holds other values. Use the code as it was "
                "in training. If it draws them when its file is run, seed that draw as it was seeded then."
            )

    def meaning(self) -> dict[str, Any]:
        """What the weights take their inputs and outputs for, beyond their shapes."""
        pictures = [raw.picture for raw in self.features().raw if raw.picture]
        actions = self.actions()
        return {
            "readings": [[each.kind, each.channels_last] for each in self.readings if not each.privileged],
            "averaged": [each.shrink_factor > 1 and each.keeps_every_pixel for each in pictures],
            "strides": list(self.strides),
            "normaliser_margin": self.normaliser_margin,
            "actions": [actions.centre.tolist(), actions.radius.tolist()],
        }

    @property
    def memory_width(self) -> int:
        return {"none": 0, "gru": 1, "lstm": 2}[self.memory] * self.memory_size * self.memory_layers

    def positions_in(
        self, description: Mapping[str, Any], goes_on_training: bool = False
    ) -> list[int | None]:
        """For each observation leaf, its position among an env's leaves, or None if it is privileged. Then any mask's.

        An env that is not like the one that was trained on is refused. Privileged groups may differ.
        """
        description = games.of_first_group(description)
        trained = leaves(self.observation_space)
        hidden = {
            leaf.path for leaf, reading in zip(trained, self.readings, strict=True) if reading.privileged
        }
        public = {leaf.path for leaf in trained} - hidden
        space = without_mask(description["observation_space"])
        found = leaves(space, (games.OWN,) if self.wraps_observation and space["kind"] != "Dict" else ())
        shown = [one for one in found if one.path in public or not (one.path in hidden or CRITIC in one.path)]
        # A trainer builds its policy for the env that it finds. Anything else keeps the stored one.
        outcome = (
            "Training goes on with the new ones." if goes_on_training else "The policy goes by the first."
        )
        one_hot = {
            leaf.path for leaf, one in zip(trained, self.readings, strict=True) if one.kind == "one-hot"
        }
        _require_alike(
            "observation", [leaf for leaf in trained if leaf.path in public], shown, outcome, one_hot
        )
        _require_alike("action", leaves(self.action_space), leaves(description["action_space"]), outcome)
        paths = [leaf.path for leaf in found]
        positions = [paths.index(leaf.path) if leaf.path in public else None for leaf in trained]
        return [*positions, len(found)] if self.masked else positions


def changed_constant(known: Mapping[str, Fingerprint], built: Mapping[str, Fingerprint]) -> str | None:
    """The name of a constant that both have, with other values."""
    for name, now in built.items():
        then = known.get(name, now)
        if math.dist(then, now) > _FINGERPRINT_TOLERANCE * math.hypot(*then):
            return name
    return None


def _require_alike(
    root: str, trained: Sequence[Leaf], found: Sequence[Leaf], outcome: str, one_hot: Collection[tuple] = ()
) -> None:
    """Refuse other keys, shapes, dtypes or actions to choose from, and warn of other bounds, with the `outcome`.

    The leaves at the paths in `one_hot` may have no new values, since the networks have no input for one.
    """
    trained_by_path = {leaf.path: leaf for leaf in trained}
    found_by_path = {leaf.path: leaf for leaf in found}
    for path, leaf in (found_by_path | trained_by_path).items():
        then, now = trained_by_path.get(path), found_by_path.get(path)
        if then is None or now is None or _form(then) != _form(now):
            raise ConfigError(
                f"The env's {root}_space is not the one that was trained on: {leaf.label(root)} was "
                f"{_form(then)}, and is now {_form(now)}. Use the same env, env_kwargs and wrappers."
            )
        for bound in ("low", "high", *_CHOICES):
            if bound not in then.space or np.all(then.space[bound] == now.space[bound]):
                continue
            change = (
                f"The {bound} of {leaf.label(root)} was {_briefly(then.space[bound])} in training, and is "
                f"now {_briefly(now.space[bound])}."
            )
            if bound in _CHOICES and (root == "action" or (path in one_hot and _has_new_values(then, now))):
                raise ConfigError(f"{change} Use the same env, env_kwargs and wrappers.")
            warn(f"{change} {outcome}")


def _has_new_values(then: Leaf, now: Leaf) -> bool:
    (old_sizes, old_starts), (sizes, starts) = categories(then), categories(now)
    return bool(np.any((starts < old_starts) | (starts + sizes > old_starts + old_sizes)))


def _form(leaf: Leaf | None) -> str:
    if leaf is None:
        return "missing"
    return f"a {leaf.space['kind']} of shape {tuple(leaf.shape)} and dtype {np.dtype(leaf.dtype).name}"


def _briefly(values: np.ndarray) -> str:
    distinct = np.unique(values)
    return f"{distinct[0]:g}" if len(distinct) == 1 else np.array2string(np.ravel(values), threshold=8)
