"""Randomness as a tree of keys, with numbers drawn by position.

A number depends only on its key and its position, so there is no generator state to save, and it does not
matter which worker draws it, or together with which others.
"""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """The branches of the tree. Their numbers are part of what a seed means, so they never change."""

    WEIGHTS = 0
    EPISODES = 1
    ACTIONS = 2
    BATCHES = 3
    UPDATE_NOISE = 4
    EVALUATION = 5
    SELECTION = 6
    FRESH_EVALUATION = 7
    """After training. A snapshot may have been chosen for its luck on the episodes of `EVALUATION`."""
    OWN_CODE = 8
    """Seeds torch's generator for the user's networks and losses."""


def stream_keys(seed: int, stream: Stream, members: int, count: int = 1) -> np.ndarray:
    """[members, count] keys, none of them 0. A key does not depend on how many others there are."""
    sequences = (np.random.SeedSequence(seed, spawn_key=(stream, member)) for member in range(members))
    return np.stack([sequence.generate_state(count, np.uint64) for sequence in sequences]) | np.uint64(1)


def generator_at(seed: int, stream: Stream, step: int) -> np.random.Generator:
    """For draws that concern the whole population at one step."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, step)))


def bits(keys: np.ndarray, start: int, count: int) -> np.ndarray:
    """[K, count] uint64: outputs `start` onward of SplitMix64 (Steele et al. 2014), seeded with each of K keys."""
    mixed = keys[:, None] + np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def uniform(keys: np.ndarray, first_step: int, steps: int, width: int) -> np.ndarray:
    """[K, steps, width] float32, strictly between 0 and 1."""
    return _unit(_halves(keys, first_step, steps, width))[..., :width]


def normal(keys: np.ndarray, first_step: int, steps: int, width: int) -> np.ndarray:
    """[K, steps, width] float32 from the standard normal, by the Box-Muller transform."""
    pairs = _halves(keys, first_step, steps, width)
    radius = np.sqrt(np.log(_unit(pairs[..., 0::2])) * np.float32(-2))
    angle = _unit(pairs[..., 1::2]) * np.float32(2 * np.pi)
    values = np.empty(pairs.shape, np.float32)
    values[..., 0::2], values[..., 1::2] = radius * np.cos(angle), radius * np.sin(angle)
    return values[..., :width]


def permutations(keys: np.ndarray, first: int, count: int, size: int) -> np.ndarray:
    """[K, count, size] uint32: permutations number `first` onward of range(size)."""
    # Sorting random numbers that carry their index in the low half is several times faster than argsort.
    tagged = bits(keys, first * size, count * size).reshape(len(keys), count, size) << np.uint64(32)
    tagged |= np.arange(size, dtype=np.uint64)
    tagged.sort()
    return tagged.astype(np.uint32)


def _halves(keys: np.ndarray, first_step: int, steps: int, width: int) -> np.ndarray:
    words = (width + 1) // 2
    return bits(keys, first_step * words, steps * words).view(np.uint32).reshape(len(keys), steps, 2 * words)


def _unit(words: np.ndarray) -> np.ndarray:
    return ((words >> np.uint32(9)).view(np.int32).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
