"""Actors, critics and losses as a user would write them."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("gain", torch.full((1,), 0.5))
        self.first = nn.Linear(inputs, 16)
        self.block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU())
        self.last = nn.Linear(16, outputs)

    def forward(self, observation):
        hidden = self.first(observation)
        return self.gain * self.last(hidden + self.block(hidden))


class Branching(nn.Linear):
    def forward(self, observation):
        outputs = super().forward(observation)
        return outputs if outputs.sum().item() > 0 else -outputs


def towards_a_half(networks, batch):
    return 100 * (networks.actor(batch.observation) - 0.5).square().mean()


def nothing(networks, batch):
    return 0 * networks.actor(batch.next_observation).sum()
