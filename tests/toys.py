"""Tiny envs whose right answers are known, and envs that fail on purpose."""

import ctypes
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes the step of the episode, and earns 1 per step. The episode ends after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=3, ending="terminated", delay_s=0.0):
        self.length, self.ending, self.delay_s = length, ending, delay_s
        self.observation = np.zeros(1, np.float32)  # Reused, as many simulators do.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation[0] = 0
        return self.observation, {}

    def step(self, action):
        time.sleep(self.delay_s) if self.delay_s else None
        self.observation[0] += 1
        ended = bool(self.observation[0] >= self.length)
        return (
            self.observation,
            1.0,
            ended and self.ending != "truncated",
            ended and self.ending != "terminated",
            {},
        )


class MatchTheCue(gymnasium.Env):
    """Earns 1 for repeating the cue, over 4 steps: guessing earns 1 in all, and the optimum is 4."""

    observation_space = spaces.Discrete(4, start=10)
    action_space = spaces.Discrete(4, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._cue(), {}

    def step(self, action):
        assert action in self.action_space
        reward = float(action + 1 == self.cue - 10)
        self.steps += 1
        return self._cue(), reward, False, self.steps == 4, {"is_success": reward == 1}

    def _cue(self):
        self.cue = 10 + int(self.np_random.integers(4))
        return self.cue


class HitTheMark(gymnasium.Env):
    """One step. The observation is near 1000, and says which action in [2, 5] earns 0. Others earn less."""

    observation_space = spaces.Box(999, 1001, (1,), np.float64)
    action_space = spaces.Box(2, 5, (1,), np.float32)

    def __init__(self, centre=1000.0):
        self.centre = centre

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1)
        return np.array([self.centre + self.offset]), {}

    def step(self, action):
        assert action in self.action_space
        return np.array([self.centre]), -abs(float(action[0]) - 3.5 - self.offset), True, False, {}


class Sampled(gymnasium.Env):
    """Observes samples of any space, and reports its action and assorted infos."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {"options": repr(options), "start": 1.5}

    def step(self, action):
        assert action in self.action_space
        draws = self.np_random.random(5)
        info = {
            "count": int(10 * draws[0]),
            "action": (action,),
            "array": draws[:2],
            "flag": np.bool_(draws[0] > 0.5),
        }
        if draws[1] < 0.4:
            info |= {"sometimes": np.float32(draws[1]), "nested": {"word": "text", "deep": {"x": draws[2]}}}
        return self.observation_space.sample(), draws[2], draws[3] < 0.15, draws[4] < 0.15, info


def fail(fault):
    libc = ctypes.PyDLL(None)  # Holds the GIL, as a stuck simulator would.
    libc.write(2, b"native last words\n", 18)
    if fault == "exception":
        raise RuntimeError("the simulator gave up")
    {
        "segfault": lambda: ctypes.string_at(0),
        "abort": libc.abort,
        "exit": lambda: libc.exit(3),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hang": lambda: [libc.sleep(1000) for _ in iter(int, 1)],
    }[fault]()


class Failing(gymnasium.Wrapper):
    """Fails in its `at`th call of a phase. With a marker file, only one env of all ever does."""

    def __init__(self, env, fault, phase="step", at=1, marker=None):
        super().__init__(env)
        self.fault, self.phase, self.left, self.marker = fault, phase, at, marker
        self.passing("construction")

    def passing(self, phase):
        self.left -= phase == self.phase
        if phase == self.phase and self.left == 0:
            try:
                self.marker and Path(self.marker).touch(exist_ok=False)
            except FileExistsError:
                return
            fail(self.fault)

    def reset(self, **arguments):
        self.passing("reset")
        return super().reset(**arguments)

    def step(self, action):
        self.passing("step")
        return super().step(action)

    def render(self):
        self.passing("call")
        return "a frame"

    def close(self):
        self.passing("close")


def failing_counter(length=100, **failure):
    return Failing(Counter(length), **failure)


def failing_cue(**failure):
    return Failing(MatchTheCue(), **failure)


def failing_mark(**failure):
    return Failing(HitTheMark(centre=0.0), **failure)


def heavy_counter():
    env = Counter()
    env.ballast = b"x" * (50 << 20)
    return env


def talkative():
    return Sampled(spaces.Dict(mission=spaces.Text(9), position=spaces.Discrete(2)), spaces.Discrete(2))


class Treacherous(gymnasium.Wrapper):
    """CartPole that fails in one rare state, which depends on the episode's start and on all its actions."""

    def __init__(self, fault="segfault"):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault = fault

    def step(self, action):
        observation, *rest = super().step(action)
        if int(observation[0] * np.float32(1e7)) % 701 == 0:
            observation = observation * np.nan if self.fault == "garbage" else fail(self.fault)
        return observation, *rest
