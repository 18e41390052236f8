"""The agent configurations that tasks ship for their usual trainers, in Corral's names.

The result has `origin`; `ppo`, with PPO's settings; and where the configuration says so the observation groups
`actor_groups` and `critic_groups`, a `memory` with its `memory_size`, and an `action_clip`.

rsl_rl and rl_games start from smaller weights than Corral's usual ones, and their settings count on it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_FEWEST_MINIBATCHES = 4
_USUAL_MEMORY_SIZE = 256


def of_rsl_rl(runner: Any) -> dict[str, Any]:
    """From version 4 it has `actor` and `critic`. Before, `policy` describes both."""
    if _get(runner, "algorithm", "clip_param") is None:  # Distillation, for one.
        return {}

    def algorithm(name: str) -> Any:
        return _get(runner, "algorithm", name)

    def network(name: str, older_name: str, role: str = "actor") -> Any:
        return _first(_get(runner, role, name), _get(runner, "policy", older_name))

    is_adaptive = algorithm("schedule") == "adaptive"
    ppo = {
        "fragment_steps": _first(
            _get(runner, "num_steps_per_env"), _get(runner, "runner", "num_steps_per_env")
        ),
        "epochs": algorithm("num_learning_epochs"),
        "minibatches": algorithm("num_mini_batches"),
        "learning_rate": algorithm("learning_rate"),
        "learning_rate_schedule": "adaptive" if is_adaptive else "constant",
        "desired_kl": algorithm("desired_kl") if is_adaptive else None,
        "gamma": algorithm("gamma"),
        "gae_lambda": algorithm("lam"),
        "clip": algorithm("clip_param"),
        "value_clip": algorithm("clip_param") if algorithm("use_clipped_value_loss") else None,
        "value_weight": algorithm("value_loss_coef"),
        "entropy_weight": algorithm("entropy_coef"),
        "max_gradient_norm": algorithm("max_grad_norm"),
        "hidden": network("hidden_dims", "actor_hidden_dims"),
        "critic_hidden": network("hidden_dims", "critic_hidden_dims", "critic"),
        "activation": network("activation", "activation"),
        "initial_weights": "small",
        "initial_deviation": _first(
            _get(runner, "actor", "distribution_cfg", "init_std"), network("init_noise_std", "init_noise_std")
        ),
        "normalise_observations": _first(
            network("obs_normalization", "actor_obs_normalization"), _get(runner, "empirical_normalization")
        ),
        "normalise_rewards": False,
    }
    actor_groups = _get(runner, "obs_groups", "actor") or _get(runner, "obs_groups", "policy") or ["policy"]
    memory_size = _first(
        network("rnn_hidden_dim", "rnn_hidden_dim"), _get(runner, "policy", "rnn_hidden_size")
    )
    return _present(
        origin="rsl_rl",
        ppo=_present(**ppo),
        actor_groups=list(actor_groups),
        critic_groups=list(_get(runner, "obs_groups", "critic") or ["critic"]),
        action_clip=_get(runner, "clip_actions"),
        **_memory(network("rnn_type", "rnn_type"), memory_size),
    )


def of_rl_games(parameters: Mapping[str, Any], task_rows: int) -> dict[str, Any]:
    """`parameters` are a training file's `params`, whose minibatch is meant for `task_rows` envs."""

    def config(name: str) -> Any:
        return _get(parameters, "config", name)

    def network(*path: str) -> Any:
        return _get(parameters, "network", *path)

    horizon, minibatch = config("horizon_length"), config("minibatch_size")
    is_sized = isinstance(horizon, int) and isinstance(minibatch, int)
    schedule = config("lr_schedule")
    critic_weight = _number(config("critic_coef"))
    log_deviation = network("space", "continuous", "sigma_init", "val")
    ppo = {
        "fragment_steps": horizon,
        "epochs": config("mini_epochs"),
        "minibatches": max(horizon * task_rows // minibatch, 1) if is_sized else None,
        "learning_rate": _number(config("learning_rate")),
        "learning_rate_schedule": schedule if schedule in ("adaptive", "linear") else "constant",
        "desired_kl": _number(config("kl_threshold")) if schedule == "adaptive" else None,
        "gamma": config("gamma"),
        "gae_lambda": config("tau"),
        "clip": config("e_clip"),
        "value_weight": None if critic_weight is None else critic_weight / 2,
        "entropy_weight": _number(config("entropy_coef")),
        "max_gradient_norm": config("grad_norm"),
        "hidden": network("mlp", "units"),
        "critic_hidden": _get(parameters, "config", "central_value_config", "network", "mlp", "units"),
        "activation": network("mlp", "activation"),
        "initial_weights": "small",
        "initial_deviation": None if log_deviation is None else math.exp(log_deviation),
        "normalise_observations": config("normalize_input"),
    }
    # Isaac Lab names the groups under `env`, and Isaac Gym's Dextreme tasks as each network's `inputs`.
    actor_groups = _get(parameters, "env", "obs_groups", "obs") or network("inputs")
    critic_inputs = _get(parameters, "config", "central_value_config", "network", "inputs")
    critic_groups = _get(parameters, "env", "obs_groups", "states") or critic_inputs
    return _present(
        origin="rl_games",
        ppo=_present(**ppo),
        actor_groups=list(actor_groups or ["policy"]),
        critic_groups=list(critic_groups or ["critic"]),
        action_clip=_number(_get(parameters, "env", "clip_actions")),
        **_memory(network("rnn", "name"), network("rnn", "units")),
    )


def of_brax(config: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """What the configuration leaves out has Brax's own default. Rewards are scaled by Corral's rule."""
    networks = config.get("network_factory", {})
    # Brax collects until it has its count of minibatches. With fewer rows, Corral makes fewer instead.
    minibatches = min(max(rows // config["batch_size"], _FEWEST_MINIBATCHES), config["num_minibatches"])
    ppo = {
        "fragment_steps": config["unroll_length"],
        "epochs": config["num_updates_per_batch"],
        "minibatches": minibatches,
        "learning_rate": config["learning_rate"],
        "learning_rate_schedule": "constant",
        "gamma": config["discounting"],
        "gae_lambda": config.get("gae_lambda", 0.95),
        "clip": config.get("clipping_epsilon", 0.3),
        "value_weight": 0.25,
        "entropy_weight": config["entropy_cost"],
        "max_gradient_norm": config.get("max_grad_norm"),
        "hidden": networks.get("policy_hidden_layer_sizes", (32,) * 4),
        "critic_hidden": networks.get("value_hidden_layer_sizes", (256,) * 5),
        "activation": "silu",
        "normalise_observations": config["normalize_observations"],
    }
    return {
        "origin": "Brax",
        "ppo": _present(**ppo),
        "actor_groups": [networks.get("policy_obs_key", "state")],
        "critic_groups": [networks.get("value_obs_key", "state")],
    }


def _get(config: Any, *path: str) -> Any:
    """From nested tables or objects. None for what is absent, or marked as missing."""
    for name in path:
        config = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return None if type(config).__name__ == "_MISSING_TYPE" else config


def _memory(kind: str | None, size: int | None) -> dict[str, Any]:
    """Empty for a network without memory. `size` defaults to rsl_rl's."""
    return {"memory": kind.lower(), "memory_size": size or _USUAL_MEMORY_SIZE} if kind else {}


def _number(value: Any) -> float | None:
    """YAML reads 3e-4 as text. None for what is no number, such as a reference to another file."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
