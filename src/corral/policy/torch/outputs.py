"""Reads the `torch.distributions` object that an algorithm's `act` returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions, nn

from corral.policy.actions import Actions
from corral.policy.distributions import masked
from corral.policy.torch.private import categorical
from corral.policy.torch.stacked import form_of
from corral.policy.torch.transforms import Joint

Mistake = Callable[[str], Exception]
"""Makes the error for what is wrong with the distribution."""


def as_outputs(actions: Actions, given: Any, batch: int, mistake: Mistake) -> tuple[str, Tensor]:
    """Which of Corral's distributions `given` is, and its outputs [B, outputs]."""
    if actions.is_mixed:
        if not isinstance(given, Joint):
            raise mistake(
                f"returned {form_of(given)}. This env's actions mix choices and continuous values: "
                "return self.action_distribution(outputs, log_std)"
            )
        _, logits = as_outputs(actions.only_choices, given.choices, batch, mistake)
        _, normal = as_outputs(actions.only_continuous, given.continuous, batch, mistake)
        return "mixed-normal", torch.cat([logits, normal], dim=-1)

    name = "normal"
    while isinstance(given, distributions.Independent | distributions.TransformedDistribution):
        if transforms := getattr(given, "transforms", None):
            if name != "normal" or [type(one) for one in transforms] != [distributions.TanhTransform]:
                raise mistake("transforms its distribution. Only one TanhTransform is supported")
            name = "tanh-normal"
        given = given.base_dist
    if actions.categories:
        if not isinstance(given, distributions.Categorical):
            raise mistake(f"returned {form_of(given)}. Discrete actions need a Categorical")
        several = (actions.width,) if actions.shape else ()
        _require_shape("logits", given.logits, (batch, *several, max(actions.categories)), mistake)
        each = given.logits.unbind(1) if several else [given.logits]
        own_logits = [own[:, :size] for own, size in zip(each, actions.categories, strict=True)]
        return "categorical", torch.cat(own_logits, dim=-1).clamp(min=torch.finfo(torch.float32).min)
    if not isinstance(given, distributions.Normal):
        raise mistake(f"returned {form_of(given)}. Continuous actions need a torch.distributions.Normal")
    _require_shape("means", given.loc, (batch, actions.width), mistake)
    return name, torch.cat([given.loc, given.scale], dim=-1)


def only_legal(actions: Actions, given: Any, mask: Tensor) -> Any:
    """The distribution in the same form, with no chance left for what `mask` [B, options] rules out."""
    if isinstance(given, Joint):
        return Joint(only_legal(actions.only_choices, given.choices, mask), given.continuous)
    if isinstance(given, distributions.Independent):
        base = only_legal(actions, given.base_dist, mask)
        return distributions.Independent(base, given.reinterpreted_batch_ndims)
    if actions.shape:
        sizes = actions.categories
        padded = [nn.functional.pad(own, (0, max(sizes) - own.shape[1])) for own in mask.split(sizes, dim=1)]
        mask = torch.stack(padded, dim=1)
    return categorical(masked(given.logits, mask))


def _require_shape(what: str, tensor: Tensor, expected: tuple[int, ...], mistake: Mistake) -> None:
    if tensor.shape != expected:
        raise mistake(f"gave {what} of {form_of(tensor)} for a batch of {expected[0]}, not {expected}")
