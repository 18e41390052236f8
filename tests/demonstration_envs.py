"""Envs whose steps are easy to tell from demonstrated ones."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Stairs(gymnasium.Env):
    """Goes up from `first` by 1, whatever the action, and pays `wage` times where it arrives."""

    def __init__(self, first=0.0, length=3, ending="truncated", wage=1.0, dtype="f4", discrete=False):
        self.first, self.length, self.ending, self.wage, self.dtype = first, length, ending, wage, dtype
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.dtype(dtype))
        self.action_space = spaces.Discrete(3, start=5) if discrete else spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.height = 0
        return self._observation(), self._info()

    def step(self, action):
        self.height += 1
        flags = (self.height == self.length and self.ending == one for one in ("terminated", "truncated"))
        return self._observation(), self.wage * (self.first + self.height), *flags, self._info()

    def _observation(self):
        return np.array([self.first + self.height], self.dtype)

    def _info(self):
        return {"twice": 2.0 * (self.first + self.height)}


class Lock(gymnasium.Env):
    """Opens for ten right digits in a row, and pays only then. By chance that is once in a million tries."""

    CODE = (2, 0, 3, 1, 1, 3, 0, 2, 3, 1)
    observation_space = spaces.Discrete(len(CODE) + 1)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.right = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.CODE[self.right]
        self.right += int(is_right)
        is_open = self.right == len(self.CODE)
        return self.right, float(is_open), is_open or not is_right, False, {}


class Medley(gymnasium.Env):
    """Observes a leaf of each kind. An episode's three steps follow from its seed, which it shows."""

    action_space = spaces.Dict(
        aim=spaces.Box(np.float32([0, -4]), np.float32([2, 4])),
        keys=spaces.MultiDiscrete([2, 3], start=[1, 0]),
    )

    def __init__(self, has_text=False):
        parts = {
            "camera": spaces.Box(0, 255, (36, 36, 3), np.uint8),
            "pair": spaces.Tuple([spaces.Box(-9, 9, (2,), np.float64), spaces.Discrete(4, start=-1)]),
            "seed": spaces.Box(0, 2**62, (1,), np.int64),
            "switches": spaces.MultiBinary(3),
        }
        self.observation_space = spaces.Dict(parts | ({"note": spaces.Text(5)} if has_text else {}))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action["aim"].sum()) / 3 + int(action["keys"].sum())
        return self._observation(), reward, self.steps == 3 and self.seed % 2 == 0, self.steps == 3, {}

    def _observation(self):
        draw = self.np_random
        grain = draw.integers(3, size=(36, 36, 3))
        observation = {
            "camera": (np.arange(36)[:, None] + draw.integers(200) + grain).astype(np.uint8),
            "pair": (draw.uniform(-9, 9, 2), draw.integers(-1, 3)),
            "seed": np.array([self.seed]),
            "switches": draw.integers(2, size=3, dtype=np.int8),
        }
        return observation | ({"note": "hello"} if "note" in self.observation_space.keys() else {})  # noqa: SIM118
