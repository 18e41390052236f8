"""rsl_rl's configuration. From version 4 it has `actor` and `critic`. Before, `policy` describes both.

Version 1, which legged_gym uses, keeps the runner's own keys under `runner`.
"""

from __future__ import annotations

from typing import Any

from .translation import Translation

_NOT_LEARNING = (
    *("seed", "device", "max_iterations", "check_for_nan", "torch_compile_mode"),
    *("experiment_name", "run_name", "logger", "wandb_*", "neptune_*", "upload_model", "store_code_state"),
    *("save_interval", "log_interval", "record_interval", "resume", "resume_path", "load_*", "checkpoint"),
)
_USUAL_CLASSES = (
    *("OnPolicyRunner", "PPO", "MLPModel", "RNNModel", "CNNModel", "GaussianDistribution"),
    *("ActorCritic", "ActorCriticRecurrent"),
)
_PPO = {
    "epochs": "num_learning_epochs",
    "minibatches": "num_mini_batches",
    "learning_rate": "learning_rate",
    "gamma": "gamma",
    "gae_lambda": "lam",
    "clip": "clip_param",
    "value_weight": "value_loss_coef",
    "entropy_weight": "entropy_coef",
    "max_gradient_norm": "max_grad_norm",
}
_STEPS = ("num_steps_per_env", "runner.num_steps_per_env")
_USUAL_MEMORY_SIZE = 256


def of_rsl_rl(runner: Any, precision: str | None = None) -> dict[str, Any]:
    """`precision` is what the simulator's training script sets."""
    if not runner:
        return {}
    keys = Translation("rsl_rl", runner)
    algorithm = str(keys.peek("algorithm.class_name", "runner.algorithm_class_name") or "PPO")
    algorithm = algorithm.replace(":", ".").rpartition(".")[2]
    if "PPO" not in algorithm or "AMP" in algorithm:
        return {"origin": "rsl_rl", "lacking_algorithm": algorithm}
    keys.skip(*_NOT_LEARNING, *(f"runner.{key}" for key in _NOT_LEARNING))
    keys.set("precision", precision)
    keys.agree("*class_name", *_USUAL_CLASSES)
    for part in (_env, _update, _networks, _cnn, _memory, _rnd, _symmetry):
        part(keys)
    return keys.result()


def _env(keys: Translation) -> None:
    keys.set("actor_groups", ["policy"])
    keys.set("critic_groups", ["critic"])
    keys.take("actor_groups", "obs_groups.actor", "obs_groups.policy")
    keys.take("critic_groups", "obs_groups.critic")
    keys.take("action_clip", "clip_actions")
    keys.set("random_ages", True)
    keys.take("random_ages", "init_at_random_ep_len")


def _update(keys: Translation) -> None:
    keys.take("ppo.fragment_steps", *_STEPS)
    for name, key in _PPO.items():
        keys.take(f"ppo.{name}", f"algorithm.{key}")
    keys.set("ppo.variant", "rsl_rl")
    keys.set("ppo.normalise_rewards", False)
    keys.agree("algorithm.optimizer", "adam")

    schedules = {"adaptive": "adaptive", "fixed": "constant"}
    keys.set("ppo.learning_rate_schedule", "constant")
    keys.take("ppo.learning_rate_schedule", "algorithm.schedule", convert=schedules.__getitem__)
    if keys.peek("algorithm.schedule") == "adaptive":
        keys.take("ppo.desired_kl", "algorithm.desired_kl")
    keys.skip("algorithm.desired_kl")
    clip = keys.peek("algorithm.clip_param")
    keys.take("ppo.value_clip", "algorithm.use_clipped_value_loss", convert=lambda on: clip if on else None)


