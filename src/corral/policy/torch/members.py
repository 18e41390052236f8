"""Applies a function that was written for one member to all members, through `vmap` wherever that can."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from corral.policy.torch.private import map_tensors, on_whole_stacks, tree_leaves, tree_map, vmap
from corral.policy.torch.seeding import seeded

_LACKS_A_RULE = re.compile(
    "same randomness with a batched|setup_context|not yet support aten|Batching rule not implemented|data` under vmap"
)
"""What `vmap` says of an operation that it cannot batch, such as a Beta's `sample` or an LSTM."""


class OverMembers:
    """Applies functions to trees of tensors [P, ...]. With `draws_noise` they may draw, and all get the same draws."""

    def __init__(self, draws_noise: bool) -> None:
        self._randomness = "same" if draws_noise else "error"
        self._takes_turns = False
        """Whether members run one after another, since `vmap` has lacked a rule."""

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        members = next(one for one in arguments if isinstance(one, Tensor)).shape[0]
        if members == 1:  # Quicker, and open to what `vmap` cannot batch.
            result = function(*map_tensors(lambda tensor: tensor.squeeze(0), arguments))
            return map_tensors(lambda tensor: tensor.unsqueeze(0), result)
        if not self._takes_turns:
            try:
                with _batchable():
                    return vmap(function, arguments, members, self._randomness)
            except RuntimeError as error:
                if not _LACKS_A_RULE.search(str(error)):
                    raise
                self._takes_turns = True
        return self.in_turns(function, arguments, members)

    def in_turns(self, function: Callable[..., Any], arguments: Any, members: int) -> Any:
        device = str(tree_leaves(arguments)[0].device)
        seed = int(torch.randint(2**62, (), device="cpu")) if self._randomness == "same" else 0
        results = []
        for member in range(members):
            with seeded(seed, device):
                results.append(function(*tree_map(operator.itemgetter(member), arguments)))
        return tree_map(lambda *each: torch.stack(each), *results)


@contextlib.contextmanager
def _batchable() -> Iterator[None]:
    """For a while, let attention and the commonest draws use only operations that `vmap` batches."""
    cuda, mha = torch.backends.cuda, torch.backends.mha
    switches = {
        mha.set_fastpath_enabled: mha.get_fastpath_enabled(),
        cuda.enable_flash_sdp: cuda.flash_sdp_enabled(),  # This holds for the CPU too.
        cuda.enable_mem_efficient_sdp: cuda.mem_efficient_sdp_enabled(),
        cuda.enable_cudnn_sdp: cuda.cudnn_sdp_enabled(),
    }
    samplers = Normal.sample, Categorical.sample
    for switch in switches:
        switch(False)
    Normal.sample, Categorical.sample = _sample_normal, _sample_categorical  # type: ignore[method-assign]
    try:
        yield
    finally:
        Normal.sample, Categorical.sample = samplers  # type: ignore[method-assign]
        for switch, was_on in switches.items():
            switch(was_on)


def _sample_normal(self: Normal, sample_shape: Any = ()) -> Tensor:
    return self.rsample(sample_shape).detach()


def _sample_categorical(self: Categorical, sample_shape: Any = ()) -> Tensor:
    """The option whose exponential clock rings first, which is also how torch draws one."""
    chances = self.probs.detach()
    waits = torch.empty((*sample_shape, *chances.shape), device=chances.device).exponential_()
    return (chances / waits).argmax(dim=-1)


def stack_linear_layers(module: nn.Module) -> None:
    """Let `vmap` run each plain linear layer as one batched product. Its own rule takes four passes."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.bias is not None:
            layer.forward = functools.partial(_stacked_linear, layer)  # type: ignore[method-assign]


def _stacked_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    stacked = on_whole_stacks(_product, layer.bias, inputs, layer.weight) if inputs.ndim == 2 else None
    return nn.functional.linear(inputs, layer.weight, layer.bias) if stacked is None else stacked


def _product(bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, None], inputs, weight.mT)
