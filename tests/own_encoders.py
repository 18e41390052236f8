"""Encoders as a user would write them."""

import torch
from torch import nn


class Quadrants(nn.Module):
    """For `FindTheSquare(mirror=True)`. Its random projection is a buffer, which must never be trained."""

    def __init__(self, space):
        super().__init__()
        self.register_buffer("projection", torch.randn(space["camera"].shape[-1] * 4 + 1, 32))
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.ReLU())

    def forward(self, observation):
        corners = nn.functional.adaptive_avg_pool2d(observation["camera"].movedim(-1, 1) / 255, 2).flatten(1)
        return self.layers(torch.cat([corners, 4 * observation["mirror"] - 2], dim=1) @ self.projection)


def embedding(space):
    return nn.Embedding(space.n, 8)


def linear(space):
    return nn.Linear(space.shape[0], 16)


class Branching(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 4)

    def forward(self, observation):
        outputs = super().forward(observation)
        return outputs if outputs.sum().item() > 0 else -outputs
