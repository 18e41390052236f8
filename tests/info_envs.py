"""Envs whose infos or failures follow a script."""

import os
import threading
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Short(gymnasium.Env):
    """Episodes of two steps, each of which costs `cost`."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(2)

    def __init__(self, cost=1.0):
        self.cost, self.finished = cost, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        reward, info = self.pay(), self.tell()
        self.finished += self.age == 2
        return np.zeros(1, np.float32), reward, self.age == 2, False, info

    def pay(self):
        return -self.cost

    def tell(self):
        return {}


class Wins(Short):
    """Tells of a success, and how long it took, in every `every`th episode. Of the others it says nothing."""

    def __init__(self, every):
        super().__init__()
        self.every = every

    def tell(self):
        return {"is_success": True, "time": 2} if (self.finished + 1) % self.every == 0 else {}


class Fails(Short):
    """A share of its episodes, which their seeds choose, ends in a `fault` at the second step."""

    def __init__(self, cost, share=0.0, fault="nan"):
        super().__init__(cost)
        self.share, self.fault = share, fault

    def pay(self):
        if self.age == 2 and self.np_random.random() < self.share:
            assert self.fault == "nan", "the solver gave up"
            return np.nan
        return -self.cost

    def tell(self):
        return {"spent": 2 * self.cost}


class Exits(Short):
    """Always succeeds. Its process ends once, at its seventh step."""

    def __init__(self, marker):
        super().__init__()
        self.marker = Path(marker)

    def tell(self):
        if self.finished == 3 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return {"is_success": True, "age": self.age}


class Unbuildable(Exception):
    """Pickle writes it, and then cannot call its constructor."""

    def __init__(self, first, second):
        super().__init__(first)


class Hoards(Short):
    def tell(self):
        held = {"lock": threading.Lock()} if self.age == 1 else {"fault": Unbuildable("stuck", 2)}
        return {"inner": held, "doors": {1, 2}, "age": self.age}
