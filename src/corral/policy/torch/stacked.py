"""Runs a torch module that was written for one agent on the parameters of many."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.errors import ConfigError
from corral.policy.parameters import Shapes
from corral.policy.spec import PolicySpec
from corral.policy.torch.constants import fingerprints
from corral.policy.torch.members import OverMembers
from corral.policy.torch.private import RNN_CACHES, own_buffers, own_parameters, tree_leaves
from corral.policy.torch.seeding import all_seeded
from corral.policy.torch.state import ModuleState, to_digits


class StackedModule:
    """A torch module as a function of flat parameters [P, size].

    The module is only a template. Its floating-point buffers, counters and frozen parameters are a member's own too.
    All else that it holds is a constant, which members share.
    """

    def __init__(
        self,
        role: str,
        build: Callable[[], nn.Module],
        call_once: Callable[[Any], Any],
        spec: PolicySpec,
        device: str,
    ) -> None:
        """`call_once(module)` calls it on made-up inputs on the CPU, from which lazy layers take their sizes."""
        self.role = role
        self._build = build
        self._call_once = call_once
        # One seed makes whatever stays in the template the same in every process.
        template = self._seeded(0)
        self.constants = fingerprints(template, role)
        self.template = template.to(device)
        self.state = ModuleState(role, self.template, spec.saves_counters)
        for layer in self.template.modules():
            if isinstance(layer, nn.TransformerEncoder) and not spec.zeroes_padded_tokens:
                layer.use_nested_tensor = False
            if isinstance(layer, nn.RNNBase) and device != "cpu":
                # It would move the weights out of the flat parameters, where no optimiser reaches them.
                layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
        tensors = self.stored_tensors(self.template)
        self.shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.frozen = {name for name, tensor in tensors.items() if not tensor.requires_grad}
        self._sizes = [tensor.numel() for tensor in tensors.values()]
        self.size = sum(self._sizes)
        self._places = _places(self.template, self.shapes)
        self._acting, self._learning = (
            OverMembers(draws_noise=role == "algorithm"),
            OverMembers(draws_noise=True),
        )

    def built(self) -> nn.Module:
        """A new module on the CPU, drawn from the global generators, whose lazy layers have their sizes."""
        with torch.device("cpu"):  # A simulator may have made a GPU the default, which draws other numbers.
            module = self._build()
            if lazy_tensors(module):
                self._size_lazy_layers(module)
        return module

    def stored_tensors(self, module: nn.Module) -> dict[str, Tensor]:
        """What is saved of such a module, in the order of the flat parameters."""
        tensors: dict[str, Tensor] = {
            name: one for name, one in module.named_parameters() if one.is_floating_point()
        }
        tensors |= {name: module.get_buffer(name) for name in self.state.buffers}
        return tensors | {name: to_digits(tensors[name]) for name in self.state.counters}

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        """One member's flat parameters, as the module's own constructor makes them."""
        module = self._seeded(int(generator.integers(2**63)))
        tensors = self.stored_tensors(module)
        if fingerprints(module, self.role) != self.constants:
            # Its constants are drawn at random, and a buffer may have been made to go with them.
            of_template = self.stored_tensors(self._seeded(0))
            tensors |= {name: of_template[name] for name in self.state.buffers}
        arrays = [tensor.detach().float().cpu().numpy().ravel() for tensor in tensors.values()]
        return np.concatenate([np.zeros(0), *arrays])

    def __call__(self, parameters: Tensor, *inputs: Tensor) -> Tensor:
        """[P, ...] from parameters [P, size] and inputs [P, ...]."""
        outputs, buffers = self.over_members(self._call_one, parameters, *inputs)
        if buffers:
            self.state.keep(buffers, self._split(parameters))
        return outputs

    @property
    def over_members(self) -> OverMembers:
        return self._learning if self.state.is_learning else self._acting

    def set_for_each_call(self) -> list[tuple[dict, str]]:
        """The places in the template that are filled before each call, and so carry nothing from one to the next."""
        modes = [(vars(layer), "training") for layer in self.template.modules()]
        of_agent = [
            (vars(self.template), name) for name in ("settings", "_notes") if self.role == "algorithm"
        ]
        recurrent = [layer for layer in self.template.modules() if isinstance(layer, nn.RNNBase)]
        caches = [(vars(layer), name) for layer in recurrent for name in RNN_CACHES]
        return [*itertools.chain(*self._places.values()), *modes, *of_agent, *caches]

    def put_in(self, tensors: Mapping[str, Tensor]) -> None:
        """Make one member's tensors the template's own, for one call. This costs far less than `functional_call`."""
        self.state.set_mode(self.state.is_learning)
        for name, tensor in {**tensors, **self.state.lent(tensors)}.items():
            for holder, key in self._places[name]:
                holder[key] = tensor

    def _call_one(self, parameters: Tensor, *inputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        tensors = {
            name: (piece.detach() if name in self.frozen else piece).reshape(self.shapes[name])
            for name, piece in self._split(parameters).items()
        }
        self.put_in(tensors)
        return self.template(*inputs), self.state.returned(self.template, tensors)

    def _split(self, parameters: Tensor) -> dict[str, Tensor]:
        pieces = parameters.split(self._sizes, dim=-1) if self._sizes else ()
        return dict(zip(self.shapes, pieces, strict=True))

    def _seeded(self, seed: int) -> nn.Module:
        with all_seeded(seed):
            return self.built()

    def _size_lazy_layers(self, module: nn.Module) -> None:
        """The made-up inputs leave no trace in its modes or buffers."""
        modes = {layer: layer.training for layer in module.modules()}
        buffers = {name: one.clone() for name, one in module.named_buffers() if not nn.parameter.is_lazy(one)}
        with torch.no_grad():
            self._call_once(module.eval())
        module.load_state_dict(buffers, strict=False)
        for layer, mode in modes.items():
            layer.training = mode
        if unsized := lazy_tensors(module):
            raise ConfigError(
                f"The {self.role} does not call the lazy layer of {unsized[0]} in eval mode, so its size is unknown. "
                "Give that layer its number of inputs."
            )


def is_traced() -> bool:
    """Whether an export or a compiler is recording this call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def lazy_tensors(module: nn.Module) -> list[str]:
    return [name for name, tensor in named_tensors(module) if nn.parameter.is_lazy(tensor)]


