"""What the hosts are told of how a run uses its envs. `Pool` takes it as `learning`."""

from collections.abc import Iterable
from typing import Any

from corral.config.run import RunSettings
from corral.data.spaces import AS_PREPARED, Description, has_open_side, leaves
from corral.host.envs.masking import mask_usage


def training_usage(config: RunSettings, action_mask: bool | None, takes_games: bool) -> dict[str, Any]:
    return {
        **batch_usage(config, config.envs_per_member),
        **kwargs_usage(config),
        **mask_usage(action_mask),
        **(game_usage(config, action_mask=action_mask) if takes_games else {}),
        "ranked_by": config.rank_by,
        "random_ages": config.random_ages,
        "finds_device": config.loop != "main",
    }


def batch_usage(config: RunSettings, envs: int) -> dict[str, Any]:
    """Tells a batched simulator's host that each member has so many rows."""
    return {
        "member_rows": envs,
        "own_policy": True,
        "follows_task": config.task_defaults,
        "info_rules": config.info_rules,
    }


def trained_usage(observation_space: Description) -> dict[str, Any]:
    """Tells the hosts which leaves a policy has learned to read as unbounded floats. A camera then stays one."""
    floats = [leaf for leaf in leaves(observation_space) if has_open_side(leaf.space)]
    return {"open_floats": [leaf.path for leaf in floats if AS_PREPARED not in leaf.space]}


def kwargs_usage(config: RunSettings, held_out: Iterable[str] = ()) -> dict[str, Any]:
    """Tells the hosts which setting to blame for an argument that the env does not take."""
    own = {key: "member_env_kwargs" for table in config.member_env_kwargs for key in table}
    return {"kwargs_set_by": own | dict.fromkeys(held_out, "eval_env_kwargs")}


def game_usage(config: RunSettings, **changes: Any) -> dict[str, Any]:
    """Tells the hosts that they may build a game of several agents, and how to seat it."""
    usage = {name: getattr(config, name) for name in ("agent_groups", "central_critic", "action_mask")}
    return {"games": usage | changes}
