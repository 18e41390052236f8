"""Which policy a snapshot hands over for each member: its newest, or an earlier one that proved clearly better."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from corral.data.shared import Arrays
from corral.runs.snapshots import Snapshot

_CHOSEN = "chosen"
_POLICY_GROUPS = ("weights", "learner")


class Earlier(NamedTuple):
    """Says of a member that an earlier policy is handed over."""

    step: int
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    """The outcome of a play-off between the members' newest policies and their earlier ones."""

    earlier: Mapping[int, Earlier]
    best_member: int
    weights: Arrays
    learner: Arrays
    """With `weights`, the arrays of all members' chosen policies."""


def with_choice(snapshot: Snapshot, choice: Choice) -> Snapshot:
    """The snapshot to store: its own state, and the choice beside it."""
    earlier = {str(member): one._asdict() for member, one in choice.earlier.items()}
    record = {"best_member": choice.best_member, "earlier": earlier}
    arrays = {f"{_CHOSEN}.{group}": getattr(choice, group) for group in _POLICY_GROUPS if earlier}
    return dataclasses.replace(
        snapshot, groups={**snapshot.groups, **arrays}, details={**snapshot.details, _CHOSEN: record}
    )


def has_choice(details: Mapping) -> bool:
    """Whether a snapshot with this record holds the outcome of a play-off."""
    return _CHOSEN in details


def with_chosen_policies(snapshot: Snapshot) -> Snapshot:
    """The snapshot with each member's chosen policy in the place of its newest. No run can go on from it."""
    record = snapshot.details.get(_CHOSEN)
    if not (record and record["earlier"]):
        return snapshot
    groups = snapshot.groups
    return dataclasses.replace(
        snapshot,
        best_member=record["best_member"],
        groups={**groups, **{name: groups[name] | groups[f"{_CHOSEN}.{name}"] for name in _POLICY_GROUPS}},
        details={**snapshot.details, "earlier": record["earlier"]},
    )


def step_of(snapshot: Snapshot, member: int) -> int:
    """How far the policy that an opened snapshot has for this member had been trained."""
    return _earlier(snapshot, member).get("step", snapshot.step)


def reason(snapshot: Snapshot, member: int) -> str:
    """Why that policy is not the member's newest, in a sentence. Empty if it is."""
    return _earlier(snapshot, member).get("reason", "")


def _earlier(snapshot: Snapshot, member: int) -> dict:
    return snapshot.details.get("earlier", {}).get(str(member), {})
