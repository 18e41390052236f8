"""Stands in for Isaac Lab's tasks, their presets and their agent configurations.

Isaac-Lift is configured for rsl_rl, Isaac-Factory for rl_games, Isaac-Dance for AMP, and the others for nothing.
"""

from dataclasses import MISSING
from types import SimpleNamespace as Fields

import gymnasium
import isaaclab
import managers
from submodules import submodule

if isaaclab.VERSION == 2 and not isaaclab.launches:
    raise ModuleNotFoundError("No module named 'omni.kit'", name="omni.kit")

RSL_RL, RL_GAMES = "rsl_rl_cfg_entry_point", "rl_games_cfg_entry_point"
TASKS = {
    "Isaac-Managed": ("ManagerBasedRLEnv", ["critic", "policy"], []),
    "Isaac-Direct": ("DirectRLEnv", ["critic", "policy"], []),
    "Isaac-Managed-Camera": ("ManagerBasedRLEnv", ["camera"], []),
    "Isaac-Direct-Camera": ("DirectRLEnv", ["camera"], []),
    "Isaac-Lift": ("ManagerBasedRLEnv", ["perception", "policy", "privileged"], [RL_GAMES, RSL_RL]),
    "Isaac-Factory": ("DirectRLEnv", ["perception", "policy", "privileged"], [RL_GAMES]),
    "Isaac-Dance": ("DirectRLEnv", ["policy"], ["skrl_amp_cfg_entry_point"]),
}
if isaaclab.VERSION == 2:
    TASKS["Isaac-Managed-Play"] = TASKS["Isaac-Managed"]
PRESETS = {"physics": ("newton_mjwarp", "isaacsim_physx"), "presets": ("state", "small")}

for name, (kind, _, entries) in TASKS.items():
    agents = dict.fromkeys(entries, "agents:Configuration")
    gymnasium.register(name, f"isaaclab:{kind}", disable_env_checker=True, kwargs=agents)


class Configuration(Fields):
    def play_mode(self):
        self.rewards.alive.weight, self.rewards.spare_1 = 10, None


def task_configuration(task):
    return Configuration(
        scene=Fields(num_envs=4096),
        sim=Fields(device="cuda:0", dt=0.05, physics="newton_mjwarp", visualizer_cfgs=[]),
        decimation=2,
        episode_length_s=0.3,
        is_finite_horizon=False,
        seed=None,
        rewards=Fields(**managers.reward_terms()),
        scale_rewards_by_dt=False,
        alive_weight_later=None,
        groups=TASKS[task][1],
        trace=None,
        crash_at=None,
        **({"compute_final_obs": False} if isaaclab.VERSION == 3 else {}),
    )


def rsl_rl_configuration():
    algorithm = Fields(
        num_learning_epochs=2,
        num_mini_batches=2,
        learning_rate=7e-4,
        schedule="adaptive",
        desired_kl=0.02,
        gamma=0.98,
        lam=0.9,
        clip_param=0.25,
        use_clipped_value_loss=True,
        value_loss_coef=1.5,
        entropy_coef=0.004,
        max_grad_norm=0.7,
    )
    shared = {"num_steps_per_env": 6, "algorithm": algorithm, "clip_actions": 5.0}
    if isaaclab.VERSION == 2:
        policy = Fields(
            actor_hidden_dims=[8, 4],
            critic_hidden_dims=[16],
            activation="elu",
            init_noise_std=0.5,
            actor_obs_normalization=MISSING,
        )
        groups = {"policy": ["policy"], "critic": ["policy", "perception"]}
        return Fields(policy=policy, empirical_normalization=False, obs_groups=groups, **shared)
    actor = Fields(
        hidden_dims=[8, 4],
        activation="elu",
        obs_normalization=False,
        distribution_cfg=Fields(init_std=0.5),
        init_noise_std=MISSING,
    )
    return Fields(
        actor=actor,
        critic=Fields(hidden_dims=[16]),
        policy=MISSING,
        empirical_normalization=MISSING,
        obs_groups={"actor": ["policy"], "critic": ["policy", "perception"]},
        **shared,
    )


def rl_games_configuration():
    training = {"horizon_length": 8, "minibatch_size": 16384, "learning_rate": "1e-4", "lr_schedule": None}
    env = {"clip_actions": 1.0, "obs_groups": {"obs": ["policy", "perception"], "states": ["privileged"]}}
    network = {"mlp": {"units": [8], "activation": "relu"}, "rnn": {"name": "lstm", "units": 4}}
    return {"params": {"env": env, "network": network, "config": training}}


def load_cfg_from_registry(task, entry):
    if entry not in TASKS[task][2]:
        raise ValueError(f"{task} has no {entry}.")
    return rsl_rl_configuration() if entry == RSL_RL else rl_games_configuration()


def parse_env_cfg(task, device="cuda:0"):
    config = task_configuration(task)
    config.sim.device = device
    if task.endswith("-Play"):
        config.play_mode()
    return config


def resolve_task_config(task, entry, play_mode=False, overrides=None):
    """The preset `state` lets the actor read `perception`, and `small` narrows it."""
    assert overrides is not None, "Without them, the worker's own command line is read."
    config, agent = task_configuration(task), entry and load_cfg_from_registry(task, entry)
    for override in overrides:
        key, _, names = override.partition("=")
        for name in names.split(","):
            if name not in PRESETS.get(key, ()):
                raise ValueError(f"Unknown preset: {name}")
            if key == "physics":
                config.sim.physics = name
            elif name == "state":
                agent.obs_groups["actor"].append("perception")
            else:
                agent.actor.hidden_dims = [2]
    return config, agent


submodule(
    "isaaclab_tasks.utils",
    parse_env_cfg=parse_env_cfg,
    load_cfg_from_registry=load_cfg_from_registry,
    **({"resolve_task_config": resolve_task_config} if isaaclab.VERSION == 3 else {}),
)
