"""Torch's operations in C. Each function takes the arguments of its operation in ATen, in their order.

The formulas pass a NaN on, as torch does and `fmaxf` does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ONE = "1.0f"


def _times(factor: str, x: str) -> str:
    return x if factor == _ONE else f"{factor} * {x}"


def _clamp(x: str, low: str | None = None, high: str | None = None) -> str:
    above = f"{x} > {high} ? {high} : {x}" if high else x
    return f"{x} < {low} ? {low} : {above}" if low else above


def _gelu(x: str, approximate: str) -> str:
    if approximate == "tanh":
        return f"0.5f * {x} * (1 + tanhf(0.7978846f * {x} * (1 + 0.044715f * {x} * {x})))"
    return f"0.5f * {x} * (1 + erff(0.70710677f * {x}))"


_FUNCTIONS = {"abs": "fabsf", "round": "nearbyintf", "pow": "powf"} | {
    name: f"{name}f" for name in ("exp", "log", "sqrt", "tanh", "sin", "cos")
}
_OPERATORS = {"mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ELEMENTWISE: dict[str, Callable[..., str | None]] = {
    **{name: lambda *x, call=call: f"{call}({', '.join(x)})" for name, call in _FUNCTIONS.items()},
    **{name: lambda x, y, sign=sign: f"{x} {sign} {y}" for name, sign in _OPERATORS.items()},
    "add": lambda x, y, alpha: f"{x} + {_times(alpha, y)}",
    "sub": lambda x, y, alpha: f"{x} - {_times(alpha, y)}",
    "rsub": lambda x, y, alpha: f"{y} - {_times(alpha, x)}",
    "div": lambda x, y, rounding=None: None if rounding else f"{x} / {y}",
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: f"{x} != 0 && {y} != 0"),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: f"{x} == 0"),
    "masked_fill": lambda x, condition, filling: f"{condition} != 0 ? {filling} : {x}",
    "neg": lambda x: f"-{x}",
    "reciprocal": lambda x: f"1 / {x}",
    "rsqrt": lambda x: f"1 / sqrtf({x})",
    "where": lambda condition, x, y: f"{condition} != 0 ? {x} : {y}",
    **dict.fromkeys(("clamp", "clamp_min", "maximum", "hardtanh"), _clamp),
    **dict.fromkeys(("clamp_max", "minimum"), lambda x, high: _clamp(x, None, high)),
    "relu": lambda x: _clamp(x, "0.0f"),
    "leaky_relu": lambda x, slope: f"{x} < 0 ? {slope} * {x} : {x}",
    "elu": lambda x, alpha, scale, inner: _times(
        scale, f"({x} > 0 ? {x} : {_times(alpha, f'expm1f({_times(inner, x)})')})"
    ),
    "sigmoid": lambda x: f"1 / (1 + expf(-{x}))",
    "silu": lambda x: f"{x} / (1 + expf(-{x}))",
    "mish": lambda x: f"{x} * tanhf(log1pf(expf({x})))",
    "softplus": lambda x, beta, limit: f"{beta} * {x} > {limit} ? {x} : log1pf(expf({beta} * {x})) / {beta}",
    "gelu": _gelu,
}
"""One element's formula, from those of the arguments. None for a form of the operation that it lacks."""

REDUCTIONS = {
    "sum": ("sum = 0", "sum += x;", "sum"),
    "mean": ("sum = 0, count = 0", "sum += x, count += 1;", "sum / count"),
    "any": ("any = 0", "if (x != 0) any = 1;", "any"),
    "all": ("all = 1", "if (x == 0) all = 0;", "all"),
    "amax": ("most = -INFINITY", "if (x > most) most = x;", "most"),
    "argmax": ("most = -INFINITY, best = 0", "if (x > most) most = x, best = (float)k;", "best"),
}
"""Along one axis: the variables, the statement that takes in its `k`th element `x`, and the result."""


def cast(x: str, source: torch.dtype, target: torch.dtype) -> str | None:
    if target == torch.bool and source != torch.bool:
        return f"{x} != 0"
    if target.is_floating_point:
        return x if target.itemsize >= 4 else None
    return f"truncf({x})" if source.is_floating_point else x


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, epsilon: float) -> tuple[Tensor, ...]:
    rows = x.flatten(-len(shape))
    mean = rows.mean(-1, keepdim=True)
    centred = rows - mean
    scale = ((centred * centred).mean(-1, keepdim=True) + epsilon).rsqrt()
    return _scaled((centred * scale).view_as(x), weight, bias), mean, scale


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: bool, __: float, epsilon: float
) -> tuple[Tensor, ...]:
    normalised = (x.movedim(1, -1) - mean) * (variance + epsilon).rsqrt()
    return _scaled(normalised, weight, bias).movedim(-1, 1), mean, variance


def _log_sum_exp(x: Tensor, axis: Any, keeps_axis: bool) -> Tensor:
    most = x.amax(axis, keepdim=True)
    total = (x - most).exp().sum(axis, keepdim=True).log() + most
    return total if keeps_axis else total.squeeze(axis)


def _softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    shares = (x - x.amax(axis, keepdim=True)).exp()
    return shares / shares.sum(axis, keepdim=True)


COMPOSED: dict[str, Callable[..., Any]] = {
    "addmm": lambda bias, x, weights, beta, alpha: torch.add(
        bias if beta == 1 else beta * bias, x.mm(weights), alpha=alpha
    ),
    "stack": lambda tensors, axis: torch.cat([tensor.unsqueeze(axis) for tensor in tensors], axis),
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    "logsumexp": _log_sum_exp,
    "_softmax": _softmax,
    "_log_softmax": lambda x, axis, _: x - _log_sum_exp(x, axis, True),
}
"""In terms of the operations above."""
