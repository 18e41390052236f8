"""The configuration of Brax's PPO. What it leaves out has Brax's own default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .translation import Translation

_NOT_LEARNING = ("num_timesteps", "num_envs", "num_evals", "num_eval_envs", "seed", "episode_length")
_USUAL = {
    "learning_rate_schedule": "constant",
    "gae_lambda": 0.95,
    "clip": 0.3,
    "value_weight": 0.25,
    "hidden": (32,) * 4,
    "critic_hidden": (256,) * 5,
    "activation": "silu",
}
_PPO = {
    "fragment_steps": "unroll_length",
    "minibatches": "num_minibatches",
    "epochs": "num_updates_per_batch",
    "learning_rate": "learning_rate",
    "gamma": "discounting",
    "gae_lambda": "gae_lambda",
    "clip": "clipping_epsilon",
    "value_clip": "clipping_epsilon_value",
    "entropy_weight": "entropy_cost",
    "max_gradient_norm": "max_grad_norm",
    "hidden": "network_factory.policy_hidden_layer_sizes",
    "critic_hidden": "network_factory.value_hidden_layer_sizes",
    "normalise_observations": "normalize_observations",
}


def of_brax(config: Mapping[str, Any], action_repeat: int) -> dict[str, Any]:
    """`action_repeat` is the one with which the env was built."""
    keys = Translation("Brax", config)
    keys.skip(*_NOT_LEARNING)
    keys.skip("num_resets_per_eval")  # That is how Brax gets new first states, which here every episode has.
    keys.agree("reward_scaling", 1)
    keys.agree("action_repeat", action_repeat)
    for name, value in _USUAL.items():
        keys.set(f"ppo.{name}", value)
    for name, key in _PPO.items():
        keys.take(f"ppo.{name}", key)
    keys.take("ppo.value_weight", "vf_loss_coefficient", convert=lambda weight: weight / 2)
    keys.take("minibatch_rows", "batch_size")
    for name, role in (("actor_groups", "policy"), ("critic_groups", "value")):
        keys.set(name, ["state"])
        keys.take(name, f"network_factory.{role}_obs_key", convert=lambda key: [key])
    return keys.result()
