"""Tiny tasks that need sight or memory, and the means to train on them."""

import contextlib
import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import corral

SIDE = 16


def picture(corner, layout, side=SIDE):
    """A bright square in one of four corners."""
    half = side // 2
    plane = np.zeros((side, side), np.uint8)
    plane[corner // 2 * half :, corner % 2 * half :][:half, :half] = 255
    return {
        "first": lambda: np.stack([plane] * 3),
        "last": lambda: np.stack([plane] * 3, axis=-1),
        "stacked": lambda: np.stack([np.stack([plane] * 3, axis=-1)] * 2),
        "grey": lambda: plane,
        "metres": lambda: np.where(plane, 0.5, 40).astype(np.float32)[..., None],
        "millimetres": lambda: np.where(plane, 500, 40_000).astype(np.uint16),
    }[layout]()


class FindTheSquare(gym.Env):
    """Name the bright corner for a reward of 1. Guessing earns 0.25.

    With `mirror`, a vector beside the image says whether to name the opposite corner, so both are needed.
    With a `reach`, point at the square's side, at -0.5 or 0.5: the reward is 1 minus the distance.
    """

    def __init__(self, layout="last", mirror=False, reach=0, side=SIDE):
        self.layout, self.mirror, self.reach, self.side = layout, mirror, reach, side
        self._max_episode_steps = 1
        sample = picture(0, layout, side)
        high = np.inf if sample.dtype.kind == "f" else np.iinfo(sample.dtype).max
        image = spaces.Box(0, high, sample.shape, sample.dtype)
        both = spaces.Dict(camera=image, mirror=spaces.Box(0, 1, (1,), np.float32))
        self.observation_space = both if mirror else image
        self.action_space = spaces.Box(-reach, reach, (1,), np.float32) if reach else spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        corner, flip = self.np_random.integers(4), self.mirror and self.np_random.integers(2)
        self.answer, image = 3 - corner if flip else corner, picture(corner, self.layout, self.side)
        self.seen = {"camera": image, "mirror": np.float32([flip])} if self.mirror else image
        return self.seen, {}

    def step(self, action):
        reward = 1 - abs(action[0] - (self.answer % 2 - 0.5)) if self.reach else action == self.answer
        return self.seen, float(reward), True, False, {}


class Recall(gym.Env):
    """A cue is shown once, and naming it some steps later earns 1. Without memory the best is 0.5.

    Episodes differ in length, so that envs end at different steps. With `image`, the cue is a picture.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, image=False, time_out=False):
        self.image, self.time_out, self._max_episode_steps = image, time_out, 5
        self.observation_space = (
            spaces.Box(0, 255, (SIDE, SIDE), np.uint8) if image else spaces.Box(0, 1, (4,), np.float32)
        )

    def show(self, symbol):
        return picture(symbol, "grey") if self.image else np.eye(4, dtype=np.float32)[symbol]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = int(self.np_random.integers(2)), int(self.np_random.integers(3, 6))
        return self.show(self.cue), {}

    def step(self, action):
        self.left -= 1
        over = self.left == 0
        reward = float(over and action == self.cue)
        ends = (over and not self.time_out, over and self.time_out)
        return self.show(3 if self.left == 1 else 2), reward, *ends, {}


class Fragile(FindTheSquare):
    """The first env to reach `at_step` fails once, and leaves a marker."""

    def __init__(self, fault, marker, at_step=50, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.marker, self.left = fault, Path(marker), at_step

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            with contextlib.suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os.kill(os.getpid(), getattr(signal, self.fault))
        return super().step(action)


def train(folder, env, **settings):
    """A run in this process and on one thread, unless it says otherwise."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        usual = {"backend": "inline", "threads": 1, "device": "cpu"}
        return corral.train(corral.Config(env=env, out=folder / "run", **usual | settings))
    finally:
        torch.set_num_threads(before)


def metrics(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run.folder / name).read_text().splitlines()]


def score(run, member=None, **settings):
    return corral.evaluate(run.folder, 64, member=member, backend="inline", **settings).mean_return
