"""What comes before a member's MLPs, and is shared by them: an encoder, a memory, or both."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.errors import ConfigError
from corral.host.data.tensors import like
from corral.policy.pictures import Picture
from corral.policy.spec import PolicySpec
from corral.policy.torch.encoders import build_encoder, shrink
from corral.policy.torch.memory import Cell

_SHRUNK_AT_ONCE = 64
"""Bounds the memory that large pictures take as floats."""


class Trunk:
    """Pure functions of parameters [P, size]: the encoder's, then the memory's."""

    def __init__(self, spec: PolicySpec, device: str = "cpu") -> None:
        self._spec, self._features = spec, spec.features()
        # The module is only a template. Its seed makes what stays in it the same in every process.
        self._module = self._build(0).to(device)
        self._slots = {name: (one.shape, one.requires_grad) for name, one in _floats(self._module).items()}
        self._sizes = [shape.numel() for shape, _ in self._slots.values()]
        self.width = self._features.size + (self._encoder_width(device) if self._features.raw else 0)
        """How many inputs the MLPs get."""
        self._cell = None if spec.memory == "none" else Cell(spec.memory, self.width, spec.memory_size)
        self._parts = [sum(self._sizes), self._cell.size if self._cell else 0]
        self.width, self.size = self.width + (self._cell.units if self._cell else 0), sum(self._parts)

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        tensors = _floats(self._build(int(generator.integers(2**63)))).values()
        pieces = [tensor.detach().float().cpu().numpy().ravel() for tensor in tensors]
        return np.concatenate([*pieces, self._cell.initial(generator) if self._cell else []])

    def pick(self, observations: Sequence[Any]) -> list[Any]:
        """The raw leaves that the encoder reads, from all leaves as arrays or tensors [..., *shape]."""
        picked = []
        for raw in self._features.raw:
            given = observations[raw.position]
            if raw.picture and raw.picture.shrink_factor > 1:
                given = _shrunk(raw.picture, given)
            picked.append(given)
        return picked

    def encode(self, parameters: Tensor, features: Tensor, raw: Sequence[Tensor]) -> Tensor:
        """[P, B, E] from normalised `features` [P, B, F] and the raw leaves [P, B, *shape]."""
        if not raw:
            return features
        own = parameters.split(self._parts, dim=1)[0] if self._cell else parameters
        if len(own) == 1:  # Quicker, and open to modules that `vmap` cannot batch.
            encoded = self._call(own[0], *(leaf[0] for leaf in raw))[None]
        else:
            encoded = torch.func.vmap(self._call)(own, *raw)
        return torch.cat([encoded, features], dim=-1)

    def remember(
        self, parameters: Tensor, encoded: Tensor, memory: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The MLPs' inputs [P, S * L, width], and the memory after each step [P, S, L, M].

        `encoded` [P, S * L, E] holds S sequences of L steps, and `memory` [P, S, M] is from before them. It is
        cleared where `starts` [P, S, L] is set. The MLPs see the encoding too, so that only what must be
        remembered has to pass through the memory.
        """
        if self._cell is None:
            return encoded, memory[:, :, None]
        public = encoded[..., : self.width - self._cell.units]  # Privileged features only pass through.
        own, sequences = parameters.split(self._parts, dim=1)[1], public.unflatten(1, starts.shape[1:])
        states = self._cell.unroll(own, sequences, memory, starts)
        return torch.cat([states[..., : self._cell.units].flatten(1, 2), encoded], dim=-1), states

    def step(
        self, parameters: Tensor, features: Tensor, raw: Sequence[Tensor], memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One step of B envs: the MLPs' inputs [P, B, width], and the next memory [P, B, M]."""
        starts = torch.zeros_like(memory[..., :1], dtype=torch.bool)
        inputs, states = self.remember(parameters, self.encode(parameters, features, raw), memory, starts)
        return inputs, states[:, :, 0]

    def _call(self, parameters: Tensor, *raw: Tensor) -> Tensor:
        pieces = zip(self._slots.items(), parameters.split(self._sizes) if self._sizes else (), strict=True)
        tensors = {
            name: (piece if trained else piece.detach()).reshape(shape)
            for (name, (shape, trained)), piece in pieces
        }
        return torch.func.functional_call(self._module, tensors, raw)

    def _build(self, seed: int) -> nn.Module:
        if not self._features.raw:
            return nn.Identity()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return build_encoder(self._spec, self._features).eval()

    def _encoder_width(self, device: str) -> int:
        try:
            outputs = self._module(*self._blank((2,), device))
        except (RuntimeError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"The encoder failed on a batch of 2 from the observation space: {error!r}. "
                "It gets tensors in the env's own structure and shapes, after a batch axis."
            ) from error
        if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != 2:
            found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ConfigError(
                f"The encoder turned a batch of 2 observations into {found}. Return one tensor [batch, features]."
            )
        return outputs.shape[1]

    def require_stackable(self, device: str) -> None:
        try:
            features = torch.zeros(2, 1, self._features.size, device=device)
            self.encode(torch.zeros(2, self.size, device=device), features, self._blank((2, 1), device))
        except RuntimeError as error:
            raise ConfigError(
                f"The encoder cannot be stacked over members, because torch.func.vmap refuses it: {error}\n"
                "Avoid .item(), branches on values and random numbers in it, or set population to 1."
            ) from None

    def _blank(self, batch: tuple[int, ...], device: str) -> list[Tensor]:
        """Raw leaves of zeros, or of each choice's first value."""
        leaves = [raw.leaf for raw in self._features.raw]
        arrays = [np.full((*batch, *leaf.shape), leaf.space.get("start", 0), leaf.dtype) for leaf in leaves]
        return [torch.from_numpy(array).to(device) for array in arrays]


def _shrunk(picture: Picture, leaf: Any) -> Any:
    tensor = torch.as_tensor(leaf)
    if torch.compiler.is_compiling() or not picture.keeps_every_pixel:  # An exported batch has no fixed size.
        return like(leaf, shrink(picture, tensor))
    batch_axes = tensor.ndim - len(picture.shape)
    chunks = tensor.flatten(0, batch_axes - 1).split(_SHRUNK_AT_ONCE)
    shrunk = torch.cat([shrink(picture, chunk) for chunk in chunks])
    return like(leaf, shrunk.reshape(*tensor.shape[:batch_axes], *picture.shape))


def _floats(module: nn.Module) -> dict[str, Tensor]:
    """Buffers and frozen parameters are a member's own too. They get no gradient."""
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}
