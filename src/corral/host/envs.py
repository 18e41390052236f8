"""The host: one worker's envs, stepped in turn into the step arrays."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import numpy as np

from . import build, history, infos, progress, spaces, steps
from .infos import Info
from .progress import ENV, Progress
from .shared import Arrays
from .trees import FLOAT32_MAX, ActionReader, BadValue, ObservationWriter


def episode_seed(key: int, episode: int) -> int:
    """31 bits, because some simulators keep their seed in a C int."""
    return int(np.random.SeedSequence([key, episode]).generate_state(1)[0]) >> 1


class Host:
    """Its public methods are the requests that a worker serves."""

    def __init__(self, tracker: Progress, recipes: Sequence[build.Recipe]) -> None:
        self.progress = tracker
        self.envs: list[Any] = []
        self._recipes = recipes
        self._builders: dict[int, Callable[[], Any]] = {}

    def build(self, count: int) -> dict[str, Any]:
        """Build envs until there are `count`, and describe them."""
        for index in range(len(self.envs), count):
            recipe = self._recipes[index]
            if id(recipe) not in self._builders:
                self.progress.enter(progress.IMPORT, index)
                self._builders[id(recipe)] = build.prepare(recipe)
            self.progress.enter(progress.CONSTRUCTION, index)
            self.envs.append(self._builders[id(recipe)]())
            self._check_spaces(self.envs[-1])
        env = self.envs[0]
        self.description: dict[str, Any] = {
            "batched": False,
            "observation_space": spaces.describe(env.observation_space),
            "action_space": spaces.describe(env.action_space),
            "time_limit": build.time_limit(env),
            "metadata": dict(getattr(env, "metadata", {})),
            "render_mode": getattr(env, "render_mode", None),
        }
        return self.description

    def record_into(self, arrays: Arrays) -> None:
        """Take this worker's rows of the history, before `attach`."""
        self._history = arrays

    def attach(self, arrays: Arrays, same_step: bool, info_format: str) -> None:
        """Take this worker's rows of the step arrays.

        Args:
            same_step: reset an env in the step that ends its episode, and not only when told.
            info_format: "columns" (batched by key), "dicts" (one per env), or "training": only the
                numbers of final infos, and observations and rewards must be finite.
        """
        space, self._training = self.description["observation_space"], info_format == "training"
        self.arrays, self._same_step, self._info_format = arrays, same_step, info_format
        self._actions = ActionReader(self.description["action_space"], arrays)
        self._writer = ObservationWriter("obs", space, arrays, self.progress, self._training)
        self._final_writer = ObservationWriter("final_obs", space, arrays, self.progress, self._training)
        self._recorder = history.Recorder(self._history, arrays)
        self._table_packer = infos.TablePacker()
        self._observations: list[Any] = [None] * len(self.envs)
        # A memoryview takes single values several times faster than an array does.
        views: list[Any] = [arrays[name].data for name in ("reward", "terminated", "truncated", "valid")]
        self._reward, self._terminated, self._truncated, self._valid = views
        self._all_false = memoryview(bytes(len(self.envs))).cast("?")
        self._all_true = memoryview(b"\1" * len(self.envs)).cast("?")

    def step(
        self, carried: dict[str, list] | None = None, resets: Sequence[dict[str, Any]] | None = None
    ) -> dict[str, Any] | None:
        """Give every env its command. Returns what cannot go through the arrays, or None if that is nothing.

        Args:
            carried: the leaves of the actions that have no fixed size.
            resets: per env, the arguments for a commanded reset.
        """
        commands = self.arrays["command"].tolist()
        actions = [] if resets else self._actions.read(carried)
        if not resets:
            self._recorder.note_actions()
        observations, reward, words = self._observations, self._reward, self.progress.words
        self._terminated[:] = self._truncated[:] = self._all_false
        self._valid[:] = self._all_true
        step_infos: list[Info] = []
        finals: dict[int, tuple[Info, dict[str, list]]] = {}
        self.progress.enter(progress.RESET if resets else progress.STEP)
        for index, env in enumerate(self.envs):
            words[ENV] = index
            if commands[index] == steps.STEP:
                observations[index], earned, terminated, truncated, info = env.step(actions[index])
                try:
                    reward[index] = earned
                except TypeError:
                    reward[index] = _lone_number(earned)
                if terminated or truncated:
                    self._terminated[index], self._truncated[index] = bool(terminated), bool(truncated)
                    if self._same_step:
                        finals[index] = (
                            infos.detached(info),
                            self._final_writer.write([observations[index]], index),
                        )
                        info = self._reset(index, {})
            else:
                reward[index], self._valid[index], info = 0.0, False, {}
                if commands[index] == steps.RESET:
                    info = self._reset(index, resets[index] if resets else {})
            step_infos.append(info)
        words[ENV] = progress.NO_ENV
        if self._training and not sum(map(abs, reward)) <= FLOAT32_MAX:
            words[ENV] = int(np.argmax(np.nan_to_num(np.abs(self.arrays["reward"]), nan=math.inf)))
            raise BadValue(f"reward is not finite ({reward[words[ENV]]})")
        return self._pack(step_infos, finals, self._writer.write(observations))

    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        """Apply one of `_OPERATIONS` to the envs that `arguments` lists.

        Returns their results, and any exception. That is the caller's to handle: the worker is still sound.
        """
        results = {}
        for index, argument in arguments.items():
            self.progress.enter(progress.CONSTRUCTION if operation == "update" else progress.CALL, index)
            try:
                results[index] = _OPERATIONS[operation](self.envs[index], name, argument)
                if operation == "update" and (env := results.pop(index)) is not None:
                    self._check_spaces(env)
                    self.envs[index] = env
            except Exception as error:
                return {}, (index, type(error).__name__, str(error))
        return results, None

    def close(self) -> None:
        for index, env in enumerate(self.envs):
            self.progress.enter(progress.CLOSE, index)
            env.close()

    def _reset(self, index: int, arguments: dict[str, Any]) -> Info:
        episode, key = int(self.arrays["episode"][index]), int(self.arrays["seed_key"][index])
        self.arrays["episode"][index] = episode + 1
        if key:
            arguments = {"seed": episode_seed(key, episode), **arguments}
        phase = self.progress.words[progress.PHASE]
        self.progress.enter(progress.RESET, index)
        env = self.envs[index]
        arguments = arguments and history.rewind(env, arguments)
        self._recorder.note_reset(index, env, arguments)
        self._observations[index], info = env.reset(**arguments)
        self.progress.enter(phase, index)
        return info

    def _pack(
        self, step_infos: list[Info], finals: dict[int, tuple], carried: dict[str, list]
    ) -> dict | None:
        if self._training:
            numbers = {index: infos.scalars(info) for index, (info, _) in finals.items() if info}
            return {"final_info": numbers} if numbers else None
        if not (finals or carried or any(step_infos)):
            return None
        as_dicts = self._info_format == "dicts"
        reply: dict[str, Any] = {"info": step_infos if as_dicts else self._table_packer.pack(step_infos)}
        if finals:
            final_infos = [info for info, _ in finals.values()]
            reply.update(
                ended=list(finals), final_info=final_infos if as_dicts else infos.columns(final_infos)
            )
        if carried:
            reply["carried"] = [(0, carried), *((index, final) for index, (_, final) in finals.items())]
        return reply

    def _check_spaces(self, env: Any) -> None:
        for name in ("observation_space", "action_space"):
            first, other = getattr(self.envs[0], name), getattr(env, name)
            if spaces.signature(spaces.describe(first)) != spaces.signature(spaces.describe(other)):
                raise build.Refusal(
                    f"Every env needs the same {name}, but one has {first} and another {other}."
                )


