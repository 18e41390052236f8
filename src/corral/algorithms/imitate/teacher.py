"""A teacher says what it would have done in each step that the student took (Ross et al. 2011)."""

import dataclasses
import math
from typing import Any

import numpy as np

from corral.algorithms.imitate.playback import playback_of
from corral.data.spaces import leaves
from corral.data.tensors import is_tensor, like, to_numpy
from corral.errors import ConfigError
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner
from corral.learning.shards import PER_ENV
from corral.policy.acting import PopulationPolicy
from corral.policy.actions import Actions
from corral.policy.architecture import Architecture, quickest_loader
from corral.policy.readings import leaf_name, public_space
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained

_MEMORY = f"{PER_ENV}teacher_memory"


class Teacher:
    """It reads the env's raw observations in its own way, and has its own memory for each of the learner's envs."""

    def __init__(self, agent: Trained, learner: Learner) -> None:
        spec, student = agent.spec, learner.policy
        spec.require_code_for_acting()
        self._weights = agent.weights
        self._positions = _positions(spec, student)
        self._actions = learner.actions
        self._columns = _columns(spec.actions(), learner.actions)
        self._playback = playback_of(Architecture(spec, learner.engine.device), learner.engine)
        _require_fitting(agent)
        self._memory = np.zeros((learner.members, learner.envs, spec.memory_width), np.float32)
        if spec.memory_width:
            learner.state[_MEMORY] = self._memory

    def lesson(self, fragment: Fragment) -> Fragment:
        """The fragment with the teacher's most likely actions in the place of the student's."""

        def as_one_member(table: Any) -> Any:
            return table.reshape(1, math.prod(table.shape[:2]), *table.shape[2:])

        read = {
            own: as_one_member(fragment.observations[at][:, :, :-1]) for own, at in self._positions.items()
        }
        memory = as_one_member(self._memory)
        actions, memories = self._playback(self._weights, read, as_one_member(fragment.ended), memory)
        if memory.size:
            memory[:] = to_numpy(memories[:, :, -1])
        taken = fragment.extras["sample"]
        shown = like(taken, self._as_samples(actions).reshape(taken.shape))
        return dataclasses.replace(fragment, extras=fragment.extras | {"sample": shown})

    def forget_episodes(self) -> None:
        self._memory[:] = 0

    def _as_samples(self, actions: Any) -> Any:
        """The student's samples for which the env gets the teacher's `actions`."""
        own = self._actions
        actions = actions[..., like(actions, self._columns)]
        samples = own.as_samples(actions.clip(like(actions, own.low), like(actions, own.high)))
        return samples.float() if is_tensor(samples) else samples.astype(np.float32)


def _require_fitting(agent: Trained) -> None:
    """Loading refuses weights that the user's code no longer fits."""
    PopulationPolicy(agent.spec, quickest_loader(), np.zeros(1, int)).load(agent.weights)


def _positions(teacher: PolicySpec, student: PolicySpec) -> dict[int, int]:
    """Where each leaf that the teacher reads, and any mask, is among the env's. The env may have more leaves."""
    if teacher.masked and not student.masked:
        raise ConfigError(
            "The teacher was trained with action masks, and this run has none. Use the same env, and turn "
            "action_mask on."
        )
    own = zip(leaves(teacher.observation_space), teacher.readings, strict=True)
    wanted = {leaf.path: position for position, (leaf, reading) in enumerate(own) if not reading.privileged}
    offered = leaves(student.observation_space)
    readings = [
        dataclasses.replace(reading, privileged=leaf.path not in wanted)
        for leaf, reading in zip(offered, student.readings, strict=True)
    ]
    seen = public_space(student.observation_space, readings)
    try:
        teacher.positions_in({"observation_space": seen, "action_space": student.action_space})
    except ConfigError as error:
        names = ", ".join(reading.name for reading in teacher.readings if not reading.privileged)
        raise ConfigError(
            f"The teacher, which reads {names}, does not fit this env, which gives "
            f"{', '.join(map(leaf_name, offered))}. {error}"
        ) from None
    positions = {wanted[leaf.path]: at for at, leaf in enumerate(offered) if leaf.path in wanted}
    return positions | ({teacher.mask_position: student.mask_position} if student.masked else {})


def _columns(teacher: Actions, student: Actions) -> np.ndarray:
    """For each of a student's values, its column in the teacher's. A Dict's parts may come in another order."""
    by_path = {leaf.path: columns for leaf, columns in zip(teacher.leaves, teacher.columns, strict=True)}
    order = np.empty(student.width, int)
    for leaf, columns in zip(student.leaves, student.columns, strict=True):
        order[columns] = np.arange(teacher.width)[by_path[leaf.path]]
    return order
