"""Runs a memory over a whole fragment in the fused engine, for the values and advantages."""

from collections.abc import Sequence

import numpy as np

from corral.policy.memory import Memory, bind_memory


def unroll_memory(
    memory: Memory,
    threads: int,
    parameters: np.ndarray,
    *,
    observed: Sequence[np.ndarray],
    first_memory: np.ndarray,
    starts: np.ndarray,
    finally_observed: Sequence[np.ndarray],
    ends: tuple[np.ndarray, ...],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `unroll_trunk`, for a trunk that is only a memory."""
    (features,), (final_features,) = observed, finally_observed
    members, envs, steps = starts.shape
    owners = np.repeat(np.arange(members), envs)
    by_row = (table.reshape(len(owners), *table.shape[2:]) for table in (features, first_memory, starts))
    results = bind_memory(memory, parameters, owners, threads)(*map(np.ascontiguousarray, by_row))
    inputs, states = (table.reshape(members, envs, steps, -1) for table in results)
    one_more_step = bind_memory(memory, parameters, ends[0], threads)
    final_inputs, _ = one_more_step(final_features[:, None], states[ends], None)
    return inputs, final_inputs[:, 0], states
