"""Envs whose reward can be shaped, and small settings for quick rounds."""

import json
import signal
import time

import gymnasium
import numpy as np
from batch_toys import Counting
from toys import Counter, Failing, MatchTheCue

import corral

PPO = {"env": "toys:MatchTheCue", "num_envs": 4, "ppo": {"fragment_steps": 16, "epochs": 2}, "workers": 1}


def events(folder, kind):
    records = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [{key: one[key] for key in one if key != "time"} for one in records if one["event"] == kind]


class Shaped(Counter):
    """Earns its `bonus` on every step. Its true objective is best where that is 0.3."""

    bonus = 0.0

    def set_reward_shaping(self, weights):
        self.bonus = weights["bonus"]

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, self.bonus, terminated, truncated, {"objective": -abs(self.bonus - 0.3)}


class ShapedRows(Counting):
    def set_reward_shaping(self, weights):
        self.bonus = weights["bonus"]

    def step(self, actions):
        observation, _, terminated, truncated, info = super().step(actions)
        return (
            observation,
            self.bonus,
            terminated,
            truncated,
            {**info, "objective": -np.abs(self.bonus - 0.3)},
        )


def shaped_vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([Shaped] * num_envs)


def shaped_and_failing(**failure):
    return Failing(Shaped(), **failure)


class Labelled(Counting):
    """A row earns its own number, whatever it does."""

    def step(self, actions):
        observation, _, *rest = super().step(actions)
        return observation, np.arange(self.num_envs, dtype=float), *rest


class SlowCue(MatchTheCue):
    def step(self, action):
        time.sleep(0.001)
        return super().step(action)


def stopped(config, at):
    import pytest  # Here, since workers import this module for its envs.

    def interrupt(run):
        if run.step >= at:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        corral.train(config, interrupt)


def check_batched_rounds(folder, **settings):
    """Four members on one simulator of 16 rows. Member m earns 4m + 1.5 per step, on average, from its own."""
    run = corral.train(
        corral.Config(
            env="pbt_envs:Labelled",
            env_kwargs={"log": str(folder / "built"), "mode": "SameStep", "length": 4},
            population=4,
            num_envs=4,
            pbt=True,
            pbt_steps=128,
            steps=384,
            ppo={"fragment_steps": 16, "epochs": 1},
            out=folder / "run",
            **settings,
        )
    )
    assert [line.split()[0] for line in (folder / "built").read_text().splitlines()] == ["16"]
    assert [(one["step"], one["member"], one["donor"]) for one in events(run.folder, "copy")] == [
        (128, 0, 3),
        (256, 0, 3),
    ]
    assert run.returns == (6, 22, 38, 54)
