"""How the members of a population differ, and how they are ranked and replaced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.literals import from_literal
from corral.config.settings import Settings, checked, setting
from corral.errors import ConfigError

ROUNDS = 20
"""Of PBT in a run, unless `pbt_steps` is given."""


def score_name(rank_by: str) -> str:
    """The name under which a run keeps what it is ranked by."""
    return rank_by if rank_by == "return" else f"info/{rank_by}"


def checked_member(member: Any, members: int) -> int:
    return checked("member", member, values.whole(0, members - 1))


def _info_key(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("return, or the name of a number in the env's info")
    return value.strip().removeprefix("info/")


def _member_tables(value: Any) -> tuple[dict[str, Any], ...]:
    """A table for each member, which a stored run has as Python text. Or one table of lists, with an entry for each."""
    entries = values.listed(lambda entry: entry)(value)
    if values.is_table(value) or (
        entries and all(isinstance(one, str) and not one.startswith("{") for one in entries)
    ):
        lists = values.table(value)
        if not all(map(values.is_sequence, lists.values())) or len({len(one) for one in lists.values()}) > 1:
            raise ValueError("a list for each key, with one value per member, as in 'gravity=[5,10]'")
        return tuple(dict(zip(lists, own, strict=True)) for own in zip(*lists.values(), strict=True))
    return tuple(values.table(from_literal(one) if isinstance(one, str) else one) for one in entries)


@dataclass(frozen=True, kw_only=True)
class PopulationConfig(Settings):
    population: int = setting(1, values.whole(1, 4096), "Members, each with its own weights and envs.")
    member_env_kwargs: tuple[Mapping[str, Any], ...] = setting(
        (), _member_tables, "Arguments for the env in which members differ, as 'gravity=[5,10]'.", many=True
    )
    pbt: bool = setting(
        False, values.switch, "Let the worst members copy good ones, and mutate the settings."
    )
    pbt_steps: int | None = setting(
        None, values.whole(1), "Steps per member between rounds of selection. Default: a 20th of the run."
    )
    pbt_episodes: int = setting(
        1,
        values.whole(0, 1000),
        "A round is put off until each member has this many new episodes for each of its envs.",
    )
    pbt_fraction: float = setting(
        0.25, values.number(0, 0.5, above=True), "The share of members that counts as worst, and as best."
    )
    workspace: str | None = setting(
        None, values.path, "With pbt: a folder through which separate commands form one population."
    )
    rank_by: str = setting(
        "return", _info_key, "What makes a member the best: return, or a number in each episode's last info."
    )
    rank_order: str = setting(
        "highest",
        values.choice("highest", "lowest"),
        "Whether the highest or the lowest rank_by is the best.",
    )
    search: Mapping[str, Any] = setting(
        {},
        values.table,
        "Ranges over which members are spread, as 'clip={low=0.1,high=0.3}'. With pbt there are defaults.",
        many=True,
    )
    schedule: tuple[Mapping[str, Any], ...] = setting(
        (),
        values.listed(values.table),
        "Settings that hold from a step on, as step=5e5 learning_rate=1e-4. Repeat the flag for each step.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("pbt_steps", "pbt_episodes", "pbt_fraction", "workspace"):
            if not self.pbt and getattr(self, name) != self.usual(name):
                raise ConfigError(f"{name} has no effect without pbt. Turn pbt on, or leave {name} out.")
        if self.pbt and self.population == 1 and not self.workspace:
            raise ConfigError(
                "pbt needs members to compare. Set population to 4 or more, or name a workspace."
            )
        if self.schedule and (self.pbt or self.search):
            raise ConfigError("A schedule fixes the settings, so it cannot go with pbt or search. Drop one.")

    @property
    def rank_sign(self) -> int:
        """What a score is multiplied by, so that higher is better."""
        return -1 if self.rank_order == "lowest" else 1