def _networks(keys: Translation) -> None:
    keys.take("ppo.hidden", "actor.hidden_dims", "policy.actor_hidden_dims")
    keys.take("ppo.critic_hidden", "critic.hidden_dims", "policy.critic_hidden_dims")
    keys.take("ppo.activation", "actor.activation", "policy.activation", "critic.activation")
    # Its settings count on weights smaller than Corral's usual ones.
    keys.set("ppo.initial_weights", "small")
    keys.take(
        "ppo.normalise_observations",
        *("actor.obs_normalization", "policy.actor_obs_normalization", "empirical_normalization"),
        *("critic.obs_normalization", "policy.critic_obs_normalization"),
    )
    deviation = ("actor.distribution_cfg.init_std", "actor.init_noise_std", "policy.init_noise_std")
    keys.take("ppo.initial_deviation", *deviation)
    keys.set("ppo.deviation_type", "scalar")
    keys.take(
        "ppo.deviation_type",
        "actor.distribution_cfg.std_type",
        "actor.noise_std_type",
        "policy.noise_std_type",
    )
    keys.agree("*.learn_std", True)
    keys.agree("actor.distribution_cfg.std_range", [1e-6, 1e6])
    keys.agree("actor.stochastic", True)
    keys.skip("critic.noise_std_type")
    if keys.peek("actor.distribution_cfg.*") is not None:
        keys.skip("actor.noise_std_type")  # Isaac Lab keeps the older key, with its default.


def _cnn(keys: Translation) -> None:
    """`cnn_cfg` is one table, or has one for each camera."""

    def named(name: str) -> tuple[str, ...]:
        return tuple(f"{network}.cnn_cfg*.{name}" for network in ("actor", "critic"))

    channels = keys.peek(named("output_channels")[0])
    if not channels:
        return

    def for_each_layer(sizes: Any) -> Any:
        return sizes if isinstance(sizes, list) else [sizes] * len(channels)

    has_keypoints = "SpatialSoftmax" in str(keys.peek("actor.class_name"))
    keys.set("encoder", "spatial-softmax" if has_keypoints else "cnn")
    keys.take("channels", *named("output_channels"))
    keys.take("kernel_sizes", *named("kernel_size"), convert=for_each_layer)
    keys.set("strides", for_each_layer(1))
    keys.take("strides", *named("stride"), convert=for_each_layer)
    keys.agree(named("dilation"), 1, for_each_layer(1))
    keys.agree(named("flatten"), True)
    keys.agree(named("activation"), "elu" if has_keypoints else "relu")
    keys.agree(named("padding"), "zeros" if has_keypoints else "none")
    keys.agree("algorithm.share_cnn_encoders", False)
    if has_keypoints:
        keys.agree(("actor.class_name", "critic.class_name"), keys.peek("actor.class_name"))
        keys.agree(named("spatial_softmax*"), 1)


def _memory(keys: Translation) -> None:
    def named(*names: str) -> list[str]:
        return [f"{network}.{name}" for network in ("actor", "policy", "critic") for name in names]

    for network in ("actor", "policy", "critic"):
        if not keys.peek(f"{network}.rnn_type"):
            keys.skip(f"{network}.rnn_*")
    if not keys.peek("actor.rnn_type", "policy.rnn_type"):
        return
    keys.take("memory", *named("rnn_type"), convert=str.lower)
    keys.set("memory_size", _USUAL_MEMORY_SIZE)
    keys.take("memory_size", *named("rnn_hidden_dim", "rnn_hidden_size"))
    keys.take("memory_layers", *named("rnn_num_layers"))
    keys.set("ppo.sequence_steps", keys.peek(*_STEPS))


def _rnd(keys: Translation) -> None:
    """Its table may be there and yet be off."""
    if keys.peek("algorithm.rnd_cfg.weight") == 0 and not keys.names_in("algorithm.rnd_cfg.weight_schedule"):
        keys.skip("algorithm.rnd_cfg")


def _symmetry(keys: Translation) -> None:
    """Corral has no mirror loss without mirrored data. The host makes tables of the function."""
    table = "algorithm.symmetry_cfg"
    has_data, has_loss, function = (
        f"{table}.{key}" for key in ("use_data_augmentation", "use_mirror_loss", "data_augmentation_func")
    )
    if not (keys.peek(has_data) or keys.peek(has_loss)):
        keys.skip(table)
        return
    if not keys.peek(function):
        return
    keys.set("symmetry", "task")
    keys.set("mirrors", keys.original(function))
    keys.set("ppo.mirror_weight", 0.0)
    if keys.peek(has_loss):
        keys.take("ppo.mirror_weight", f"{table}.mirror_loss_coeff")
    keys.agree(has_data, True)
    keys.skip(function, has_loss, f"{table}.mirror_loss_coeff", f"{table}.env")
