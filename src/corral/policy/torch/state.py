"""What a module changes by itself as it learns: its buffers, such as BatchNorm's statistics, and its mode.

Buffers are columns of a member's flat parameters, so whatever saves or copies those takes them along.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from corral.errors import ConfigError
from corral.policy.torch.private import is_plain_batch_norm, require_batch_norm_input

KEEP_IN_A_BUFFER = (
    "Keep what changes in a buffer that the constructor registers: of finite floats, "
    "or of integers that all start at 0 or 1"
)
_COUNTER_BASE = 1 << 24
"""Up to here, float32 holds every whole number."""


class ModuleState:
    """Sets a template's mode, and lends it copies of one member's buffers.

    A *counter* is a buffer of integers or booleans that is saved too. Others of those dtypes are constants.
    """

    def __init__(self, role: str, template: nn.Module, saves_counters: bool) -> None:
        """`template` has the modes that its constructor gave it."""
        self._role = role
        counters = {name: one.dtype for name, one in template.named_buffers() if _is_counter(name, one)}
        self.counters = counters if saves_counters else {}
        self.buffers = [
            name for name, one in template.named_buffers() if _has_finite_floats(one) or name in self.counters
        ]
        """The names of those that are saved."""
        self.is_learning = self._keeps_changes = False
        layers = list(template.modules())
        self._modes = _modes(template, can_train=counters == self.counters)
        batch_norms = list(filter(is_plain_batch_norm, layers))
        for layer in batch_norms:
            layer.forward = functools.partial(_batch_norm, layer)
        self.mixes_samples = bool(self.buffers or batch_norms)
        """Whether one sample of a batch may bear on the others, or on the buffers."""

    @contextlib.contextmanager
    def learning(self, keeps_changes: bool = True) -> Iterator[None]:
        """Calls within run in training mode, and what they change in buffers is kept. Any other call drops that."""
        self.is_learning, self._keeps_changes = True, keeps_changes
        try:
            yield
        finally:
            self.is_learning = self._keeps_changes = False

    def set_mode(self, learns: bool) -> None:
        """Before each call, since the one before may have set modes of its own."""
        for attributes, trains in self._modes:
            attributes["training"] = trains and learns

    def lent(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies of the buffers among one member's stored tensors, as the module takes them."""
        return {
            name: from_digits(tensors[name], self.counters[name])
            if name in self.counters
            else tensors[name].clone()
            for name in self.buffers
        }

    def returned(self, template: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """After a call with these stored tensors: the buffers to `keep`."""
        if not self.is_learning:
            return {}
        return {name: self._stored(name, template.get_buffer(name), tensors[name]) for name in self.buffers}

    def keep(self, returned: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
        """Write all members' buffers into the memory of their stored tensors."""
        for name, values in returned.items() if self._keeps_changes else ():
            # Through `data`, or autograd would take the weights in the same memory for changed.
            tensors[name].data.copy_(values.view_as(tensors[name]))

    def _stored(self, name: str, buffer: Tensor, before: Tensor) -> Tensor:
        shape = before.shape[:-1] if name in self.counters else before.shape
        if buffer.shape != shape:
            raise ConfigError(
                f"The {self._role} changes the shape of its buffer {name} from {tuple(shape)} to "
                f"{tuple(buffer.shape)}, so that it cannot be saved. Register it at its full shape."
            )
        if name not in self.counters:
            return buffer.detach()
        # A target network's counter may lie between two whole numbers, on its way to the one that it follows.
        is_same = buffer == from_digits(before, buffer.dtype)
        return torch.where(is_same[..., None], before, to_digits(buffer))


def to_digits(counter: Tensor) -> Tensor:
    """[..., 2] two digits in float32, which together are exact up to 2 ** 48."""
    whole = counter.long()
    return torch.stack([whole % _COUNTER_BASE, whole // _COUNTER_BASE], dim=-1).float()


def from_digits(digits: Tensor, dtype: torch.dtype) -> Tensor:
    low, high = digits.double().unbind(-1)
    return (low + high * _COUNTER_BASE).round().to(dtype)


def _has_finite_floats(buffer: Tensor) -> bool:
    """An infinity, as in attention's mask, would pass for a member that has diverged."""
    return buffer.is_floating_point() and bool(buffer.isfinite().all())


def _is_counter(name: str, buffer: Tensor) -> bool:
    """One that is built with other values is a table, which a population's code may index or branch with."""
    if buffer.is_floating_point() or buffer.is_complex():
        return False
    is_ones = buffer.dtype != torch.bool and bool((buffer == 1).all())
    return is_ones or not buffer.any() or name.endswith("num_batches_tracked")


def _modes(template: nn.Module, can_train: bool) -> list[tuple[dict[str, Any], bool]]:
    """Each layer's attributes, and whether it learns in training mode. It leaves the template in eval mode.

    One does not if the constructor, or a `train` method of the user's, puts it in eval mode.
    """
    as_built = {layer: layer.training for layer in template.modules()}
    template.train()
    modes = [(vars(layer), can_train and was and layer.training) for layer, was in as_built.items()]
    template.eval()
    return modes


def _batch_norm(layer: Any, inputs: Tensor) -> Tensor:
    """BatchNorm's `forward`, in a form that reads no value, which neither `vmap` nor a CUDA graph could follow.

    It also takes a batch of one, which has no statistics, and so goes by the running ones.
    """
    if inputs.dtype == torch.bfloat16:  # `vmap` does not mix that with statistics in float32.
        inputs = inputs.float()
    if not (layer.training and layer.track_running_stats):
        return type(layer).forward(layer, inputs)
    require_batch_norm_input(layer, inputs)
    normalise = functools.partial(
        nn.functional.batch_norm, inputs, weight=layer.weight, bias=layer.bias, eps=layer.eps
    )
    running = layer.running_mean, layer.running_var
    if inputs.numel() == inputs.shape[1]:
        return normalise(*map(torch.clone, running))
    layer.num_batches_tracked.add_(1)
    if layer.momentum is not None:
        return normalise(*running, training=True, momentum=layer.momentum)
    of_batch = [statistic.clone() for statistic in running]
    outputs = normalise(*of_batch, training=True, momentum=1.0)
    share = 1 / layer.num_batches_tracked
    layer.running_mean, layer.running_var = (
        old + share * (new - old) for old, new in zip(running, of_batch, strict=True)
    )
    return outputs
