"""The host: one worker's envs, stepped in turn into the step arrays."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from ...data import history, info_table, spaces, steps
from ...data.shared import Arrays
from .. import progress
from ..envs import build, generators, masking
from ..envs.blow_ups import BlowUps
from ..envs.normalisers import refuse_normalisers
from ..envs.notices import Notices, reply_key
from ..envs.probation import Probation
from ..envs.values import FLOAT32_MAX, NonFinite, lone_number, non_finite_rows
from ..goals import goal_functions
from ..infos import episode_infos, info_numbers, packing, summaries
from ..infos.packing import Info
from ..progress import ENV, Progress
from . import returns
from .copies import Copies
from .operations import CALL_AGAIN, CALLING, OPERATIONS, SET_AGAIN, STEER
from .own_state import OwnStates, keeps_state
from .trees import ActionReader, NotFinite, ObservationWriter

_BOOLS = (bool, np.bool_)


def episode_seed(key: int, episode: int) -> int:
    """The seed of an env's episode. It has 31 bits, because some simulators keep their seed in a C int."""
    return int(np.random.SeedSequence([key, episode]).generate_state(1)[0]) >> 1


class Host:
    """Its public methods are the requests that a worker serves."""

    def __init__(self, tracker: Progress, recipes: Sequence[build.Recipe]) -> None:
        self.progress = tracker
        self.envs: list[Any] = []
        self._recipes = recipes
        self._builders: dict[int, Callable[[int], Any]] = {}
        self._placement = recipes[0]["placement"]
        self._has_own_policy = bool(self._placement["learning"].get("own_policy"))
        self._generators = generators.for_placement(self._placement)
        self._is_seeded_by_module = False
        """Whether importing the env set NumPy's generator. Its seed is then the user's choice, and stays."""
        self._own_states: OwnStates | None = None
        self._were_reset: set[int] = set()
        self._probation = Probation()
        self._mask_preference = masking.preference_in(self._placement)
        self.notices = Notices(self._placement["first_index"])
        self._copies = Copies(self.notices.env)
        rules = self._placement["learning"].get("info_rules")
        self._info_rules = rules and summaries.Rules(rules, functools.partial(self.notices.add, 0))

    def build(self, count: int) -> dict[str, Any]:
        """Build envs until there are `count`, and describe them."""
        with self._generators:
            for index in range(len(self.envs), count):
                self.envs.append(self._construct(index))
                self.notices.env_names.append(build.class_name(self.envs[index]))
                self._accept(index, self.envs[index])
        env = self.envs[0]
        self.description: dict[str, Any] = {
            "batched": False,
            "observation_space": spaces.describe(env.observation_space),
            "action_space": spaces.describe(env.action_space),
            "time_limit": build.time_limit(env),
            "metadata": dict(getattr(env, "metadata", None) or {}),  # robosuite's is None.
            "render_mode": getattr(env, "render_mode", None),
            "keeps_state": any(map(keeps_state, self.envs)),
            "game": _groups_of(env),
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
        if self._info_format == "numbers":
            numbers = self._numbers(step_infos, finals)  # Before a blow-up's reset can change an info.
            return {**(self._conclude_for_training(commands, finals) or {}), "numbers": numbers}
        if self._training:
            return self._conclude_for_training(commands, finals)
        return self._pack(step_infos, finals, self._writer.write(observations))

    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        """Apply one of `OPERATIONS` to the envs that `arguments` lists.

        Returns the results so far, and any exception. That is the caller's to handle: the worker is still sound.
        """
        results = {}
        for index, argument in arguments.items():
            self.progress.enter(progress.CONSTRUCTION if operation == "update" else progress.CALL, index)
            try:
                with self._generators:
                    if operation in CALLING:
                        self._prepare_for_steering(index, operation, needs_episode=argument[2])
                    elif operation == SET_AGAIN:
                        # Else an attribute that `reset` creates would land on the outermost wrapper.
                        is_there = any(hasattr(layer, name) for layer in build.layers(self.envs[index]))
                        self._prepare_for_steering(index, operation, needs_episode=not is_there)
                    elif operation == goal_functions.JUDGE:
                        self._prepare_for_steering(index, operation, needs_episode=True)
                    results[index] = OPERATIONS[operation](self.envs[index], name, argument)
                    if self._own_states and operation != "describe":
                        self._own_states.after_call(index, self.envs[index])
                if operation == "update" and (env := results.pop(index)) is not None:
                    self._accept(index, env)
                    self.envs[index] = env
                results.setdefault(index, None)
            except Exception as error:
                return results, (index, type(error).__name__, str(error))
        return results, None

    def close(self) -> None:
        for index, env in enumerate(self.envs):
            self.progress.enter(progress.CLOSE, index)
            env.close()

    def _prepare_for_steering(self, index: int, operation: str, needs_episode: bool) -> None:
        """A method may rely on what `reset` creates. A new call must also build on the env's stored state."""
        if needs_episode and index not in self._were_reset:
            # A vector env's later episodes have no seeds of their own, so all its envs would go on from this one.
            self.envs[index].reset(seed=None if operation in (CALL_AGAIN, SET_AGAIN) else 0)
            self._were_reset.add(index)
        if self._own_states and operation == STEER:
            self._own_states.give_if_due(index, self.envs[index])

    def _construct(self, index: int) -> Any:
        """An env's seed depends on its number alone, so a replacement builds what the first worker did."""
        recipe = self._recipes[index]
        seed = self._placement["seed"]
        env_index = self._placement["first_index"] + index
        if id(recipe) not in self._builders:
            self.progress.enter(progress.IMPORT, index)
            if seed is not None:
                self._generators.seed(generators.IMPORT, seed, env_index)
            before = generators.fingerprints()["numpy"]
            self._builders[id(recipe)] = build.prepare(recipe)
            self._is_seeded_by_module |= generators.fingerprints()["numpy"] != before
        self.progress.enter(progress.CONSTRUCTION, index)
        if seed is not None and not self._is_seeded_by_module:
            self._generators.seed(generators.CONSTRUCTION, seed, env_index)
        env = self._builders[id(recipe)](env_index)
        if _groups_of(env):  # A game sees to its agents' masks itself.
            self._mask_preference = None
            env.report_to(self.notices, index)
        if self._mask_preference and (reader := self._mask_reader(index, env)).is_used(self._mask_preference):
            self._mask_preference = masking.USE
            return masking.MaskedEnv(env, reader)
        return env

    def _accept(self, index: int, env: Any) -> None:
        """Check a new env's spaces, and put Corral's hooks on its `reset` and `step`."""
        self._check_spaces(index, env)
        if self._has_own_policy:
            refuse_normalisers(env)
        env = masking.own_env(env)
        self._copies.admit(index, env)
        if build.library_of(env) == "gymnasium":
            returns.mend(build.layers(env), functools.partial(self.notices.add, index))
        if self._info_rules:
            episode_infos.EpisodeInfos(env, self._info_rules)

    def _reset(self, index: int, arguments: dict[str, Any], seeds_process: bool = False) -> Info:
        """Start an env's next episode, and return its info.

        With `seeds_process`, a seed also goes to the process-wide generators. That is too slow for every episode,
        so it is done only where a reset was asked for.
        """
        episode, key = int(self.arrays["episode"][index]), int(self.arrays["seed_key"][index])
        self.arrays["episode"][index] = episode + 1
        if key:
            arguments = {"seed": episode_seed(key, episode), **arguments}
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

    def _mention_mask(self, index: int, info: Any) -> None:
        """The worker's first reset shows whether its envs have a mask."""
        self._mask_preference = None
        reader = self._mask_reader(index, self.envs[index])
        masking.mention_unused(reader, info, functools.partial(self.notices.add, index))

    def _mask_reader(self, index: int, env: Any) -> masking.MaskReader:
        return masking.reader_for(env, functools.partial(self.notices.env, index))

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

    def _check_spaces(self, index: int, env: Any) -> None:
        for name in ("observation", "action"):
            first, other = (spaces.describe(getattr(one, f"{name}_space")) for one in (self.envs[0], env))
            if spaces.signature(first) != spaces.signature(other):
                key, in_first, in_other = spaces.first_mismatch(first, other, name)
                raise build.Refusal(
                    f"Every env needs the same {name}_space, but {key} is {in_first} in "
                    f"{self.notices.env(0)} and {in_other} in {self.notices.env(index)}."
                )


def _groups_of(env: Any) -> list[dict[str, Any]] | None:
    """The groups of a game's agents. None for an env with one agent."""
    return vars(env).get("corral_groups")
