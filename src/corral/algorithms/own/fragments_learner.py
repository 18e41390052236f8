"""Runs a `corral.Algorithm` that learns from fragments. Importing it needs no torch."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from corral.algorithms.own.learner import AgentLearner
from corral.config.algorithms import FALLING
from corral.data.shared import Arrays
from corral.data.tensors import loaded_torch
from corral.learning.experience import TRANSITION_FIELDS
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.on_policy import ESTIMATES, FromFragments, PreparedFragment, Signals


class FragmentsLearner(AgentLearner):
    """Runs an algorithm that learns from fragments, in epochs of shuffled minibatches."""

    experience: FromFragments
    batch_fields = (*TRANSITION_FIELDS, *ESTIMATES)
    _number = 0
    """Of the fragment that it is learning from."""

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._number = number
        samples = math.prod(fragment.reward.shape[1:])
        order = self.experience.shuffled(number, self._epochs(), samples)
        batch = self.prepare(fragment)
        metrics = self._optimise(batch.tables, order, number, fragment.filled)
        metrics["learning_rate"] = self.setting("learning_rate") * self._rate_share(number)
        has_value = self.is_built_in or self._agent.has_value
        return metrics | ({"explained_variance": batch.explained_variance} if has_value else {})

    def prepare(self, fragment: Fragment) -> PreparedFragment:
        return self.experience.prepare(fragment, self._values, self._signals())

    def gradient_steps(self) -> int:
        samples = self.experience.samples
        return self._epochs() * math.ceil(samples / self._minibatch(samples))

    def _epochs(self) -> int:
        return self.algorithm.epochs

    def _minibatch(self, samples: int) -> int:
        """The size of a minibatch, out of so many samples. It is whole sequences."""
        steps = self.experience.sequence_steps
        return max(self.process_group.part_of(self.algorithm.minibatch) // steps, 1) * steps

    def _minibatch_in(self, order: Any) -> int:
        """How many entries of an `order` make a minibatch, mirror images included."""
        copies = self.experience.copies
        return copies * self._minibatch(order.shape[-1] // copies)

    def _rate_share(self, number: int) -> float:
        """What the learning rates are multiplied by after the `number`th fragment."""
        return 1 - self.progress(number) if self.algorithm.learning_rate_schedule in FALLING else 1

    def _optimise(self, tables: Arrays, order: Any, number: int, filled: Any) -> Metrics:
        """Take a gradient step on each minibatch. A share of the samples is `filled`, and the rest are padding."""
        return self._means(self._descend_on(self._minibatches(tables, order), number))

    def _minibatches(self, tables: Arrays, order: Any) -> Iterator[Any]:
        """Of the tables [P, n, ...], in `order` [P, epochs, n], on the device."""
        from corral.learning.batches import minibatches

        upload = self.engine.upload
        on_device = {name: upload(table) for name, table in tables.items()}
        return minibatches(on_device, upload(order).long(), self._minibatch_in(order))

    def _descend_on(self, batches: Iterable[Arrays], number: int) -> Any:
        constants = self._constants(number, self._rate_share(number))
        return self._descend(batches, number * self.gradient_steps(), constants)

    def _values(self, inputs: Any, members: np.ndarray, method: str = "value") -> Any:
        """[rows] from the critic's inputs [rows, width]. `members` [rows] is in rising order."""
        if self.is_built_in:
            read = self.architecture.for_critic(inputs)
            return self.engine.run(self.architecture.critic, self.part("critic"), members, read)[:, 0]
        if not (hasattr(self._agent.template, method) and len(members)):
            return np.zeros(len(members), np.float32)
        from corral.policy.torch.networks import Padding

        padding = Padding(members, self.members, self.engine.device)
        parameters = self.engine.upload(self.state["parameters"][:, self.architecture.acting_columns])
        settings = self.engine.upload(self._settings_table(self._number))
        with loaded_torch().no_grad():
            return padding.rows(self._agent.values(parameters, settings, padding.pad(inputs), method=method))

    def _signals(self) -> Signals:
        if self.is_built_in:
            return Signals()
        rewards, costs = (
            functools.partial(self._signal, name) if self._agent.has_method(name) else None
            for name in ("rewards", "costs")
        )
        return Signals(rewards, costs, functools.partial(self._values, method="cost_value"))

    def _signal(self, method: str, tables: Arrays) -> Any:
        on_device = {name: self.engine.upload(table) for name, table in tables.items()}
        parameters = self.engine.upload(self.state["parameters"])
        settings = self.engine.upload(self._settings_table(self._number))
        with self._seeded_for_signals(self._number * self.gradient_steps()):
            result = self._step.losses.fragment_signal(method, parameters, settings, on_device)
        if self._agent.module.state.buffers:
            self.write_state({"parameters": self.engine.download(parameters)})
        return result
