"""PPO's gradient step on the torch engine: Adam, at a pace that the epochs and the KL set for each member."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from corral.algorithms.own.losses import ALL, Gradients
from corral.algorithms.own.step import GradientStep, Pace, network_array
from corral.algorithms.ppo.settings import ADAM_EPSILONS, BY_KL, LOWEST_ADAPTED_RATE
from corral.policy.architecture import Architecture
from corral.policy.torch.networks import Tensors
from corral.policy.torch.rebuilding import depends_on_mode

_RATE_FACTOR = 1.5
_HIGHEST_RATE = 1e-2
_SMALLEST_DEVIATION = 1e-6
_CRITICS_CNN = "trunk.critic_encoder."


class PacedStep(GradientStep):
    """A member stays as it is once it is past its own number of epochs, or its KL has passed the limit."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.metric_names = list(dict.fromkeys([*self.metric_names, "gradient_norm"]))
        spec = self.losses.architecture.spec
        self._has_own_rate = [f"{network}_learning_rate" in spec.member_settings for network in self.trained]
        settings = spec.algorithm_settings
        goes_by_kl = settings.get("target_kl") is not None or settings["learning_rate_schedule"] in BY_KL
        self._measures_apart = goes_by_kl and depends_on_mode(spec)
        """Whether the KL needs a pass in eval mode. Dropout's noise would pass for a change of policy."""
        self._kl_apart: Tensors = {}
        """That pass's KL in the present step, which takes the place of the loss's own."""
        self.adam_epsilon = ADAM_EPSILONS[settings["variant"]]
        self._is_guarded = settings["learning_rate_schedule"] == "guarded"
        self._clips_apart = settings["variant"] == "rsl_rl"
        self._is_critics = _critics_columns(self.losses.architecture)
        self._is_policys = _policys_columns(self.losses.architecture)
        parts = self.losses.architecture.parts
        self._steps_deviations = settings["deviation_type"] == "scalar" and "" in parts.shapes["log_std"]
        is_joined = self.trained == [ALL]
        self._log_std = (ALL, parts.columns("log_std")) if is_joined else ("log_std", slice(None))
        """The network that holds the log deviations, and their columns in it."""

    def __call__(self, state: Tensors, batch: dict[str, Any]) -> Tensor:
        if self._measures_apart:
            logged = self.losses.logged_in_eval_mode(state, batch, batch["turn"].number)
            self._kl_apart = {name: one for name, one in logged.items() if name == "approximate_kl"}
        return super().__call__(state, batch)

    def _gradients(self, state: Tensors, batch: dict[str, Any]) -> Iterator[Gradients]:
        if not (self._clips_apart or self._steps_deviations):
            yield from super()._gradients(state, batch)
            return
        unlimited = {name: value for name, value in batch.items() if name != "limit"}
        network, columns = self._log_std
        for found in super()._gradients(state, unlimited):
            if self._steps_deviations and network in found.by_network:
                found.by_network[network][:, columns] /= self._log_deviations(state).exp()
            yield self._clipped(found, batch["limit"])

    def _clipped(self, found: Gradients, limit: Tensor) -> Gradients:
        """The critic's columns and all others, each scaled down to the member's `limit`."""
        if not found.by_network:
            return found
        gradient = torch.cat(list(found.by_network.values()), dim=1)
        is_apart = {name: self._is_critics[name] & self._clips_apart for name in found.by_network}
        is_critics = torch.cat(list(is_apart.values()))
        norms = torch.stack([(gradient * own).norm(dim=1) for own in (~is_critics, is_critics)], dim=1)
        of_actor, of_critic = (limit[:, None] / (norms + 1e-6)).clamp(max=1).split(1, dim=1)
        by_network = {
            name: own * torch.where(is_apart[name], of_critic, of_actor)
            for name, own in found.by_network.items()
        }
        return found._replace(by_network=by_network, norm=norms.norm(dim=1))

    def _descend(self, state: Tensors, gradients: Tensors, pace: Pace, batch: Tensors) -> None:
        """The state always holds logarithms. Where Adam moves the deviations themselves, they stand in for one step."""
        if batch["holds_actor"]:  # It comes first in a run, so Adam's averages for these are 0, and stay so.
            gradients = {name: one.masked_fill(self._is_policys[name], 0) for name, one in gradients.items()}
            batch = batch | ({"decay": 0 * batch["decay"]} if "decay" in batch else {})
        if not (self._steps_deviations and self._log_std[0] in gradients):
            self._descend_guarded(state, gradients, pace, batch)
            return
        held = self._log_deviations(state)
        logarithms, before = held.clone(), held.exp()
        held.copy_(before)
        self._descend_guarded(state, gradients, pace, batch)
        held.copy_(torch.where(held == before, logarithms, held.clamp(min=_SMALLEST_DEVIATION).log()))

    def _descend_guarded(self, state: Tensors, gradients: Tensors, pace: Pace, batch: Tensors) -> None:
        """Adam takes one rate for a network, which may hold critics too. So the guard shortens the step after it."""
        guarded = {
            name: network_array(state, name, "parameters").clone() for name in gradients if self._is_guarded
        }
        super()._descend(state, gradients, pace, batch)
        for name, before in guarded.items():
            share = torch.where(self._is_critics[name], 1, batch["guarded_share"][:, None])
            after = network_array(state, name, "parameters")
            after.copy_(before.lerp(after, share))

    def _log_deviations(self, state: Tensors) -> Tensor:
        network, columns = self._log_std
        return network_array(state, network, "parameters")[:, columns]

    def _pace(self, state: Tensors, batch: dict[str, Any], first: Gradients) -> Pace:
        counts = moves = batch["epoch"] < batch["epochs"]
        rates = batch["rates"]
        kl = (first.result.logged | self._kl_apart).get("approximate_kl")
        if kl is None or batch["holds_actor"] or not state.keys() & {"stopped", "adapted_rate"}:
            return Pace(rates, counts.float(), moves)
        kl = self.losses.process_group.mean(kl)
        if "stopped" in state:
            counts = counts & ~state["stopped"]
            moves = counts & ~state["stopped"].logical_or_(counts & (kl > batch["kl_limit"]))
        if "adapted_rate" in state:
            rate = state["adapted_rate"]
            adapts = moves & batch["has_kl"]
            rate.copy_(torch.where(adapts, adapted_rate(rate, kl, batch["desired_kl"]), rate))
            columns = zip(rates.unbind(1), self._has_own_rate, strict=True)
            rates = torch.stack([own if is_own else rate for own, is_own in columns], dim=1)
        return Pace(rates, counts.float(), moves)

    def _metrics(self, gradients: Gradients) -> Tensors:
        norm = {} if gradients.norm is None else {"gradient_norm": gradients.norm}
        return gradients.result.metrics | self._kl_apart | norm


