"""Envs that each break one part of Gymnasium's contract, as home-made ones do."""

import fcntl
import random
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

NUMBER = spaces.Box(-np.inf, np.inf, (1,), np.float32)


class Sound(gymnasium.Env):
    """Observes the step of the episode, earns 1 per step, and terminates after 4."""

    observation_space = NUMBER
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), 1.0, self.age == 4, False, {}

    def observe(self):
        return np.float32([self.age])


MISFITS = {
    "discrete": (spaces.Discrete(3, start=1), 1, 4),
    "below": (spaces.Discrete(3, start=1), 1, 0),
    "multi": (spaces.MultiDiscrete([9, 2]), np.array([8, 1]), np.array([0, 7])),
    "binary": (spaces.MultiBinary(2), np.int8([0, 1]), np.int8([0, 2])),
    "fraction": (spaces.Box(0, 255, (1,), np.uint8), np.float32([3]), np.float32([0.5])),
    "wrap": (spaces.Box(0, 255, (1,), np.uint8), np.array([255]), np.array([300])),
}


class Misfit(Sound):
    """One key is off at one age, in every env or in the one of the given number."""

    def __init__(self, kind="discrete", age=2, only=None, env_index=0):
        space, self.good, self.bad = MISFITS[kind]
        self.observation_space = spaces.Dict(fine=NUMBER, part=space)
        self.bad_age = age if only in (None, env_index) else None

    def observe(self):
        return {"fine": super().observe(), "part": self.bad if self.age == self.bad_age else self.good}


class BlowsUp(Sound):
    """In its first `times` episodes, env 1 gives a value that is not finite at one age."""

    def __init__(self, what="observation", age=2, times=1, env_index=1):
        self.what, self.bad_age = what, age
        self.left = times if env_index == 1 else 0

    def observe(self):
        self.blows = self.age == self.bad_age and self.left > 0
        self.left -= self.blows
        return np.float32([np.nan]) if self.blows and self.what == "observation" else super().observe()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.inf if self.blows and self.what == "reward" else reward, *rest


def batch_of(num_envs, kind="BlowsUp", mode="NextStep", partial=True, tensors=False, **options):
    makers = [lambda row=row: globals()[kind](**options, env_index=row) for row in range(num_envs)]
    envs = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    envs.metadata = {**envs.metadata, "partial_reset": partial}
    return AsTensors(envs) if tensors else envs


class AsTensors(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        import torch

        *values, info = self.env.step(np.asarray(actions))
        return *map(torch.from_numpy, values), info


class BareReset(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class NeverRan(Sound):
    def reset(self, *, seed=None, options=None):
        return np.float32([0])


class NoSeed(Sound):
    def reset(self):
        return super().reset()

    def observe(self):
        return self.np_random.random(1, np.float32)


class FourValues(Sound):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


class NoInfo(Sound):
    def step(self, action):
        return *super().step(action)[:4], None


class NoInfoAtTheEnd(Sound):
    def step(self, action):
        return *super().step(action)[:4], None if self.age == 4 else {"age": self.age}


class ThreeValues(Sound):
    def step(self, action):
        return super().step(action)[:3]


class FourValuesAtTheEnd(Sound):
    def step(self, action):
        result = super().step(action)
        return (*result[:3], {}) if self.age == 4 else result


class ResetReturnsNothing(Sound):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)


class Porting(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, reward, done, False, info


class Classless:
    observation_space, action_space = Sound.observation_space, Sound.action_space

    def reset(self):
        return np.float32([0])

    def step(self, action):
        return np.float32([0]), 1.0, False, None


class Gambler(Sound):
    """Draws from the process-wide generators, and once when it is built."""

    observation_space = spaces.Box(0, 1, (4,), np.float32)

    def __init__(self, with_torch=False):
        self.maze, self.with_torch = np.random.rand(), with_torch

    def observe(self):
        from_torch = float(__import__("torch").rand(())) if self.with_torch else 0
        return np.float32([self.maze, random.random(), np.random.rand(), from_torch])


class Numbered(Sound):
    def __init__(self, env_index=-1):
        self.number = env_index

    def observe(self):
        return np.float32([self.number])


class Undeclared:
    """A batched env that resets in the same step, and does not say so."""

    single_observation_space, single_action_space = Sound.observation_space, Sound.action_space

    def __init__(self, num_envs, finals=False, four_values=False, length=4):
        self.length = length
        self.num_envs, self.finals, self.four_values = num_envs, finals, four_values

    def reset(self):
        self.ages = np.zeros((self.num_envs, 1), np.float32)
        return self.ages

    def step(self, actions):
        last = self.ages + 1
        self.ages = last % self.length
        flags = (last[:, 0] == self.length, np.zeros(self.num_envs, bool))[: 2 - self.four_values]
        return self.ages, np.ones(self.num_envs), *flags, {"final_obs": last} if self.finals else None


class Showing(Sound):
    """Shows one value for ever."""

    def __init__(self, shape=(1,), value=0.0, dtype="float32", high=np.inf):
        self.observation_space = spaces.Box(-high, high, tuple(shape), np.dtype(dtype).type)
        self.value = value

    def observe(self):
        return np.full(self.observation_space.shape, self.value + self.age, self.observation_space.dtype)


class Endless(Sound):
    def step(self, action):
        return self.observe(), 1.0, False, False, {}


class Unseeded(Sound):
    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Jackpot(Sound):
    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        return observation, -1e9 if self.steps == 30 else reward, *rest


class OneSided(Sound):
    action_space = spaces.Box(2, np.inf, (1,), np.float32)


class WithCritic(Sound):
    observation_space = spaces.Dict(policy=NUMBER, critic=NUMBER)

    def observe(self):
        return dict.fromkeys(("policy", "critic"), super().observe())


class Untidy(Sound):
    """It prints a lot, leaves a process behind, takes its time to close, and can exist only once."""

    def __init__(self, folder):
        self.lock = Path(folder, "lock").open("w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.child = subprocess.Popen(["/bin/sleep", "60"], start_new_session=True, env={})
        Path(folder, "child").write_text(str(self.child.pid))

    def observe(self):
        print("chatter " * 1000)
        return super().observe()

    def close(self):
        time.sleep(3.2)
