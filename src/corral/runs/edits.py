"""Finds where a run's settings differ from those it was trained with, and says what becomes of each edit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from corral.algorithms.config import Config
from corral.algorithms.registry import ALGORITHMS
from corral.config import credentials
from corral.config.literals import to_literal
from corral.config.networks import ENCODERS
from corral.config.run import RESUMABLE
from corral.errors import ConfigError, warn
from corral.runs.stored_settings import CODE, FROM_PYTHON, as_shown
from corral.terminal import printable

_FREE = (*RESUMABLE, "eval_max_episode_steps")
"""Settings that do not touch what a run learns."""
_BUILT_IN = (*ENCODERS, *ALGORITHMS)
"""The encoders and algorithms that are not the user's code."""
_SHAPE_EVALUATION = (
    *({*FROM_PYTHON} - {"critic", "extra_loss", "symmetry"}),
    "max_episode_steps",
    "seed",
    "num_envs",
)
_MOST_CHARACTERS_SHOWN = 200


class _NotSet:
    def __repr__(self) -> str:
        return "not set"


NOT_SET = _NotSet()


@dataclasses.dataclass(frozen=True)
class Edit:
    key: str
    """Such as `seed`, `ppo.clip` or `env_kwargs.size`."""
    trained: Any
    now: Any

    @property
    def setting(self) -> str:
        return self.key.partition(".")[0]

    @property
    def may_be_a_move(self) -> bool:
        """Whether the user's own code or data may only have a new name. Corral cannot tell."""
        if self.key in CODE:
            return not any(side is NOT_SET or side in _BUILT_IN for side in (self.trained, self.now))
        return self.setting in FROM_PYTHON

    def __str__(self) -> str:
        return printable(f"{self.key} is {_shown(self.now)}, but in training it was {_shown(self.trained)}")


def between(trained: Config, now: Config) -> list[Edit]:
    """The settings that matter to learning and differ between two configs."""
    if trained.section != now.section:
        return [Edit("algo", trained.algo, now.algo)]
    before = _by_key(trained)
    after = _by_key(now)
    pairs = [Edit(key, before.get(key, NOT_SET), after.get(key, NOT_SET)) for key in before | after]
    return [edit for edit in pairs if edit.key not in _FREE and _differ(edit)]


def require_trainable(edits: Sequence[Edit]) -> None:
    """Refuse the edits with which training cannot go on, and say which are applied."""
    _refuse([edit for edit in edits if not edit.may_be_a_move])
    _warn(edits, "Corral takes it that only a name or a place has changed, and uses the new one.")


def require_evaluable(edits: Sequence[Edit]) -> None:
    """Refuse the edits under which the policy would read other inputs, and say what the others do."""
    _refuse(
        [
            edit
            for edit in edits
            if edit.setting == "read_as"
            or (edit.key in ("encoder", "actor", "algo") and not edit.may_be_a_move)
        ]
    )
    _warn([edit for edit in edits if edit.setting in _SHAPE_EVALUATION], "The evaluation follows the edit.")
    _warn([edit for edit in edits if edit.setting not in _SHAPE_EVALUATION], "The policy stays as trained.")


def _refuse(edits: Sequence[Edit]) -> None:
    if edits:
        raise ConfigError(
            f"config.toml was edited: {'; '.join(map(str, edits))}. A run cannot change that. "
            "Undo the edit, or start a new run from the file with `corral train --config`."
        )


def _warn(edits: Sequence[Edit], outcome: str) -> None:
    if edits:
        warn(f"config.toml was edited: {'; '.join(map(str, edits))}. {outcome}")


def _by_key(config: Config) -> dict[str, Any]:
    settings = {}
    for key, value in as_shown(config).items():
        if key in (config.section, "env_kwargs") and isinstance(value, Mapping):
            settings.update({f"{key}.{name}": one for name, one in value.items()})
        else:
            settings[key] = value
    return settings


def _differ(edit: Edit) -> bool:
    if edit.setting in credentials.ARGUMENTS:  # They may be arrays or NaN, and a tuple is no list.
        return _without_secrets(edit.trained) != _without_secrets(edit.now)
    return bool(edit.trained != edit.now)


def _without_secrets(value: Any) -> str:
    """A new key or password does not make another env."""
    return credentials.PLACEHOLDER.sub("", str(to_literal(value)))


def _shown(value: Any) -> str:
    text = to_literal(value) or repr(value)
    return text if len(text) <= _MOST_CHARACTERS_SHOWN else f"{text[:_MOST_CHARACTERS_SHOWN]}..."
