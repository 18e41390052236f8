"""Gymnasium's vector envs in any auto-reset mode. The other batched adapters say only where they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from typing import Any, Collection, ContextManager, Mapping

import numpy as np

from ...data.spaces import Description, describe, leaves, pick
from ...data.tensors import is_tensor, map_leaves, sent_to, to_numpy, without_gradients
from .. import own_modules
from ..envs import build
from ..simulators import shaping
from ..single import returns

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
_HONOUR_MASKS = ("SyncVectorEnv", "AsyncVectorEnv", "CorralVectorEnv")
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")


@dataclasses.dataclass(frozen=True)
class BuildRequest:
    """What a family's `make` is asked to build."""

    task: str
    rows: int
    limit: int | None
    kwargs: dict[str, Any]
    """The user's `env_kwargs`, which outrank the plan."""
    planned: dict[str, Any]
    """The device plan's arguments for this family. Empty if no GPU was requested."""
    module: str
    """The user's own module that registers the task, or an empty string."""
    seed: int | None
    """For what the simulator draws while it is built."""

    def require(self, *modules: str) -> Any:
        """Import these in order, and the user's module after them. Returns the first."""
        own_modules.allow(self.module)
        imported = [build.import_module(name) for name in (*modules, self.module) if name]
        return imported[0]

    @property
    def limit_argument(self) -> dict[str, int]:
        return {"max_episode_steps": self.limit} if self.limit else {}


def make(request: BuildRequest) -> Any:
    request.require("gymnasium")
    build.find_registered(request.task)  # For its imports, and its message about an unknown id.
    return request.require("gymnasium").make_vec(
        request.task, request.rows, **request.limit_argument, **request.kwargs
    )


