"""Envs that a training loop steers, and ways to compare runs."""

import json

import gymnasium
import numpy as np
from toys import Failing

import corral
from corral.runs.folder import RunFolder

TIMINGS = ("time", "steps_per_s", "simulation_share", "learning_share")


class Levels(gymnasium.Env):
    """Earns its level on each of seven steps, less a trifle for its action. `climb` depends on the calls before."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, level=0):
        self.level = level

    def climb(self, factor=1, by=1):
        self.level = self.level * factor + by
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def step(self, action):
        self.age += 1
        reward = self.level - 1e-3 * float(action[0]) ** 2
        return self._observe(), reward, self.age == 7, False, {"level": self.level}

    def _observe(self):
        return np.float32([self.level, self.np_random.normal()])


class SelfPaced(Levels):
    """Climbs a level with each episode."""

    def reset(self, **arguments):
        self.level += 1
        return super().reset(**arguments)

    def get_training_state(self):
        return {"level": self.level}

    def set_training_state(self, state):
        self.level = state["level"]


def failing_levels(**failure):
    return Failing(Levels(), **failure)


def failing_self_paced(**failure):
    return Failing(SelfPaced(), **failure)


def curriculum(training, run):
    """At every second row it changes the envs, a setting and its own state."""
    rows = training.state["rows"] = training.state.get("rows", 0) + 1
    if rows % 2 == 0:
        training.call("climb", by=rows)
        training.set(gamma=0.9 - rows / 100, member=1)
    training.log(rows=rows)


SMALL = {
    "ppo": {"fragment_steps": 8, "epochs": 1, "hidden": (8,)},
    "appo": {"fragment_steps": 8, "epochs": 1, "hidden": (8,)},
    "a3c": {"hidden": (8,)},
    "sac": {"fragment_steps": 8, "batch": 8, "hidden": (8,), "warm_up_steps": 16, "updates_per_step": 0.25},
    "td3": {"fragment_steps": 8, "batch": 8, "hidden": (8,), "warm_up_steps": 16, "updates_per_step": 0.25},
}
OWN = "own_algorithm:PenalisedGradient"


def tiny(out, algo="ppo", own=None, **settings):
    """Two members make eight updates of 16 steps, with a row of metrics each. `own` has the algorithm's settings."""
    section = algo if algo in SMALL else "algo_settings"
    usual = {"env": "curricula:Levels", "population": 2, "num_envs": 2, "steps": 128, "log_steps": 1}
    usual |= {"workers": 1, "threads": 1, "device": "cpu", "algo": algo}
    usual[section] = SMALL.get(algo, {"fragment_steps": 8}) | (own or {})
    return corral.Config(out=out, **usual | settings)


def lines(folder, name="metrics.jsonl"):
    records = map(json.loads, (folder / name).read_text().splitlines())
    return [{key: value for key, value in record.items() if key not in TIMINGS} for record in records]


def learned(folder):
    return RunFolder.open(folder).snapshots.open().groups["learner"]


def assert_same_run(folder, other):
    np.testing.assert_equal(learned(folder), learned(other))
    assert lines(folder) == lines(other)


def train_until(config, step):
    with corral.Training(config) as training:
        for run in training:
            if run.step >= step:
                break
