"""Runs a trunk over a whole fragment, with no gradient, for the values and advantages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.tensors import like, tensor_of
from corral.policy.architecture import Architecture
from corral.policy.torch.compiling.guarded import Guarded
from corral.policy.torch.compiling.program import compiled_where_possible
from corral.policy.torch.networks import Padding
from corral.policy.torch.trunk import Trunk, pictures_at_once

_ENCODED_AT_ONCE = 256
"""On the CPU. Bounds the memory that a fragment's pictures take as floats."""


def compiled_encoding(architecture: Architecture) -> Guarded:
    """The trunk's `encode` on the CPU, for parameters, features and then each raw leaf."""
    trunk = architecture.trunk
    assert trunk is not None

    def encode(parameters: Tensor, features: Tensor, *raw: Tensor) -> Tensor:
        return trunk.encode(parameters, features, raw)

    return compiled_where_possible(encode, architecture)


def unroll_trunk(
    trunk: Trunk,
    engine: Any,
    compiled: Guarded | None,
    parameters: np.ndarray,
    *,
    observed: Sequence[np.ndarray],
    first_memory: np.ndarray,
    starts: np.ndarray,
    finally_observed: Sequence[np.ndarray],
    ends: tuple[np.ndarray, ...],
) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """The networks' inputs for a fragment [P, N, T + 1, width], and for its K final observations [K, width].

    Last comes the memory after each observation [P, N, T + 1, M].

    Args:
        compiled: any `compiled_encoding`. It gets only full chunks, whose shape never changes.
        observed: the features and then the raw leaves, [P, N, T + 1, ...].
        first_memory: [P, N, M] from before the fragment.
        starts: [P, N, T + 1] where episodes start.
        finally_observed: as `observed`, but [K, ...].
        ends: the (member, env, step) that each final observation follows.
    """
    members = len(parameters)
    if compiled:
        compiled.look_for_changes()

    def encode_chunk(is_full: bool, features: Tensor, *raw: Tensor) -> Tensor:
        if compiled and is_full:
            return compiled(on_device, features, *raw).clone()
        return trunk.encode(on_device, features, raw)

    def encode(tables: Sequence[Tensor]) -> Tensor:
        values_each = sum(table.shape[2:].numel() for table in tables)
        per_chunk = max(pictures_at_once(engine.device, values_each, _ENCODED_AT_ONCE) // members, 1)
        chunks = zip(*(table.split(per_chunk, dim=1) for table in tables), strict=True)
        uploaded = ([table.to(engine.device) for table in chunk] for chunk in chunks)
        return torch.cat([encode_chunk(chunk[0].shape[1] == per_chunk, *chunk) for chunk in uploaded], dim=1)

    with engine.active(), engine.in_precision(), torch.no_grad():
        on_device = engine.upload(parameters)
        encoded = encode([tensor_of(table).flatten(1, 2) for table in observed])
        inputs, states = trunk.remember(
            on_device, encoded, engine.upload(first_memory), engine.upload(starts)
        )
        final_inputs = inputs[0, :0]
        if count := len(ends[0]):
            padding = Padding(ends[0], members, engine.device)
            before = states[ends] if first_memory.shape[-1] else np.zeros((count, 0), "f4")
            memory = padding.pad(before)
            never = torch.zeros((*memory.shape[:2], 1), dtype=torch.bool, device=engine.device)
            encoded = encode([padding.pad(table) for table in finally_observed])
            final_inputs = padding.rows(trunk.remember(on_device, encoded, memory, never)[0])
        features = observed[0]
        inputs = like(features, inputs.float()).reshape(*starts.shape, -1)
        return inputs, like(features, final_inputs.float()), states.float()
