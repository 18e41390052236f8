"""Randomness as a tree of keys, with numbers drawn by position.

A number depends only on its key and its position, so there is no generator state to save, and it does not
matter which worker draws it, or together with which others. Keys are uint64 arrays, or int64
tensors with the same bits, and then the numbers are drawn on their device.
"""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.data.tensors import is_tensor, library_of, loaded_torch, to_tensor

_INCREMENT = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_LOW_HALF = 0xFFFFFFFF
_UNUSED_POSITION = 1 << 62
"""No run gets so far among the numbers of a key, so those from here on can be keys of their own."""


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
    HINDSIGHT = 9
    DEMONSTRATIONS = 10
    OBSERVATION_SAMPLE = 17
    MATCHUPS = 20
    LEAGUE = 21


@dataclass(frozen=True)
class Draws:
    """The noise of some rows over some consecutive steps. It is drawn when it is asked for."""

    keys: Any  # [rows]
    first_step: int
    steps: int
    longest_hold: int = 1
    """Above 1, the normal noise of a step is like that of the steps near it."""

    def normal(self, width: int) -> Any:
        """[rows, steps, width]"""
        if self.longest_hold > 1:
            return pink(self.keys, self.first_step, self.steps, width, self.longest_hold)
        return normal(self.keys, self.first_step, self.steps, width)

    def uniform(self, width: int) -> Any:
        """[rows, steps, width]"""
        return uniform(self.keys, self.first_step, self.steps, width)

    def others(self) -> "Draws":
        """Draws that are independent of these. Keys are odd, so their complements are nobody else's."""
        return Draws(~self.keys, self.first_step, self.steps)


def stream_keys(seed: int, stream: Stream, members: int, count: int = 1) -> np.ndarray:
    """[members, count] keys, none of them 0. A key does not depend on how many others there are."""
    sequences = (np.random.SeedSequence(seed, spawn_key=(stream, member)) for member in range(members))
    return np.stack([sequence.generate_state(count, np.uint64) for sequence in sequences]) | np.uint64(1)


def generator_at(seed: int, stream: Stream, step: int) -> np.random.Generator:
    """A NumPy generator for draws that concern the whole population at one step."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, step)))


def keys_on(device: str, keys: np.ndarray) -> Any:
    """The keys as an int64 tensor on a device."""
    return to_tensor(keys.view(np.int64), device)


def bits(keys: Any, start: int, count: int) -> Any:
    """[K, count] words: outputs `start` onward of SplitMix64 (Steele et al. 2014), seeded with each of K keys."""
    mixed = keys[:, None] + _counting(keys, start + 1, count) * _word(keys, _INCREMENT)
    for shift, multiplier in _MIXING:
        mixed ^= _shifted_down(mixed, shift)
        mixed *= _word(keys, multiplier)
    mixed ^= _shifted_down(mixed, _LAST_SHIFT)
    return mixed


def halves(words: Any) -> tuple[Any, Any]:
    """The upper and the lower 32 bits, as int64."""
    upper, lower = _shifted_down(words, 32), words & _word(words, _LOW_HALF)
    return (upper, lower) if is_tensor(words) else (upper.view(np.int64), lower.view(np.int64))


def uniform(keys: Any, first_step: int, steps: int, width: int) -> Any:
    """[K, steps, width] float32, strictly between 0 and 1."""
    return _unit(_short_words(keys, first_step, steps, width))[..., :width]


def normal(keys: Any, first_step: int, steps: int, width: int) -> Any:
    """[K, steps, width] float32 from the standard normal, by the Box-Muller transform."""
    library = library_of(keys)
    pairs = _short_words(keys, first_step, steps, width)
    radius = library.sqrt(library.log(_unit(pairs[..., 0::2])) * np.float32(-2))
    angle = _unit(pairs[..., 1::2]) * np.float32(2 * np.pi)
    values = library.empty_like(pairs, dtype=library.float32)
    values[..., 0::2] = radius * library.cos(angle)
    values[..., 1::2] = radius * library.sin(angle)
    return values[..., :width]


def pink(keys: Any, first_step: int, steps: int, width: int, longest_hold: int) -> Any:
    """As `normal`, but each number is a sum of parts that stay the same for 1, 2, 4, ... `longest_hold` steps.

    Such noise takes a body further than white noise, which mostly cancels out (Eberhard et al. 2023).
    """
    holds = [min(1 << octave, longest_hold) for octave in range((longest_hold - 1).bit_length() + 1)]
    part_keys = bits(keys, _UNUSED_POSITION, len(holds))
    total = 0
    for part, hold in enumerate(holds):
        first, last = first_step // hold, (first_step + steps - 1) // hold
        values = normal(part_keys[:, part], first, last - first + 1, width)
        total = total + values[:, _counting(keys, first_step, steps) // hold - first]
    return total * np.float32(len(holds) ** -0.5)


def permutations(keys: Any, first: int, count: int, size: int) -> Any:
    """[K, count, size]: permutations number `first` onward of range(size). An array is of uint32."""
    # Sorting random numbers that carry their index in the low half is several times faster than argsort.
    tagged = bits(keys, first * size, count * size).reshape(len(keys), count, size) << _word(keys, 32)
    tagged |= _counting(keys, 0, size)
    if is_tensor(keys):  # With the top bit flipped, signed words sort as unsigned ones do.
        return (tagged ^ _word(keys, 1 << 63)).sort().values & _LOW_HALF
    tagged.sort()
    return tagged.astype(np.uint32)


def _word(template: Any, value: int) -> Any:
    """A 64-bit constant that can be combined with the template: unsigned for an array, signed for a tensor."""
    if isinstance(template, np.ndarray):
        return np.uint64(value)
    return value - (1 << 64) if value >> 63 else value


def _counting(template: Any, start: int, count: int) -> Any:
    if isinstance(template, np.ndarray):
        return np.arange(start, start + count, dtype=np.uint64)
    return loaded_torch().arange(start, start + count, device=template.device)


def _shifted_down(words: Any, places: int) -> Any:
    if isinstance(words, np.ndarray):
        return words >> words.dtype.type(places)
    return (words >> places) & ((1 << (8 * words.element_size() - places)) - 1)  # Without the sign's copies.


def _short_words(keys: Any, first_step: int, steps: int, width: int) -> Any:
    """[K, steps, width rounded up to even] words of 32 bits."""
    words = (width + 1) // 2
    short = loaded_torch().int32 if is_tensor(keys) else np.uint32
    return bits(keys, first_step * words, steps * words).view(short).reshape(len(keys), steps, 2 * words)


def _unit(words: Any) -> Any:
    """Words of 32 bits as float32, strictly between 0 and 1."""
    top = _shifted_down(words, 9)
    whole = top.float() if is_tensor(top) else top.view(np.int32).astype(np.float32)
    return (whole + np.float32(0.5)) * np.float32(2**-23)
