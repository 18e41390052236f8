"""`Sampler`: the user's own torch policy, run in supervised actors."""

import dataclasses
import functools
import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from corral.collection import transfer
from corral.collection.allocation import EnvAllocation
from corral.collection.collector import OUTCOMES
from corral.collection.fragment_sources import open_source
from corral.collection.source import RolloutJob, Simulation
from corral.collection.user_policy import Interface, UserPolicy, as_tensor, lost_to_float32
from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import MAX_ENVS, Source
from corral.data.shared import Arrays, Layout
from corral.data.spaces import assemble, leaves
from corral.data.tensors import tensor_of, to_numpy
from corral.devices.machine import usable_cores
from corral.errors import ConfigError, also, warn
from corral.learning.fragment import Fragment
from corral.pool import calls
from corral.pool.incident import Incident
from corral.vector.opening import as_list, log_folder, simulator_config
from corral.vector.spaces import rebuild

_LONGEST_EPISODE = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps:
    """CPU tensors, or trees of them. The leading axes are [envs, time], or [time] in an episode."""

    observation: Any
    action: Any
    reward: torch.Tensor
    next_observation: Any
    """What the step led to: at an episode's end, its final observation."""
    terminated: torch.Tensor
    truncated: torch.Tensor
    valid: torch.Tensor
    """False for the step in which a worker crashed. It is also truncated; leave it out of every loss."""
    extras: dict[str, torch.Tensor]
    state: Any
    """The state that the policy was given."""
    policy_version: int
    """How many times `update_policy` had been called."""
    info: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The numbers in each step's info, by key. NaN where a step's info lacks one."""


class _Policy(NamedTuple):
    """These change together, in one assignment that no interrupt can split."""

    original: Callable[..., Any]
    packed: bytes
    version: int


class Sampler:
    """Collects experience with `policy(observation, state) -> (action, extras, state)`, which acts on a batch.

    Each worker runs a CPU copy of the policy on its own envs. `initial_state` is one env's recurrent state at
    the start of an episode: a tensor or a tuple of tensors. The other settings are those of `make_vec`.

    After an interrupted call, the next one starts new episodes.
    """

    def __init__(
        self,
        env: Source | Sequence[Source],
        policy: Callable[..., Any],
        *,
        num_envs: int | None = None,
        fragment_steps: int = 128,
        initial_state: torch.Tensor | tuple[torch.Tensor, ...] | None = None,
        seed: int = 0,
        log_dir: str | Path | None = None,
        **settings: Any,
    ) -> None:
        config = simulator_config(env, settings)
        default_envs = config.listed_envs or 4 * (config.workers or usable_cores())
        self.num_envs = checked(
            "num_envs", default_envs if num_envs is None else num_envs, values.whole(1, MAX_ENVS)
        )
        self.fragment_steps = checked("fragment_steps", fragment_steps, values.whole(1))
        seed = checked("seed", seed, values.whole(0))
        if self.num_envs < config.listed_envs:
            raise ConfigError(
                f"num_envs is {self.num_envs}, but {config.listed_envs} factories were given. Leave num_envs out."
            )
        states = _state_arrays(initial_state)
        self._policy = _Policy(policy, transfer.pack(policy), 0)
        self._source = open_source(
            Simulation(config, config.env_sources(self.num_envs), seed, log_folder(log_dir))
        )
        try:
            description = self._source.pool.description
            self.observation_space = rebuild(description["observation_space"])
            self.action_space = rebuild(description["action_space"])
            self._interface = Interface(
                observation_space=description["observation_space"],
                action_space=description["action_space"],
                initial_state=states,
                state_is_tuple=isinstance(initial_state, tuple),
                seed=seed,
            )
            self._extras = self._try(self._policy.packed)
            make_policy = functools.partial(UserPolicy, self._interface)
            allocation = EnvAllocation(1, self.num_envs, seed)
            self._source.start_policy(
                make_policy, allocation, self._extras, self.fragment_steps, info_format="numbers"
            )
        except BaseException:
            self.close()
            raise
        self._fragments = 0
        self._delivered: dict[int, tuple[int, int]] = {}
        self._restart = False
        self._interrupted = False
        """Set while a call uses the workers, and so left set by one that did not finish."""
        self._unfinished_update: calls.Call | None = None
        self._warned_keys: set[str] = set()

    @property
    def incidents(self) -> list[Incident]:
        """The last 100 failures of workers, oldest first."""
        return list(self._source.pool.incidents)

    @property
    def placements(self) -> list[Mapping[str, str]]:
        """Where each worker runs."""
        return self._source.pool.placements

    def fragment(self) -> Steps:
        """The next `fragment_steps` steps of every env. Episodes go on from one call to the next."""
        self._begin()
        steps = self._as_steps(self._next())
        self._interrupted = False
        return steps

    def sample(self, steps: int) -> Steps:
        """As many whole fragments as hold at least `steps` valid steps over all envs, joined in time."""
        missing = checked("steps", steps, values.whole(1))
        pieces = []
        self._begin()
        while missing > 0:
            pieces.append(self._next())
            missing -= np.count_nonzero(pieces[-1]["valid"])
        joined = self._as_steps(_joined(pieces))
        self._interrupted = False
        return joined

    def episodes(self, per_env: int = 1) -> list[Steps]:
        """Start afresh, and play exactly `per_env` whole episodes on every env. They come in the envs' order."""
        per_env = checked("per_env", per_env, values.whole(1))
        self._begin()
        self._restart = True
        pieces = []
        finished = np.zeros(self.num_envs, int)
        steps_without_end = np.zeros(self.num_envs, int)
        while (finished < per_env).any():
            piece = self._next()
            pieces.append(piece)
            ended = piece["terminated"] | piece["truncated"]
            finished += (ended & piece["valid"]).sum(axis=1)
            steps_without_end = np.where(ended.any(axis=1), 0, steps_without_end + self.fragment_steps)
            if steps_without_end.max() > max(
                _LONGEST_EPISODE, self._source.pool.description["time_limit"] or 0
            ):
                raise ConfigError(f"An episode has passed {_LONGEST_EPISODE:,} steps. Set max_episode_steps.")
        arrays = _joined(pieces)
        episodes = []
        for env in range(self.num_envs):
            for span in _whole_episodes(arrays, env)[:per_env]:
                episodes.append(self._as_steps({name: array[env, span] for name, array in arrays.items()}))
        self._interrupted = False
        return episodes

    def update_policy(self, policy: Callable[..., Any] | Mapping[str, torch.Tensor] | None = None) -> None:
        """Act from now on with the first policy as it is now, with another one, or with a `state_dict`."""
        original = self._policy.original
        if isinstance(policy, Mapping):
            copy = pickle.loads(self._policy.packed)
            if not isinstance(copy, torch.nn.Module):
                raise ConfigError(
                    "Only a module takes a state_dict. Load it yourself, then call update_policy()."
                )
            try:
                copy.load_state_dict(policy)
            except RuntimeError as error:
                raise also(
                    ConfigError(f"The state_dict does not fit the policy. {error}"), RuntimeError
                ) from None
            packed = transfer.pack(copy)
        elif policy is None or policy is original:
            packed = transfer.pack(original)
        else:
            original, packed = policy, transfer.pack(policy)
            if self._try(packed) != self._extras:
                raise ConfigError(
                    "The new policy's extras differ from the first one's. Make a new Sampler for it."
                )
        self._policy = _Policy(original, packed, self._policy.version + 1)

    def update_env(self, update: Source | Sequence[Source]) -> None:
        """Call `update(env)` on every env, or one of a list on each, and start new episodes.

        If it returns an env, that takes the old one's place. A worker that replaces a crashed one repeats all
        updates in order.
        """
        listed = as_list(update)
        given = [update] * self.num_envs if listed is None else listed
        updates = [checked("update", one, values.importable) for one in given]
        if len(updates) != self.num_envs:
            raise ConfigError(
                f"update_env got {len(updates)} updates for {self.num_envs} envs. Give one per env."
            )
        call = calls.Call(
            self._source.pool, "update", "update_env", dict(enumerate(updates)), uuid.uuid4().hex
        )
        self._begin()
        self._restart = True
        self._unfinished_update = call
        self._finish_update()
        self._interrupted = False

    def close(self) -> None:
        self._source.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _try(self, packed: bytes) -> Layout:
        """Call the copy that the workers will get, here, where a mistake can be explained at once."""
        space = self._interface.observation_space
        for leaf in [*leaves(space), *leaves(self._interface.action_space)]:
            if leaf.dtype == "O":
                raise ConfigError(
                    f"{leaf.label('space')} is a {leaf.space['kind']}, which no tensor holds. Wrap the env."
                )
        samples = [rebuild(leaf.space).sample() for leaf in leaves(space)]
        trial = UserPolicy(self._interface, slice(0, 3))
        try:
            trial.load(packed)
            trial.begin(0, 1)
            _, extras = trial.act([np.stack([sample] * 3) for sample in samples], np.ones(3, bool), 0)
        except Exception as error:
            raise ConfigError(
                f"policy(observation, state) failed on a batch of CPU tensors: {error}"
            ) from error
        return {name: (array.shape[1:], array.dtype.str) for name, array in extras.items()}

    def _begin(self) -> None:
        """Start a call that uses the workers. First put right whatever an interrupt has left."""
        if self._source.pool.closed:
            raise ConfigError("This Sampler is closed. Make a new one.")
        if self._interrupted:
            self._restart = True
            self._delivered.clear()
            self._source.abandon()
            self._finish_update()
        self._interrupted = True

    def _finish_update(self) -> None:
        """An update that may have reached some envs goes on to the others."""
        if call := self._unfinished_update:
            call.run(self._source.pool.replace)
            self._unfinished_update = None
            call.results()

    def _next(self) -> Arrays:
        number = self._fragments
        self._fragments += 1
        self._source.request(
            RolloutJob(
                weights=self._weights, number=number, version=self._policy.version, restart=self._restart
            )
        )
        self._restart = False
        arrays = _flat(self._source.receive(copy=True).fragment)
        self._warn_of_lost_precision(arrays)
        return arrays

    def _warn_of_lost_precision(self, arrays: Arrays) -> None:
        for index, leaf in enumerate(leaves(self._interface.observation_space)):
            key = leaf.label("observation")
            if (
                key not in self._warned_keys
                and (value := lost_to_float32(arrays[f"obs.{index}"])) is not None
            ):
                self._warned_keys.add(key)
                warn(
                    f"{key} has values near {value:.6g} whose changes vanish in the float32 that the policy "
                    "and Steps get. Subtract their offset in a wrapper."
                )

    def _weights(self, rows: slice) -> bytes | None:
        """The policy travels only when it has changed, or a worker may be new."""
        now = (self._policy.version, self._source.pool.restarts)
        before, self._delivered[rows.start] = self._delivered.get(rows.start), now
        return None if before == now else self._policy.packed

    def _as_steps(self, arrays: Arrays) -> Steps:
        def group(prefix: str) -> dict[str, torch.Tensor]:
            return {
                name.removeprefix(prefix): as_tensor(array)
                for name, array in arrays.items()
                if name.startswith(prefix)
            }

        interface = self._interface
        return Steps(
            observation=assemble(interface.observation_space, iter(group("obs.").values())),
            next_observation=assemble(interface.observation_space, iter(group("next.").values())),
            action=assemble(interface.action_space, iter(group("action.").values())),
            extras=group("user."),
            info=group("info."),
            state=interface.state(list(group("state.").values())),
            policy_version=self._policy.version,
            **{name: as_tensor(arrays[name]) for name in OUTCOMES},
        )


