"""How a run is evaluated, and what it records beside its rows of metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.literals import from_literal
from corral.config.settings import Settings, setting
from corral.errors import ConfigError

SUMMARIES = ("last", "sum", "mean", "max", "min")
TRACKERS = ("wandb", "mlflow")


def info_rule(text: str) -> tuple[str, str]:
    """An entry of `info_metrics` as a pattern of keys, and how those are summed up."""
    pattern, colon, summary = text.rpartition(":")
    return (pattern, summary) if colon else (text, "last")


def _info_metric(value: Any) -> str:
    pattern, summary = info_rule(value.strip()) if isinstance(value, str) else ("", "")
    if not pattern or summary not in SUMMARIES:
        raise ValueError(f"KEY:HOW, as in 'reward_*:sum', where HOW is one of {', '.join(SUMMARIES)}")
    return f"{pattern.removeprefix('info/')}:{summary}"


def _arguments(value: Any) -> dict[str, Any]:
    """A table, which a stored run has as Python text."""
    return values.table(from_literal(value) if isinstance(value, str) and value.startswith("{") else value)


_evaluation_metric = values.matching(
    rf"eval_(return|length)_mean|eval_info/(?!.*:({'|'.join(SUMMARIES)})$).+",
    "eval_return_mean, eval_length_mean or eval_info/KEY. If less is better, set best_order to lowest",
)


@dataclass(frozen=True, kw_only=True)
class ResultsConfig(Settings):
    eval_steps: int | None = setting(
        None, values.whole(1), "Steps per member between evaluations on separate envs. Default: none."
    )
    eval_episodes: int = setting(10, values.whole(1, 1_000_000), "Episodes per member in such an evaluation.")
    eval_env_kwargs: Mapping[str, Any] = setting(
        {}, _arguments, "Arguments in which every evaluation's envs differ, as split=test.", many=True
    )
    best_by: str | None = setting(
        None,
        values.clearable(_evaluation_metric, None),
        "Keep the best snapshot by a metric of evaluation, such as eval_return_mean. Default: by training.",
    )
    best_order: str | None = setting(
        None,
        values.clearable(values.choice("highest", "lowest"), None),
        "Whether the highest or the lowest best_by is the best. Default: highest, or rank_order for rank_by's measure.",
    )
    info_metrics: tuple[str, ...] = setting(
        (),
        values.listed(_info_metric),
        f"How numbers in the infos are summed up over an episode, as 'reward_*:sum': {', '.join(SUMMARIES)}.",
        many=True,
    )
    video_steps: int | None = setting(
        None,
        values.clearable(values.whole(1), None),
        "Steps per member between videos of the best member, which the report shows. Default: none.",
    )
    log_to: tuple[str, ...] = setting(
        (),
        values.clearable(values.listed(values.choice(*TRACKERS), commas=True), ()),
        f"Also send the settings and metrics to {' or '.join(TRACKERS)}.",
        many=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.best_by and not self.eval_steps:
            raise ConfigError("best_by needs evaluations during training. Set eval_steps.")
        if self.best_order and not self.best_by:
            raise ConfigError("best_order has no effect without best_by. Set that, or best_order to none.")
        patterns = [pattern for pattern, _ in self.info_rules]
        if repeated := [pattern for pattern in patterns if patterns.count(pattern) > 1]:
            raise ConfigError(
                f"info_metrics has {repeated[0]} twice, but a key is summed up in one way. "
                "For both, have the env give it under two keys."
            )

    @property
    def info_rules(self) -> list[tuple[str, str]]:
        return [info_rule(text) for text in self.info_metrics]
