"""Keeps each member's best earlier policies, in case training later makes it worse."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from corral.data.shared import Arrays
from corral.learning.population import Lineage, Population
from corral.policy.trained import policy_state

MOST_CANDIDATES = 3
"""For each member. The best of all may be from an easier stage of a curriculum, so later ones are kept too."""
_CLEAR_ERRORS = 3.0
_CLEAR_SHARE = 0.05
_LEAP = 5.0
"""Weights have leapt if, since they were last judged, they have moved this many times as far as ever before."""


class Merit(NamedTuple):
    """A mean of what members are ranked by, signed so that higher is better, and its standard error."""

    mean: float
    error: float

    def is_clearly_above(self, other: "Merit", lowest: float = -math.inf) -> bool:
        """Whether it leads by more than luck, and by enough to matter. `lowest` is the worst mean of the run."""
        luck = _CLEAR_ERRORS * math.hypot(self.error, other.error)
        trifle = _CLEAR_SHARE * min(abs(self.mean), self.mean - lowest)
        return self.mean - other.mean > max(luck, trifle)


class Recent(NamedTuple):
    """How a member does in its recent training episodes."""

    merit: Merit
    """It is -inf for one that its failed episodes rule out."""
    latest: float
    """The mean of just one episode for each env. A fall shows in it long before it does in the merit."""
    latest_share: float
    """Of the recent episodes."""

    def is_clearly_below(self, earlier: Merit, lowest: float = -math.inf) -> bool:
        # Were it as good as before, its episodes would vary as they did then.
        latest = Merit(self.latest, earlier.error / math.sqrt(self.latest_share))
        return earlier.is_clearly_above(self.merit, lowest) or earlier.is_clearly_above(latest, lowest)


def recent_of(population: Population) -> list[Recent]:
    """Each member's."""
    config, scores, means = population.config, population.scores, population.merits()
    if config.self_play:
        errors, latest = population.of_round()[1], means
    else:
        errors = scores.error(config.rank_by)
        latest = config.rank_sign * scores.mean_of_latest(config.rank_by, config.envs_per_member)
    failures, played = scores.failures()
    is_ruled_out = np.isnan(means) & (failures > 0) & ~population.learner.diverged()
    merits = map(Merit, np.where(is_ruled_out, -np.inf, means).tolist(), np.nan_to_num(errors).tolist())
    shares = config.envs_per_member / np.maximum(played, config.envs_per_member)
    return list(map(Recent, merits, latest.tolist(), shares.tolist()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate:
    """One member's policy at some step."""

    step: int
    episodes: int
    """How many the member had finished by then."""
    merit: Merit | None
    """What the episodes after that step earned. None until there have been enough."""
    stride: float
    """How far its weights lie from those of the candidate before it."""
    state: Arrays


class Candidates:
    """For each member, the policies that no later one has matched, and the one whose merit is not known yet.

    A policy is judged by the episodes that come after it. Those before were played by the policy that the last
    update replaced, and it may be just that update which wrecked it.
    """

    def __init__(self, population: Population) -> None:
        self._population = population
        members = population.config.population
        self._by_member: list[list[Candidate]] = [[] for _ in range(members)]
        """Oldest first, which is best first."""
        self.lowest = [math.inf] * members
        """Each member's worst merit so far."""
        self._longest_strides = [0.0] * members
        """Of each member's candidates that have been judged."""

    def note(self) -> None:
        """Judge the policies that have had their episodes, and keep the present ones to be judged next."""
        population = self._population
        episodes = population.scores.state["episodes"].tolist()
        due = [member for member, count in enumerate(episodes) if self._is_due(member, count)]
        if not due:
            return
        recent, state = recent_of(population), policy_state(population.learner.read_state())
        for member in due:
            own, now = self._by_member[member], recent[member]
            merit = now.merit
            waiting = own.pop() if own else None
            if waiting and math.isfinite(merit.mean):
                self.lowest[member] = min(self.lowest[member], merit.mean)
                self._longest_strides[member] = max(self._longest_strides[member], waiting.stride)
                if now.is_clearly_below(merit):  # Better policies played most of the recent episodes.
                    merit = merit._replace(mean=now.latest)
                own[:] = _with(own, dataclasses.replace(waiting, merit=merit), self.lowest[member])
            is_copy = was_copied_at(population.lineages[member], population.step)
            own.append(
                Candidate(
                    step=population.step,
                    episodes=episodes[member],
                    merit=None,
                    stride=_distance(waiting, state, member) if waiting and not is_copy else 0.0,
                    state={name: array[member].copy() for name, array in state.items()},
                )
            )

    def rivals(self, before: int) -> dict[int, list[Candidate]]:
        """By member, the policies from before a step that did clearly better in training than it does now.

        No episode has followed the last update. If the weights have leapt, all earlier policies are rivals.
        """
        recent, rivals = recent_of(self._population), {}
        for member in np.flatnonzero(~self._population.learner.diverged()).tolist():
            now, lowest, has_leapt = recent[member], self.lowest[member], self._has_leapt(member)
            rivals[member] = [
                one
                for one in self._by_member[member]
                if one.merit and one.step < before and (has_leapt or now.is_clearly_below(one.merit, lowest))
            ]
        return {member: own for member, own in rivals.items() if own}

    def stored(self) -> tuple[dict[str, Any], Arrays]:
        """All of them as a record and as arrays [candidates, ...], for a snapshot."""
        everyone = [(member, one) for member, own in enumerate(self._by_member) for one in own]
        entries = [
            {
                "member": member,
                "step": one.step,
                "episodes": one.episodes,
                "merit": one.merit,
                "stride": one.stride,
            }
            for member, one in everyone
        ]
        names = everyone[0][1].state if everyone else ()
        arrays = {name: np.stack([one.state[name] for _, one in everyone]) for name in names}
        return {"lowest": self.lowest, "longest_strides": self._longest_strides, "entries": entries}, arrays

    def restore(self, record: Mapping[str, Any], arrays: Arrays) -> None:
        self.lowest = [math.inf if value is None else value for value in record["lowest"]]
        self._longest_strides = list(record["longest_strides"])
        for index, entry in enumerate(record["entries"]):
            candidate = Candidate(
                step=entry["step"],
                episodes=entry["episodes"],
                merit=entry["merit"] and Merit(*entry["merit"]),
                stride=entry["stride"],
                state={name: array[index].copy() for name, array in arrays.items()},
            )
            self._by_member[entry["member"]].append(candidate)

    def _has_leapt(self, member: int) -> bool:
        if not (longest := self._longest_strides[member]):
            return False
        waiting = self._by_member[member][-1]
        since = _distance(waiting, self._population.learner.state, member)
        return waiting.stride + since > _LEAP * longest

    def _is_due(self, member: int, episodes: int) -> bool:
        population, own = self._population, self._by_member[member]
        if not own:
            return True
        waiting = own[-1]
        if was_copied_at(population.lineages[member], population.step):
            return waiting.step < population.step  # It has no score now, so the waiting one is dropped.
        fragments = (population.step - waiting.step) // population.steps_per_fragment
        has_acted = fragments > population.learner.overlaps
        return has_acted and episodes - waiting.episodes >= population.config.envs_per_member


def was_copied_at(lineage: Lineage, step: int) -> bool:
    """Whether PBT gave the member another's weights at this step."""
    for index in range(len(lineage) - 1, 0, -1):
        entry, before = lineage[index], lineage[index - 1]
        if entry["step"] != step:
            break
        if (entry["group"], entry["member"]) != (before["group"], before["member"]):
            return True
    return False


def _with(candidates: list[Candidate], new: Candidate, lowest: float) -> list[Candidate]:
    """Those that are better than a new one, and then that one. Of too many, the least telling is left out.

    A candidate tells the more, the higher its merit is and the longer the stretch of the run whose best it is.
    """
    kept = [one for one in candidates if _mean(one) > _mean(new)] + [new]
    if len(kept) > MOST_CANDIDATES:
        del kept[
            min(
                range(1, len(kept)),
                key=lambda i: (_mean(kept[i]) - lowest) * (kept[i].step - kept[i - 1].step),
            )
        ]
    return kept


def _distance(candidate: Candidate, state: Arrays, member: int) -> float:
    """Between its parameters and those that the member has in a learner's state. 0 if it has diverged."""
    with np.errstate(all="ignore"):
        moves = [
            state[name][member] - old for name, old in candidate.state.items() if name.endswith("parameters")
        ]
        distance = math.sqrt(sum(float(np.square(move).sum()) for move in moves))
    return distance if math.isfinite(distance) else 0.0


def _mean(candidate: Candidate) -> float:
    assert candidate.merit is not None
    return candidate.merit.mean
