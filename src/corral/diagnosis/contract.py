"""What is wrong with an env, judged from its description and from measurements of it. Pure."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from corral.data.games import Game
from corral.data.masks import without_mask
from corral.data.spaces import Leaf, leaves
from corral.host.audit import bounded
from corral.policy.readings import choose_readings

Description = Mapping[str, Any]

_HUGE = 1e6
_SPIKE_RATIO = 1e4
_CHATTY_BYTES_PER_STEP = 20
_SLOW_CLOSE_S = 2.0
_GENERATORS = {"random": "`random`", "numpy": "`np.random`", "torch": "torch", "cuda": "torch on a GPU"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurements:
    """What the env did under random actions."""

    env_class: str
    notices: Sequence[str]
    """The warnings that training would give."""
    repeats: bool
    """Whether one seed gave the same steps twice."""
    generators: Sequence[str]
    """The process-wide generators that it drew from."""
    printed_bytes_per_step: float
    rewards: Sequence[float]
    """One for each step."""
    episodes: int
    lowest: Mapping[str, np.ndarray]
    """By the name of a leaf's array, [1, *shape]: the least that each of its numbers was."""
    highest: Mapping[str, np.ndarray]


def judge(description: Description, measured: Measurements) -> list[str]:
    """Each fault as a sentence, and what to do about it."""
    return [
        *measured.notices,
        *(_groups if description.get("game") else _spaces)(description, measured),
        *_rewards(measured.rewards),
        *_seeding(measured),
        *_endings(description, measured),
        *_output(measured),
    ]


def judge_close(seconds: float, left_behind: Sequence[str]) -> Iterator[str]:
    """`left_behind` names the env's processes that were still running afterwards."""
    if seconds > _SLOW_CLOSE_S:
        yield (
            f"close() took {seconds:.1f} s. Every run and evaluation waits for it, and ends it after "
            "step_timeout_s. Raise that setting if it may need longer, as for a long video."
        )
    if left_behind:
        yield (
            f"The env started a process that outlives its close(): {', '.join(left_behind)}. Corral kills such "
            "processes with no chance to clean up. End it in close()."
        )


def _groups(description: Description, measured: Measurements) -> Iterator[str]:
    """The faults in the spaces of each group of a game's agents."""
    for group in Game(description["game"]).groups:
        faults = _spaces(group._asdict(), measured, first_leaf=group.observations.start)
        yield from (f"For {group.name}: {fault}" for fault in faults)


def _spaces(description: Description, measured: Measurements, first_leaf: int = 0) -> Iterator[str]:
    """`first_leaf` is where this observation's leaves start among those that were measured."""
    description = {**description, "observation_space": without_mask(description["observation_space"])}
    yield from _observation_ranges(description, measured, first_leaf)
    yield from _readings(description)
    yield from _action_ranges(description)


def _observation_ranges(description: Description, measured: Measurements, first_leaf: int) -> Iterator[str]:
    for position, leaf in enumerate(leaves(description["observation_space"]), first_leaf):
        name = f"obs.{position}"
        if leaf.space["kind"] != "Box" or 0 in leaf.shape or name not in measured.lowest:
            continue
        label = leaf.label("observation")
        lowest = measured.lowest[name][0]
        highest = measured.highest[name][0]
        if beyond := _beyond_bounds(leaf, lowest, highest):
            yield (
                f"{label} goes beyond the bounds of its Box: {beyond}. A vector is learned from all the same, "
                "but a picture is scaled by its bounds. Declare bounds that hold every value."
            )
        largest = max(abs(float(lowest.min())), abs(float(highest.max())))
        if largest > _HUGE:
            yield (
                f"{label} reaches {largest:.3g}, an extreme scale. float32 keeps 7 digits, so small changes in "
                "such a number are lost unless it is float64 and normalised. Subtract its offset in the env."
            )


def _beyond_bounds(leaf: Leaf, lowest: np.ndarray, highest: np.ndarray) -> str:
    for seen, end, is_beyond in ((lowest, "low", np.less), (highest, "high", np.greater)):
        bound = np.broadcast_to(leaf.space[end], leaf.shape).ravel()
        values = np.ravel(seen)
        places = np.flatnonzero(is_beyond(values, bound) & ~np.isclose(values, bound, atol=1e-6))
        if len(places):
            return f"it gave {values[places[0]]:g} where {end} is {bound[places[0]]:g}"
    return ""


def _readings(description: Description) -> Iterator[str]:
    space = description["observation_space"]
    for leaf in leaves(space):
        if leaf.dtype == "O":
            yield (
                f"{leaf.label('observation')} is a {leaf.space['kind']} space, which make_vec carries but no "
                "network reads. To train, drop or encode it with a wrapper."
            )
    readings = choose_readings(space)
    yield from (reading.ambiguity for reading in readings if reading.ambiguity)
    if privileged := [reading.name for reading in readings if reading.privileged]:
        yield (
            f"A `critic` group is privileged, so the policy does not see {', '.join(privileged)}, and only "
            "critics do. If the policy needs it, rename the group, or train with --read-as critic=vector."
        )


def _action_ranges(description: Description) -> Iterator[str]:
    for leaf in leaves(description["action_space"]):
        if leaf.space["kind"] != "Box":
            continue
        has_floor = bounded(leaf.space["low"])
        has_ceiling = bounded(leaf.space["high"])
        if not (has_floor & has_ceiling).all():
            lack = "is bounded on one side only" if (has_floor != has_ceiling).any() else "is unbounded"
            yield (
                f"{leaf.label('action')} {lack}. So its scale is unknown: a new policy explores in steps of about 1, "
                "and SAC refuses it. Declare both bounds."
            )


def _rewards(rewards: Sequence[float]) -> Iterator[str]:
    sizes = np.abs([reward for reward in rewards if reward])
    if not len(sizes):
        return
    usual = float(np.median(sizes))
    extreme = max(rewards, key=abs)
    if abs(extreme) > _SPIKE_RATIO * max(usual, 1):
        yield (
            f"One reward was {extreme:.3g}, where the usual size is {usual:.3g}. Such a spike drowns the other "
            "rewards. Clip it in the env."
        )
    elif abs(extreme) >= _HUGE:
        yield f"Rewards reach {extreme:.3g}, an extreme scale. Scale them down in the env."


def _seeding(measured: Measurements) -> Iterator[str]:
    if not measured.repeats:
        yield (
            "The same seed and actions did not repeat an episode, so no run on this env can be repeated or resumed "
            "exactly. Call super().reset(seed=seed), draw from self.np_random, and keep nothing across resets."
        )
    if measured.generators:
        names = " and ".join(_GENERATORS[name] for name in measured.generators)
        yield (
            f"The env draws from the process-wide generator of {names}. Corral seeds that in each worker, but "
            "results then depend on the number of workers, and no episode can be played again alone. "
            "Draw from self.np_random."
        )


def _endings(description: Description, measured: Measurements) -> Iterator[str]:
    has_limit = description["time_limit"] or measured.env_class == "AtariEnv"  # Its emulator has its own.
    if not (measured.episodes or has_limit):
        yield (
            f"No episode ended in {len(measured.rewards):,} random steps, and Corral sees no time limit. An env "
            "whose episodes never end gets no score. Set max_episode_steps."
        )


def _output(measured: Measurements) -> Iterator[str]:
    if measured.printed_bytes_per_step > _CHATTY_BYTES_PER_STEP:
        yield (
            f"The env prints about {measured.printed_bytes_per_step:,.0f} bytes of output per step. That slows "
            "it, and pushes what matters out of its worker's log. Print less."
        )
