"""What a user writes: an algorithm, a network and a loss for Corral, and the like for its peers."""

from typing import Any

import gymnasium
import numpy as np
from torch import Tensor, nn

import corral


class ScaledTD3(corral.TD3):
    """No kernel can stand in for it."""

    def loss(self, batch: Any) -> dict[str, Tensor]:
        losses = super().loss(batch)
        return losses | {"critic": 0.5 * losses["critic"]}


def normalised_activation() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(64), nn.SiLU())


def with_layer_norm(inputs: int, outputs: int) -> nn.Module:
    first, second = nn.Linear(inputs, 64), nn.Linear(64, 64)
    return nn.Sequential(
        first, normalised_activation(), second, normalised_activation(), nn.Linear(64, outputs)
    )


def smoothness(networks: Any, batch: Any) -> Tensor:
    change = networks.actor(batch.next_observation) - networks.actor(batch.observation)
    return 0.5 * change.square().sum(dim=-1).mean()


class GridCNN(nn.Module):
    """Corral's network for grids, as Stable-Baselines3's features extractor."""

    features_dim = 128

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        super().__init__()
        height, width, planes = space.shape
        convolutions = [nn.Conv2d(planes, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
        dense = nn.Linear(16 * height * width, self.features_dim)
        self.layers = nn.Sequential(*convolutions, nn.ReLU(), nn.Flatten(), dense, nn.ReLU())

    def forward(self, grids: Tensor) -> Tensor:
        return self.layers(grids.permute(0, 3, 1, 2))  # They stay channels-last in memory, which is quickest.


class MaskFromInfo(gymnasium.Wrapper):
    """MaskablePPO reads a mask only from a method."""

    def reset(self, **arguments: Any) -> Any:
        observation, self._info = self.env.reset(**arguments)
        return observation, self._info

    def step(self, action: Any) -> Any:
        *results, self._info = self.env.step(action)
        return *results, self._info

    def action_masks(self) -> np.ndarray:
        return self._info["action_mask"]
