"""The user's `function(observation, action)`, called on Corral's arrays and checked."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data import spaces
from corral.data.tensors import like, tensor_of, to_numpy, torch_dtype
from corral.errors import ConfigError
from corral.learning.action_mirror import ActionMirror, require_inverse
from corral.learning.requests import computable
from corral.policy.spec import PolicySpec

_CHECKED_OBSERVATIONS = 2048
"""So many of a run's first are mirrored twice, to see that they come back."""
_CHECKED_ACTIONS = 64


class Mirror:
    def __init__(self, function: Callable[..., Any], spec: PolicySpec, device: str) -> None:
        self._function = function
        self._spec = spec
        self._device = device
        self._leaves = spaces.leaves(spec.observation_space)
        self._actions = actions = spec.actions()
        self._idle_action = actions.for_env(np.zeros((1, actions.width)))
        self._unchecked = _CHECKED_OBSERVATIONS

        self._blank = [np.full((1, *leaf.shape), spaces.inside(leaf)) for leaf in self._leaves]
        mirrored = functools.partial(self._action_images, self._blank)
        self.actions = ActionMirror(actions, mirrored)
        self.actions.check(mirrored, _CHECKED_ACTIONS)

    def observations(self, leaves: Sequence[Any]) -> list[Any]:
        """The images of observations, from their leaves [..., *shape] and then any mask's."""
        rows = self._as_rows(leaves)
        if not len(rows[0]):
            return list(leaves)
        images, _ = self._call(rows, self._idle_action)
        shaped = [
            like(one, image.to(tensor_of(one[:0]).dtype)).reshape(one.shape)
            for one, image in zip(leaves, images, strict=False)
        ]
        mask = self._spec.mask_in(leaves)
        return shaped if mask is None else [*shaped, self.actions.masks(mask)]

    def check(self, leaves: Sequence[Any], lost: Sequence[int] = ()) -> None:
        """Hold the function to its rules on observations that the env gave, until it has passed on enough.

        It will have to do without the leaves at the positions `lost`.
        """
        if self._unchecked <= 0:
            return
        given = [leaf[: self._unchecked] for leaf in self._as_rows(leaves)]
        self._unchecked -= len(given[0])
        images, _ = self._call(given, self._idle_action)
        again, _ = self._call(images, self._idle_action)
        for leaf, first, image, last in zip(self._leaves, given, images, again, strict=True):
            require_inverse(leaf.label("observation"), to_numpy(first), to_numpy(last))
            if leaf.space["kind"] in spaces.CHOICE_KINDS:
                _require_choices(leaf, to_numpy(image))
        self.actions.check(functools.partial(self._action_images, given), len(given[0]))
        for position in lost:
            self._require_unneeded(position, given, images, lost)

    def _require_unneeded(
        self, position: int, given: list[Any], images: list[Tensor], lost: Sequence[int]
    ) -> None:
        """The `images` of the leaves that are kept must be the same without the leaf at this position."""
        others, _ = self._call(
            [*given[:position], self._blank[position], *given[position + 1 :]], self._idle_action
        )
        for own, leaf in enumerate(self._leaves):
            if own not in lost and not torch.equal(images[own], others[own]):
                raise ConfigError(
                    f"symmetry needs {self._leaves[position].label('observation')} to mirror "
                    f"{leaf.label('observation')}, but replay does not keep what is ignored. Read it as privileged."
                )

    def _as_rows(self, leaves: Sequence[Any]) -> list[Any]:
        return [one.reshape(-1, *leaf.shape) for leaf, one in zip(self._leaves, leaves, strict=False)]

    def _call(self, observations: Sequence[Any], actions: np.ndarray) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves of both images, from leaves [n, *shape] and flat actions. Any may have one row for all."""
        size = max(map(len, (*observations, actions)))
        given = (
            (self._spec.observation_space, observations),
            (self._actions.space, self._actions.as_leaves(actions)),
        )
        with torch.no_grad(), _on_one_thread():
            trees = [self._as_tree(space, values, size) for space, values in given]
            try:
                result = self._function(*trees)
            except Exception as error:
                raise ConfigError(
                    f"symmetry failed{_place_of(error)}: {type(error).__name__}: {error}. It gets an observation "
                    "and an action as batches of torch tensors, in the env's own structure, with the rows first."
                ) from error
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ConfigError(f"symmetry returned a {type(result).__name__}. Return (observation, action).")
        return (
            _leaves_of(result[0], self._leaves, "observation", size),
            _leaves_of(result[1], self._actions.leaves, "action", size),
        )

    def _as_tree(self, space: spaces.Description, values: Sequence[Any], size: int) -> Any:
        """They are copies, so the function may work in place."""
        tensors = (
            torch.as_tensor(one, device=self._device)
            .expand(size, *leaf.shape)
            .to(torch_dtype(computable(leaf.dtype)), copy=True, memory_format=torch.contiguous_format)
            for leaf, one in zip(spaces.leaves(space), values, strict=True)
        )
        return spaces.assemble(space, tensors)

    def _action_images(self, observations: Sequence[Any], actions: np.ndarray) -> np.ndarray:
        """[n, width] in the env's units, as `actions` are."""
        images = np.empty_like(actions)
        for columns, leaf in zip(self._actions.columns, self._call(observations, actions)[1], strict=True):
            images[:, columns] = to_numpy(leaf).reshape(len(actions), -1)
        return images


def _place_of(error: Exception) -> str:
    """The last line that ran in the function's own file. There is none if it could not be called at all."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" at line {own[-1].lineno} of {own[-1].filename}" if own else ""


def _require_choices(leaf: spaces.Leaf, images: np.ndarray) -> None:
    sizes, starts = spaces.categories(leaf)
    chosen = images.reshape(len(images), -1) - starts
    if ((chosen < 0) | (chosen >= sizes)).any():
        raise ConfigError(
            f"symmetry gives {leaf.label('observation')} a value that its {spaces.summary(leaf.space)} does not "
            "hold. Map its values onto each other."
        )


def _leaves_of(tree: Any, leaves: Sequence[spaces.Leaf], root: str, size: int) -> list[Tensor]:
    found = []
    for leaf in leaves:
        try:
            image = tensor_of(spaces.pick(tree, leaf.path))
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"symmetry returned no tensor for {leaf.label(root)}. Return (observation, action) with every "
                "part that they had, also those that stay as they are."
            ) from None
        if image.shape != (size, *leaf.shape):
            raise ConfigError(
                f"symmetry was given {leaf.label(root)} of shape {(size, *leaf.shape)}, and returned "
                f"{tuple(image.shape)}. Return only the mirror image, in the same shape."
            )
        found.append(image)
    return found


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """Torch's idle threads would go on spinning, on the cores that the kernels and the simulators need next."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
