"""Supervised workers as a Stable-Baselines3 `VecEnv`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import Source
from corral.data import steps
from corral.data.spaces import CRITIC, bounded, has_open_side
from corral.errors import ConfigError, also
from corral.pool.hosts import INTERRUPTED, Hosts, WouldDeadlock
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool
from corral.vector.opening import open_pool
from corral.vector.share import Part
from corral.vector.spaces import Tree, rebuild, single_spaces

try:
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices
except ModuleNotFoundError as error:
    raise ImportError("corral.sb3 needs Stable-Baselines3. Run: pip install stable-baselines3") from error

__all__ = ["make_vec"]

_ACTION_BOUND = 100.0
"""For a batched simulator whose task does not clip its actions. So wide that PPO's are left as they are."""


def make_vec(
    env: Source | Sequence[Source] | Part,
    num_envs: int | None = None,
    *,
    seed: int | None = None,
    log_dir: str | Path | None = None,
    action_bound: float | None = None,
    groups: str | Sequence[str] | None = None,
    **settings: Any,
) -> "CorralVecEnv":
    """Takes the arguments of `corral.make_vec` except its two modes, and a `seed` for the first reset.

    `action_bound` closes the open sides of a continuous action space, which Stable-Baselines3 refuses. On a batched
    simulator it defaults to the task's own clip, or else 100.

    `groups` are the keys of a Dict observation to hand on. One name, not in a list, gives that group without the
    Dict. A task defaults to the groups that its own actor reads.

    `env` may also be a part of a shared simulator, which takes only `seed` and those two.
    """
    if isinstance(env, Part) and (settings or log_dir or num_envs not in (None, env.num_envs)):
        raise ConfigError(
            "A part is built already, so only seed, action_bound and groups can be given. "
            "Pass the rest to corral.share."
        )
    if seed is not None:
        seed = checked("seed", seed, values.whole(0))
    if action_bound is not None:
        action_bound = checked("action_bound", action_bound, values.positive)
    if groups is not None and not isinstance(groups, str):
        groups = checked("groups", groups, values.listed(str))
    pool = env.connect() if isinstance(env, Part) else open_pool(env, num_envs, log_dir, settings)
    try:
        envs = CorralVecEnv(pool, action_bound, groups)
    except BaseException:
        pool.close()
        raise
    if seed is not None:
        envs.seed(seed)
    return envs


def _action_space(description: Mapping[str, Any], own: spaces.Space, bound: float | None) -> spaces.Space:
    if bound is None and description["batched"]:
        clip = description["task_defaults"].get("action_clip", _ACTION_BOUND)
        bound = clip if np.isfinite(clip) else _ACTION_BOUND
    if bound is None or not has_open_side(description["action_space"]):
        return own
    return rebuild(bounded(description["action_space"], bound))


def _actor_groups(description: Mapping[str, Any]) -> Sequence[str] | None:
    """The groups to hand on by default. None for the whole observation."""
    present = description["observation_space"].get("keys", [])
    read = description.get("task_defaults", {}).get("actor_groups", [])
    is_open = description["batched"] and has_open_side(description["action_space"])
    if is_open and not read:
        read = [name for name in present if name != CRITIC]
    return read if read and {*read} < {*present} else None


def _observation_space(whole: spaces.Space, groups: str | Sequence[str] | None) -> spaces.Space:
    if groups is None:
        return whole
    if not isinstance(whole, spaces.Dict):
        raise ConfigError(f"groups chooses from a Dict observation, but this is a {type(whole).__name__}.")
    names = [groups] if isinstance(groups, str) else groups
    if not names or not {*names} <= {*whole.spaces}:
        raise ConfigError(f"groups is {groups!r}. Choose from {', '.join(whole.spaces)}.")
    return whole[groups] if isinstance(groups, str) else spaces.Dict([(name, whole[name]) for name in names])


