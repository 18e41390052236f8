"""What comes before a member's actor and critics, and is shared by them: an encoder, a memory, or both."""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.tensors import like, tensor_of
from corral.errors import ConfigError
from corral.policy.memory import Memory
from corral.policy.parameters import Parts
from corral.policy.pictures import Picture
from corral.policy.spec import PolicySpec
from corral.policy.torch.encoders import Convolutions, build_encoder, is_cpu_bf16, shrink
from corral.policy.torch.memory import unroll
from corral.policy.torch.seeding import first_call, seeded
from corral.policy.torch.stacked import StackedModule, blaming, form_of, is_traced

_SHRUNK_AT_ONCE = 64
"""On the CPU. Bounds the memory that large pictures take as floats."""
_MOST_VALUES_ON_A_GPU = 1 << 26
"""256 MB as floats."""
_MOST_PICTURES_ON_A_GPU = 8192
"""Small pictures have activations that are many times their size."""


class Trunk:
    """The encoder, the recurrent cells and any CNN of the critic's own.

    They are pure functions of parameters [P, size] that lie in that order.
    """

    def __init__(self, spec: PolicySpec, device: str = "cpu") -> None:
        self._features = spec.features()
        self._device = device
        build = functools.partial(build_encoder, spec, self._features)
        call_once = functools.partial(self._encode_blanks, device="cpu")
        self.encoder = StackedModule("encoder", build, call_once, spec, device)
        self.encoder_width = self._encoder_width() if self._features.raw else 0
        self._encoded_width = self._features.size + self.encoder_width
        self._cells = None
        if spec.memory != "none":
            self._cells = Memory(spec.memory, self._encoded_width, spec.memory_size, spec.memory_layers)
        self.memory_outputs = spec.memory_size if self._cells else 0

        self._are_for_critic = [not spec.readings[raw.position].actor_only for raw in self._features.raw]
        pictures = [raw.picture for raw in compress(self._features.raw, self._are_for_critic) if raw.picture]
        self._critic_encoder = None
        self.critic_width = 0
        """How many outputs the critic's own CNN has."""
        if spec.critic_has_cnn and pictures:
            build_own = functools.partial(Convolutions, pictures, spec)
            self._critic_encoder = StackedModule("encoder", build_own, call_once, spec, device)
            # Every picture's CNN has as many outputs.
            self.critic_width = self.encoder_width // len(self._features.raw) * len(pictures)

        self._networks = {
            "encoder": self.encoder,
            "memory": self._cells,
            "critic_encoder": self._critic_encoder,
        }
        self._parts = Parts({name: one.shapes for name, one in self._networks.items() if one})
        self.shapes = self._parts.all_shapes()
        self.size = self._parts.size
        self.width = self._encoded_width + self.memory_outputs
        """How many inputs the actor gets."""

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        return np.concatenate([one.initial(generator) for one in self._networks.values() if one])

    def pick(self, observations: Any) -> list[Any]:
        """The raw leaves that the encoder reads, from arrays or tensors [..., *shape] by position."""
        picked = []
        for raw in self._features.raw:
            given = observations[raw.position]
            if raw.picture and raw.picture.shrink_factor > 1:
                given = _shrunk(raw.picture, given)
            picked.append(given)
        return picked

    def encode(
        self, parameters: Tensor, features: Tensor, raw: Sequence[Tensor], for_critic: bool = True
    ) -> Tensor:
        """[P, B, E] from normalised `features` [P, B, F] and the raw leaves [P, B, *shape].

        The outputs of the critic's own CNN come last, if they are wanted `for_critic`.
        """
        if not raw:
            return features
        own = self._parts.split(parameters) if len(self._parts.sizes) > 1 else {"encoder": parameters}
        pieces = [_encoded(self.encoder, own["encoder"], raw), features]
        if for_critic and self._critic_encoder:
            pictures = list(compress(raw, self._are_for_critic))
            pieces.append(_encoded(self._critic_encoder, own["critic_encoder"], pictures))
        return torch.cat(pieces, dim=-1)

    def remember(
        self, parameters: Tensor, encoded: Tensor, memory: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The networks' inputs [P, S * L, width], and the memory after each step [P, S, L, M].

        `encoded` [P, S * L, E] holds S sequences of L steps, and `memory` [P, S, M] is from before them. It is
        cleared where `starts` [P, S, L] is set. The networks see the encoding too, so that only what must be
        remembered has to pass through the memory.
        """
        if self._cells is None:
            return encoded, memory[:, :, None]
        public = encoded[..., : self._encoded_width]  # Privileged features only pass through.
        sequences = public.unflatten(1, (-1, starts.shape[2]))
        outputs, states = unroll(
            self._cells, self._parts.split(parameters)["memory"], sequences, memory, starts
        )
        return torch.cat([outputs.flatten(1, 2), encoded], dim=-1), states

    def step(
        self,
        parameters: Tensor,
        features: Tensor,
        raw: Sequence[Tensor],
        memory: Tensor,
        for_critic: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """One step of B envs: the networks' inputs [P, B, width], and the next memory [P, B, M]."""
        starts = torch.zeros_like(memory[..., :1], dtype=torch.bool)
        encoded = self.encode(parameters, features, raw, for_critic)
        inputs, states = self.remember(parameters, encoded, memory, starts)
        return inputs, states[:, :, 0]

    def require_stackable(self) -> None:
        """Try the encoder for two members, as it acts and as it learns."""
        zeros = functools.partial(torch.zeros, device=self._device)
        inputs = zeros(2, self.size), zeros(2, 2, self._features.size), self.blank((2, 2))
        with blaming("The encoder", members=2), seeded(0, self._device):
            self.encode(*inputs)
            with self.encoder.state.learning(keeps_changes=False):
                self.encode(*inputs)

    def blank(self, batch: tuple[int, ...]) -> list[Tensor]:
        """Raw leaves of zeros, or of each choice's first value."""
        leaves = [raw.leaf for raw in self._features.raw]
        arrays = [np.full((*batch, *leaf.shape), leaf.space.get("start", 0), leaf.dtype) for leaf in leaves]
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def _encoder_width(self) -> int:
        with first_call(self._device):
            return self._encode_blanks(self.encoder.template, self._device).shape[1]

    def _encode_blanks(self, encoder: torch.nn.Module, device: str) -> Tensor:
        try:
            outputs = encoder(*(leaf.to(device) for leaf in self.blank((2,))))
        except (RuntimeError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"The encoder failed on a batch of 2 from the observation space: {error!r}. "
                "It gets tensors in the env's own structure and shapes, after a batch axis."
            ) from error
        if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != 2:
            raise ConfigError(
                f"The encoder turned a batch of 2 observations into {form_of(outputs)}. "
                "Return one tensor [batch, features]."
            )
        return outputs


def pictures_at_once(device: str | torch.device, values_each: int, on_cpu: int) -> int:
    """How many pictures to work on in one pass. A GPU takes more, since a small pass costs it as much as a large."""
    if torch.device(device).type == "cpu":
        return on_cpu
    return max(on_cpu, min(_MOST_VALUES_ON_A_GPU // max(values_each, 1), _MOST_PICTURES_ON_A_GPU))


def _encoded(encoder: StackedModule, parameters: Tensor, raw: Sequence[Tensor]) -> Tensor:
    is_compiled = is_traced() and parameters.is_cpu and isinstance(encoder.template, Convolutions)
    if len(parameters) == 1 or not (is_compiled or is_cpu_bf16(parameters)):
        return encoder(parameters, *raw)
    # Stacked convolutions escape the CPU's autocast, and lose the channels-last layout that the kernels want.
    by_member = zip(*(tensor.split(1) for tensor in (parameters, *raw)), strict=True)
    return torch.cat([encoder(*member) for member in by_member])


def _shrunk(picture: Picture, leaf: Any) -> Any:
    tensor = tensor_of(leaf)
    # In an export the batch has no fixed size.
    if is_traced() or not picture.keeps_every_pixel:
        return like(leaf, shrink(picture, tensor))
    batch_axes = tensor.ndim - len(picture.shape)
    pictures = tensor.flatten(0, batch_axes - 1)
    chunks = pictures.split(pictures_at_once(tensor.device, pictures.shape[1:].numel(), _SHRUNK_AT_ONCE))
    shrunk = torch.cat([shrink(picture, chunk) for chunk in chunks])
    return like(leaf, shrunk.reshape(*tensor.shape[:batch_axes], *picture.shape))
