"""The convolutional networks. Each maps pictures [B, planes, height, width] to features [B, outputs]."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from corral.errors import ConfigError
from corral.policy.pictures import Picture
from corral.policy.spec import PolicySpec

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


def build_network(spec: PolicySpec, picture: Picture) -> nn.Sequential:
    """The network that the spec's encoder gives to one picture.

    A narrow one ends in the few, normalised features of Yarats et al. (2021). Beside many, a critic is
    slow to notice the action.
    """
    if spec.encoder == "spatial-softmax":
        return _keypoints(picture, spec)
    body, narrow = _BODIES[str(spec.encoder)](picture, spec), spec.narrow_pictures
    flattened = spec.channels[-1] * math.prod(body.sides)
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


def _keypoints(image: Picture, spec: PolicySpec) -> nn.Sequential:
    """mjlab's network: padded convolutions with ELU and torch's own first weights, and a spatial softmax."""
    sides = [image.height, image.width]
    layers: list[nn.Module] = []
    windows = _windows(spec, usual=[(5, 2), (3, 2)])
    for (inputs, outputs), (kernel, stride) in zip(_widths(image, spec.channels), windows, strict=True):
        # Just enough to divide each side by the stride.
        down, across = (max(math.ceil((kernel - stride - side % stride) / 2), 0) for side in sides)
        layers += [nn.Conv2d(inputs, outputs, kernel, stride, (down, across)), nn.ELU()]
        sides = _sides_after(image, [sides[0] + 2 * down, sides[1] + 2 * across], kernel, stride)
    return nn.Sequential(*layers, _SpatialSoftmax(*sides))


def _strided(image: Picture, spec: PolicySpec) -> _Body:
    """The network of Mnih et al. (2015)."""
    sides = [image.height, image.width]
    # The usual first stride of 4 would leave little of a small image.
    windows = _windows(spec, usual=[(8, 4), (4, 2), (3, 1)] if min(sides) >= 48 else [(4, 2), (3, 2), (3, 1)])
    layers: list[nn.Module] = []
    covered = [_covered_side(side, windows if spec.strides else windows[:2]) for side in sides]
    if image.keeps_every_pixel and covered != sides:
        layers.append(nn.ZeroPad2d((0, covered[1] - image.width, 0, covered[0] - image.height)))
        sides = covered
    for index, (inputs, outputs) in enumerate(_widths(image, spec.channels)):
        kernel, stride = windows[index]
        if index >= 2 and not spec.kernel_sizes:
            kernel = min(kernel, *sides)
        layers += [nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU()]
        sides = _sides_after(image, sides, kernel, stride)
    return _Body(layers, sides, _IMAGE_FEATURES)


def _padded(grid: Picture, spec: PolicySpec) -> _Body:
    """3x3 convolutions that keep a board's size, so that its edge counts as much as its middle."""
    height, width = grid.height, grid.width
    layers: list[nn.Module] = []
    for inputs, outputs in _widths(grid, spec.channels):
        down, across = (2 if side > _LONGEST_KEPT_SIDE else 1 for side in (height, width))
        layers += [nn.Conv2d(inputs, outputs, 3, (down, across), padding=1), nn.ReLU()]
        height = math.ceil(height / down)
        width = math.ceil(width / across)
    return _Body(layers, [height, width], _GRID_FEATURES)


def _residual(image: Picture, spec: PolicySpec) -> _Body:
    """The deep network of Espeholt et al. (2018). A stage convolves, halves the sides, and adds two blocks."""
    sides = [image.height, image.width]
    layers: list[nn.Module] = []
    for inputs, outputs in _widths(image, spec.channels):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [_Block(outputs, _BLOCKS_PER_STAGE * len(spec.channels)) for _ in range(_BLOCKS_PER_STAGE)]
        sides = [math.ceil(side / 2) for side in sides]
    return _Body([*layers, nn.ReLU()], sides, _IMAGE_FEATURES)


_BODIES: dict[str, Callable[[Picture, PolicySpec], _Body]] = {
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


class _SpatialSoftmax(nn.Module):
    """Where each map is strongest, as an expected row and column within [-1, 1] (Levine et al. 2016)."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self._sides = height, width

    def forward(self, maps: Tensor) -> Tensor:
        shares = maps.flatten(2).float().softmax(dim=-1).unflatten(2, self._sides)
        rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in self._sides)
        expected = [(shares.sum(dim=3) * rows).sum(dim=2), (shares.sum(dim=2) * columns).sum(dim=2)]
        return torch.stack(expected, dim=-1).flatten(1)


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


def _windows(spec: PolicySpec, usual: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each layer's kernel size and stride. The last that is given holds for all further layers."""
    usual_kernels, usual_strides = zip(*usual, strict=True)
    kernels, strides = spec.kernel_sizes or usual_kernels, spec.strides or usual_strides
    return [(kernels[: layer + 1][-1], strides[: layer + 1][-1]) for layer in range(len(spec.channels))]


def _sides_after(image: Picture, sides: Sequence[int], kernel: int, stride: int) -> list[int]:
    if kernel > min(sides):
        raise ConfigError(
            f"The CNN leaves nothing of a picture of {image.height}x{image.width}. "
            "Give channels fewer layers, or lower kernel_sizes or strides."
        )
    return [(side - kernel) // stride + 1 for side in sides]


def _covered_side(side: int, windows: Sequence[tuple[int, int]]) -> int:
    """The least length from `side` up of which convolutions with these (kernel, stride) leave nothing over."""
    if not windows:
        return side
    kernel, stride = windows[0]
    outputs = math.ceil(max(side - kernel, 0) / stride) + 1
    return (_covered_side(outputs, windows[1:]) - 1) * stride + kernel
