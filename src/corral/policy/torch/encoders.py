"""Encoders, as torch modules that map a batch of raw leaves [B, *shape] to [B, outputs]."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.config.networks import ENCODERS
from corral.data import spaces
from corral.data.spaces import Description
from corral.data.tensors import torch_dtype
from corral.errors import ConfigError
from corral.policy.factories import find
from corral.policy.features import Features
from corral.policy.pictures import Picture
from corral.policy.spec import PolicySpec
from corral.policy.torch.convolutions import build_network
from corral.policy.torch.stacked import blaming


def build_encoder(spec: PolicySpec, features: Features) -> nn.Module:
    """Its initial parameters come from torch's global generator."""
    if not features.raw:
        return nn.Identity()
    if spec.encoder in ENCODERS:
        return Convolutions([raw.picture for raw in features.raw if raw.picture], spec)
    return OwnEncoder(spec.encoder, spec.public_space)


class Convolutions(nn.Module):
    """A CNN for each image or grid, with their outputs side by side."""

    def __init__(self, images: Sequence[Picture], spec: PolicySpec) -> None:
        super().__init__()
        self._images = list(map(_as_it_is, images)) if spec.encoder == "spatial-softmax" else images
        self.networks = nn.ModuleList(build_network(spec, image) for image in images)

    def forward(self, *leaves: Tensor) -> Tensor:
        parts = zip(self.networks, self._images, leaves, strict=True)
        return torch.cat([network(_pixels(image, leaf)) for network, image, leaf in parts], dim=1)


class OwnEncoder(nn.Module):
    """The user's module. It sees the observation in the env's own structure, shapes and units."""

    def __init__(self, factory: Any, space: Description) -> None:
        super().__init__()
        from corral.vector.spaces import rebuild  # Only this needs Gymnasium.

        self._space = space
        with blaming("The factory encoder(space)"):
            self.module = find(factory, "encoder")(rebuild(_in_full(space)))
        self._are_choices = [leaf.space["kind"].endswith("Discrete") for leaf in spaces.leaves(space)]
        if not isinstance(self.module, nn.Module):
            raise ConfigError(
                f"The encoder factory returned a {type(self.module).__name__}. Return a torch.nn.Module."
            )

    def forward(self, *leaves: Tensor) -> Tensor:
        pairs = zip(leaves, self._are_choices, strict=True)
        # Copies, since the module may work in place.
        converted = [
            leaf.to(torch.int64 if is_choice else torch.float32, copy=True) for leaf, is_choice in pairs
        ]
        return self.module(spaces.assemble(self._space, iter(converted)))


def _as_it_is(image: Picture) -> Picture:
    """Without bounds to scale them by, a camera's floats stay as they are, since a task has scaled them itself."""
    is_open = image.logarithmic and image.scale == 1 and np.dtype(image.dtype).kind == "f"
    return replace(image, logarithmic=False) if is_open else image


def _in_full(space: Description) -> Description:
    """A stored space with its bounds at their full shape and dtype, as Gymnasium needs them.

    A snapshot keeps one value for an array of equal ones, and no dtype for bounds.
    """
    full: Description = {
        name: np.broadcast_to(space[name], space["shape"]).astype(space["dtype"])
        for name in ("low", "high", "nvec")
        if name in space
    }
    if space["kind"] == "MultiBinary" and len(space["shape"]) > 1:
        full["n"] = np.array(space["shape"])
    return {**space, **full, "parts": [_in_full(part) for part in space.get("parts", ())]}


def shrink(picture: Picture, leaf: Tensor) -> Tensor:
    """A batch of pictures [..., *shape] at the size that the CNN reads."""
    factor = picture.shrink_factor
    if not picture.keeps_every_pixel:
        every_nth = slice(None, None, factor)
        return (
            leaf[..., every_nth, every_nth, :] if picture.channels_last else leaf[..., every_nth, every_nth]
        )
    planes = leaf.movedim(-1, -3) if picture.channels_last else leaf.unsqueeze(-3)
    means = nn.functional.avg_pool2d(planes.reshape(-1, *planes.shape[-3:]).float(), factor, ceil_mode=True)
    means = means.reshape(*planes.shape[:-2], picture.height, picture.width)
    means = means.movedim(-3, -1) if picture.channels_last else means.squeeze(-3)
    dtype = torch_dtype(picture.dtype)
    return (means if dtype.is_floating_point else means.round()).to(dtype)


def is_cpu_bf16(tensor: Tensor) -> bool:
    """Whether products with this tensor now run on the CPU in bf16."""
    return tensor.device.type == "cpu" and torch.is_autocast_enabled("cpu")


def _pixels(image: Picture, leaf: Tensor) -> Tensor:
    """[B, planes, height, width] as floats, mostly within [0, 1]."""
    # bf16 holds a byte exactly, so a copy in float32 would be three times the memory traffic for nothing.
    dtype = torch.bfloat16 if leaf.dtype.itemsize == 1 and is_cpu_bf16(leaf) else torch.float32
    if image.channels_last:
        leaf = leaf.movedim(-1, -3)
    # Convolutions are much quicker with the channels innermost in memory, and bytes are cheap to reorder.
    pixels = leaf.reshape(-1, image.channels, image.height, image.width).movedim(1, -1).contiguous()
    if image.codes:
        codes = torch.arange(int(image.low), int(image.low) + image.codes, device=leaf.device)
        return (pixels.long().unsqueeze(-1) == codes).flatten(-2).movedim(-1, 1).to(dtype)
    pixels = pixels.movedim(-1, 1).to(dtype, copy=True)
    if image.logarithmic:
        pixels = pixels.sign() * pixels.abs().log1p()
    return (pixels.sub_(image.low) if image.low else pixels).mul_(image.scale)
