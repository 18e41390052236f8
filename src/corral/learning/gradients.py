"""The gradient of a loss, as a pure function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def gradient_of(
    loss: Callable[..., tuple[Tensor, Any]], parameters: Tensor, *rest: Any
) -> tuple[Tensor, Any]:
    """The gradient by `parameters` of the first result of `loss(parameters, *rest)`, and its second result."""
    # Only this form compiles into one graph. Elsewhere it is slower, and takes seconds to import the compiler.
    if torch.compiler.is_compiling():
        return torch.func.grad(loss, has_aux=True)(parameters, *rest)
    with torch.enable_grad():
        parameters = parameters.detach().requires_grad_()
        total, others = loss(parameters, *rest)
        (gradient,) = torch.autograd.grad(total, parameters)
    return gradient, tree_map_only(Tensor, Tensor.detach, others)
