"""Stands in for ManiSkill 3: success ends an episode, and only a seeded reset leaves torch's generator alone.

Its objects come from a fixed seed, until a reset reconfigures it.
"""

from types import SimpleNamespace

import download_asset
import gymnasium
import torch
from submodules import submodule


class BaseEnv(gymnasium.Env):
    """It observes the step and a random goal. A positive action succeeds and earns 1, and any other hovers for 0.6.

    With `succeeds_at`, only that step succeeds, whatever the action.
    """

    device = torch.device("cpu")
    single_observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    single_action_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, succeeds_at=None, fails_at=None, has_assets=True):
        if not has_assets:
            assert download_asset.prompt_yes_no("Download the cube?")
        self.num_envs, self._succeeds_at, self._fails_at = num_envs, succeeds_at, fails_at
        self.observation_space = gymnasium.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.elapsed_steps, self._goals = torch.zeros(num_envs), torch.zeros(num_envs)
        self._reconfigure(2022)

    def reset(self, seed=None, options=None):
        rows = (options or {}).get("env_idx", torch.arange(self.num_envs))
        if (options or {}).get("reconfigure"):
            assert len(rows) == self.num_envs
            self._reconfigure(seed)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.elapsed_steps[rows], self._goals[rows] = 0, torch.rand(len(rows), generator=generator)
        return self._observe(), {
            "success": torch.zeros(self.num_envs, dtype=bool),
            "object_size": self._sizes,
        }

    def step(self, action):
        self.elapsed_steps += 1
        success = self.elapsed_steps == self._succeeds_at if self._succeeds_at else action[:, 0] > 0
        info = {
            "success": success,
            "object_size": self._sizes,
            **({"fail": self.elapsed_steps == self._fails_at} if self._fails_at else {}),
        }
        terminated = success | info.get("fail", False)
        return self._observe(), torch.where(success, 1.0, 0.6), terminated, terminated & False, info

    def _reconfigure(self, seed):
        self._sizes = torch.rand(self.num_envs, generator=torch.Generator().manual_seed(seed))

    def _observe(self):
        return torch.stack([self.elapsed_steps, self._goals], dim=1)


class TimeLimitWrapper(gymnasium.Wrapper):
    def __init__(self, env, max_episode_steps):
        super().__init__(env)
        self._max_episode_steps = max_episode_steps

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, self.unwrapped.elapsed_steps >= self._max_episode_steps, info


def limited(**arguments):
    return TimeLimitWrapper(BaseEnv(**arguments), 8)


class ManiSkillVectorEnv:
    """Resets inside its step, and moves the step's own info to `final_info`."""

    auto_reset, device = True, BaseEnv.device
    single_observation_space, single_action_space = BaseEnv.single_observation_space, BaseEnv.action_space

    def __init__(self, num_envs, **arguments):
        self._env, self.num_envs = limited(num_envs=num_envs, **arguments), num_envs

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        observation, reward, terminated, truncated, info = self._env.step(actions)
        if (ended := terminated | truncated).any():
            finals = {"final_observation": observation, "final_info": info}
            observation, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info.update(finals)
        return observation, reward, terminated, truncated, info


def made(num_envs):
    return gymnasium.make("PickCube-v1", num_envs=num_envs)


LIMITS = {"PickCube-v1": 8, "Walk-v1": 1000}
for name in LIMITS:
    gymnasium.register(name, "mani_skill:limited", disable_env_checker=True)
submodule("mani_skill.envs")
submodule("mani_skill.utils")
specs = {name: SimpleNamespace(uid=name, max_episode_steps=limit) for name, limit in LIMITS.items()}
submodule("mani_skill.utils.registration", REGISTERED_ENVS=specs)
