"""Finds and reads an env's action mask. Single envs, batches and the agents of games all go through `MaskReader`."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ...data import masks, spaces
from ...data.masks import KEY, BadMask, MaskForm
from ...data.refusal import Refusal
from ...data.spaces import Description
from ...data.tensors import library_of, to_numpy
from . import build

METHOD = "action_masks"
USE = "use"
IF_DECLARED = "if declared"
"""What a run may ask of its hosts, as `learning["masks"]`: to use a mask, or only one that shows before a reset."""

IN_OBSERVATION = f"observation[{KEY!r}]"
IN_INFO = f"info[{KEY!r}]"
FROM_METHOD = f"{METHOD}()"
NO_LEGAL_ACTION = "leaves no legal action, though the episode goes on"
_IF_INVERTED = "If the mask is true where an action is illegal, invert it."
UNUSED = (
    "That shows only once a run has begun, so this one also tries illegal actions, and learns what the env makes of "
    "them. Start it with --action-mask to rule them out, or with --no-action-mask to go without this warning."
)
_TURN_OFF = "To train without masks, turn action_mask off."
_CONVENTIONAL = (IN_OBSERVATION, FROM_METHOD, IN_INFO, f"{METHOD}(agent)")
"""What is found in these places is a mask, or else a mistake."""

Ask = Callable[[Any, Any], Any]
"""Takes an observation and its info, and returns the mask as the env gives it, or None."""


class Member(NamedTuple):
    """A method or an attribute of an env that is named like a mask."""

    name: str
    """As a message shows it."""
    get: Callable[..., Any]
    takes_agent: bool = False

    def ask(self, *_: Any) -> Any:
        return self.get()


def mask_usage(action_mask: bool | None) -> dict[str, Any]:
    """The entry of a pool's `learning` for the setting of that name. With None, the user has not said."""
    return {"masks": {True: USE, None: IF_DECLARED, False: None}[action_mask]}


def preference_in(placement: Mapping[str, Any]) -> str | None:
    return placement["learning"].get("masks")


def members_of(env: Any, is_game: bool = False) -> list[Member]:
    """Those of the env and of all that it wraps, outermost first. Only a game's methods may take an agent."""
    found = []
    for layer in build.layers(env):
        for name in (METHOD, KEY):
            value = _own_member(layer, name)
            if value is None:
                continue
            if not callable(value):
                found.append(Member(f"env.{name}", functools.partial(getattr, layer, name)))
            elif _takes(method := getattr(layer, name)):
                found.append(Member(f"{name}()", method))
            elif is_game and _takes(method, "agent"):
                found.append(Member(f"{name}(agent)", method, takes_agent=True))
    return found


def _own_member(layer: Any, name: str) -> Any:
    """Asking the layer itself would not do: many wrappers hand on every attribute, some with a warning."""
    return vars(layer).get(name, getattr(type(layer), name, None))


def _changes_actions(layer: Any) -> bool:
    """Whether this is a wrapper that hands on other actions than it takes."""
    classes = build.library_classes(layer)
    if classes & {"ActionWrapper", "VectorActionWrapper"}:
        return True
    is_wrapper = classes & {"Wrapper", "VectorWrapper"} and build.library_classes(layer.env)
    return bool(is_wrapper and layer.action_space != layer.env.action_space)