def _state_arrays(initial_state: Any) -> tuple[np.ndarray, ...]:
    if initial_state is None:
        return ()
    parts = initial_state if isinstance(initial_state, tuple) else (initial_state,)
    try:
        return tuple(to_numpy(tensor_of(part)) for part in parts)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"initial_state is {initial_state!r}. Use one env's state: a tensor, or a tuple of tensors."
        ) from None


def _flat(fragment: Fragment) -> Arrays:
    """The only member's arrays by name, each [envs, time, ...]."""
    arrays = {name: getattr(fragment, name) for name in OUTCOMES} | dict(fragment.extras)
    arrays |= {f"info.{key}": values for key, values in fragment.infos.items()}
    arrays |= {f"action.{index}": leaf for index, leaf in enumerate(fragment.actions)}
    for index, (seen, final) in enumerate(
        zip(fragment.observations, fragment.final_observations, strict=True)
    ):
        following = seen[:, :, 1:].copy()
        following[fragment.ended] = final[fragment.ended]
        following[~fragment.valid] = seen[:, :, :-1][~fragment.valid]
        arrays |= {f"obs.{index}": seen[:, :, :-1], f"next.{index}": following}
    return {name: array[0] for name, array in arrays.items()}


def _whole_episodes(arrays: Arrays, env: int) -> list[slice]:
    """The steps of each episode that an env has finished, but for those that a crash cut short."""
    stops = np.flatnonzero(arrays["terminated"][env] | arrays["truncated"][env]) + 1
    spans = [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]
    return [span for span in spans if arrays["valid"][env, span.stop - 1]]


def _joined(pieces: Sequence[Arrays]) -> Arrays:
    """Only a key of the infos can be missing from a piece."""
    missing = np.full(pieces[0]["reward"].shape, np.nan)
    names = dict.fromkeys(name for piece in pieces for name in piece)
    return {name: np.concatenate([piece.get(name, missing) for piece in pieces], axis=1) for name in names}
