"""Batched simulators whose every value says which row and step it belongs to. They run on Python 3.8 too."""

import ctypes
import os
import time
from pathlib import Path

import numpy as np

try:
    from gymnasium import spaces
except ImportError:
    from gym import spaces

ROW, AGE, ACTION = range(3)
CONVENTIONS = {
    "next": {"mode": "NextStep"},
    "next, partial": {"mode": "NextStep", "partial": True},
    "same": {"mode": "SameStep"},
    "same, partial": {"mode": "SameStep", "partial": True},
    "disabled": {"mode": "Disabled", "partial": True},
}


class Counting:
    """Observes (row, step of the episode, last action), and earns its action. It reuses all its buffers.

    Row r's episodes last `length + r % spread` steps.
    """

    single_observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    single_action_space = spaces.Box(-1000, 1000, (1,), np.float32)

    def __init__(self, num_envs=4, mode="NextStep", partial=False, length=3, spread=1, **options):
        self.num_envs, self.mode, self.options = num_envs, mode, options
        self.metadata = {"autoreset_mode": mode, "partial_reset": partial}
        self.max_episode_steps = length + spread - 1
        self.lengths = length + np.arange(num_envs) % spread
        self.state, self.done = np.zeros((num_envs, 3), np.float32), np.zeros(num_envs, bool)
        self.state[:, ROW] = np.arange(num_envs)
        self.info, self.steps, self.pid, self.seed = {"row": np.arange(num_envs)}, 0, os.getpid(), None
        if "log" in options:
            with Path(options["log"]).open("a") as log:
                print(num_envs, os.environ.get("CUDA_VISIBLE_DEVICES"), file=log)

    def reset(self, seed=None, options=None):
        mask = (options or {}).get("reset_mask", slice(None))
        assert self.metadata["partial_reset"] or isinstance(mask, slice)
        self.state[mask, AGE:], self.done[mask], self.seed = 0, False, seed or self.seed
        return self._given(self.state), self.info

    def step(self, actions):
        self.steps += 1
        assert not (self.mode == "Disabled" and self.done.any())
        assert isinstance(actions, np.ndarray) != bool(self.options.get("tensors"))
        restarting = self.done.copy() & (self.mode == "NextStep")
        self.state[:, AGE] += 1
        self.state[:, ACTION] = np.asarray(actions.tolist())[:, 0]
        self.state[restarting, AGE:] = 0
        self._maybe_fail()
        reward = self.state[:, ACTION].copy()
        self.done[:] = self.state[:, AGE] >= self.lengths
        if "ballast" in self.options:
            self.info["ballast"] = np.ones((self.num_envs, self.options["ballast"]))
        if self.mode == "SameStep":
            if self.options.get("finals", True):
                self.info["final_obs"] = self._given(self.state.copy())
            self.state[self.done, AGE:] = 0
        flags = (self.done, np.zeros_like(self.done))[:: -1 if self.options.get("truncates", True) else 1]
        return (*map(self._given, (self.state, reward, *flags)), self.info)

    def close(self):
        if "closed" in self.options:
            Path(self.options["closed"]).touch()

    def _given(self, array):
        if not self.options.get("tensors"):
            return array
        import torch

        self.device = self.options["tensors"]
        return torch.from_numpy(array).to(self.device)

    def _maybe_fail(self):
        marker = self.options.get("marker")
        if self.steps == self.options.get("fails_at") and not (marker and Path(marker).exists()):
            marker and Path(marker).touch()
            fault = self.options.get("fault", "segfault")
            if fault == "garbage":
                self.state[0, ACTION] = np.nan
            else:
                time.sleep(1000) if fault == "hang" else ctypes.string_at(0)


class LosingItsLevel(Counting):
    """With two rows, it crashes when it is first asked where its curriculum stands."""

    def get_training_state(self):
        marker = Path(self.options["marker"])
        if self.num_envs == 2 and not marker.exists():
            marker.touch()
            ctypes.string_at(0)
        return self.steps

    def set_training_state(self, steps):
        self.steps = steps


def of_fixed_size(rows=8, **options):
    return Counting(rows, **options)


class Robots:
    """One step per episode. Each robot has a goal of its own, which it cannot observe, so no policy suits two."""

    single_observation_space = spaces.Box(-1, 1, (1,), np.float32)
    single_action_space = spaces.Box(-1, 1, (1,), np.float32)
    metadata = {"autoreset_mode": "SameStep"}
    max_episode_steps = 1

    def __init__(self, num_envs):
        self.num_envs, self.goals = num_envs, np.linspace(-0.6, 0.6, num_envs)
        self.observations, self.ended = np.ones((num_envs, 1), np.float32), np.ones(num_envs, bool)

    def reset(self, seed=None, options=None):
        return self.observations, {}

    def step(self, actions):
        reward = -10 * np.abs(actions[:, 0] - self.goals)
        return self.observations, reward, self.ended, ~self.ended, {"final_obs": self.observations}


class Secretive:
    """One step. The reward is a large secret, which only the critic is shown, less the miss of a visible cue."""

    single_action_space = spaces.Box(-1, 1, (1,), np.float32)
    metadata = {"autoreset_mode": "SameStep"}
    max_episode_steps = 1

    def __init__(self, num_envs, device=None, camera=False):
        self.num_envs, self.device, self.camera = num_envs, device, camera
        groups = {"critic": spaces.Box(-1, 1, (7,)), "policy": spaces.Box(-1, 1, (5,))}
        if camera:
            groups["view"] = spaces.Box(0, 255, (16, 16, 3), np.uint8)
        self.single_observation_space = spaces.Dict(groups)

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        return self._draw(), {}

    def step(self, actions):
        reward = 5 * self.secret - np.abs(np.asarray(actions.tolist())[:, 0] - self.cue)
        ended, observation = self.random.random(self.num_envs) < 2, self._draw()
        timed_out = ended & (np.arange(self.num_envs) == 0)
        return observation, reward, ended & ~timed_out, timed_out, {"final_obs": observation}

    def _draw(self):
        self.secret, self.cue = self.random.uniform(-0.8, 0.8, (2, self.num_envs)).astype(np.float32)
        groups = {"critic": np.tile(self.secret[:, None], 7), "policy": np.tile(self.cue[:, None], 5)}
        if self.camera:
            groups["view"] = np.full((self.num_envs, 16, 16, 3), 9, np.uint8)
        if self.device is None:
            return groups
        import torch

        return {name: torch.from_numpy(values).to(self.device) for name, values in groups.items()}
