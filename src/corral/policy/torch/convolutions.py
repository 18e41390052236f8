"""The convolutional networks. Each maps pictures [B, planes, height, width] to features [B, outputs]."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from corral.errors import ConfigError
from corral.policy.pictures import Picture

_IMAGE_FEATURES = 256
_GRID_FEATURES = 128
_NARROW_FEATURES = 50
_LONGEST_KEPT_SIDE = 24
"""A grid's layers halve any side that is longer."""
_BLOCKS_PER_STAGE = 2
_MOST_FLATTENED = 1 << 20
"""The linear layer's weights, with their gradient and Adam's moments, would take gigabytes beyond this."""


class _Body(NamedTuple):
    """A network's convolutions."""

    layers: list[nn.Module]
    sides: list[int]
    """The height and width of the last maps."""
    features: int
    """How many outputs suit them."""


def build_network(kind: str, picture: Picture, channels: Sequence[int], narrow: bool) -> nn.Sequential:
    """The network that the encoder `kind` gives to one picture.

    A narrow one ends in the few, normalised features of Yarats et al. (2021). Beside many, a critic is
    slow to notice the action.
    """
    body = _BODIES[kind](picture, channels)
    flattened = channels[-1] * math.prod(body.sides)
    if flattened > _MOST_FLATTENED:
        raise ConfigError(
            f"The CNN turns {picture.height}x{picture.width} into {flattened:,} values, and the limit is "
            f"{_MOST_FLATTENED:,}. Give channels more layers or a smaller last one, or crop in a wrapper."
        )
    width = _NARROW_FEATURES if narrow else body.features
    layers = [*body.layers, _FlattenByPixel(), nn.Linear(flattened, width)]
    layers += [nn.LayerNorm(width), nn.Tanh()] if narrow else [nn.ReLU()]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            _initialise(layer)
    return nn.Sequential(*layers)


def _strided(image: Picture, channels: Sequence[int]) -> _Body:
    """The network of Mnih et al. (2015)."""
    sides = [image.height, image.width]
    # The usual first stride of 4 would leave little of a small image.
    windows = [(8, 4), (4, 2)] if min(sides) >= 48 else [(4, 2), (3, 2)]
    layers: list[nn.Module] = []
    covered = [_covered_side(side, windows[: len(channels)]) for side in sides]
    if image.keeps_every_pixel and covered != sides:
        layers.append(nn.ZeroPad2d((0, covered[1] - image.width, 0, covered[0] - image.height)))
        sides = covered
    for index, (inputs, outputs) in enumerate(_widths(image, channels)):
        kernel, stride = windows[index] if index < len(windows) else (min(3, *sides), 1)
        layers += [nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU()]
        sides = [(side - kernel) // stride + 1 for side in sides]
    return _Body(layers, sides, _IMAGE_FEATURES)


def _padded(grid: Picture, channels: Sequence[int]) -> _Body:
    """3x3 convolutions that keep a board's size, so that its edge counts as much as its middle."""
    height, width = grid.height, grid.width
    layers: list[nn.Module] = []
    for inputs, outputs in _widths(grid, channels):
        down, across = (2 if side > _LONGEST_KEPT_SIDE else 1 for side in (height, width))
        layers += [nn.Conv2d(inputs, outputs, 3, (down, across), padding=1), nn.ReLU()]
        height = math.ceil(height / down)
        width = math.ceil(width / across)
    return _Body(layers, [height, width], _GRID_FEATURES)


def _residual(image: Picture, channels: Sequence[int]) -> _Body:
    """The deep network of Espeholt et al. (2018). A stage convolves, halves the sides, and adds two blocks."""
    sides = [image.height, image.width]
    layers: list[nn.Module] = []
    for inputs, outputs in _widths(image, channels):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [_Block(outputs, _BLOCKS_PER_STAGE * len(channels)) for _ in range(_BLOCKS_PER_STAGE)]
        sides = [math.ceil(side / 2) for side in sides]
    return _Body([*layers, nn.ReLU()], sides, _IMAGE_FEATURES)


_BODIES: dict[str, Callable[[Picture, Sequence[int]], _Body]] = {
    "cnn": _strided,
    "grid": _padded,
    "residual": _residual,
}


class _Block(nn.Module):
    """Adds two convolutions of the maps to the maps. It is one of so many `blocks` in its network."""

    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        _initialise(self.first)
        # At full size, each block would double the variance of the maps.
        _initialise(self.second, scale=1 / blocks)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(self.first(maps.relu()).relu())


class _FlattenByPixel(nn.Module):
    """In the order in which the values lie in memory, so that neither they nor their gradient are copied."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.movedim(1, -1).flatten(1)


def _initialise(layer: nn.Conv2d | nn.Linear, scale: float = 1.0) -> None:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    layer.weight.data.mul_(scale)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]


def _widths(picture: Picture, channels: Sequence[int]) -> list[tuple[int, int]]:
    """How many channels go into each layer, and how many come out."""
    return list(zip([picture.planes, *channels], channels, strict=False))


def _covered_side(side: int, windows: Sequence[tuple[int, int]]) -> int:
    """The least length from `side` up of which convolutions with these (kernel, stride) leave nothing over."""
    if not windows:
        return side
    kernel, stride = windows[0]
    outputs = math.ceil(max(side - kernel, 0) / stride) + 1
    return (_covered_side(outputs, windows[1:]) - 1) * stride + kernel
