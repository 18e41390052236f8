"""Keeps each member's best earlier policies, in case training later makes it worse."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from corral.host.data.shared import Arrays
from corral.learning.population import Lineage, Population
from corral.policy.trained import policy_state

MOST_CANDIDATES = 3
"""For each member. The best of all may be from an easier stage of a curriculum, so later ones are kept too."""
_CLEAR_ERRORS = 3.0
_CLEAR_SHARE = 0.05


class Merit(NamedTuple):
    """A mean of what members are ranked by, signed so that higher is better, and its standard error."""

    mean: float
    error: float

    def is_clearly_above(self, other: "Merit", lowest: float = -math.inf) -> bool:
        """Whether it leads by more than luck, and by enough to matter. `lowest` is the worst mean of the run."""
        luck = _CLEAR_ERRORS * math.hypot(self.error, other.error)
        trifle = _CLEAR_SHARE * min(abs(self.mean), self.mean - lowest)
        return self.mean - other.mean > max(luck, trifle)


def merits_of(population: Population) -> list[Merit]:
    """Each member's, over its recent training episodes. It is -inf for one that its failed episodes rule out."""
    scores, merits = population.scores, population.merits()
    errors = (
        population.of_round()[1] if population.config.self_play else scores.error(population.config.rank_by)
    )
    is_ruled_out = np.isnan(merits) & (scores.failures()[0] > 0) & ~population.learner.diverged()
    return list(map(Merit, np.where(is_ruled_out, -np.inf, merits).tolist(), np.nan_to_num(errors).tolist()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate:
    """One member's policy at some step."""

    step: int
    episodes: int
    """How many the member had finished by then."""
    merit: Merit | None
    """What the episodes after that step earned. None until there have been enough."""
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

    def note(self) -> None:
        """Judge the policies that have had their episodes, and keep the present ones to be judged next."""
        population = self._population
        episodes = population.scores.state["episodes"].tolist()
        due = [member for member, count in enumerate(episodes) if self._is_due(member, count)]
        if not due:
            return
        merits, state = merits_of(population), policy_state(population.learner.read_state())
        for member in due:
            own, merit = self._by_member[member], merits[member]
            waiting = own.pop() if own else None
            if waiting and math.isfinite(merit.mean):
                self.lowest[member] = min(self.lowest[member], merit.mean)
                own[:] = _with(own, dataclasses.replace(waiting, merit=merit), self.lowest[member])
            arrays = {name: array[member].copy() for name, array in state.items()}
            own.append(Candidate(step=population.step, episodes=episodes[member], merit=None, state=arrays))

    def rivals(self) -> dict[int, list[Candidate]]:
        """By member, the earlier policies that did clearly better in training than it does now."""
        rivals = {
            member: [one for one in own if one.merit and one.merit.is_clearly_above(now, self.lowest[member])]
            for member, (own, now) in enumerate(
                zip(self._by_member, merits_of(self._population), strict=True)
            )
        }
        return {member: own for member, own in rivals.items() if own}

    def stored(self) -> tuple[dict[str, Any], Arrays]:
        """All of them as a record and as arrays [candidates, ...], for a snapshot."""
        everyone = [(member, one) for member, own in enumerate(self._by_member) for one in own]
        entries = [
            {"member": member, "step": one.step, "episodes": one.episodes, "merit": one.merit}
            for member, one in everyone
        ]
        names = everyone[0][1].state if everyone else ()
        arrays = {name: np.stack([one.state[name] for _, one in everyone]) for name in names}
        return {"lowest": self.lowest, "entries": entries}, arrays

    def restore(self, record: Mapping[str, Any], arrays: Arrays) -> None:
        self.lowest = [math.inf if value is None else value for value in record["lowest"]]
        for index, entry in enumerate(record["entries"]):
            candidate = Candidate(
                step=entry["step"],
                episodes=entry["episodes"],
                merit=entry["merit"] and Merit(*entry["merit"]),
                state={name: array[index].copy() for name, array in arrays.items()},
            )
            self._by_member[entry["member"]].append(candidate)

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


def _mean(candidate: Candidate) -> float:
    assert candidate.merit is not None
    return candidate.merit.mean