def unregistered_layers(module: nn.Module) -> str | None:
    """What is wrong, if the module keeps a trainable layer only in a plain list, tuple or dict."""
    registered = {id(parameter) for parameter in module.parameters()}
    for path, inner in module.named_modules():
        for name, held in vars(inner).items():
            leaves = tree_leaves(held)
            parameters = [one for one in leaves if isinstance(one, nn.Parameter)]
            parameters += [one for leaf in leaves if isinstance(leaf, nn.Module) for one in leaf.parameters()]
            if any(one.requires_grad and id(one) not in registered for one in parameters):
                return (
                    f"keeps layers in the plain {type(held).__name__} {f'{path}.{name}'.lstrip('.')}, where torch "
                    "neither trains nor saves them. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList, or call "
                    "requires_grad_(False) on layers that are to stay as they are built"
                )
    return None


def _places(module: nn.Module, saved: Collection[str]) -> dict[str, list[tuple[dict, str]]]:
    """For each tensor, where the module holds it. A tensor that networks share has several such places."""
    names = {id(tensor): name for name, tensor in named_tensors(module) if name in saved}
    places: dict[str, list[tuple[dict, str]]] = {name: [] for name in names.values()}
    for inner in module.modules():
        for holder in (own_parameters(inner), own_buffers(inner)):
            for key, tensor in holder.items():
                if id(tensor) in names:
                    places[names[id(tensor)]].append((holder, key))
    return places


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
