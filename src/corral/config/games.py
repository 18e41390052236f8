"""Who learns what in an env with several agents, and against whom."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.population import PopulationConfig
from corral.config.settings import setting
from corral.errors import ConfigError

MOST_RATED_MEMBERS = 256


def _agent_groups(value: Any) -> dict[str, list[str]]:
    groups = {}
    for name, given in values.table(value).items():
        patterns = given if values.is_sequence(given) else str(given).split(",")
        groups[name] = [str(pattern).strip() for pattern in patterns]
        if not (name.isidentifier() and groups[name] and all(groups[name])):
            raise ValueError(
                "a word for each group with the names of its agents, as in 'red=red_*' blue=b0,b1"
            )
    return groups


@dataclass(frozen=True, kw_only=True)
class GamesConfig(PopulationConfig):
    agent_groups: Mapping[str, Any] = setting(
        {},
        _agent_groups,
        "Which agents share a policy, as 'red=red_*' blue=b0,b1. Default: those with equal spaces.",
        many=True,
    )
    central_critic: bool = setting(
        False, values.switch, "Let each agent's critic read the env's state() too."
    )
    self_play: bool = setting(
        False, values.switch, "Members play each other and their past selves, and are ranked by a rating."
    )
    past_selves: int = setting(
        16, values.whole(1, 256), "With self_play: how many frozen opponents are kept."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.self_play:
            if self.past_selves != type(self).usual("past_selves"):
                raise ConfigError(
                    "past_selves has no effect without self_play. Turn it on, or leave that out."
                )
            return
        if self.workspace:
            raise ConfigError(
                "Members that never meet have no common rating, so self_play cannot go with a workspace or spread. "
                "Train one population, with backend=ray for more machines."
            )
        if (self.rank_by, self.rank_order) != ("return", "highest"):
            raise ConfigError("self_play ranks members by their rating. Leave rank_by and rank_order out.")
        if self.population > MOST_RATED_MEMBERS:
            raise ConfigError(f"self_play takes a population of at most {MOST_RATED_MEMBERS}.")

    @property
    def game_settings(self) -> list[str]:
        """Those of these settings that are in use."""
        return [name for name in ("agent_groups", "central_critic", "self_play") if getattr(self, name)]

    @property
    def ranking(self) -> str:
        """What the members are ranked by, as the user is told."""
        return "rating" if self.self_play else self.rank_by
