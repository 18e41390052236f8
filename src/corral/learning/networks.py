"""An actor and a critic in torch, on a shared trunk if there is one. B is the size of a minibatch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from corral.host.data.tensors import like
from corral.learning.engines import Engine
from corral.learning.optimisers import Tensors
from corral.learning.torch_engine import TorchEngine
from corral.policy.distributions import HALF_LOG_2PI
from corral.policy.parameters import Mlp
from corral.policy.torch.networks import Padding, leaves_of, run_mlp
from corral.policy.torch.trunk import Trunk

_ENCODED_AT_ONCE = 256
"""Bounds the memory that a fragment's images take as floats."""


def gaussian(mean: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probability [P, B] and entropy [P, 1]. `mean` and `actions` are [P, B, A], and `log_std` [P, A]."""
    log_std = log_std[:, None]
    log_density = -0.5 * ((actions - mean) * (-log_std).exp()) ** 2 - log_std - HALF_LOG_2PI
    return log_density.sum(-1), (log_std + HALF_LOG_2PI + 0.5).sum(-1)


def categorical(logits: Tensor, categories: tuple[int, ...], actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probability and entropy [P, B] of independent choices. `actions` is [P, B, choices]."""
    log_shares = [part.log_softmax(-1) for part in logits.split(list(categories), dim=-1)]
    taken = [part.gather(-1, actions[..., index, None].long()) for index, part in enumerate(log_shares)]
    joined = torch.cat(log_shares, dim=-1)
    return torch.cat(taken, dim=-1).sum(-1), -(joined.exp() * joined).sum(-1)


@dataclass(frozen=True)
class ActorCritic:
    actor: Mlp
    critic: Mlp
    categories: tuple[int, ...]
    trunk: Trunk | None = None
    sequence_steps: int = 1
    """A minibatch is whole sequences of this length, each starting from the memory that acting recorded."""

    def __call__(self, parameters: Tensor, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability of the batch's actions, the entropy, and the value. [P, B] each."""
        actor, critic, inputs = self.actor, self.critic, batch["features"]
        own_actor, log_std, own_critic, own_trunk = parameters.split(
            [actor.size, critic.offset - actor.end, critic.size, parameters.shape[1] - critic.end], dim=1
        )
        if self.trunk:
            inputs, _ = self.trunk.remember(
                own_trunk,
                self.trunk.encode(own_trunk, inputs, leaves_of(batch, "raw.")),
                batch["memory"][:, :: self.sequence_steps],
                batch["starts"].unflatten(1, (-1, self.sequence_steps)),
            )
        outputs, value = run_mlp(actor, own_actor, inputs), run_mlp(critic, own_critic, inputs)[..., 0]
        if self.categories:
            return *categorical(outputs, self.categories, batch["actions"]), value
        return *gaussian(outputs, log_std, batch["actions"]), value


def run_trunk(
    trunk: Trunk,
    engine: Engine,
    parameters: np.ndarray,
    fragment: tuple[Sequence[np.ndarray], np.ndarray, np.ndarray],
    time_outs: tuple[Sequence[np.ndarray], tuple[np.ndarray, ...]],
) -> tuple[np.ndarray, np.ndarray]:
    """The MLPs' inputs for a fragment [P, N, T + 1, width], and for its K final observations [K, width].

    Args:
        fragment: the features and raw leaves [P, N, T + 1, ...], the memory before them [P, N, M], and where
            episodes start [P, N, T + 1].
        time_outs: the features and raw leaves [K, ...], and the (member, env, step) that each follows.
    """
    assert isinstance(engine, TorchEngine)
    (tables, memory, starts), (final_tables, places) = fragment, time_outs

    def encode(tables: Sequence[Tensor]) -> Tensor:
        chunks = zip(
            *(table.split(max(_ENCODED_AT_ONCE // len(own), 1), dim=1) for table in tables), strict=True
        )
        uploaded = ([table.to(engine.device) for table in chunk] for chunk in chunks)
        return torch.cat([trunk.encode(own, features, raw) for features, *raw in uploaded], dim=1)

    with engine.active(), torch.no_grad():
        own = engine.upload(parameters)
        encoded = encode([torch.as_tensor(table).flatten(1, 2) for table in tables])
        inputs, states = trunk.remember(own, encoded, engine.upload(memory), engine.upload(starts))
        finals = inputs[0, :0]
        if len(places[0]):
            padding = Padding(places[0], len(own), engine.device)
            before = engine.download(states)[places] if memory.size else np.zeros((len(places[0]), 0), "f4")
            encoded, state = encode([padding.pad(table) for table in final_tables]), padding.pad(before)
            never = torch.zeros((*state.shape[:2], 1), dtype=torch.bool, device=engine.device)
            finals = padding.rows(trunk.remember(own, encoded, state, never)[0])
        return like(tables[0], inputs).reshape(*starts.shape, -1), like(tables[0], finals)
