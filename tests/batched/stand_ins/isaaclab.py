"""Stands in for Isaac Lab: a launcher that comes first and catches crashes, and one simulation with reused buffers."""

import ctypes
import math
import os
import signal
import sys

import gymnasium
import torch
from submodules import submodule

launches, simulations = [], []


class AppLauncher:
    def __init__(self, arguments):
        assert arguments["headless"] and "isaaclab_tasks" not in sys.modules
        launches.append(arguments)
        self.app = object()
        signal.signal(signal.SIGABRT, lambda *_: os._exit(0))


submodule("isaaclab.app", AppLauncher=AppLauncher)


class DirectRLEnv(gymnasium.Env):
    """Its policy observes the episode's step, and its critic the negative."""

    def __init__(self, cfg, render_mode=None):
        if simulations:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        simulations.append(self)
        self.cfg, self.num_envs, self.device, self.launch = cfg, cfg.scene.num_envs, "cpu", launches[0]
        self.max_episode_length = math.ceil(cfg.episode_length_s / (cfg.sim.dt * cfg.decimation))
        box = gymnasium.spaces.Box(-math.inf, math.inf, (1,))
        self.single_observation_space = gymnasium.spaces.Dict({"critic": box, "policy": box})
        self.single_action_space = box
        self.observation_space = self.action_space = gymnasium.vector.utils.batch_space(box, self.num_envs)
        self.ages, self.extras = (
            torch.zeros(self.num_envs, 1),
            {"log": {"Episode_Reward/alive": torch.tensor(1.0)}},
        )

    def reset(self, seed=None, options=None):
        self.ages[:] = 0
        return {"policy": self.ages, "critic": -self.ages}, self.extras

    def step(self, action):
        if action.to(self.device).max() > 100:
            ctypes.CDLL(None).abort()
        self.ages += 1
        timed_out = self.ages[:, 0] >= self.max_episode_length
        if timed_out.any() and getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {"policy": self.ages.clone(), "critic": -self.ages}
        self.ages[timed_out] = 0
        observation = {"policy": self.ages, "critic": -self.ages}
        return observation, torch.ones(self.num_envs), timed_out & False, timed_out, self.extras


class ManagerBasedRLEnv(DirectRLEnv):
    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        self.ages[env_ids] = 0
        return {"policy": self.ages, "critic": -self.ages}, self.extras
