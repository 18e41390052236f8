"""The preprocessing of Atari games that Machado et al. (2018) recommend, from Gymnasium's wrappers."""

from __future__ import annotations

import importlib
from typing import Any

from ..envs import build

_SKIPPED_FRAMES, _MOST_NO_OPS, _STACKED_FRAMES = 4, 30, 4
_MOST_STEPS = 27_000


def preprocess(env: Any) -> Any:
    """Takes a game made with frameskip=1. Its observations become [4, 84, 84] uint8."""
    wrappers = importlib.import_module("gymnasium.wrappers")
    limit = build.time_limit(env)
    for layer in build.layers(env):
        if isinstance(layer, wrappers.TimeLimit):  # The user's limit counts steps, and this one frames.
            layer._max_episode_steps = layer._max_episode_steps * _SKIPPED_FRAMES + _MOST_NO_OPS + 1
    try:
        env = wrappers.AtariPreprocessing(env, _MOST_NO_OPS, _SKIPPED_FRAMES)
    except importlib.import_module("gymnasium.error").DependencyNotInstalled:
        raise build.Refusal(
            "Atari's preprocessing needs OpenCV. Run: pip install opencv-python-headless"
        ) from None
    return wrappers.TimeLimit(wrappers.FrameStackObservation(env, _STACKED_FRAMES), limit or _MOST_STEPS)
