"""Which policy a snapshot hands over for each member: its newest, or an earlier one that proved clearly better."""

import dataclasses

import numpy as np

from corral.runs.snapshots import Snapshot

CANDIDATE = "candidate"
"""Starts the names of the groups that hold earlier policies, as in `candidate.0.weights`."""
POLICY_GROUPS = ("weights", "learner")


def with_chosen_policies(snapshot: Snapshot) -> Snapshot:
    """The snapshot with each member's chosen policy in the place of its newest. It cannot be resumed."""
    chosen = snapshot.details.get("chosen", {})
    if not chosen:
        return snapshot
    groups = {group: dict(arrays) for group, arrays in snapshot.groups.items()}
    diverged = list(snapshot.details["diverged"])
    for key, choice in chosen.items():
        member = int(key)
        diverged[member] = False
        for group in POLICY_GROUPS:
            for name, earlier in groups[f"{CANDIDATE}.{choice['candidate']}.{group}"].items():
                groups[group][name] = np.array(groups[group][name])
                groups[group][name][member] = earlier[member]
    details = {**snapshot.details, "diverged": diverged, "in_effect": chosen}
    best_member = details.get("chosen_member", snapshot.best_member)
    return dataclasses.replace(snapshot, groups=groups, details=details, best_member=best_member)


def step_of(snapshot: Snapshot, member: int) -> int:
    """How far the policy that an opened snapshot has for this member had been trained."""
    return _choice(snapshot, member).get("step", snapshot.step)


def reason(snapshot: Snapshot, member: int) -> str:
    """Why that policy is not the member's newest, in a sentence. Empty if it is."""
    return _choice(snapshot, member).get("reason", "")


def _choice(snapshot: Snapshot, member: int) -> dict:
    return snapshot.details.get("in_effect", {}).get(str(member), {})
