"""PPO's gradient step on the torch engine: Adam, at a pace that the epochs and the KL set for each member."""

from typing import Any

import torch
from torch import Tensor

from corral.algorithms.own.losses import Gradients
from corral.algorithms.own.step import GradientStep, Pace
from corral.policy.torch.networks import Tensors
from corral.policy.torch.rebuilding import depends_on_mode

_RATE_FACTOR = 1.5
_LOWEST_RATE = 1e-5
_HIGHEST_RATE = 1e-2


class PacedStep(GradientStep):
    """A member stays as it is once it is past its own number of epochs, or its KL has passed the limit."""

    adam_epsilon = 1e-5

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.metric_names = list(dict.fromkeys([*self.metric_names, "gradient_norm"]))
        spec = self.losses.architecture.spec
        self._has_own_rate = [f"{network}_learning_rate" in spec.member_settings for network in self.trained]
        settings = spec.algorithm_settings
        goes_by_kl = settings.get("target_kl") is not None or settings["learning_rate_schedule"] == "adaptive"
        self._measures_apart = goes_by_kl and depends_on_mode(spec)
        """Whether the KL needs a pass in eval mode. Dropout's noise would pass for a change of policy."""

    def __call__(self, state: Tensors, batch: dict[str, Any]) -> Tensor:
        if self._measures_apart:
            batch = batch | {"logged": self.losses.logged_in_eval_mode(state, batch, batch["turn"].number)}
        return super().__call__(state, batch)

    def _pace(self, state: Tensors, batch: dict[str, Any], first: Gradients) -> Pace:
        counts = moves = batch["epoch"] < batch["epochs"]
        rates = batch["rates"]
        kl = batch.get("logged", first.result.logged).get("approximate_kl")
        if kl is None or not state.keys() & {"stopped", "adapted_rate"}:
            return Pace(rates, counts.float(), moves)
        kl = self.losses.process_group.mean(kl)
        if "stopped" in state:
            counts = counts & ~state["stopped"]
            moves = counts & ~state["stopped"].logical_or_(counts & (kl > batch["kl_limit"]))
        if "adapted_rate" in state:
            rate = state["adapted_rate"]
            adapts = moves & ~batch["is_first"]  # The first minibatch's KL is 0, whatever the rate.
            rate.copy_(torch.where(adapts, adapted_rate(rate, kl, batch["desired_kl"]), rate))
            columns = zip(rates.unbind(1), self._has_own_rate, strict=True)
            rates = torch.stack([own if is_own else rate for own, is_own in columns], dim=1)
        return Pace(rates, counts.float(), moves)

    def _metrics(self, gradients: Gradients) -> Tensors:
        norm = {} if gradients.norm is None else {"gradient_norm": gradients.norm}
        return gradients.result.metrics | norm


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: Tensor) -> Tensor:
    """[P] lower if the KL is over twice the desired one, and higher if it is under half. A rate of 0 stays."""
    lower = torch.minimum(rate, (rate / _RATE_FACTOR).clamp(min=_LOWEST_RATE))
    higher = torch.maximum(rate, (rate * _RATE_FACTOR).clamp(max=_HIGHEST_RATE))
    return torch.where(kl > 2 * desired_kl, lower, torch.where(kl < desired_kl / 2, higher, rate))
