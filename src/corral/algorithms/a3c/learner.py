"""A3C for a population. Its state lies in memory that all actors share, and they are the ones who change it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from corral.algorithms.a3c.rmsprop import apply_rmsprop
from corral.algorithms.own.actor_critic import ActorCriticLearner
from corral.algorithms.own.losses import ALL
from corral.config.run import RunSettings
from corral.data.shared import Arrays
from corral.data.tensors import contiguous
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics, StepSize
from corral.policy.parameters import Mlp

_STEPS_PER_REPORT = 100


class Totals(NamedTuple):
    """The columns of `metric_totals`: sums over all actors' updates."""

    policy_loss: Any
    value_loss: Any
    entropy: Any
    gradient_norm: Any
    policy_lag: Any
    learning_rate: Any
    updates: Any


class A3CLearner(ActorCriticLearner):
    """The trainer's instance owns the state and reports. An actor has one for its own envs, which learns."""

    engine: Any
    built_in = "corral.algorithms.a3c.algorithm:A3C"
    not_inherited = (*ActorCriticLearner.not_inherited, "metric_totals")

    def __init__(self, config: RunSettings, *rest: Any) -> None:
        super().__init__(None, config, *rest)
        self.update_steps = self.algorithm.fragment_steps
        self.fragment_steps = max(_STEPS_PER_REPORT // self.update_steps, 1) * self.update_steps
        """An actor reports its rewards after several updates."""
        del self.state["first_moments"], self.trained["first_moments"]  # RMSProp has none.
        self.state["env.steps"] = np.zeros((self.members, config.envs_per_member), np.int64)
        self.state["metric_totals"] = np.zeros((self.members, len(Totals._fields)))
        self._reported = self.state["metric_totals"].copy()
        self._parameters: dict[str, torch.Tensor] = {}

    def gradient_steps(self) -> int:
        return 0

    def step_size(self) -> StepSize:
        return StepSize(0, 0)

    def keep_state_in(self, arrays: Arrays) -> None:
        """Keep the state in these arrays from now on."""
        self.state.update(arrays)
        self.trained = {name: self.state[name] for name in self.trained}

    def write_state(self, changes: Arrays) -> None:
        super().write_state(changes)
        self._reported = self.state["metric_totals"].copy()

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        super().change_members(changes)
        for totals in (self.state["metric_totals"], self._reported):  # A diverged member has left NaNs.
            totals[list(changes)] = 0

    def update(self, fragment: Fragment, number: int) -> Metrics:
        """The means over the updates that actors have made since the last call."""
        totals = self.state["metric_totals"].copy()
        recent = Totals(*(totals - self._reported).T)._asdict()
        self._reported = totals
        updates = recent.pop("updates")
        return {name: total / updates for name, total in recent.items()} | self._deviation_metrics()

    def fetch(self, shared: Arrays) -> None:
        """In an actor: take a private copy of the parameters, to act with and then to differentiate."""
        self.state["optimiser_steps"][:] = shared["optimiser_steps"]
        self.state["parameters"][:] = shared["parameters"]

    def contribute(self, shared: Arrays, fragment: Fragment, progress: float) -> None:
        """In an actor: apply this fragment's gradient to the shared parameters, wherever they have moved to."""
        self.note_progress(progress)
        upload = self.engine.upload
        batch = {name: upload(table) for name, table in self.prepare(fragment).tables.items()}
        batch["settings"] = upload(self._settings_table(0))
        batch["limit"] = upload(self.setting("max_gradient_norm").astype(np.float32))
        # Always the same tensor, so that the losses keep their views of it.
        parameters = self._parameters.setdefault("parameters", upload(self.state["parameters"]))
        parameters.copy_(torch.from_numpy(self.state["parameters"]))
        with self.engine.in_precision():
            (found,) = self._step.losses.each(self._parameters, batch, number=0)

        lag = shared["optimiser_steps"] - self.state["optimiser_steps"]
        rate = self.setting("learning_rate") * self._rate_share(0)
        shared["optimiser_steps"] += 1
        apply_rmsprop(
            parameters=torch.from_numpy(shared["parameters"]),
            squares=torch.from_numpy(shared["second_moments"]),
            gradient=found.by_network[ALL].cpu(),
            steps=torch.tensor(shared["optimiser_steps"], device="cpu"),
            rate=torch.from_numpy(rate),
        )
        # The latest statistics win. A sum of all actors' changes would overshoot.
        is_buffer = self._step.losses.buffers.is_buffer
        if is_buffer.any():
            is_kept = is_buffer & (self.engine.download(found.has_data) > 0)[:, None]
            np.copyto(shared["parameters"], self.engine.download(parameters), where=is_kept)
        terms = found.result.logged | {"gradient_norm": found.norm}
        measured = {name: self.engine.download(terms[name]) for name in Totals._fields if name in terms}
        totals = Totals(**measured, policy_lag=lag, learning_rate=rate, updates=np.ones_like(lag))
        shared["metric_totals"] += np.column_stack(totals)

    def _values(self, inputs: Any, members: np.ndarray, method: str = "value") -> Any:
        """For so few samples, the engine that acts is far quicker than torch."""
        critic, engine = self.architecture.critic, self.engine
        if not isinstance(critic, Mlp) or (engine.device, engine.precision) != ("cpu", "float32"):
            return super()._values(inputs, members, method)
        return engine.acting(critic, self.part("critic"), members)(
            contiguous(self.architecture.for_critic(inputs))
        )[:, 0]
