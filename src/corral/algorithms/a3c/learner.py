"""A3C for a population. Its state lies in memory that all actors share, and they are the ones who change it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.config.run import Config
from corral.host.data.shared import Arrays
from corral.host.data.spaces import Description
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.on_policy import OnPolicy

SETTINGS = ("value_weight", "entropy_weight", "max_gradient_norm")
METRICS = ("policy_loss", "value_loss", "entropy", "gradient_norm", "policy_lag", "learning_rate")

_STEPS_PER_REPORT = 100


class A3C(OnPolicy):
    """The trainer's instance owns the state and reports. An actor has one for its own envs, which learns."""

    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        super().__init__(config, observation_space, action_space, engine)
        self.update_steps = config.a3c.fragment_steps
        self.fragment_steps = max(_STEPS_PER_REPORT // self.update_steps, 1) * self.update_steps
        """An actor reports its rewards after several updates."""
        del self.state["first_moments"], self._trained["first_moments"]  # RMSProp has none.
        self.state["env.steps"] = np.zeros((self.members, config.envs_per_member), np.int64)
        self.state["metric_totals"] = np.zeros((self.members, len(METRICS) + 1))
        self._reported = self.state["metric_totals"].copy()

    def share(self, arrays: Arrays) -> None:
        """Keep the state in these arrays from now on."""
        self.state.update(arrays)
        self._trained = {name: self.state[name] for name in self._trained}

    def write_state(self, state: Arrays) -> None:
        super().write_state(state)
        self._reported = self.state["metric_totals"].copy()

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        super().change_members(changes)
        for totals in (self.state["metric_totals"], self._reported):  # A diverged member has left NaNs.
            totals[list(changes)] = 0

    def update(self, fragment: Fragment, number: int) -> Metrics:
        """The means over the updates that actors have made since the last call."""
        totals = self.state["metric_totals"].copy()
        recent, self._reported = totals - self._reported, totals
        return dict(zip(METRICS, (recent[:, :-1] / recent[:, -1:]).T, strict=True))

    def fetch(self, shared: Arrays) -> None:
        """In an actor: take a private copy of the parameters, to act with and then to differentiate."""
        self.state["optimiser_steps"][:] = shared["optimiser_steps"]
        self.state["parameters"][:] = shared["parameters"]

    def contribute(self, shared: Arrays, fragment: Fragment, steps_before: int) -> None:
        """In an actor: apply this fragment's gradient to the shared parameters, wherever they have moved to."""
        import torch

        from corral.algorithms.a3c import losses

        settings = np.stack([self.setting(name) for name in SETTINGS], axis=1, dtype=np.float32)
        tables = {**self.prepare(fragment).tables, "settings": settings}
        gradient, metrics = losses.gradient(
            self._networks(self.update_steps),
            self.engine.upload(self.state["parameters"]),
            {name: self.engine.upload(table) for name, table in tables.items()},
        )
        lag, rate = (
            shared["optimiser_steps"] - self.state["optimiser_steps"],
            self._learning_rate(steps_before),
        )
        shared["optimiser_steps"] += 1
        parameters, squares = (torch.from_numpy(shared[name]) for name in ("parameters", "second_moments"))
        steps = torch.tensor(shared["optimiser_steps"])
        losses.apply_rmsprop(parameters, squares, gradient.cpu(), steps, torch.from_numpy(rate))
        shared["metric_totals"] += np.column_stack(
            [self.engine.download(metrics), lag, rate, np.ones_like(lag)]
        )

    def _weigh(self, advantages: np.ndarray, valid: np.ndarray) -> np.ndarray:
        return advantages