def _takes(method: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # A compiled method need not have a signature.
        pass
    return True


def mask_in(holder: Any) -> Any:
    """The mask in an observation or an info, or None."""
    return holder.get(KEY) if type(holder) is dict or isinstance(holder, Mapping) else None


class MaskReader:
    """Reads the masks of one env, batch or agent, from the first place that has one.

    The places are the observation, `action_masks()`, the info, and then any other `Member`.
    """

    def __init__(
        self,
        own_spaces: tuple[Description, Description],
        members: Callable[[], list[Member]],
        name: Callable[[int], str],
        batch: tuple[int, ...] = (),
        agents: Sequence[Any] = (),
        layers: Sequence[Any] = (),
    ) -> None:
        """`own_spaces` are one agent's observation space and action space.

        Args:
            members: lists them anew, since a reset may add some.
            name: how a message names the env in a row.
            batch: the axes before each mask's own.
            agents: those along the second of these axes. Their masks may also come as a dict.
            layers: the env's, outermost first.
        """
        observation_space, self._action_space = own_spaces
        self.form = MaskForm(self._action_space)
        self.source: str | None = None
        """Where the mask was found, once it has been."""
        self._is_observed = masks.has_mask_key(observation_space)
        self._members = members
        self._name = name
        self.batch = batch
        self._agents = agents
        self._layers = layers
        self._ask: Ask = self._search

    def is_used(self, preference: str | None) -> bool:
        """Whether a run with this preference trains with masks. It is decided before any reset, so no info counts."""
        if preference == USE and not self.form.options:
            raise Refusal(
                f"action_mask is for discrete actions, but this env's are a {spaces.summary(self._action_space)}. "
                "Leave it out."
            )
        if preference == IF_DECLARED and self.form.options:
            has_method = any(member.name == FROM_METHOD for member in self._members())
            return (self._is_observed or has_method) and not self._is_of_other_actions()
        return preference == USE

    def _is_of_other_actions(self) -> bool:
        """Whether the declared mask comes from inside a wrapper that changes actions."""
        if self._is_observed:
            wrappers = filter(_changes_actions, self._layers)
            return any(KEY in getattr(one.observation_space, "keys", tuple)() for one in wrappers)
        outer = itertools.takewhile(lambda layer: _own_member(layer, METHOD) is None, self._layers)
        return any(map(_changes_actions, outer))

    def given(self, observation: Any, info: Any) -> Any:
        """The mask as the env gives it, or None."""
        return self._ask(observation, info)

    def legal(self, observation: Any, info: Any, moment: str, has_ended: bool = False) -> np.ndarray:
        """[options] for one agent. If its episode `has_ended`, it may have no mask, or none that allows anything."""
        given = self._ask(observation, info)
        usual = self.form.read_usual(given)
        if usual is not None:
            return usual
        if given is None and not has_ended:
            raise self.no_mask(moment)
        legal = to_numpy(self.read(given))
        if self.form.has_legal(legal):
            return legal
        if has_ended:
            return np.ones_like(legal)
        raise self.bad_mask(NO_LEGAL_ACTION)

    def read(self, given: Any, checks_values: bool = True) -> Any:
        """[*batch, options] from what the env has given."""
        try:
            if self._agents and isinstance(given, Mapping) and all(one in given for one in self._agents):
                each = [self.form.read(given[one], self.batch[:1], checks_values) for one in self._agents]
                return library_of(each[0]).stack(each, 1)
            return self.form.read(given, self.batch, checks_values)
        except BadMask as problem:
            raise self.bad_mask(str(problem)) from None

    def no_mask(self, moment: str) -> Refusal:
        anywhere = (
            f"as {IN_INFO} from both reset() and step(), as {IN_OBSERVATION}, or from a method {FROM_METHOD}"
        )
        where = f"in {self.source} every time" if self.source else anywhere
        return Refusal(f"{self._name(0)} gave no mask {moment}. Give it {where}. {_TURN_OFF}")

    def bad_mask(self, problem: str, row: int = 0) -> Refusal:
        if problem == NO_LEGAL_ACTION:
            fix = f"Where none is legal, end the episode, or add an action that passes. {_IF_INVERTED}"
        else:
            order = f", in this order: {self.form.order}" if self.form.order else ""
            fix = f"Give each agent {self.form.options:,} booleans, true where an action is legal{order}."
        return Refusal(f"In {self.source}, {self._name(row)} gave a mask that {problem}. {fix} {_TURN_OFF}")

    def _places(self) -> list[tuple[str, Ask]]:
        if self._is_observed:
            return [(IN_OBSERVATION, lambda observation, _: mask_in(observation))]
        places: list[tuple[str, Ask]] = [(IN_INFO, lambda _, info: mask_in(info))]
        places += [(member.name, member.ask) for member in self._members()]
        return sorted(places, key=lambda place: place[0] != FROM_METHOD)

    def _search(self, observation: Any, info: Any) -> Any:
        for source, ask in self._places():
            try:
                given = ask(observation, info) if source in _CONVENTIONAL else self._if_sound(ask)
            except NotImplementedError:  # A base class may leave the method to its subclasses.
                continue
            if given is not None:
                self.source, self._ask = source, ask
                return given
        return None

    def _if_sound(self, ask: Ask) -> Any:
        """No convention covers this member, so the env may keep something else under its name."""
        try:
            given = ask(None, None)
            return given if self.form.has_legal(self.read(given)).all() else None
        except Exception:
            return None


def reader_for(env: Any, name: Callable[[], str]) -> MaskReader:
    """For a single env. `name` says how a message names it."""
    own_spaces = spaces.describe(env.observation_space), spaces.describe(env.action_space)
    members = functools.partial(members_of, env)
    return MaskReader(own_spaces, members, lambda _: name(), layers=build.layers(env))


def mention_unused(reader: MaskReader, info: Any, say: Callable[[str], None]) -> None:
    """After the first reset of an env that declares no mask, `say` if it has one."""
    if not reader.form.options or reader.given(None, info) is None:
        return
    if reader.source != FROM_METHOD:  # That one went unused because it is about an inner env's actions.
        say(f"The env says in {reader.source} which actions are legal. {UNUSED}")


def late_mask(whose: str) -> Refusal:
    """For a game that showed no mask when it was built, and does now."""
    return Refusal(
        f"{whose} has an action mask in {IN_INFO}, but there was none after the first reset(), where Corral looks "
        f"for masks. Give one for every move from the first on. {_TURN_OFF}"
    )


class MaskedEnv:
    """An env whose observations carry its mask. In all else it is the env."""

    def __init__(self, env: Any, reader: MaskReader) -> None:
        self.env = env
        self._reader = reader
        self._anything = np.ones(reader.form.options, bool)
        self.observation_space = masks.with_mask(spaces.describe(env.observation_space), reader.form.options)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        observation, info = self.env.reset(**arguments)
        return masks.carrying(observation, self._reader.legal(observation, info, "at a reset")), info

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Nothing follows a termination, and a finished game may have no moves to list.
        legal = (
            self._anything if terminated else self._reader.legal(observation, info, "in a step", truncated)
        )
        return masks.carrying(observation, legal), reward, terminated, truncated, info


def own_env(env: Any) -> Any:
    return env.env if isinstance(env, MaskedEnv) else env
