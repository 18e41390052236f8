"""The host: one worker's envs, stepped in turn into the step arrays."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from ...data import history, info_table, steps
from ...data.shared import Arrays
from .. import progress
from ..envs import build, generators, masking
from ..envs.blow_ups import BlowUps
from ..envs.notices import reply_key
from ..envs.probation import Probation
from ..envs.values import FLOAT32_MAX, NonFinite, lone_number, non_finite_rows
from ..infos import info_numbers, packing, step_numbers
from ..infos.packing import Info
from ..progress import ENV, Progress
from . import returns
from .holder import EnvHolder
from .own_state import OwnStates
from .trees import ActionReader, NotFinite, ObservationWriter

_BOOLS = (bool, np.bool_)


class Host(EnvHolder):
    """Its public methods are the requests that a worker serves."""

    def __init__(self, tracker: Progress, recipes: Sequence[build.Recipe]) -> None:
        super().__init__(tracker, recipes)
        self._probation = Probation()

    def record_into(self, arrays: Arrays) -> None:
        """Take this worker's rows of the history, before `attach`."""
        self._history = arrays

    def attach(self, arrays: Arrays, same_step: bool, info_format: str) -> None:
        """Take this worker's rows of the step arrays.

        Args:
            same_step: reset an env in the step that ends its episode, and not only when told.
            info_format: "columns" (batched by key), "dicts" (one per env), or "training": only the
                numbers of final infos, and no value that is not finite is passed on. "strict" is the same,
                except that such a value is a failure, and "numbers" adds those of every step's info.
        """
        space = self.description["observation_space"]
        self._training = info_format in packing.FOR_TRAINING
        self.arrays = arrays
        self._same_step = same_step
        self._info_format = info_format
        self._actions = ActionReader(self.description["action_space"], arrays)
        self._writer, self._final_writer = (
            ObservationWriter(
                prefix, space, arrays, self.progress, self.notices, self._training, self._has_own_policy
            )
            for prefix in ("obs", "final_obs")
        )
        self._blow_ups = BlowUps(arrays, self.notices, self.progress, info_format == "strict")
        self._recorder = history.Recorder(self._history, arrays)
        self._own_states = OwnStates(arrays) if "env_state" in arrays else None
        self._table_packer = packing.TablePacker(arrays.get(info_table.NAME))
        self._wanted_numbers = steps.infos_in(arrays)
        for env in self.envs if self.description["game"] else ():
            env.passes_on_infos = bool(self._wanted_numbers)
        self._observations: list[Any] = [None] * len(self.envs)
        # A memoryview takes single values several times faster than an array does.
        views: list[Any] = [arrays[name].data for name in ("reward", "terminated", "truncated", "valid")]
        self._reward, self._terminated, self._truncated, self._valid = views
        self._commands: Any = arrays["command"].data
        self._all_false = memoryview(bytes(len(self.envs))).cast("?")
        self._all_true = memoryview(b"\1" * len(self.envs)).cast("?")

    def step(
        self, carried: dict[str, list] | None = None, resets: Sequence[dict[str, Any]] | None = None
    ) -> steps.Reply:
        """Give every env its command. Returns what cannot go through the arrays.

        Args:
            carried: the leaves of the actions that have no fixed size.
            resets: per env, the arguments for a commanded reset.
        """
        try:
            with self._generators:
                reply = self._step(carried, resets)
        except Exception as error:
            self._probation.judge(error)
            raise
        if not resets:
            self._probation.has_stepped = True
        if self.notices.pending:
            return {**steps.in_full(reply), reply_key(self._training): self.notices.take()}
        return reply

    def _step(self, carried: dict[str, list] | None, resets: Sequence[dict[str, Any]] | None) -> steps.Reply:
        commands = self._commands.tolist()
        self._blow_ups.begin_step()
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
                except Exception:
                    reward[index] = lone_number(earned)
                try:
                    goes_on = not (terminated or truncated)
                except Exception:  # An array of several flags, which `_note_flags` refuses.
                    goes_on = False
                if not goes_on and self._note_flags(index, terminated, truncated, earned) and self._same_step:
                    finals[index] = self._take_final(index, info)
                    info = self._reset(index, {})
            else:
                reward[index], self._valid[index], info = 0.0, False, {}
                if commands[index] == steps.RESET:
                    info = self._reset(index, resets[index] if resets else {}, bool(resets))
            step_infos.append(info)
        words[ENV] = progress.NO_ENV
        if self._wanted_numbers:
            for index, info in enumerate(step_infos):
                step_numbers.write_one(
                    self._wanted_numbers, index, finals[index][0] if index in finals else info
                )
        if self._info_format == "numbers":
            numbers = self._numbers(step_infos, finals)  # Before a blow-up's reset can change an info.
            return {**(self._conclude_for_training(commands, finals) or {}), "numbers": numbers}
        if self._training:
            return self._conclude_for_training(commands, finals)
        return self._pack(step_infos, finals, self._writer.write(observations))

    def _reset(self, index: int, arguments: dict[str, Any], seeds_process: bool = False) -> Info:
        """Start an env's next episode, and return its info.

        With `seeds_process`, a seed also goes to the process-wide generators. That is too slow for every episode,
        so it is done only where a reset was asked for.
        """
        episode, key = int(self.arrays["episode"][index]), int(self.arrays["seed_key"][index])
        self.arrays["episode"][index] = episode + 1
        if key:
            arguments = {"seed": generators.episode_seed(key, episode), **arguments}
        phase = self.progress.words[progress.PHASE]
        self.progress.enter(progress.RESET, index)
        env = self.envs[index]
        if self._own_states:
            self._own_states.before_reset(index, env)
        arguments = arguments and history.rewind(env, arguments)
        self._recorder.note_reset(index, env, arguments)
        if seeds_process and arguments.get("seed") is not None:
            self._generators.seed(generators.EPISODES, arguments["seed"])
        self._observations[index], info = env.reset(**arguments)
        if self._mask_preference == masking.IF_DECLARED:
            self._mention_mask(index, info)
        self._were_reset.add(index)
        if self._probation.has_stepped:
            self._probation.has_ended_episode = True
        self.progress.enter(phase, index)
        return info

    def _note_flags(self, index: int, terminated: Any, truncated: Any, reward: Any) -> bool:
        """Store an env's flags, and return whether its episode has ended."""
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            terminated = returns.as_flag("terminated", terminated, reward)
            truncated = returns.as_flag("truncated", truncated, reward)
        self._terminated[index] = bool(terminated)
        self._truncated[index] = bool(truncated)
        return bool(terminated or truncated)

    def _as_info(self, index: int, info: Any) -> Info:
        return returns.as_info(info, functools.partial(self.notices.add, index))

    def _take_final(self, index: int, info: Any) -> tuple[Info, dict[str, list]]:
        """Keep an episode's last info and observation, which a reset may overwrite."""
        info = packing.detached(info if type(info) is dict else self._as_info(index, info))
        try:
            return info, self._final_writer.write(
                [self._observations[index]], index, [self._terminated[index]]
            )
        except NotFinite as found:
            self._blow_up(index, found.rows[index])
            return info, {}

    def _conclude_for_training(self, commands: list[int], finals: dict[int, tuple]) -> dict | None:
        """Write the observations, after ending the episodes that gave a value that is not finite."""
        if not sum(map(abs, self._reward)) <= FLOAT32_MAX:
            bad_rewards = non_finite_rows("reward", self.arrays["reward"], range(len(commands)))
            for index, found in bad_rewards.items():
                self._reward[index] = 0.0
                if not self.arrays["non_finite"][index]:
                    self._blow_up(index, found)
                if index not in finals:
                    finals[index] = ({}, {})
                    self._reset(index, {})
        while True:
            try:
                self._writer.write(self._observations)
                break
            except NotFinite as spoiled:
                for index, found in spoiled.rows.items():
                    if index in finals or commands[index] != steps.STEP:
                        self._blow_ups.in_reset(index, found)
                    else:
                        self._blow_up(index, found)
                        finals[index] = ({}, {})
                    self._reset(index, {})
        numbers = {index: info_numbers.scalars(info) for index, (info, _) in finals.items() if info}
        return {"final_info": numbers} if numbers else None

    def _blow_up(self, index: int, found: NonFinite) -> None:
        """End an episode at its last good observation: as the env's own termination, or else as a cut."""
        self._blow_ups.in_step(index, found, self._terminated[index])
        for name, array in self.arrays.items():
            if name.startswith("obs."):
                self.arrays[f"final_{name}"][index] = array[index]
        if not self._terminated[index]:
            self._reward[index] = 0.0
            self._truncated[index] = True
            self._valid[index] = False

    def _numbers(self, step_infos: list[Info], finals: dict[int, tuple]) -> dict[str, np.ndarray]:
        """By key, [rows] the numbers in the infos of the steps themselves, and not of the resets after them."""
        for index, (info, _) in finals.items():
            step_infos[index] = info
        if not any(step_infos):
            return {}
        if set(map(type, step_infos)) != {dict}:
            step_infos = [self._as_info(index, info) for index, info in enumerate(step_infos)]
        return self._table_packer.numbers(step_infos)

    def _pack(
        self, step_infos: list[Info], finals: dict[int, tuple], carried: dict[str, list]
    ) -> steps.Reply:
        if not (finals or carried or any(step_infos)):
            return None
        if set(map(type, step_infos)) != {dict}:
            step_infos = [self._as_info(index, info) for index, info in enumerate(step_infos)]
        as_dicts = self._info_format == "dicts"
        packed = step_infos if as_dicts else self._table_packer.pack(step_infos)
        if type(packed) is bytes and not (finals or carried):
            return packed
        reply: dict[str, Any] = {"info": packed}
        if finals:
            final_infos = [info for info, _ in finals.values()]
            reply.update(
                ended=list(finals), final_info=final_infos if as_dicts else packing.columns(final_infos)
            )
        if carried:
            reply["carried"] = [(0, carried), *((index, final) for index, (_, final) in finals.items())]
        return reply
