"""Supervised workers as a Stable-Baselines3 `VecEnv`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from corral.config.simulators import Source
from corral.errors import ConfigError
from corral.host import steps
from corral.pool.hosts import Hosts
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool
from corral.vector.opening import open_pool
from corral.vector.share import Part
from corral.vector.spaces import Tree, rebuild

try:
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices
except ModuleNotFoundError as error:
    raise ImportError("corral.sb3 needs Stable-Baselines3. Run: pip install stable-baselines3") from error

__all__ = ["make_vec"]


def make_vec(
    env: Source | Sequence[Source] | Part,
    num_envs: int | None = None,
    *,
    seed: int | None = None,
    log_dir: str | Path | None = None,
    **settings: Any,
) -> "CorralVecEnv":
    """Takes the arguments of `corral.make_vec` except `autoreset_mode`, and a `seed` for the first reset.

    `env` may also be a part of a shared simulator, which takes no other argument than `seed`.
    """
    if isinstance(env, Part) and (settings or log_dir or num_envs not in (None, env.num_envs)):
        raise ConfigError(
            "A part is built already, so only seed can be given. Pass the rest to corral.share."
        )
    envs = CorralVecEnv(
        env.connect() if isinstance(env, Part) else open_pool(env, num_envs, log_dir, settings)
    )
    if seed is not None:
        envs.seed(seed)
    return envs


class CorralVecEnv(VecEnv):
    """Like `make_vec_env`'s result, it reports finished episodes as `Monitor` does, in `info["episode"]`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._hosts = pool, Hosts(pool, same_step=True, info_format="dicts")
        observation_space, action_space = (
            pool.description["observation_space"],
            pool.description["action_space"],
        )
        self._observations = Tree("obs", observation_space, self._hosts.arrays)
        self._final_observations = Tree("final_obs", observation_space, self._hosts.arrays)
        self._actions = Tree("action", action_space, self._hosts.arrays)
        self._returns, self._lengths = np.zeros(pool.size), np.zeros(pool.size, int)
        self._created_at = time.time()
        super().__init__(pool.size, rebuild(observation_space), rebuild(action_space))
        # A Monitor knows better, for example when a wrapper outside it ends an episode at each lost life.
        self._has_monitor = self._wrapped_in(Monitor, None)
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
        for index, reply in self._hosts.reset(np.ones(self.num_envs, bool), arguments).items():
            rows = self._pool.rows[index]
            self.reset_infos[rows] = reply["info"] if reply else [{} for _ in range(rows.start, rows.stop)]
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        return self._observations.read(slice(None))

    def step_async(self, actions: np.ndarray) -> None:
        if self._hosts.in_flight or not self._hosts.arrays["episode"].all():
            raise ConfigError("Call reset() before the first step, and after a step that was interrupted.")
        self._actions.write(slice(None), self.num_envs, actions)
        self._hosts.arrays["command"][:] = steps.STEP
        self._hosts.send(self._hosts.everyone)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict]]:
        infos: list[dict] = [{} for _ in range(self.num_envs)]
        for index, reply in self._hosts.receive(self.num_envs).items():
            rows, reply = self._pool.rows[index], reply or {}
            infos[rows] = reply.get("info", infos[rows])
            finals = dict(zip(reply.get("ended", ()), reply.get("final_info", ()), strict=True))
            finals.update({own: {"restarted": True} for own in range(len(reply.get("restarted", ())))})
            for own, final in finals.items():
                self.reset_infos[rows.start + own], infos[rows.start + own] = infos[rows.start + own], final
        arrays = self._hosts.arrays
        dones = arrays["terminated"] | arrays["truncated"]
        self._returns += arrays["reward"]
        self._lengths += arrays["valid"]
        for info, timed_out in zip(infos, (dones & ~arrays["terminated"]).tolist(), strict=True):
            info["TimeLimit.truncated"] = timed_out
        for row in np.flatnonzero(dones).tolist():
            infos[row]["terminal_observation"] = self._final_observations.read_one(row)
            if arrays["valid"][row] and not self._has_monitor[row]:
                totals = {"r": float(self._returns[row]), "l": int(self._lengths[row])}
                infos[row].setdefault("episode", {**totals, "t": time.time() - self._created_at})
            self._returns[row] = self._lengths[row] = 0
        return self._observations.read(slice(None)), arrays["reward"].astype(np.float32), dones, infos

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
        return [found or wrapper_class is Monitor for found in self._wrapped_in(wrapper_class, indices)]

    def get_images(self) -> list[np.ndarray | None]:
        return self.env_method("render")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wrapped_in(self, wrapper: type, indices: VecEnvIndices) -> list[bool]:
        return self._each("is_wrapped", f"{wrapper.__module__}.{wrapper.__qualname__}", None, indices)

    def _each(self, operation: str, name: str, argument: Any, indices: VecEnvIndices) -> list[Any]:
        rows = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        arguments = dict.fromkeys(rows, argument)
        results = dict(zip(arguments, self._hosts.call(operation, name, arguments), strict=True))
        return [results[row] for row in rows]
