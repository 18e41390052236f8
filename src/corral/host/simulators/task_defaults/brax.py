"""The configuration of Brax's PPO. What it leaves out has Brax's own default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .translation import Translation

_NOT_LEARNING = ("num_timesteps", "num_envs", "num_evals", "num_eval_envs", "seed")
_OF_THE_ENV = ("episode_length", "action_repeat")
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
    "epochs": "num_updates_per_batch",
    "learning_rate": "learning_rate",
    "gamma": "discounting",
    "gae_lambda": "gae_lambda",
    "clip": "clipping_epsilon",
    "entropy_weight": "entropy_cost",
    "max_gradient_norm": "max_grad_norm",
    "hidden": "network_factory.policy_hidden_layer_sizes",
    "critic_hidden": "network_factory.value_hidden_layer_sizes",
    "normalise_observations": "normalize_observations",
}
_FEWEST_MINIBATCHES = 4


def of_brax(config: Mapping[str, Any], rows: int) -> dict[str, Any]:
    keys = Translation("Brax", config)
    keys.skip(*_NOT_LEARNING, *_OF_THE_ENV)
    keys.skip("reward_scaling")  # Rewards are scaled by Corral's rule.
    for name, value in _USUAL.items():
        keys.set(f"ppo.{name}", value)
    for name, key in _PPO.items():
        keys.take(f"ppo.{name}", key)
    # Brax collects until it has its count of minibatches. With fewer rows, Corral makes fewer instead.
    most = max(rows // config["batch_size"], _FEWEST_MINIBATCHES)
    keys.take("ppo.minibatches", "num_minibatches", convert=lambda count: min(most, count))
    keys.skip("batch_size")
    for name, role in (("actor_groups", "policy"), ("critic_groups", "value")):
        keys.set(name, ["state"])
        keys.take(name, f"network_factory.{role}_obs_key", convert=lambda key: [key])
    return keys.result()
