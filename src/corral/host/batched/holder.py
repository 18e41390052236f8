"""Builds, describes and holds one batched simulator, for whichever loop steps it."""

from __future__ import annotations

import contextlib
import functools
import pickle
from typing import Any, Callable, Iterator

from ...data import games, masks, spaces
from ...data.refusal import Hint, add_hint, hint_of
from .. import progress, simulators
from ..envs import build, generators, masking
from ..envs.call_effects import READ, READING_METHODS, CallWatch
from ..envs.normalisers import refuse_normalisers
from ..envs.notices import Notices
from ..envs.probation import Probation
from ..games import agents
from ..goals.batched import BatchGoalWatch
from ..goals.goal_functions import JUDGE, GoalFunctions
from ..goals.goal_watch import WATCH
from ..infos import packing
from ..infos.episode_infos import BatchEpisodeInfos
from ..progress import Progress
from ..simulators import logs, shaping, symmetry
from ..single.operations import CALL, CALL_AGAIN, CALLING, SET_AGAIN, require_method
from . import ages, curricula, layers, masked, reset_trial
from .with_logs import WithLogs

CALL_AS_SENT = "call as sent"
"""The operation that repeats a call on a shared simulator. Its argument is the message that a part sent."""
_LET_IT_BE_SIZED = (
    "Give its factory a num_envs parameter, or name it as family/task, "
    "and Corral builds it at the right size."
)


