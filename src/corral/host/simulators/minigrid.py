"""Makes MiniGrid's observation one that a network can read."""

from __future__ import annotations

import importlib
import itertools
from typing import Any

import numpy as np

from ...data.refusal import Refusal


def preprocess(env: Any) -> Any:
    """The mission becomes the choice of each of its variable words, and is dropped if it has none.

    The view is bounded by its highest code. MiniGrid declares it as bytes, as if it were an image.
    """
    gymnasium = importlib.import_module("gymnasium")
    constants = importlib.import_module("minigrid.core.constants")
    tables = (constants.OBJECT_TO_IDX, constants.COLOR_TO_IDX, constants.STATE_TO_IDX)
    highest_code = max(code for table in tables for code in table.values())

    parts = dict(env.observation_space.spaces)
    parts["image"] = gymnasium.spaces.Box(0, highest_code, parts["image"].shape, parts["image"].dtype)
    missions = parts.pop("mission")
    blanks = missions.ordered_placeholders or []
    sizes = [len(words) for words in blanks]
    choices_by_text = {
        missions.mission_func(*(words[index] for words, index in zip(blanks, choices))): choices
        for choices in itertools.product(*map(range, sizes))
    }
    is_fixed = len(choices_by_text) == 1
    if not is_fixed:
        parts["mission"] = gymnasium.spaces.MultiDiscrete(sizes)

    def convert(observation: dict[str, Any]) -> dict[str, Any]:
        converted = dict(observation)
        text = converted.pop("mission")
        if text not in choices_by_text:
            raise Refusal(
                f"The mission {text!r} is not one of those that the env declares. "
                "To drop it, set wrappers to minigrid.wrappers:ImgObsWrapper."
            )
        return converted if is_fixed else {**converted, "mission": np.array(choices_by_text[text])}

    return gymnasium.wrappers.TransformObservation(env, convert, gymnasium.spaces.Dict(parts))
