"""DQN's fused kernel."""

from typing import Any, NamedTuple

import numpy as np

from corral.algorithms.dqn import formulas
from corral.algorithms.dqn.acting import EpsilonGreedy
from corral.algorithms.dqn.settings import DQNConfig, return_range
from corral.algorithms.own.kernels import KernelLearner
from corral.data.shared import Arrays
from corral.learning.engines import FusedEngine
from corral.policy.parameters import Mlp


class KernelSettings(NamedTuple):
    """The columns of a table [P, columns], in the order that the kernel has them."""

    rate: Any
    gamma: Any
    tau: Any
    huber_delta: Any


class KernelTotals(NamedTuple):
    """The same for the sums over the updates."""

    loss: Any
    value: Any


class DQNLearner(KernelLearner):
    algorithm: DQNConfig

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        algorithm = self.algorithm
        outputs = (self.actions.options + algorithm.duelling) * algorithm.atoms
        self._network = Mlp(
            (self.architecture.actor_inputs, *algorithm.hidden, outputs), "relu", algorithm.normalise_layers
        )
        if isinstance(self.engine, FusedEngine):
            order = self._to_kernel[self.parts.columns("network")]
            self.numpy_actor = EpsilonGreedy(algorithm, self._network, order, self.policy.member_settings)

    def _run_kernel(
        self, engine: FusedEngine, state: Arrays, updates: range, number: int
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        algorithm = self.algorithm
        batches, has_data = self._valid_sample(updates)
        shape = batches["outcomes"].shape[:-1]
        errors = np.zeros(shape, np.float32)
        table = np.zeros((self.members, len(KernelTotals._fields)), np.float32)
        weights = np.ones_like(errors)
        if algorithm.prioritised:
            weights = self._loss_weights(batches["weight"], number)
        lowest_return, highest_return = return_range(algorithm)
        engine.core.dqn(
            sizes=self._network.sizes,
            normalises_layers=algorithm.normalise_layers,
            is_double=algorithm.double,
            duelling=algorithm.duelling,
            atoms=algorithm.atoms,
            lowest_return=lowest_return,
            highest_return=highest_return,
            **state,
            **{name: batches[name] for name in ("features", "next_features", "actions", "outcomes")},
            next_mask=batches.get("next_mask", np.zeros((*shape, 0))).astype(np.float32),
            weights=weights,
            first_update=updates.start,
            target_period=algorithm.target_period,
            settings=np.stack(self._kernel_settings(number), axis=1, dtype=np.float32),
            errors=errors,
            totals=table,
            threads=engine.threads_for(
                self.members, self.experience.batch, self._trained_size, beside_actors=True
            ),
        )
        if algorithm.prioritised:
            self._new_priorities.append(formulas.priority(errors, self._per_sample("priority_exponent")))
        steps = has_data.sum(axis=1)
        return {name: (sums, steps) for name, sums in KernelTotals(*table.T)._asdict().items()}

    def _kernel_settings(self, number: int) -> KernelSettings:
        is_squared = self.algorithm.huber_delta is None
        return KernelSettings(
            rate=self.setting("learning_rate") * self._rate_share(number),
            gamma=self.setting("gamma"),
            tau=self.setting("tau"),
            huber_delta=np.full(self.members, np.inf) if is_squared else self.setting("huber_delta"),
        )

    def _loss_weights(self, importance: np.ndarray, number: int) -> np.ndarray:
        """[P, updates, B] as in `DQN.loss`."""
        first_exponent = self._per_sample("importance_exponent")
        return np.asarray(formulas.loss_weights(importance, first_exponent, self.progress(number)))

    def _per_sample(self, setting: str) -> np.ndarray:
        return self.setting(setting).astype(np.float32)[:, None, None]
