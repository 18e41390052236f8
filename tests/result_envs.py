"""Envs whose infos and scores are known in advance."""

import numpy as np
from batch_toys import AGE, Counting
from toys import Counter


class Informative(Counter):
    """Its infos count the steps 1 to `length`, under several keys. Each step earns `pay`."""

    def __init__(self, length=4, pay=1.0):
        super().__init__(length)
        self.pay = pay

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        age = float(observation[0])
        info = {
            **dict.fromkeys(("reward_run", "reward_jump", "speed", "plain", "low"), age),
            "success": age == 2,
            "costs": {"arm": {"torque": np.array([age])}, "name": "text"},
            "position": np.zeros(3),
        }
        if age == 3:
            info["bump"] = 1
        return observation, self.pay, terminated, truncated, info


class InformativeRows(Counting):
    """The same counts from a batched simulator. With `final_info`, an ended row's info is its reset's."""

    def step(self, actions):
        ages = self.state[:, AGE] + 1
        *outcome, info = super().step(actions)
        numbers = {key: self._given(ages.copy()) for key in ("reward_run", "speed", "low")}
        numbers |= {"costs": {"torque": self._given(ages.copy())}, "position": self._given(self.state.copy())}
        numbers |= {"bump": np.ones(self.num_envs), "_bump": ages == 2}
        if self.options.get("final_info"):
            at_reset = {
                "reward_run": self._given(np.where(self.done, 1000, ages)),
                "_bump": ~self.done & (ages == 2),
            }
            return (*outcome, {**info, **numbers, **at_reset, "final_info": numbers})
        return (*outcome, {**info, **numbers})


class Scripted(Counter):
    """Episodes of one step. Those of the split `test` earn, one after the other, what `script` lists."""

    def __init__(self, split="train", script=()):
        super().__init__(length=1)
        self.script = list(script) if split == "test" else []

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        earned = self.script.pop(0) if self.script else 0.0
        return observation, earned, terminated, truncated, {"error": earned}
