"""Every use of torch's private API. When a new torch breaks Corral, look here first."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import vmap as torch_vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

fused_adam = torch._fused_adam_
copy_each = torch._foreach_copy_
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
"""The attributes in which torch's recurrent layers list their parameters anew whenever those are others."""


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's guard against compiling a mode imports the compiler, which takes seconds."""
        return False


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which takes any tensor where `setattr` insists on a Parameter."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which takes any name where `add_module` refuses that of a method."""
    return module._modules


def version(tensor: Tensor) -> int:
    """Rises whenever the tensor, or a view of its memory, is changed in place."""
    return tensor._version


def arguments_by_name(operation: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call of an ATen operation in their order, with the defaults of those that are left out."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(operation._schema.arguments)
    }


def written_arguments(operation: Any) -> list[str]:
    """The names of those that an ATen operation changes in place. BatchNorm's schema leaves its statistics out."""
    schema = operation._schema
    unlisted = ("running_mean", "running_var") if schema.name.endswith("batch_norm") else ()
    return [
        argument.name
        for argument in schema.arguments
        if argument.name in unlisted or (argument.alias_info and argument.alias_info.is_write)
    ]


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


def categorical(logits: Tensor) -> torch.distributions.Categorical:
    """As `Categorical(logits=logits)`, which normalises them in many operations where this takes one."""
    made = torch.distributions.Categorical.__new__(torch.distributions.Categorical)
    made.logits = made._param = logits.log_softmax(-1)
    made._num_events = logits.shape[-1]
    torch.distributions.Distribution.__init__(made, logits.shape[:-1], validate_args=False)
    return made


def require_batch_norm_input(layer: Any, inputs: Tensor) -> None:
    layer._check_input_dim(inputs)


def is_plain_batch_norm(layer: nn.Module) -> bool:
    """Whether it is a BatchNorm of any dimension, or a subclass with no `forward` of its own."""
    return type(layer).forward is nn.modules.batchnorm._BatchNorm.forward


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """As `tree_map`, and several times as quick, for the dicts and tuples of a gradient step."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, part) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([map_tensors(function, part) for part in tree])
    return tree_map_only(Tensor, function, tree)


def vmap(function: Callable[..., Any], arguments: tuple, members: int, randomness: str) -> Any:
    """`torch.func.vmap` over each tensor's first axis. Torch's own checks take a tenth of a small gradient step."""
    functorch = torch._C._functorch
    torch_vmap.lazy_load_decompositions()  # type: ignore[attr-defined]
    with torch_vmap.vmap_increment_nesting(members, randomness) as level:
        result = function(*map_tensors(lambda tensor: functorch._add_batch_dim(tensor, 0, level), arguments))
        return map_tensors(lambda tensor: functorch._remove_batch_dim(tensor, level, members, 0), result)


def on_whole_stacks(function: Callable[..., Tensor], *operands: Tensor) -> Tensor | None:
    """Within `vmap`: one call of the function on the operands with their member axis first.

    None if any lacks that axis, or if there is another transform around the call.
    """
    functorch = torch._C._functorch
    are_stacked = all(
        functorch.is_batchedtensor(one) and functorch.maybe_get_bdim(one) == 0 for one in operands
    )
    if not (are_stacked and functorch.current_level() == 1):
        return None
    return functorch._add_batch_dim(function(*map(functorch.get_unwrapped, operands)), 0, 1)


def compiling_up_to(count: int) -> contextlib.AbstractContextManager[Any]:
    """Let `torch.compile` compile one function for this many shapes."""
    return torch._dynamo.config.patch(cache_size_limit=count, accumulated_cache_size_limit=count)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """For a while, `torch.compiler.is_compiling` says yes, as it does in an export."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def x86_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def onednn_takes_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