class BatchHolder:
    """`BatchedHost` steps its simulator into shared arrays, and a learning worker's `Rollout` into tensors."""

    def __init__(self, tracker: Progress, recipe: build.Recipe, make: Callable[[int], Any]) -> None:
        self.progress = tracker
        self._recipe = recipe
        self._make = make
        self.simulator: Any = None
        self._was_reset = False
        self.probation = Probation()
        self.has_own_policy = bool(recipe["placement"]["learning"].get("own_policy"))
        self._mask_preference = masking.preference_in(recipe["placement"])
        self.masked: masked.Masked | None = None
        self.generators = generators.for_placement(recipe["placement"])
        self.notices = Notices(recipe["placement"]["first_index"])

    def build(self, _: int) -> dict[str, Any]:
        rows = self._recipe["placement"]["batch_rows"]
        if rows is None:  # The workers were planned for single envs, so the supervisor will start again.
            return {"batched": True}
        if self.simulator is None:
            self.progress.enter(progress.CONSTRUCTION)
            placement = self._recipe["placement"]
            with self.generators:
                if placement["seed"] is not None:
                    self.generators.seed(generators.CONSTRUCTION, placement["seed"], placement["first_index"])
                self.simulator = self._make(rows)
                self.notices.env_names.append(build.class_name(self.simulator.env))
                self.simulator.say = functools.partial(self.notices.add, 0)
                self.simulator.open_floats = placement["learning"].get("open_floats", ())
                if self.has_own_policy:
                    refuse_normalisers(self.simulator.env)
                if self.simulator.autoreset is None:
                    on_step = functools.partial(self.progress.enter, progress.CONSTRUCTION)
                    with self.simulator.stepping():
                        self.simulator.autoreset = reset_trial.find_mode(self.simulator, on_step)
                if placement["learning"].get("finds_device"):
                    self.simulator.find_device()
                if agents.are_declared(self.simulator.env):
                    self.simulator = agents.Agents(
                        self.simulator, games.usage_in(placement), self.notices.env
                    )
                    self.masked = self.simulator.masked
                    self._mask_preference = None
                elif self._mask_preference and masked.reader_for(self.simulator, self.notices.env).is_used(
                    self._mask_preference
                ):
                    self._mask_preference = masking.USE
            self.description = self._describe(rows)
        return self.description

    def prepare(self, rows: int, info_format: str) -> None:
        """Put the layers around the simulator that a reader of this format needs."""
        placement, simulator = self._recipe["placement"], self.simulator
        learning = placement["learning"]
        members, remainder = divmod(rows, learning.get("member_rows") or rows)
        simulator.is_for_learner = info_format in packing.FOR_LEARNERS
        simulator.needs_finals = learning.get("needs_finals", True)
        if simulator.needs_finals is None:
            tasks_ppo = self.description["task_defaults"].get("ppo", {})
            simulator.needs_finals = tasks_ppo.get("variant") != "rsl_rl"
        if self._mask_preference == masking.USE:
            simulator = self.masked = masked.Masked(simulator, masked.reader_for(simulator, self.notices.env))
        if self.masked:
            self.masked.use_rows(rows)
        if self._mask_preference == masking.IF_DECLARED:
            simulator = masked.Unmasked(simulator, self.notices.env)
        if info_format in packing.FOR_TRAINING:
            ranked_by = learning.get("ranked_by") if members > 1 else None
            simulator = WithLogs(simulator, ranked_by, bool(self.imposed_limit))
        rules = learning.get("info_rules") or ()
        if rules or (self.description["game"] and info_format in packing.FOR_TRAINING):
            simulator = BatchEpisodeInfos(simulator, rules)
        if learning.get("follows_task") and (clip := self.description["task_defaults"].get("action_clip")):
            simulator = layers.ClippedActions(simulator, clip)
        if self.description["has_ages"]:
            simulator = ages.RandomAges(simulator, self.description["time_limit"])
        if rows < simulator.rows:
            simulator = layers.FirstRows(simulator, rows)
        if simulator.differs_by_position and members > 1 and not remainder:
            simulator = layers.Interleaved(simulator, members)
        self.simulator = simulator

    def reset_all(self, seed: int | None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            self.generators.seed(generators.EPISODES, seed)
            if self.simulator.rebuilds_at_seed:
                self.progress.enter(progress.CONSTRUCTION)
        with curricula.held_still(self.simulator.env), self.simulator.stepping():
            observation, info = self.simulator.reset(seed, options)
        self._was_reset = True
        return observation, info

    @contextlib.contextmanager
    def simulating(self) -> Iterator[None]:
        """The context of every step and reset."""
        try:
            with self.generators, self.simulator.stepping():
                yield
        except Exception as error:
            self.probation.judge(error)
            if self.notices.pending and not hint_of(error):  # Else they would end with this worker.
                add_hint(error, Hint("\n".join(self.notices.pending)))
            raise

    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        self.progress.enter(progress.CALL)
        try:
            with self.generators:
                if operation == curricula.GET:
                    return {0: curricula.state_of(self.simulator.env)}, None
                if operation == curricula.SET:
                    curricula.restore(self.simulator, arguments[0])
                    return {}, None
                if operation == WATCH:
                    self.simulator = BatchGoalWatch(self.simulator)
                    return dict.fromkeys(arguments), None
                if operation == JUDGE:
                    functions = GoalFunctions.of_simulator(self.simulator)
                    return {row: functions(*goals) for row, goals in arguments.items()}, None
                if operation == CALL_AS_SENT:
                    _, (_, _, sent) = pickle.loads(arguments[0])
                    operation, arguments = CALL_AGAIN, {0: (*next(iter(sent.values()))[:2], True)}
                if operation in CALLING:
                    return self._call_method(operation, name, arguments), None
                return self.simulator.call(
                    "set" if operation == SET_AGAIN else operation, name, arguments
                ), None
        except Exception as error:
            return {}, (min(arguments), type(error).__name__, str(error))

    def close(self) -> None:
        self.progress.enter(progress.CLOSE)
        if self.simulator is not None:
            self.simulator.close()

    def _call_method(self, operation: str, name: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """The method is called once for the whole simulator."""
        positional, keywords, needs_episode = given = next(iter(arguments.values()))
        if needs_episode and not self._was_reset:
            self.reset_all(None if operation == CALL_AGAIN else 0)
        is_method = self.simulator.is_method(name)
        require_method(name, is_method, given)
        watch = CallWatch(self.simulator.all_layers()) if is_method and name not in READING_METHODS else None
        results = self.simulator.call(CALL, name, dict.fromkeys(arguments, (positional, keywords)))
        has_result = any(result is not None for result in results.values())
        effect = watch.effect([*positional, *keywords.values()], has_result) if watch else READ
        return {row: (result, effect) for row, result in results.items()}

    def _describe(self, rows: int) -> dict[str, Any]:
        simulator, asked = self.simulator, self._recipe["max_episode_steps"]
        source = self._recipe["source"]
        is_named = isinstance(source, str) and simulators.says_batched(source)
        if simulator.rows < rows:
            fix = (
                "It ignores the size that it is asked for, so lower num_envs."
                if is_named
                else _LET_IT_BE_SIZED
            )
            raise build.Refusal(
                f"This batched simulator has {simulator.rows:,} envs, but {rows:,} are needed. {fix}"
            )
        own = asked if asked and is_named else simulator.time_limit()
        self.imposed_limit = None if asked == own else asked
        """A time limit that the host counts towards, since the simulator does not have it."""
        if self.imposed_limit and (not simulator.partial_reset or (own and own < asked)):
            raise build.Refusal(
                f"max_episode_steps is {asked}, which Corral cannot impose on this batched simulator: it can "
                "only shorten episodes, and only if single envs can be reset. Set the limit in the factory."
            )
        game = vars(simulator).get("corral_groups")
        if self.imposed_limit and game:
            raise build.Refusal(
                "A batched simulator with several agents takes its time limit in the factory."
            )
        observation_space, action_space = simulator.spaces()
        for leaf in spaces.leaves(observation_space) + spaces.leaves(action_space):
            if leaf.dtype == "O":
                raise build.Refusal(
                    f"A batched simulator needs spaces of fixed size, not {leaf.space['kind']}."
                )
        observation_space = spaces.with_critic_last(observation_space)
        if self._mask_preference == masking.USE:
            observation_space = masks.with_mask(observation_space, masks.MaskForm(action_space).options)
        learning = self._recipe["placement"]["learning"]
        has_own_limit = bool(own) and not self.imposed_limit
        return {
            "batched": True,
            "game": game,
            "rows": simulator.rows,
            "observation_space": observation_space,
            "action_space": action_space,
            "time_limit": asked or own,
            "metadata": simulator.metadata,
            "render_mode": simulator.find("render_mode", None),
            "device": simulator.device and str(simulator.device),
            "warnings": simulator.warnings,
            "has_curriculum": curricula.has_curriculum(simulator.env),
            "has_ages": has_own_limit and ages.are_random(simulator, learning.get("random_ages", False)),
            "differs_by_position": simulator.differs_by_position,
            "task_defaults": symmetry.described_defaults(simulator),
            "reward_terms": shaping.reward_terms(simulator.env),
            "summed_errors": logs.summed_errors(simulator.env),
            "autoreset": simulator.autoreset,
        }
