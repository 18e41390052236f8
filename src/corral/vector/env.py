"""`make_vec`: supervised workers as a Gymnasium vector environment."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import Source
from corral.data import info_table
from corral.data.spaces import describe, signature
from corral.errors import ConfigError, also
from corral.pool.hosts import INTERRUPTED, Hosts, Reply, WouldDeadlock
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool
from corral.vector import infos
from corral.vector.opening import as_list, open_pool
from corral.vector.spaces import Rows, Tree, rebuild, single_spaces

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
ObservationMode = str | tuple[Space, Space] | None


def make_vec(
    env: Source | Sequence[Source],
    num_envs: int | None = None,
    *,
    workers: int | None = None,
    backend: str = "process",
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str | Callable[..., Any]] = (),
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    observation_mode: ObservationMode = None,
    gpus: int | str | Sequence[int | str] | None = None,
    gpu_share: float | None = None,
    python: str | Path | None = None,
    max_restarts: int | None = None,
    step_timeout_s: float | None = None,
    start_timeout_s: float | None = None,
    log_dir: str | Path | None = None,
) -> "CorralVectorEnv":
    """Run `num_envs` copies of an env in supervised worker processes.

    `env` is a Gymnasium id, `module:Id`, `module:callable`, a factory, or a list with one of them per env.
    A batched simulator is built once, with `num_envs` rows, or without that at its own size.
    `observation_mode` is Gymnasium's, for envs whose observations have different bounds. Without it they get
    a warning.
    The workers' output goes to files in `log_dir`, or else to unnamed ones that only incidents quote.
    The other arguments mean what the `corral train` flags of the same names do, with the same defaults.
    """
    settings = {name: value for name, value in locals().items() if name not in _NOT_SETTINGS}
    mode = parse_mode(autoreset_mode)
    _check_observation_mode(observation_mode)
    pool = open_pool(env, num_envs, log_dir, settings)
    pool.observation_mode = observation_mode if isinstance(observation_mode, str | None) else "different"
    try:
        envs = CorralVectorEnv(pool, mode)
        if observation_mode == "different":
            envs.observation_space = batch_differing_spaces(_each_observation_space(pool))
        elif isinstance(observation_mode, tuple):
            if signature(describe(observation_mode[1])) != signature(pool.description["observation_space"]):
                message = (
                    f"observation_mode gives one env the space {observation_mode[1]}, but the envs have "
                    f"{envs.single_observation_space}. Give the same keys, shapes and dtypes."
                )
                raise also(ConfigError(message), RuntimeError)
            envs.observation_space, envs.single_observation_space = observation_mode
    except BaseException:
        pool.close()
        raise
    return envs


_NOT_SETTINGS = ("env", "num_envs", "autoreset_mode", "observation_mode", "log_dir")


def _check_observation_mode(mode: Any) -> None:
    is_pair = isinstance(mode, tuple) and len(mode) == 2
    if is_pair and all(isinstance(space, Space) for space in mode):
        return
    if not isinstance(mode, str | None) or mode not in (None, "same", "different"):
        message = f"observation_mode is {mode!r}. Use 'same', 'different', or (the batch's space, one env's)."
        raise also(ConfigError(message), TypeError) if is_pair else ConfigError(message)


def _each_observation_space(pool: Pool) -> list[Space]:
    runs = pool.observation_spaces
    stops = [run.first_env for run in runs[1:]] + [pool.size]
    return [
        space
        for run, stop in zip(runs, stops, strict=True)
        for space in [rebuild(run.space)] * (stop - run.first_env)
    ]


def parse_mode(mode: AutoresetMode | str) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or str(mode).lower().replace("_", "").replace("-", "") == known.value.lower():
            return known
    raise ConfigError(f"autoreset_mode is {mode!r}. Use NextStep, SameStep or Disabled.")


class CorralVectorEnv(VectorEnv):
    """Behaves as `SyncVectorEnv` does, and adds `send`, `recv` and recovery from crashes."""

    def __init__(self, pool: Pool, mode: AutoresetMode) -> None:
        self._pool = pool
        self.autoreset_mode = mode
        self.num_envs = pool.size
        description = pool.description
        self.metadata = {**description["metadata"], "autoreset_mode": mode}
        self.render_mode = description["render_mode"]
        self.single_observation_space, self.single_action_space = single_spaces(pool)
        self._hosts = Hosts(pool, same_step=mode is AutoresetMode.SAME_STEP, info_format="columns")
        pool.keep_awake()
        self.observation_space = batch_space(self.single_observation_space, pool.size)
        self.action_space = batch_space(self.single_action_space, pool.size)
        arrays = self._arrays = self._hosts.arrays
        self._observations = Tree("obs", description["observation_space"], arrays)
        self._final_observations = Tree("final_obs", description["observation_space"], arrays)
        self._actions = Tree("action", description["action_space"], arrays)
        # A batched simulator has no table, and its replies never name one.
        self._table = infos.TableReader(arrays.get(info_table.NAME, np.empty(0)))
        self._ids = np.arange(pool.size)
        self._worker_of = np.array(pool.worker_of)
        self._ended = np.zeros(pool.size, bool)
        """The envs whose episode has ended, and that are yet to be reset."""
        self._all_true = np.ones(pool.size, bool)
        self._started = False
        self._interrupted = False
        """Set while a call changes this object, and so left set by one that did not finish."""
        self._last_ready: Sequence[int] = self._hosts.everyone

    @property
    def incidents(self) -> list[Incident]:
        """The last 100 failures of workers, oldest first."""
        return list(self._pool.incidents)

    @property
    def placements(self) -> list[Mapping[str, str]]:
        """Where each worker runs."""
        return self._pool.placements

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._require_open()
        mask = np.ones(self.num_envs, bool)
        if not isinstance(options, Mapping | None):
            raise also(ConfigError(f"options is {options!r}. Use a dict."), TypeError)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = self._checked_mask(options.pop("reset_mask"))
        arguments = [{"seed": one, "options": options} for one in self._seeds(seed)]
        self._interrupted = True
        replies = self._hosts.reset(mask, arguments)
        self._ended[mask] = False
        self._started = True
        self._last_ready = self._hosts.everyone
        everyone = {index: replies.get(index) for index in self._hosts.everyone}
        results = self._observations.read(slice(None)), self._info(everyone, slice(None), self.num_envs)
        self._interrupted = False
        return results

    def step(self, actions: Any) -> Step:
        self._send(self._hosts.everyone, slice(None), self.num_envs, actions)
        results = self._results(self._receive(self.num_envs), slice(None), self.num_envs)
        self._interrupted = False
        return results

    def send(self, actions: Any, env_ids: Sequence[int] | np.ndarray | None = None) -> None:
        """Start a step without waiting for it.

        `env_ids` says whose actions these are, and must cover whole workers. By default they are for the
        envs that the last `recv` returned, or after `reset` for all.
        """
        if env_ids is None:
            self._send(self._last_ready, *self._rows_of(self._last_ready), actions)
            self._interrupted = False
            return
        ids = np.asarray(env_ids)
        known = (
            ids.ndim == 1
            and ids.dtype.kind in "iu"
            and ids.size
            and 0 <= ids.min() <= ids.max() < self.num_envs
        )
        workers = sorted(set(self._worker_of[ids].tolist())) if known else []
        if not known or not np.array_equal(np.sort(ids), self._ids[self._rows_of(workers)[0]]):
            groups = ", ".join(f"{rows.start}-{rows.stop - 1}" for rows in self._pool.rows)
            raise ConfigError(
                f"env_ids must list whole workers, each env once. The workers hold envs {groups}."
            )
        self._send(workers, ids, len(ids), actions)
        self._interrupted = False

    def recv(self, min_envs: int = 1) -> Step:
        """Wait until at least `min_envs` envs have stepped, and return those that have, as `step` would.

        `info["env_id"]` says which envs the rows are.
        """
        self._require_open()
        if self._interrupted or self._hosts.interrupted:
            raise also(ConfigError(INTERRUPTED), ResetNeeded)
        if type(min_envs) is not int:
            min_envs = checked("min_envs", min_envs, values.whole(0))
        if not self._hosts.in_flight:
            message = "recv() would wait for ever, because no step is in flight. Call send() first."
            raise also(ConfigError(message), NoAsyncCallError)
        self._interrupted = True
        replies = self._receive(max(min_envs, 1))
        self._last_ready = list(replies)
        rows, count = self._rows_of(self._last_ready)
        results = self._results(replies, rows, count)
        info = results[-1]
        info["env_id"] = self._ids[rows].copy()
        info["_env_id"] = self._all_true[:count].copy()
        self._interrupted = False
        return results

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute that is not callable."""
        self._require_open()
        return tuple(self._hosts.call("call", name, dict.fromkeys(range(self.num_envs), (args, kwargs))))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env: one value for all, or a list or tuple with one each."""
        self._require_open()
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ConfigError(
                f"set_attr got {len(values)} values for {self.num_envs} envs. Give one per env."
            )
        self._hosts.call("set", name, dict(enumerate(values)))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, workers: Sequence[int], rows: Rows, count: int, actions: Any) -> None:
        self._require_open()
        if self._interrupted or self._hosts.interrupted:
            raise also(ConfigError(INTERRUPTED), ResetNeeded)
        if not self._started:
            raise also(
                ConfigError("The envs have not started. Call reset() before the first step."), ResetNeeded
            )
        if not self._hosts.in_flight.isdisjoint(workers):
            message = "Some of these envs are still in a step. Call recv() or reset() first."
            raise also(ConfigError(message), AlreadyPendingCallError)
        if self.autoreset_mode is AutoresetMode.DISABLED and self._ended[rows].any():
            message = (
                f"Envs {self._ids[rows][self._ended[rows]].tolist()} have ended, and auto-reset is off. "
                "Call reset(options={'reset_mask': mask}) first."
            )
            raise also(ConfigError(message), AssertionError)
        self._actions.write(rows, count, actions)
        self._arrays["command"][rows] = self._ended[rows]
        self._interrupted = True
        self._hosts.send(workers)

    def _receive(self, envs: int) -> dict[int, Reply]:
        try:
            return self._hosts.receive(envs)
        except WouldDeadlock:
            self._interrupted = False
            raise

    def _results(self, replies: Mapping[int, Reply], rows: Rows, count: int) -> Step:
        arrays = self._arrays
        terminated, truncated = arrays["terminated"][rows].copy(), arrays["truncated"][rows].copy()
        if not self._hosts.same_step:
            self._ended[rows] = terminated | truncated
        info = self._info(replies, rows, count)
        return self._observations.read(rows), arrays["reward"][rows].copy(), terminated, truncated, info

    def _info(self, replies: Mapping[int, Reply], rows: Rows, count: int) -> dict[str, Any]:
        """The batched info. If every worker's reply names one form of the shared table, it is read from there."""
        first, *others = replies.values()
        if not first and not any(others):
            return {}
        if (
            first
            and len(first) == 1
            and type(form := first.get("info")) is bytes
            and others.count(first) == len(others)
        ):
            return self._table.batched(form, rows, count)
        return self._merged_info(replies, count)

    def _merged_info(self, replies: Mapping[int, Reply], count: int) -> dict[str, Any]:
        pieces: list[infos.Piece] = []
        finals: list[infos.Piece] = []
        final_observations = []
        restarted = []
        offset = 0
        for index, reply in replies.items():
            rows = self._pool.rows[index]
            positions = range(offset, offset + rows.stop - rows.start)
            offset = positions.stop
            if not reply:
                continue
            packed = reply.get("info", {})
            pieces.append((positions, self._table.columns(packed, rows) if type(packed) is bytes else packed))
            ended = reply.get("ended", [])
            if "restarted" in reply:
                restarted.append((positions, reply["restarted"]))
                ended = np.flatnonzero(reply["restarted"]).tolist() if self._hosts.same_step else []
            if ended:
                ended_positions = [positions[local] for local in ended]
                finals.append((ended_positions, reply.get("final_info", {})))
                values = [self._final_observations.read_one(rows.start + local) for local in ended]
                final_observations.append((ended_positions, values))
        info = infos.merge(pieces, count)
        for key, parts in (
            ("final_obs", final_observations),
            ("final_info", finals),
            ("restarted", restarted),
        ):
            if parts:
                infos.add(info, key, parts, count)
        return info

    def _rows_of(self, workers: Sequence[int]) -> tuple[Rows, int]:
        """The envs of these workers (in rising order), and their number."""
        rows = self._pool.rows
        if workers[-1] - workers[0] == len(workers) - 1:
            start, stop = rows[workers[0]].start, rows[workers[-1]].stop
            return slice(start, stop), stop - start
        ids = np.concatenate([self._ids[rows[index]] for index in workers])
        return ids, len(ids)

    def _seeds(self, seed: int | Sequence[int | None] | None) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        is_one = isinstance(seed, int | np.integer)
        seeds = [int(seed) + index for index in range(self.num_envs)] if is_one else as_list(seed) or []  # type: ignore[arg-type]
        if len(seeds) != self.num_envs or not all(
            one is None or (isinstance(one, int | np.integer) and one >= 0) for one in seeds
        ):
            raise ConfigError(
                f"seed is {seed!r}. Use a whole number of at least 0, or a list of {self.num_envs}."
            )
        return [None if one is None else int(one) for one in seeds]

    def _checked_mask(self, mask: Any) -> np.ndarray:
        mask = np.asarray(mask)
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            message = f"reset_mask must be {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}."
            raise ConfigError(message) if mask.dtype == bool else also(ConfigError(message), TypeError)
        if not mask.all() and (self._interrupted or self._hosts.interrupted):
            raise also(ConfigError(INTERRUPTED), ResetNeeded)
        if not mask.all() and (not self._started or self._hosts.in_flight):
            raise ConfigError("A reset_mask needs envs that have been reset once, with no step in flight.")
        return mask

    def _require_open(self) -> None:
        if self._pool.closed:
            raise also(
                ConfigError("This vector env is closed. Make a new one with make_vec."),
                ClosedEnvironmentError,
            )
