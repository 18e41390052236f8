"""Calls a `corral.Algorithm` on zeros, so that its lazy layers take their sizes wherever it is built."""

import collections
import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor

from corral.data import spaces
from corral.data.tensors import torch_dtype
from corral.policy.spec import PolicySpec
from corral.policy.torch.stacked import lazy_tensors

_ROWS = 3


class _BlankBatch:
    """Stands in for a loss's batch. Any field that is not named here has one number for each sample."""

    _pairs = None

    def __init__(self, agent: Any, spec: PolicySpec) -> None:
        zeros = functools.partial(torch.zeros, _ROWS, device="cpu")
        self.observation = self.next_observation = zeros(agent.observation_size)
        self.critic_observation = zeros(agent.critic_observation_size)
        self.next_critic_observation = self.target_observation = self.critic_observation
        self.action = zeros(*agent.action_shape, dtype=torch.int64 if agent.discrete else None)
        self.noise = self.next_noise = self.action
        self.mask = self.next_mask = torch.ones(_ROWS, spec.actions().options, dtype=torch.bool, device="cpu")
        self.info: dict[str, Tensor] = collections.defaultdict(zeros)
        leaves = (
            zeros(*one.shape, dtype=torch_dtype(one.dtype)) for one in spaces.leaves(spec.observation_space)
        )
        self.raw_observation = spaces.assemble(spec.observation_space, leaves)

    def __getattr__(self, name: str) -> Tensor:
        return torch.ones(_ROWS, device="cpu")


def size_lazy_layers(agent: Any, spec: PolicySpec) -> None:
    """Call one method after another, until no layer is lazy. What a loss asks of its gradient step is ignored."""
    batch = _BlankBatch(agent, spec)
    agent._notes = types.SimpleNamespace(
        follows={}, logged={}, log=lambda *_: None, prioritise=lambda _: None, is_due=lambda _: True
    )
    inputs = {"act": batch.observation, "value": batch.critic_observation}
    for name, given in (inputs | dict.fromkeys((*agent.loss_order, "rewards"), batch)).items():
        method = getattr(agent, name, None)
        if method is not None and lazy_tensors(agent):
            method(given, **({"mask": batch.mask} if "mask" in inspect.signature(method).parameters else {}))
