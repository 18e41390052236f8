"""rl_games' configuration: the `params` of a training file. YAML reads 3e-4 as text, so numbers are converted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .translation import Translation

_NOT_LEARNING = (
    *("name", "full_experiment_name", "env_name", "env_config", "device", "device_name", "multi_gpu"),
    *("num_actors", "max_epochs", "max_frames", "score_to_win", "save_*", "player", "print_stats"),
    *("use_diagnostics", "games_to_track", "*summaries*", "force_interval_writer", "train_dir"),
)
_AS_IN_CORRAL = {
    "algo.name": ("a2c_continuous", "a2c_discrete"),
    "model.name": ("continuous_a2c_logstd", "discrete_a2c"),
    "*network.name": ("actor_critic",),
    "*network.central_value": (True,),
    "*.initializer.name": ("default",),
    "*.mu_init.name": ("default",),
    "*.sigma_init.name": ("const_initializer",),
    "*.fixed_sigma": (True,),
    "*.schedule_type": ("legacy",),
    "*.truncate_grads": (True,),
    "*.zero_rnn_on_done": (True,),
    "config.ppo": (True,),
    "config.normalize_advantage": (True,),
    "config.value_bootstrap": (True,),
    "config.clip_actions": (True,),
    "config.bounds_loss_coef": (0,),
}
_NUMBERS = {
    "learning_rate": "learning_rate",
    "gamma": "gamma",
    "gae_lambda": "tau",
    "clip": "e_clip",
    "entropy_weight": "entropy_coef",
    "max_gradient_norm": "grad_norm",
}
_SCHEDULES = {"adaptive": "adaptive", "linear": "linear"}
_SCHEDULES.update(dict.fromkeys(("fixed", "constant", "None"), "constant"))
_CRITIC = "config.central_value_config"
"""A critic with inputs, a network and an optimiser of its own."""


def of_rl_games(parameters: Mapping[str, Any], task_rows: int) -> dict[str, Any]:
    """The minibatch of `parameters` is meant for `task_rows` envs."""
    keys = Translation("rl_games", parameters)
    algorithm = keys.peek("algo.name") or "a2c_continuous"
    if algorithm not in (*_AS_IN_CORRAL["algo.name"], "sac"):
        return {"origin": "rl_games", "lacking_algorithm": algorithm}
    keys.skip("seed", "load_*", *(f"config.{key}" for key in _NOT_LEARNING))
    for key, values in _AS_IN_CORRAL.items():
        keys.agree(key, *values)
    _env(keys)
    if algorithm != "sac":
        _update(keys, task_rows)
        _networks(keys)
        _cnn(keys)
        _memory(keys)
    return keys.result()


def _env(keys: Translation) -> None:
    """Isaac Lab names the groups under `env`, and Isaac Gym's Dextreme tasks as each network's `inputs`."""
    keys.set("actor_groups", keys.names_in("network.inputs") or ["policy"])
    keys.set("critic_groups", keys.names_in(f"{_CRITIC}.network.inputs") or ["critic"])
    keys.take("actor_groups", "env.obs_groups.obs")
    keys.take("critic_groups", "env.obs_groups.states")
    keys.take("action_clip", "env.clip_actions", convert=float)
    keys.set("random_ages", False)  # The assembly tasks need all their episodes to end together.


def _update(keys: Translation, task_rows: int) -> None:
    def take(name: str, key: str, convert: Any = float) -> None:
        """The critic's value counts as taken too, where it is the same."""
        if keys.peek(f"config.{key}") is not None:
            keys.take(f"ppo.{name}", f"config.{key}", f"{_CRITIC}.{key}", convert=convert)

    horizon, clip = keys.peek("config.horizon_length"), keys.peek("config.e_clip")
    take("fragment_steps", "horizon_length", int)
    take("epochs", "mini_epochs", int)
    take("minibatches", "minibatch_size_per_env", lambda size: max(horizon // int(size), 1))
    take("minibatches", "minibatch_size", lambda size: max(horizon * task_rows // int(size), 1))
    for name, key in _NUMBERS.items():
        take(name, key)
    take("value_weight", "critic_coef", lambda weight: float(weight) / 2)
    take("value_clip", "clip_value", lambda on: float(clip) if on else None)
    take("normalise_observations", "normalize_input", bool)

    keys.set("ppo.learning_rate_schedule", "constant")
    take("learning_rate_schedule", "lr_schedule", _SCHEDULES.__getitem__)
    if keys.peek("config.lr_schedule") == "adaptive":
        take("desired_kl", "kl_threshold")
    keys.skip("config.kl_threshold")

    # Corral scales the rewards by the returns' deviation, which does the work of both keys.
    keys.agree("config.normalize_value", True)
    if keys.peek("config.normalize_value"):
        keys.skip("config.reward_shaper.scale_value")
    keys.agree("config.reward_shaper.scale_value", 1)


def _networks(keys: Translation) -> None:
    keys.take("ppo.hidden", "network.mlp.units")
    keys.take("ppo.critic_hidden", f"{_CRITIC}.network.mlp.units")
    keys.take("ppo.activation", "network.mlp.activation", f"{_CRITIC}.network.mlp.activation")
    # Its settings count on weights smaller than Corral's usual ones.
    keys.set("ppo.initial_weights", "small")
    keys.take("ppo.initial_deviation", "network.space.continuous.sigma_init.val", convert=math.exp)
    if keys.names_in(_CRITIC):
        keys.skip("network.separate")
    keys.agree("network.separate", True)


def _cnn(keys: Translation) -> None:
    layers = keys.peek("network.cnn.convs")
    if not layers or any(layer.get("padding") for layer in layers):
        return
    keys.set("encoder", "cnn")
    for name, key in (("channels", "filters"), ("kernel_sizes", "kernel_size"), ("strides", "strides")):
        keys.set(name, [layer.get(key) for layer in layers])
    keys.skip("network.cnn.convs")
    keys.agree("network.cnn.type", "conv2d")
    keys.agree("network.cnn.activation", "relu")


def _memory(keys: Translation) -> None:
    sequence = ("config.seq_length", "config.seq_len")
    if not keys.peek("network.rnn.name"):
        keys.skip(*sequence)
        return
    keys.take("memory", "network.rnn.name", f"{_CRITIC}.network.rnn.name", convert=str.lower)
    keys.take("memory_size", "network.rnn.units", f"{_CRITIC}.network.rnn.units")
    keys.take("memory_layers", "network.rnn.layers", f"{_CRITIC}.network.rnn.layers")
    keys.take("ppo.sequence_steps", *sequence)
    keys.agree("*.rnn.before_mlp", True)
