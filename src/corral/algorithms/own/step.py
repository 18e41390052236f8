"""One gradient step of a `corral.Algorithm` with Adam, for all members at once."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.algorithms.own.losses import ALL, Gradients, Losses, LossResult
from corral.algorithms.own.trial import require_steady_priorities, try_out
from corral.config.adam import USUAL_BETAS
from corral.learning.optimisers import Trainable, adam_in_place
from corral.policy.architecture import Architecture
from corral.policy.torch.networks import Tensors


@dataclasses.dataclass(frozen=True)
class Turn:
    """A gradient step's place in the run. Steps on which `every` answers alike are equal, and share a recording."""

    number: int = dataclasses.field(compare=False)
    answers: tuple[tuple[int, bool], ...]


class Pace(NamedTuple):
    """How far each member goes in one step."""

    rates: Tensor
    """[P, networks] the learning rates."""
    counts: Tensor
    """[P] 1 where the step counts in the metrics, and else 0."""
    moves: Tensor | None = None
    """[P] whether a member takes the step. None if all do."""


class GradientStep:
    """The torch engine's `Step`. Its state has `<network>.<array>` for each network and each of Adam's arrays."""

    adam_epsilon = 1e-8

    def __init__(self, losses: Losses, fields: tuple[str, ...], settings: Tensor, parameters: Tensor) -> None:
        """It tries the algorithm at once, on the members' first `settings` and `parameters` and a made-up batch."""
        self.losses = losses
        self.trained = losses.trained
        """The networks that Adam steps, in the order of the columns of `rates`."""
        self.findings = try_out(losses, fields, settings, parameters)
        self.metric_names = list(self.findings.metric_names)
        self.priorities: Tensor | None = None
        """[P, B] those that the latest step gave. Every step writes to this one tensor, as a CUDA graph needs."""
        shared = losses.architecture.spec.algorithm_settings
        self._betas = shared.get("adam_betas", USUAL_BETAS)
        # An algorithm that reads the setting applies it in its own way.
        is_own = "weight_decay" in losses.agent.read_settings | losses.agent.read_in_build
        self._decays = (
            {} if is_own or shared.get("weight_decay") is None else _what_decays(losses.architecture)
        )

    def turn(self, number: int) -> Turn:
        return Turn(number, tuple((period, number % period == 0) for period in sorted(self.losses.periods)))

    def __call__(self, state: Tensors, batch: dict[str, Any]) -> Tensor:
        """Take one gradient step, which changes the state in place.

        The metrics are [P, 2 * names]: each one's value, and then whether this step had it.
        """
        results: list[LossResult] = []
        metrics: Tensors = {}
        buffers = self.losses.buffers.read(state)
        for gradients in self._gradients(state, batch):
            if not results:
                pace = self._pace(state, batch, gradients)
            self._descend(state, gradients.by_network, pace, batch)
            results.append(gradients.result)
            metrics |= self._metrics(gradients)
        self._keep_priorities(results)
        self.losses.buffers.settle(state, buffers, gradients.has_data, pace.moves)
        self._follow(state, results, pace)
        return self._metrics_table(metrics, pace.counts)

    def _gradients(self, state: Tensors, batch: dict[str, Any]) -> Iterator[Gradients]:
        return self.losses.each(state, batch, batch["turn"].number)

    def _pace(self, state: Tensors, batch: dict[str, Any], first: Gradients) -> Pace:
        return Pace(batch["rates"], first.has_data)

    def _metrics(self, gradients: Gradients) -> Tensors:
        return gradients.result.metrics

    def _descend(self, state: Tensors, gradients: Tensors, pace: Pace, batch: Tensors) -> None:
        for name, gradient in gradients.items():
            adam_in_place(
                Trainable(*(network_array(state, name, array) for array in Trainable._fields)),
                gradient,
                self._count(state, name, pace),
                pace.rates[:, self.trained.index(name)],
                self.adam_epsilon,
                self._betas,
                decay=batch["decay"][:, None] * self._decays[name] if self._decays else None,
                moves=pace.moves,
            )

    def _count(self, state: Tensors, network: str, pace: Pace) -> Tensor:
        """Count a network's step. Returns [P] how many it has then taken."""
        return network_array(state, network, "optimiser_steps").add_(1 if pace.moves is None else pace.moves)

    def _follow(self, state: Tensors, results: list[LossResult], pace: Pace) -> None:
        """Move the target networks. A target of the trunk goes at the pace of the first."""
        shares = {pair: share for result in results for pair, share in result.follows.items()}
        if shares and "target_trunk.parameters" in state and "trunk" in self.trained:
            shares["target_trunk", "trunk"] = next(iter(shares.values()))
        for (target, network), share in shares.items():
            own = share if pace.moves is None else share * pace.moves
            state[f"{target}.parameters"].lerp_(state[f"{network}.parameters"], own[:, None])

    def _keep_priorities(self, results: list[LossResult]) -> None:
        require_steady_priorities(self.losses.agent, results, self.findings.prioritises)
        for priorities in (one for result in results for one in result.priorities):
            assert self.priorities is not None
            self.priorities.copy_(priorities)

    def _metrics_table(self, metrics: Tensors, counts: Tensor) -> Tensor:
        if unknown := sorted(metrics.keys() - {*self.metric_names}):
            raise self.losses.agent.mistake(
                "loss", f"gave {unknown[0]!r} only later in the run. Give it on step 0 or 1 too"
            )
        zeros = torch.zeros_like(counts)
        values = [metrics.get(name, zeros) for name in self.metric_names]
        present = [counts if name in metrics else zeros for name in self.metric_names]
        return torch.stack(values + present, dim=1) * counts[:, None]


def network_array(state: Tensors, network: str, name: str) -> Tensor:
    return state[name if network == ALL else f"{network}.{name}"]


def _what_decays(architecture: Architecture) -> Tensors:
    """By network, [size] whether weight decay shrinks a parameter.

    It spares what does not learn, and PPO's deviations and SAC's temperature, which are no weights.
    """
    parts, spec = architecture.parts, architecture.spec
    spared = architecture.frozen | ({"log_std", *spec.scalars} if spec.declares_networks else set())
    decays = torch.zeros(parts.size, dtype=torch.bool, device=architecture.device)
    for name, _, columns in parts.tensors():
        decays[columns] = name not in spared
    return {ALL: decays} | {network: decays[parts.columns(network)] for network in parts.sizes}
