"""Scores a policy on episodes that are the same for every contender."""

from collections.abc import Callable
from typing import Any

FIRST_SEED = 1_000_000


def mean_return(env: Any, policy: Callable[[Any], Any], episodes: int) -> float:
    total = 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=FIRST_SEED + episode)
        has_ended = False
        while not has_ended:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total += float(reward)
            has_ended = terminated or truncated
    return total / episodes
