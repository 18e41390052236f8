"""Torch's operations that work value by value, as C++ expressions of their arguments."""

import math
import string
from typing import Any

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}

_COMPARISONS = {
    name: f"{{self}} {sign} {{other}}"
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
}
_ON_TRUTHS = {
    "logical_not": "!{self}",
    "logical_and": "{self} & {other}",
    "logical_or": "{self} | {other}",
}
_ON_ANY = {
    **dict.fromkeys(("clone", "_to_copy"), "{self}"),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
    **dict.fromkeys(("full", "full_like", "new_full"), "{fill_value}"),
    "copy": "{src}",
    "fill": "{value}",
    "scalar_tensor": "{s}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    **dict.fromkeys(("sign", "sgn"), "({self} > 0) - ({self} < 0)"),
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "clamp": "minimum(maximum({self}, {min}), {max})",
    "clamp_min": "maximum({self}, {min})",
    "clamp_max": "minimum({self}, {max})",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
}
_ON_FLOATS = {
    **{
        name: f"std::{name}({{self}})"
        for name in ("abs", "sqrt", "log", "log1p", "expm1", "sin", "cos", "floor")
    },
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / std::sqrt({self})",
    "pow": "power({self}, {exponent})",
    "exp": "exponential({self})",
    "lerp": "interpolated({self}, {end}, {weight})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "relu": "{self} < 0 ? 0 : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "elu": "{scale} * ({self} > 0 ? {self} : {alpha} * (exponential({self} * {input_scale}) - 1))",
    "elu_backward": "{grad_output} * ({self_or_result} > 0 ? {scale} : {input_scale} * ({is_result} ? "
    "{self_or_result} + {alpha} * {scale} : {alpha} * {scale} * exponential({self_or_result} * {input_scale})))",
    "tanh": "hyperbolic_tangent({self})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid": "logistic({self})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "silu": "{self} * logistic({self})",
    "silu_backward": "{grad_output} * logistic({self}) * (1 + {self} * (1 - logistic({self})))",
}
_ONLY_SHAPE = {"self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
"""Arguments that an expression need not name. Any other that it lacks, such as `rounding_mode`, rules it out."""


def expression_of(
    name: str, arguments: dict[str, Any], dtype: torch.dtype
) -> tuple[str, list[Tensor]] | None:
    """An operation with a result of this `dtype`, with `{0}` and so on for the tensors. None if it has no such form."""
    template = _template(name, arguments, dtype)
    if template is None:
        return None
    names = dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(template) if field)
    if arguments.keys() - names.keys() - _ONLY_SHAPE or any(arguments.get(one) is None for one in names):
        return None
    within = torch.bool if name in _ON_TRUTHS else dtype
    if name in _COMPARISONS:
        within = torch.result_type(arguments["self"], arguments["other"])
    tensors = {one: arguments[one] for one in names if isinstance(arguments[one], Tensor)}
    if not {dtype, within, *(tensor.dtype for tensor in tensors.values())} <= C_TYPES.keys():
        return None
    terms = {one: literal(arguments[one]) for one in names if one not in tensors}
    terms |= {one: f"{{{place}}}" for place, one in enumerate(tensors)}
    typed = {one: _cast(term, within) for one, term in terms.items()}
    return _cast(template.format(**typed), dtype), list(tensors.values())


def literal(number: float) -> str:
    if isinstance(number, int):
        return f"int64_t({number % 2**64}u)" if abs(number) >= 2**31 else str(int(number))
    if math.isnan(number):
        return "NAN"
    return str(number).replace("inf", "INFINITY")


def _template(name: str, arguments: dict[str, Any], dtype: torch.dtype) -> str | None:
    if name == "clamp" and (absent := [bound for bound in ("min", "max") if arguments[bound] is None]):
        del arguments[absent[0]]
        name = "clamp_max" if absent == ["min"] else "clamp_min"
    if name == "bitwise_not" and dtype == torch.bool:
        name = "logical_not"
    known = _ON_ANY | _COMPARISONS | _ON_TRUTHS | (_ON_FLOATS if dtype.is_floating_point else {})
    return known.get(name)


def _cast(term: str, dtype: torch.dtype) -> str:
    return f"uint8_t(({term}) != 0)" if dtype == torch.bool else f"{C_TYPES[dtype]}({term})"
