"""Builds a worker's single envs, describes them, and passes calls on to them."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from ...data import spaces
from .. import progress
from ..envs import build, generators, masking
from ..envs.normalisers import refuse_normalisers
from ..envs.notices import Notices
from ..goals import goal_functions
from ..infos import episode_infos, summaries
from ..progress import Progress
from . import returns
from .copies import Copies
from .operations import CALL_AGAIN, CALLING, OPERATIONS, SET_AGAIN, STEER
from .own_state import OwnStates, keeps_state


class EnvHolder:
    """Holds the envs that a `Host` steps."""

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
            "step_s": build.step_s(env),
            "metadata": dict(getattr(env, "metadata", None) or {}),  # robosuite's is None.
            "render_mode": getattr(env, "render_mode", None),
            "keeps_state": any(map(keeps_state, self.envs)),
            "game": _groups_of(env),
        }
        return self.description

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

    def _mention_mask(self, index: int, info: Any) -> None:
        """The worker's first reset shows whether its envs have a mask."""
        self._mask_preference = None
        reader = self._mask_reader(index, self.envs[index])
        masking.mention_unused(reader, info, functools.partial(self.notices.add, index))

    def _mask_reader(self, index: int, env: Any) -> masking.MaskReader:
        return masking.reader_for(env, functools.partial(self.notices.env, index))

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