def _lone_number(reward: Any) -> float:
    if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise BadValue(f"reward is {reward!r}, but it must be one number")
    return float(np.asarray(reward).item())


def _call(env: Any, name: str, arguments: tuple[tuple, dict[str, Any]]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*arguments[0], **arguments[1]) if callable(found) else found


def _call_each(env: Any, name: str, values: dict[str, float]) -> None:
    env.get_wrapper_attr(name)(dict(values))


def _update(env: Any, _: str, update: Any) -> Any:
    """The env that is to take this one's place, if any."""
    result = (build.look_up(update) if isinstance(update, str) else update)(env)
    return result if hasattr(result, "observation_space") else None


def _is_wrapped(env: Any, name: str, _: None) -> bool:
    """Classes are compared by name, so that the worker need not import the wrapper's package."""
    return any(f"{c.__module__}.{c.__qualname__}" == name for e in build.layers(env) for c in type(e).__mro__)


_OPERATIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "call": _call,
    "call_each": _call_each,
    "get": lambda env, name, _: env.get_wrapper_attr(name),
    "has": lambda env, name, _: env.get_wrapper_attr(name) is not NotImplemented,
    "set": lambda env, name, value: env.set_wrapper_attr(name, value),
    "is_wrapped": _is_wrapped,
    "describe": lambda env, name, _: spaces.describe(getattr(env, name)),
    "update": _update,
}
