"""Runs a torch module that was written for one agent on the parameters of many."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.errors import ConfigError
from corral.policy.parameters import Shapes
from corral.policy.torch.constants import fingerprints


class StackedModule:
    """A torch module as a pure function of flat parameters [P, size].

    The module is only a template, in `eval` mode. Its floating-point buffers and frozen parameters are a member's
    own too. All else that it holds is a constant, which members share.
    """

    def __init__(self, role: str, build: Callable[[], nn.Module], device: str) -> None:
        self.role = role
        self._build = build
        # One seed makes whatever stays in the template the same in every process.
        template = self._seeded(0)
        self.constants = fingerprints(template, role)
        self.template = template.to(device)
        tensors = float_tensors(self.template)
        self.shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.frozen = {name for name, tensor in tensors.items() if not tensor.requires_grad}
        self._sizes = [tensor.numel() for tensor in tensors.values()]
        self.size = sum(self._sizes)
        self._places = _places(self.template)

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        """One member's flat parameters, as the module's own constructor makes them."""
        module = self._seeded(int(generator.integers(2**63)))
        tensors = float_tensors(module)
        if fingerprints(module, self.role) != self.constants:
            # Its constants are drawn at random, and a buffer may have been made to go with them.
            tensors |= {name: buffer for name, buffer in self._seeded(0).named_buffers() if name in tensors}
        arrays = [tensor.detach().float().cpu().numpy().ravel() for tensor in tensors.values()]
        return np.concatenate([np.zeros(0), *arrays])

    def __call__(self, parameters: Tensor, *inputs: Tensor) -> Tensor:
        """[P, ...] from parameters [P, size] and inputs [P, ...]."""
        return over_members(self._call_one, parameters, *inputs)

    def put_in(self, name: str, tensor: Tensor) -> None:
        """Make a tensor the template's own, until the next one. This costs far less than `functional_call`."""
        for holder, key in self._places[name]:
            holder[key] = tensor

    def _call_one(self, parameters: Tensor, *inputs: Tensor) -> Tensor:
        pieces = parameters.split(self._sizes) if self._sizes else ()
        tensors = {
            name: (piece.detach() if name in self.frozen else piece).reshape(shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }
        if not torch.jit.is_tracing():  # type: ignore[attr-defined]
            return torch.func.functional_call(self.template, tensors, inputs)
        for name, tensor in tensors.items():  # TorchScript's tracer refuses `functional_call`.
            self.put_in(name, tensor)
        return self.template(*inputs)

    def _seeded(self, seed: int) -> nn.Module:
        with all_seeded(seed):
            return self._build().eval()


def over_members(function: Callable[..., Any], *arguments: Any, draws_noise: bool = False) -> Any:
    """Apply a function of one member to trees of tensors [P, ...]. With `draws_noise`, all get the same draws."""
    tree_map = torch.utils._pytree.tree_map
    members = torch.utils._pytree.tree_leaves(arguments)[0].shape[0]
    if members == 1:  # Quicker, and open to what `vmap` cannot batch.
        result = function(*tree_map(lambda tensor: tensor.squeeze(0), arguments))
        return tree_map(lambda tensor: tensor.unsqueeze(0), result)
    return torch.func.vmap(function, randomness="same" if draws_noise else "error")(*arguments)


def is_traced() -> bool:
    """Whether an export or `torch.compile` is recording this call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def stack_linear_layers(module: nn.Module) -> None:
    """Let `vmap` run each plain linear layer as one batched product. Its own rule takes four passes."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.bias is not None:
            layer.forward = functools.partial(_stacked_linear, layer)  # type: ignore[method-assign]


def _stacked_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    functorch = torch._C._functorch
    operands = (layer.bias, inputs, layer.weight)
    are_stacked = all(
        functorch.is_batchedtensor(one) and functorch.maybe_get_bdim(one) == 0 for one in operands
    )
    # The user's code may have a transform of its own around this layer.
    if not (are_stacked and inputs.ndim == 2 and functorch.current_level() == 1):
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    bias, stacked_inputs, weight = map(functorch.get_unwrapped, operands)
    return functorch._add_batch_dim(torch.baddbmm(bias[:, None], stacked_inputs, weight.mT), 0, 1)


def float_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


def unregistered_layers(module: nn.Module) -> str | None:
    """What is wrong, if the module keeps a trainable layer only in a plain list, tuple or dict."""
    registered = {id(parameter) for parameter in module.parameters()}
    for path, inner in module.named_modules():
        for name, held in vars(inner).items():
            leaves = torch.utils._pytree.tree_leaves(held)
            parameters = [one for one in leaves if isinstance(one, nn.Parameter)]
            parameters += [one for leaf in leaves if isinstance(leaf, nn.Module) for one in leaf.parameters()]
            if any(one.requires_grad and id(one) not in registered for one in parameters):
                return (
                    f"keeps layers in the plain {type(held).__name__} {f'{path}.{name}'.lstrip('.')}, where torch "
                    "neither trains nor saves them. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList, or call "
                    "requires_grad_(False) on layers that are to stay as they are built"
                )
    return None


def _places(module: nn.Module) -> dict[str, list[tuple[dict, str]]]:
    """For each tensor, where the module holds it. A tensor that networks share has several such places."""
    names = {id(tensor): name for name, tensor in float_tensors(module).items()}
    places: dict[str, list[tuple[dict, str]]] = {name: [] for name in names.values()}
    for inner in module.modules():
        for holder in (inner._parameters, inner._buffers):
            for key, tensor in holder.items():
                if id(tensor) in names:
                    places[names[id(tensor)]].append((holder, key))
    return places


@contextlib.contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed torch's generators for the CPU and the device, and afterwards put the user's back."""
    gpus = [] if device == "cpu" else [torch.device(device).index or 0]
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def all_seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """As `seeded`, and the same for the global generators of NumPy and Python."""
    of_numpy, of_python = np.random.get_state(legacy=False), random.getstate()
    try:
        np.random.seed(seed % 2**32)
        random.seed(seed)
        with seeded(seed, device):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def first_call(device: str) -> contextlib.AbstractContextManager[None]:
    """For a template's first call, in which it may draw the constants whose sizes it did not know before."""
    return all_seeded(1, device)


@contextlib.contextmanager
def blaming(subject: str, members: int = 1) -> Iterator[None]:
    """Turn what the user's code raises in a trial run into an error that names that code."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if members > 1:  # It has passed the same trial for one member.
            raise ConfigError(
                f"{subject} cannot be stacked over members, because torch.func.vmap refuses it: {error}\n"
                "Avoid .item(), branches on values and changes in place, or set population to 1."
            ) from error
        raise ConfigError(
            f"{subject} failed in a trial at the start: {type(error).__name__}: {error}"
        ) from error


def form_of(result: Any) -> str:
    """For a message about what the user's code returned."""
    return f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
