"""A trained policy in the user's hands."""

import functools
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from corral.errors import ConfigError
from corral.policy.acting import PopulationPolicy
from corral.policy.architecture import quickest_loader
from corral.policy.inputs import Rows, as_rows, checked_array, with_mask
from corral.policy.trained import Trained

if TYPE_CHECKING:
    import torch

    from corral.policy.torch.module import PolicyModule


class Policy:
    """One member's trained policy. Call it with a raw observation, or a batch of them, to get its action.

    A policy with memory remembers its calls, for each row of the batch, until `reset`.
    """

    def __init__(self, trained: Trained, member: int) -> None:
        self.member = member
        self.trained = trained
        self.spec = trained.spec
        self._acting: PopulationPolicy | None = None

    def __call__(self, observation: Any, deterministic: bool = True, mask: Any = None) -> Any:
        """The most likely action, or else a sample. `mask` is true for each discrete action that is legal.

        A policy that was trained with masks needs one, unless the observation holds it.
        Samples follow NumPy's global generator.
        """
        if np.size(deterministic) != 1:
            raise ConfigError(
                "The second argument is deterministic. Give a mask by name: policy(observation, mask=mask)."
            )
        rows = self._rows(observation, mask)
        acting = self._acting_for(rows.size)
        outputs = self._outputs(rows, advance=True)
        if deterministic:
            actions = acting.best_actions(outputs)
        else:
            noise_keys = np.random.randint(2**64, size=rows.size, dtype=np.uint64)
            actions = acting.sampled_actions(outputs, noise_keys)
        return acting.actions.as_tree([leaf.reshape((*rows.batch, *leaf.shape[1:]))[()] for leaf in actions])

    def value(self, observation: Any, mask: Any = None) -> Any:
        """The critic's estimate of the discounted return, in the env's own reward units. The memory stays as it is."""
        rows = as_rows(self.spec, observation, checked_array, for_critic=True)
        rows = self._module.for_value(rows, observation, mask)
        return self._module.value_of_rows(rows, self._acting_for(rows.size).memory).numpy()[()]

    def distribution(self, observation: Any, mask: Any = None) -> "torch.distributions.Distribution":
        """The distribution of actions in the env's units, before any clipping. The memory stays as it is."""
        import torch

        def as_given(table: np.ndarray | None) -> Any:
            return None if table is None else torch.from_numpy(table).reshape(*rows.batch, -1)

        rows = self._rows(observation, mask)
        outputs = self._outputs(rows, advance=False)
        legal = self.spec.mask_in(rows.leaves)
        return self._acting_for(rows.size).torch_distribution(as_given(outputs), as_given(legal))

    def module(self) -> "PolicyModule":
        """A new trainable torch module with these weights, from raw observations to actions. `init` takes it."""
        from corral.policy.torch.module import PolicyModule

        return PolicyModule(self.trained, functools.partial(Policy, member=self.member))

    def reset(self, mask: Any = None) -> None:
        """Forget the episode so far. For a batch, `mask` may say in which rows, as `terminated | truncated` does."""
        if self._acting is None:
            return
        rows = len(self._acting.memory)
        if mask is not None and (np.size(mask) != rows or np.asarray(mask).dtype != bool):
            raise ConfigError(f"reset takes one boolean for each of the {rows} envs, or nothing for all.")
        self._acting.memory[slice(None) if mask is None else np.ravel(mask)] = 0

    def as_policy(self) -> Self:
        """Return the policy itself. The setting `init` takes any object that has this method."""
        return self

    def __getstate__(self) -> tuple[dict[str, Any], np.ndarray | None]:
        """A copy gets the memory, and binds its own networks, since those of the kernels cannot be pickled."""
        plain = {name: value for name, value in vars(self).items() if name != "_module"}
        return plain | {"_acting": None}, self._acting.memory if self._acting else None

    def __setstate__(self, state: tuple[dict[str, Any], np.ndarray | None]) -> None:
        attributes, memory = state
        vars(self).update(attributes)
        if memory is not None:
            self._acting_for(len(memory)).memory[:] = memory

    @functools.cached_property
    def _module(self) -> "PolicyModule":
        return self.module().requires_grad_(False)

    def _rows(self, observation: Any, mask: Any) -> Rows:
        return with_mask(self.spec, as_rows(self.spec, observation, checked_array), observation, mask)

    def _outputs(self, rows: Rows, advance: bool) -> np.ndarray:
        acting = self._acting_for(rows.size)
        memory = acting.memory.copy()
        with np.errstate(over="ignore"):
            outputs = acting.outputs(rows.leaves)
        is_finite = np.isfinite(outputs).all()
        if not (advance and is_finite):
            acting.memory[:] = memory
        if not is_finite:
            raise ConfigError("This observation is so large that the network overflows. Check its source.")
        return outputs

    def _acting_for(self, rows: int) -> PopulationPolicy:
        if self._acting is not None and len(self._acting.memory) == rows:
            return self._acting
        if self._acting is not None and self._acting.memory.any():
            raise ConfigError(
                f"This policy remembers {len(self._acting.memory)} envs, but got {rows} observations. "
                "Call reset() first."
            )
        acting = PopulationPolicy(self.spec, quickest_loader(), np.zeros(rows, int))
        acting.load(self.trained.weights)
        self._acting = acting
        return acting
