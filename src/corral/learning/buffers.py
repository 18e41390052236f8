"""Settles what a gradient step has changed in buffers, which the networks write into the parameters by themselves."""

import numpy as np
import torch
from torch import Tensor

from corral.learning.shards import ProcessGroup
from corral.policy.architecture import Architecture
from corral.policy.torch.networks import Tensors
from corral.policy.torch.seeding import seeded

_MOST_WARM_UP_CALLS = 1000
_LAGGING_RATIOS = (0.6, 0.9995)
"""Of a value's change to its change in the call before, on one batch. A count's is 1, and a plain average's is 0."""


class Buffers:
    """The buffers in a gradient step's state. Where the networks have none, it does nothing."""

    def __init__(self, architecture: Architecture, process_group: ProcessGroup) -> None:
        self._architecture = architecture
        self._process_group = process_group
        parts, names = architecture.parts, architecture.buffers
        self.is_buffer = np.zeros(parts.size, bool)
        for name, _, columns in parts.tensors():
            self.is_buffer[columns] = name in names
        masks = {f"{network}.parameters": self.is_buffer[parts.columns(network)] for network in parts.sizes}
        masks |= {"parameters": self.is_buffer, "target_trunk.parameters": masks["trunk.parameters"]}
        self._columns = {
            name: torch.as_tensor(np.flatnonzero(mask), device=architecture.device)
            for name, mask in masks.items()
            if mask.any()
        }

    def read(self, state: Tensors) -> Tensors:
        """Copies [P, buffers], by the names of the arrays that they lie in."""
        return {name: state[name][:, columns] for name, columns in self._columns.items() if name in state}

    def settle(self, state: Tensors, before: Tensors, has_data: Tensor, moves: Tensor | None = None) -> None:
        """Keep the changes since `before` of members that have data and move [P], averaged over the process group."""
        for name, old in before.items():
            keeps = has_data > 0 if moves is None else (has_data > 0) & moves
            new = torch.where(keeps[:, None], state[name][:, self._columns[name]], old)
            if self._process_group.size > 1:  # By the change, so that a constant keeps every bit.
                new = old + self._process_group.mean(torch.where(new == old, 0, new - old))
            state[name][:, self._columns[name]] = new

    def warm_up_encoder(self, state: Tensors, raw: list[Tensor], has_data: Tensor) -> None:
        """Before a run's first gradient step: call the encoder on its batch until slow moving averages have arrived.

        An encoder gets raw values, which may be far from where those start. Until they arrived, the policy that acts
        would not be the one that learns, and PPO's ratio would compare the two.
        """
        trunk, before = self._architecture.trunk, self.read(state)
        assert trunk is not None
        parameters = (
            state["parameters"][:, -trunk.size :] if "parameters" in state else state["trunk.parameters"]
        )
        parameters = parameters[:, : trunk.encoder.size]
        trial = parameters.clone()

        def change() -> Tensor:
            old = trial.clone()
            with seeded(0, self._architecture.device), trunk.encoder.state.learning(), torch.no_grad():
                trunk.encoder(trial, *raw)
            return (trial - old).abs()

        lags, previous = has_data > 0, change()
        for _ in range(_MOST_WARM_UP_CALLS):
            latest = change()
            lags &= _is_on_its_way(trial, latest, previous).any(dim=1)
            if not lags.any():
                break
            parameters.copy_(torch.where(lags[:, None], trial, parameters))
            previous = latest
        if "target_trunk.parameters" in state:
            state["target_trunk.parameters"].copy_(state["trunk.parameters"])
        self.settle(state, before, has_data)


def _is_on_its_way(values: Tensor, change: Tensor, change_before: Tensor) -> Tensor:
    """Which values move as a slow moving average does towards a fixed goal, by more than rounding."""
    lowest, highest = _LAGGING_RATIOS
    ratio = change / change_before
    return (lowest < ratio) & (ratio < highest) & (change > 1e-3 + 1e-6 * values.abs())
