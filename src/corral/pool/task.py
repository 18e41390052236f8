"""`Task`: what an env is, as planning and training read it. It is made once, from a host's plain description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from corral.data.games import Game, Group


@dataclass(frozen=True, kw_only=True)
class TaskDefaults:
    """The agent configuration that a batched simulator's task ships, in Corral's names."""

    origin: str = "agent"
    """The trainer for which it was written."""
    cause: str | None = None
    """What a run says of these settings, if they are not from a configuration that the task ships."""
    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Settings of algorithms, by their `task_section`."""
    actor_groups: Sequence[str] = ()
    critic_groups: Sequence[str] = ()
    """The keys of the observation that each reads."""
    action_clip: float | None = None
    minibatch_rows: int | None = None
    """How many rows' steps a minibatch is meant to hold. A member that has too few rows makes fewer minibatches."""
    mirrors: Sequence[Mapping[str, Any]] | str | None = None
    """The tables of its own symmetry, or why there can be none."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of the run, such as `memory`."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The trainer's key from which a setting comes."""
    not_taken: Mapping[str, Any] = field(default_factory=dict)
    """The trainer's keys that have no counterpart in Corral."""
    lacking_algorithm: str | None = None
    """The one that it names, if Corral has nothing like it."""

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> Self:
        rest = dict(described)
        rest.pop("random_ages", None)  # The host sees to that.

        def take(*names: str) -> dict[str, Any]:
            return {name: rest.pop(name) for name in names if name in rest}

        plain = take(
            "origin", "cause", "actor_groups", "critic_groups", "action_clip", "minibatch_rows", "mirrors"
        )
        translation = take("sources", "not_taken", "lacking_algorithm")
        return cls(**plain, **translation, sections=take("ppo"), settings=rest)


@dataclass(frozen=True, kw_only=True)
class BatchFacts:
    """What only a batched simulator has."""

    rows: int
    """How many envs the first worker's simulator holds."""
    autoreset: str
    """One of Gymnasium's modes, by its value."""
    has_ages: bool
    """Whether its first episodes start at random ages."""
    differs_by_position: bool
    defaults: TaskDefaults
    reward_terms: Mapping[str, float] | None
    """The weights of its reward manager, if Corral is the one to shape those."""
    summed_errors: Mapping[str, Sequence[str]]
    """The keys of its logs that an early fall keeps low, each with those that may replace it."""


@dataclass(frozen=True, kw_only=True)
class Task:
    groups: tuple[Group, ...]
    """The agents that share a policy, with their spaces. A lone agent is one group."""
    game: Game | None
    batch: BatchFacts | None
    device: str | None
    """Where the simulator keeps its tensors. None if it gives none."""
    time_limit: int | None
    step_s: float | None
    """The simulated time that a step takes, if a single env says."""
    has_curriculum: bool
    provenance: Mapping[str, Any]

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> Self:
        game = Game(description["game"]) if description.get("game") else None
        spaces = {name: description[name] for name in ("observation_space", "action_space")}
        return cls(
            groups=tuple((game or Game([{"name": "", "agents": ("",), **spaces}])).groups),
            game=game,
            batch=_batch_facts(description) if description["batched"] else None,
            device=description.get("device"),
            time_limit=description["time_limit"],
            step_s=description.get("step_s"),
            has_curriculum=description.get("has_curriculum", False),
            provenance=description["provenance"],
        )


def _batch_facts(description: Mapping[str, Any]) -> BatchFacts:
    plain = ("rows", "autoreset", "has_ages", "differs_by_position")
    defaults = TaskDefaults.of(description["task_defaults"])
    return BatchFacts(
        **{name: description[name] for name in plain},
        defaults=defaults,
        reward_terms=description.get("reward_terms"),
        summed_errors=description.get("summed_errors", {}),
    )
