"""DQN's formulas that both engines need in Python. Each takes arrays or tensors that broadcast together."""

from typing import Any

from corral.algorithms.dqn.settings import return_range
from corral.host.data.tensors import library_of

_PRIORITY_FLOOR = 1e-3
"""Is added to each error, so that a transition whose value is right for now still comes up again."""
_HIGHEST_EPSILON = 0.999
"""At 1 no action would be the most likely, which is the one that evaluation and export take."""


def epsilon(progress: Any, exploration_fraction: Any, final_epsilon: Any) -> Any:
    """The chance of a random action. It falls linearly from 1 during the first part of the run."""
    left = (1 - progress / exploration_fraction).clip(min=0)
    return (final_epsilon + left * (1 - final_epsilon)).clip(max=_HIGHEST_EPSILON)


def greedy_chances(epsilon: Any, options: Any) -> tuple[Any, Any]:
    """The chance of the best action, and that of each other, among so many legal `options`."""
    of_each = epsilon / options
    return of_each + (1 - epsilon), of_each


def with_state_value(outputs: Any) -> Any:
    """[batch, actions, atoms] from a duelling head's [batch, actions + 1, atoms] (Wang et al. 2016, eq. 9)."""
    advantages = outputs[:, :-1]
    state_value = outputs[:, -1:]
    return state_value + advantages - advantages.mean(1)[:, None]


def atom_spacing(settings: Any) -> float:
    """The distance between two neighbouring returns of a categorical head."""
    lowest, highest = return_range(settings)
    return (highest - lowest) / (settings.atoms - 1)


def atom_returns(settings: Any, indices: Any) -> Any:
    """The returns that these atoms stand for."""
    return return_range(settings)[0] + atom_spacing(settings) * indices


def priority(error: Any, exponent: Any) -> Any:
    """The priority of a transition whose value was wrong by `error` (Schaul et al. 2016, eq. 1)."""
    return (error + _PRIORITY_FLOOR) ** exponent


def loss_weights(importance: Any, first_exponent: Any, progress: Any) -> Any:
    """[..., batch] from importance weights. The exponent rises to 1 over the run, and a batch's largest weight is 1."""
    weights = importance ** (first_exponent + progress * (1 - first_exponent))
    return weights / library_of(weights).amax(weights, -1)[..., None]