def _critics_columns(architecture: Architecture) -> Tensors:
    """By network, [size] whether a parameter is a critic's alone. A subclass may add one, such as `cost_critic`."""
    return _columns(
        architecture, lambda name: name.partition(".")[0].endswith("critic") or name.startswith(_CRITICS_CNN)
    )


def _policys_columns(architecture: Architecture) -> Tensors:
    """The same for whether it acts."""
    return _columns(
        architecture,
        lambda name: (
            name.partition(".")[0] in ("actor", "log_std", "trunk") and not name.startswith(_CRITICS_CNN)
        ),
    )


def _columns(architecture: Architecture, is_chosen: Callable[[str], bool]) -> Tensors:
    parts = architecture.parts
    chosen = torch.zeros(parts.size, dtype=torch.bool, device=architecture.device)
    for name, _, columns in parts.tensors():
        chosen[columns] = is_chosen(name)
    return {ALL: chosen} | {network: chosen[parts.columns(network)] for network in parts.sizes}


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: Tensor) -> Tensor:
    """[P] lower if the KL is over twice the desired one, and higher if it is under half. A rate of 0 stays."""
    lower = torch.minimum(rate, (rate / _RATE_FACTOR).clamp(min=LOWEST_ADAPTED_RATE))
    higher = torch.maximum(rate, (rate * _RATE_FACTOR).clamp(max=_HIGHEST_RATE))
    return torch.where(kl > 2 * desired_kl, lower, torch.where(kl < desired_kl / 2, higher, rate))
