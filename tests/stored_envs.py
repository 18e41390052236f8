"""Envs that show what they were built with, and small runs to store."""

import json

import gymnasium
import numpy as np

import corral

BUILT_WITH = []
"""The arguments of each `Recorder` that this process has built."""


class Recorder(gymnasium.Env):
    """Pays `wage` on each of four steps."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, wage=1.0, fails=False, **arguments):
        BUILT_WITH.append(arguments)
        self.wage = wage
        self.fails = fails

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if self.fails:
            raise RuntimeError("the recorder broke")
        self.age += 1
        return np.full(2, self.age / 4, np.float32), self.wage, self.age == 4, False, {}


def well_paid():
    return Recorder(wage=3.0)


def never_built():
    print("no licence server")
    raise RuntimeError("cannot be built")


def small(out, **settings):
    """Four updates of 16 steps each, with a row of metrics for each."""
    usual = {
        "env": "stored_envs:Recorder",
        "backend": "inline",
        "num_envs": 2,
        "steps": 64,
        "log_steps": 1,
        "max_episode_steps": 9,
        "ppo": {"fragment_steps": 8, "epochs": 1, "learning_rate_schedule": "constant"},
    }
    return corral.Config(out=out, **{**usual, **settings})


def last_event(folder):
    return json.loads((folder / "events.jsonl").read_text().splitlines()[-1])


def steps_saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("snapshots/step-*"))


def edit(folder, old, new):
    file = folder / "config.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))