class Adapter:
    """A batched simulator. What it returns may be tensors, and buffers that it overwrites later."""

    differs_by_position = False
    """Whether neighbouring rows are alike and distant ones are not, as with terrains."""
    ages = "episode_length_buf"
    """The attribute in which it counts each row's steps towards its time limit."""
    rebuilds_at_seed = False
    """Whether a seeded reset builds its scenes again, which may take as long as its construction."""
    is_for_learner = False
    """Set by the host. An adapter then ends episodes as the simulator's own trainers do."""
    needs_finals = True
    """Set by the host. False for a learner that does not read final observations."""
    open_floats: Collection[tuple] = ()
    """Set by the host. The paths of the observation's leaves that a trained policy reads as unbounded floats."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.rows = int(self.find("num_envs"))
        self.metadata = dict(self.find("metadata", {}))
        mode = self.metadata.pop("autoreset_mode", None) or self.find("autoreset_mode", None)
        if mode is None:
            mode = _customary_mode(build.layers(env)[-1], is_of_family=type(self) is not Adapter)
        self.autoreset: Any = getattr(mode, "value", mode)
        """None until the host has found it out by a trial."""
        if self.autoreset not in (NEXT_STEP, SAME_STEP, DISABLED, None):
            raise build.Refusal(
                f"metadata['autoreset_mode'] is {mode!r}. Use NextStep, SameStep or Disabled."
            )
        # A vector env that does not know `reset_mask` resets everything, so only those known to are asked.
        # Gymnasium's own learned it in 1.1, along with the attribute `autoreset_mode`.
        honours_masks = type(env).__name__ in _HONOUR_MASKS and hasattr(env, "autoreset_mode")
        known = self.autoreset == DISABLED or honours_masks
        self.partial_reset = bool(self.metadata.get("partial_reset", known))
        self.differs_by_position = self.metadata.get("interleave_members", self.differs_by_position)
        self.device: Any = self.find("device", None)
        """Where its tensors are, if it uses torch."""
        self.warnings: list[str] = []
        self.say: returns.Say = self.warnings.append
        """Takes the warnings of resets and steps. The host puts its own here."""

    def find(self, name: str, *default: Any) -> Any:
        """An attribute of the outermost layer that has it."""
        return getattr(self._owner(name), name, *default)

    def _owner(self, name: str) -> Any:
        return next((layer for layer in build.layers(self.env) if hasattr(layer, name)), self.env)

    def find_device(self) -> None:
        """Only an observation shows whether an unknown simulator gives tensors, and where."""
        if type(self) is Adapter and "torch" in sys.modules and type(self.env).__name__ not in _HONOUR_MASKS:
            with self.stepping():
                self.reset(0, None)

    def stepping(self) -> ContextManager[Any]:
        """Turns autograd off, as the simulators' own trainers do. Single envs in a vector env keep it, as elsewhere."""
        return contextlib.nullcontext() if type(self.env).__name__ in _HONOUR_MASKS else without_gradients()

    def spaces(self) -> tuple[Description, Description]:
        """One row's observation space and action space."""
        observation, action = (self.find(f"single_{name}_space") for name in ("observation", "action"))
        return describe(observation), describe(action)

    def time_limit(self) -> int | None:
        spec = self.find("spec", None)
        inner = [build.time_limit(one) for one in self.find("envs", [])[:1]]
        limits = (self.find("max_episode_steps", None), *inner, getattr(spec, "max_episode_steps", None))
        return next((int(limit) for limit in limits if limit), None)

    def reset(self, seed: int | None, options: Any) -> tuple[Any, dict]:
        observation, info = self._reset(seed=seed, options=options)
        first = pick(observation, leaves(self.spaces()[0])[0].path)
        self.device = first.device if is_tensor(first) else None
        return observation, info

    def reset_rows(self, mask: np.ndarray, options: Any) -> tuple[Any, dict]:
        """Only if `partial_reset`. The result is a whole batch, of which the other rows are not read."""
        return self._reset(options={**(options or {}), "reset_mask": mask.copy()})

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        """With `SAME_STEP`, the info should hold `final_obs`: a whole batch, or an object array of rows."""
        # With one flag there is no telling when its envs are reset, or why, so four values are refused.
        return returns.as_step_result(self.env.step(self.on_device(actions)), self.say, takes_four=False)

    def _reset(self, **arguments: Any) -> tuple[Any, dict]:
        result = returns.call_reset(self.env, self.env.reset, arguments, self.say)
        return returns.as_reset_result(result, self.find("single_observation_space", None), self.say)

    def on_device(self, tree: Any) -> Any:
        return map_leaves(to_numpy if self.device is None else functools.partial(sent_to, self.device), tree)

    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """`Host.call`, done once for the simulator. A result with one item per row is dealt out."""
        first = next(iter(arguments.values()))
        holder = self._holder_for(name)
        if operation == "is_wrapped":
            return dict.fromkeys(arguments, False)
        if operation == "call_each":
            self._call_each(name, list(arguments.values()))
            return {}
        sets_several_values = operation == "set" and len(set(map(id, arguments.values()))) > 1
        if operation == "update" or (sets_several_values and holder is None):
            raise TypeError("a batched simulator is one object, so its envs cannot be changed one by one")
        if operation == "set":
            self._set(holder, name, arguments)
            return dict.fromkeys(arguments)
        values, keywords = first if operation == "call" else ((), {})
        if holder is not None:
            found = holder.call(name, *values, **keywords)
        else:
            found = self.find(name, None) if name == "render_mode" else self.find(name)
            found = found(*values, **keywords) if operation == "call" and callable(found) else found
            found = to_numpy(found) if is_tensor(found) else found
        is_picture = name == "render" and getattr(found, "ndim", 0) == 3
        shape = (len(found),) if isinstance(found, (list, tuple)) else getattr(found, "shape", ())
        dealt = shape[:1] == (self.rows,) and not is_picture
        return {row: operation == "has" or (found[row] if dealt else found) for row in arguments}

    def is_method(self, name: str) -> bool:
        """True too where the envs are in other processes, and cannot be looked at."""
        holder = self._holder_for(name)
        if holder is None:
            return callable(self.find(name, None))
        owners = [layer for layer in _inner_layers(holder) if hasattr(layer, name)]
        return not owners or callable(getattr(owners[0], name))

    def all_layers(self) -> list[Any]:
        """The simulator's layers, and those of any single envs that it holds."""
        own = build.layers(self.env)
        return own + [inner for layer in own for inner in _inner_layers(layer)]

    def _holder_for(self, name: str) -> Any:
        """The vector env whose single envs are to be asked for this name. None if the simulator is asked itself."""
        holder = next((layer for layer in build.layers(self.env) if hasattr(layer, "set_attr")), None)
        return holder if holder is self.env or not hasattr(self._owner(name), name) else None

    def _set(self, holder: Any, name: str, values: dict[int, Any]) -> None:
        if holder is None:
            setattr(self._owner(name), name, next(iter(values.values())))
            return
        old = holder.get_attr(name) if len(values) < self.rows else [None] * self.rows
        holder.set_attr(name, [values.get(row, value) for row, value in enumerate(old)])

    def _call_each(self, name: str, rows: list[dict[str, float]]) -> None:
        """The simulator's method gets an array per key. Without one, each of its envs gets its own numbers."""
        if name == shaping.METHOD and shaping.reward_terms(self.env) is not None:
            shaping.set_factors(self.env, rows)
            return
        envs = [] if self.find(name, None) else self.find("envs", [])
        for env, own in zip(envs, rows):
            env.get_wrapper_attr(name)(dict(own))
        if not envs:
            self.find(name)({key: np.resize([own[key] for own in rows], self.rows) for key in rows[0]})

    def close(self) -> None:
        self.find("close", lambda: None)()


def final_observations_in(info: Mapping) -> Any:
    """The final observations in a step's info, under any of their usual keys. None if it has none."""
    return next((info[key] for key in FINAL_OBSERVATION_KEYS if key in info), None)


def is_one_per_row(value: Any) -> bool:
    """Whether it holds an object for each row, and is no batch of numbers."""
    return isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object)


def _inner_layers(vector: Any) -> list[Any]:
    """The layers of each single env that a vector env holds in this process."""
    envs = vars(vector).get("envs")
    return (
        [layer for env in envs if hasattr(env, "step") for layer in build.layers(env)]
        if type(envs) is list
        else []
    )


def _customary_mode(env: Any, is_of_family: bool) -> str | None:
    """The mode that the env's library had before modes were declared. None if the env need not follow it."""
    for base in type(env).__mro__:
        library = base.__module__.partition(".")[0]
        is_known = is_of_family or base.__name__ != "VectorEnv"
        if library in ("gymnasium", "gym") and base.__name__.endswith("VectorEnv") and is_known:
            return SAME_STEP if sys.modules[library].__version__.startswith("0.") else NEXT_STEP
    return NEXT_STEP if is_of_family else None
