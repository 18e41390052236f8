"""Names the usual mistakes in a PettingZoo env of the user's own.

None of this slows a sound env: it runs when the env is built, after a failure, or until the first reward.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Iterable

import numpy as np

from ...data.refusal import Hint, Refusal, add_hint
from ..single import returns

_PARALLEL_RESULTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}
_DICTS_OF_TURNS = ("rewards", "_cumulative_rewards", "terminations", "truncations", "infos")


def require_space_methods(env: Any) -> None:
    """Refuse spaces that are missing, or that are attributes as in Gymnasium."""
    for name in ("observation_space", "action_space"):
        space = getattr(env, name)
        fix = f"Write it as a method, `def {name}(self, agent)`, which returns that agent's space."
        if not callable(space):
            raise Refusal(f"The env has several agents, but its {name} is {returns.kind_of(space)}. {fix}")
        is_inherited = getattr(space, "__module__", None) == "pettingzoo.utils.env"
        if is_inherited and not hasattr(env, f"{name}s"):
            raise Refusal(f"The env has no {name} of its own. {fix}")


def require_seed_parameter(env: Any) -> None:
    if "seed" in returns.arguments_not_taken(getattr(env.reset, "__func__", env.reset)):
        raise Refusal(
            "The env's reset() takes no seed. Write it as `def reset(self, seed=None, options=None)`."
        )


def refuse_parallel_result(env: Any, method: str, result: Any) -> None:
    """After a failure to read what a `ParallelEnv`'s method returned: raise a `Refusal` if its form is why."""
    names = _PARALLEL_RESULTS[method]
    fix = f"Return ({', '.join(names)}), each a dict by agent."
    if not isinstance(result, (tuple, list)) or len(result) != len(names):
        raise Refusal(f"The env's {method}() returned {returns.kind_of(result)}. {fix}") from None
    for name, part in zip(names, result):
        if not isinstance(part, Mapping):
            raise Refusal(f"The env's {method}() returned {returns.kind_of(part)} as {name}. {fix}") from None
    if not hasattr(env, "agents"):
        raise Refusal(
            "The env has no `agents`. In reset(), set it to the list of those in the game."
        ) from None


def refuse_active_agent(infos: Mapping[Any, Any]) -> None:
    """Refuse a `ParallelEnv` whose movers have these infos, if all name one of them as the one whose turn it is."""
    named: list[Any] = [
        info.get("active_agent") if isinstance(info, Mapping) else None for info in infos.values()
    ]
    if len(named) > 1 and any(all(np.array_equal(one, agent) for one in named) for agent in infos):
        raise Refusal(
            f"Several agents are given an observation to act on, but their infos name {named[0]} as the "
            "'active_agent', as in a turn-based game. If only that agent's action is played, give only it an "
            "observation, or train on the AECEnv itself. If all are played, rename that key."
        )


def suspect_lingering(error: Exception, lingering: list[Any]) -> None:
    """For the failure of a `ParallelEnv`'s step, before which the `lingering` were done but still in `agents`."""
    if lingering:
        text = (
            f"{lingering[0]} is done, so it was given no action, and that step failed with {error!r}. "
            "Take an agent out of `agents` in the step that terminates or truncates it."
        )
        add_hint(error, Hint(text, refuses_if_repeated=True))


def refuse_bookkeeping(env: Any, error: Exception) -> None:
    """After an `AECEnv` has failed: raise a `Refusal` if an attribute that PettingZoo asks for is why."""
    fix = f"In reset(), set agents, agent_selection, and these dicts by agent: {', '.join(_DICTS_OF_TURNS)}."
    for name in ("agents", "agent_selection", *_DICTS_OF_TURNS):
        if isinstance(error, AttributeError) and repr(name) in str(error) and not hasattr(env, name):
            raise Refusal(f"The env has no `{name}`. {fix}") from None
    selected = getattr(env, "agent_selection", None)
    for name in _DICTS_OF_TURNS:
        by_agent = getattr(env, name, {selected: None})
        if not isinstance(by_agent, Mapping):
            if type(by_agent).__name__ in str(error):
                raise Refusal(f"The env's `{name}` is {returns.kind_of(by_agent)}. {fix}") from None
        elif isinstance(error, KeyError) and error.args == (selected,) and selected not in by_agent:
            raise Refusal(f"agent_selection is {selected!r}, which the env's `{name}` lacks. {fix}") from None


class LostRewards:
    """Watches an `AECEnv` for `rewards` that never get into `_cumulative_rewards`, from which agents are paid."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.is_watching = True
        """False once any reward has got through."""
        self.complaint: str | None = None
        """Set while this game has had rewards, and no game's have got through. They may still, up to its end."""

    def note_move(self) -> None:
        """Call it straight after a move, since the last turn of an agent that is done clears `rewards`."""
        rewards = getattr(self._env, "rewards", None)
        if isinstance(rewards, Mapping) and any(map(np.any, rewards.values())):
            self.complaint = (
                "The env has put rewards into `rewards`, but a whole game has paid nobody, since agents are paid "
                "from `_cumulative_rewards`. End step() with self._accumulate_rewards()."
            )
        accumulated = getattr(self._env, "_cumulative_rewards", None)
        if isinstance(accumulated, Mapping):
            self.note_paid(accumulated.values())

    def note_paid(self, rewards: Iterable[Any]) -> None:
        if any(map(np.any, rewards)):
            self.is_watching = False
        if not self.is_watching:
            self.complaint = None
