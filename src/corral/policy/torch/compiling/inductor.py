"""Compiles a function for a GPU, with `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corral.policy.torch.compiling.guarded import kind_of
from corral.policy.torch.networks import Tensors
from corral.policy.torch.private import compiling_up_to, tracing

_MOST_COMPILATIONS = 1 << 20

Step = Callable[[Tensors, dict[str, Any]], Tensor]


def through_inductor(step: Step) -> Step:
    """A step of a state and a batch, compiled once for each kind of batch.

    Its operations on tensors are recorded first, since the compiler cannot follow an algorithm's Python.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    programs: dict[tuple, Callable[..., Any]] = {}

    def run(state: Tensors, batch: dict[str, Any]) -> Tensor:
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        others = {name: value for name, value in batch.items() if name not in tensors}
        kind, device = kind_of((batch,)), next(iter(state.values())).device
        if kind not in programs:
            copies = {name: tensor.clone() for name, tensor in state.items()}
            with tracing(), torch.random.fork_rng([device]):
                graph = make_fx(lambda state, tensors: step(state, tensors | others))(copies, tensors)
            programs[kind] = torch.compile(graph, fullgraph=True, dynamic=False)
        # The recording holds any casts to bf16 already.
        # Every run in a process compiles for its own shapes, and torch allows only a few.
        with compiling_up_to(_MOST_COMPILATIONS), torch.autocast(device.type, enabled=False), torch.no_grad():
            return programs[kind](state, tensors)

    return run
