"""Stands in for Isaac Lab's tasks with several agents, whose spaces are methods, and for its way of joining them."""

import gymnasium
import isaaclab
import isaaclab_tasks
import torch
from submodules import submodule


class DirectMARLEnv(isaaclab.DirectRLEnv):
    """`left` observes the episode's step, and `right` its negative. Each earns 1 a step."""

    possible_agents = ("left", "right")

    def __init__(self, cfg, **options):
        super().__init__(cfg, **options)
        del self.single_observation_space, self.single_action_space, self.observation_space, self.action_space

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-9, 9, (1,))

    action_space = observation_space

    def step(self, actions):
        observations, *outcomes, extras = super().step(actions["left"] + actions["right"])
        finals = {agent: {"final_obs": own} for agent, own in extras.get("final_obs", {}).items()}
        return observations, *(dict.fromkeys(self.possible_agents, one) for one in outcomes), finals

    def _observe(self):
        ages = self.episode_length_buf[:, None].float()
        return {"left": ages, "right": -ages}


class Joined(isaaclab.DirectRLEnv):
    """It is its own `unwrapped`, and has few of the task's attributes."""

    single_observation_space = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(-9, 9, (2,)))
    single_action_space = observation_space = action_space = gymnasium.spaces.Box(-9, 9, (2,))

    def __init__(self, env):
        self.env, self.num_envs = env.unwrapped, env.unwrapped.num_envs

    def reset(self, seed=None, options=None):
        return joined(self.env.reset(seed, options)[0].values()), {}

    def step(self, action):
        by_agent = dict(zip(self.env.possible_agents, action.split(1, dim=1), strict=True))
        observations, rewards, fell, timed_out, extras = self.env.step(by_agent)
        finals = {"final_obs": joined(own["final_obs"] for own in extras.values())} if extras else {}
        return joined(observations.values()), sum(rewards.values()), fell["left"], timed_out["left"], finals


def joined(observations):
    return {"policy": torch.cat([*observations], dim=1)}


def unjoined():
    isaaclab.launches.append({})
    return DirectMARLEnv(isaaclab_tasks.task_configuration("Isaac-Pair"))


isaaclab_tasks.TASKS["Isaac-Pair"] = isaaclab_tasks.TASKS["Isaac-Direct"]
gymnasium.register("Isaac-Pair", "isaaclab_agents:DirectMARLEnv", disable_env_checker=True)
submodule("isaaclab.envs", multi_agent_to_single_agent=Joined)