class CorralVecEnv(VecEnv):
    """Like `make_vec_env`'s result, it reports finished episodes as `Monitor` does, in `info["episode"]`."""

    def __init__(
        self, pool: Pool, action_bound: float | None = None, groups: str | Sequence[str] | None = None
    ) -> None:
        self._groups = _actor_groups(pool.description) if groups is None else groups
        own_observations, own_actions = single_spaces(pool)
        shown_spaces = (
            _observation_space(own_observations, self._groups),
            _action_space(pool.description, own_actions, action_bound),
        )
        self._pool, self._hosts = pool, Hosts(pool, same_step=True, info_format="dicts")
        pool.keep_awake()
        observation_space = pool.description["observation_space"]
        action_space = pool.description["action_space"]
        self._observations = Tree("obs", observation_space, self._hosts.arrays)
        self._final_observations = Tree("final_obs", observation_space, self._hosts.arrays)
        self._actions = Tree("action", action_space, self._hosts.arrays)
        self._returns, self._lengths = np.zeros(pool.size), np.zeros(pool.size, int)
        self._created_at = time.time()
        self._started = False
        self._interrupted = False
        """Set while a call changes this object, and so left set by one that did not finish."""
        super().__init__(pool.size, *shown_spaces)
        # A Monitor knows better, for example when a wrapper outside it ends an episode at each lost life.
        self._has_monitor = self.env_is_wrapped(Monitor)
        self.metadata = {**pool.description["metadata"], **self.metadata}

    @property
    def incidents(self) -> list[Incident]:
        """The last 100 failures of workers, oldest first."""
        return list(self._pool.incidents)

    @property
    def placements(self) -> list[Mapping[str, str]]:
        """Where each worker runs."""
        return self._pool.placements

    def reset(self) -> Any:
        arguments = [
            {"seed": seed, **({"options": options} if options else {})}
            for seed, options in zip(self._seeds, self._options, strict=True)
        ]
        self._interrupted = True
        for index, reply in self._hosts.reset(np.ones(self.num_envs, bool), arguments).items():
            rows = self._pool.rows[index]
            self.reset_infos[rows] = reply["info"] if reply else [{} for _ in range(rows.start, rows.stop)]
        self._returns[:], self._lengths[:] = 0, 0
        observations = self._chosen(self._observations.read(slice(None)))
        self._reset_seeds()
        self._reset_options()
        self._started = True
        self._interrupted = False
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._require_whole()
        if self._hosts.in_flight:
            message = "A step is in flight. Call step_wait() or reset() first."
            raise also(ConfigError(message), AlreadyPendingCallError)
        self._actions.write_each(actions, self.num_envs)
        self._hosts.arrays["command"][:] = steps.STEP
        self._hosts.send(self._hosts.everyone)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict]]:
        self._require_whole()
        if not self._hosts.in_flight:
            raise also(ConfigError("No step is in flight. Call step_async() first."), NoAsyncCallError)
        self._interrupted = True
        try:
            replies = self._hosts.receive(self.num_envs)
        except WouldDeadlock:
            self._interrupted = False
            raise
        infos: list[dict] = [{} for _ in range(self.num_envs)]
        for index, reply in replies.items():
            rows = self._pool.rows[index]
            reply = reply or {}
            infos[rows] = reply.get("info", infos[rows])
            finals = dict(zip(reply.get("ended", ()), reply.get("final_info", ()), strict=True))
            finals.update({own: {"restarted": True} for own in range(len(reply.get("restarted", ())))})
            # An env that ended has been reset, so the reply's info is that of its reset.
            for own, final in finals.items():
                row = rows.start + own
                self.reset_infos[row] = infos[row]
                infos[row] = final
        arrays = self._hosts.arrays
        dones = arrays["terminated"] | arrays["truncated"]
        self._returns += arrays["reward"]
        self._lengths += arrays["valid"]
        for info, timed_out in zip(infos, (dones & ~arrays["terminated"]).tolist(), strict=True):
            info["TimeLimit.truncated"] = timed_out
        for row in np.flatnonzero(dones).tolist():
            infos[row]["terminal_observation"] = self._chosen(self._final_observations.read_one(row))
            if arrays["valid"][row] and not self._has_monitor[row]:
                totals = {"r": float(self._returns[row]), "l": int(self._lengths[row])}
                infos[row].setdefault("episode", {**totals, "t": time.time() - self._created_at})
            self._returns[row] = self._lengths[row] = 0
        observations = self._chosen(self._observations.read(slice(None)))
        results = observations, arrays["reward"].astype(np.float32), dones, infos
        self._interrupted = False
        return results

    def close(self) -> None:
        self._pool.close()

    def has_attr(self, attr_name: str) -> bool:
        try:
            return all(self._each("has", attr_name, None, None))
        except AttributeError:
            return False

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._each("get", attr_name, None, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._each("set", attr_name, value, indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._each("call", method_name, (method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        name = f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        return self._each("is_wrapped", name, None, indices)

    def get_images(self) -> list[np.ndarray | None]:
        return self.env_method("render")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chosen(self, observation: Any) -> Any:
        if self._groups is None:
            return observation
        if isinstance(self._groups, str):
            return observation[self._groups]
        return {name: observation[name] for name in self._groups}

    def _require_whole(self) -> None:
        if self._pool.closed:
            raise ConfigError("These envs are closed. Make new ones.")
        if self._interrupted or self._hosts.interrupted:
            raise also(ConfigError(INTERRUPTED), ResetNeeded)
        if not self._started:
            raise also(ConfigError("Call reset() before the first step."), ResetNeeded)

    def _each(self, operation: str, name: str, argument: Any, indices: VecEnvIndices) -> list[Any]:
        try:
            chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
            rows = [range(self.num_envs)[index] for index in chosen]
        except (IndexError, TypeError) as error:
            message = f"indices is {indices!r}. Use numbers of envs, from 0 to {self.num_envs - 1}."
            raise also(ConfigError(message), type(error)) from None
        arguments = dict.fromkeys(rows, argument)
        results = dict(zip(arguments, self._hosts.call(operation, name, arguments), strict=True))
        return [results[row] for row in rows]
