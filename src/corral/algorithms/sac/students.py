"""Makes a student's actor into one of SAC's that acts the same.

A student's action is its output, clipped, and SAC's is the tanh of its output. So SAC's actor gets one more
hidden layer, which bends each of the student's outputs by the inverse of tanh.
"""

import math
from collections.abc import Callable

import numpy as np

from corral.algorithms.sac.settings import BENDS_PER_ACTION
from corral.data.shared import Arrays
from corral.errors import ConfigError
from corral.policy.distributions import LOG_STD_CENTRE, LOG_STD_RADIUS
from corral.policy.spec import PolicySpec

_KNOTS = np.sin(np.linspace(-1, 1, BENDS_PER_ACTION) * math.pi / 2)
"""Where the units for one action bend. They crowd towards the bounds, where the inverse is steep."""
_SLOPE = 6.0
_NEAREST_TO_BOUND = 0.995
_REACH = 30.0
"""How far beyond the bounds the bend is fitted."""
_RIDGE = 1e-2
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda inputs: np.maximum(inputs, 0),
    "elu": lambda inputs: np.where(inputs > 0, inputs, np.expm1(np.minimum(inputs, 0))),
    "silu": lambda inputs: inputs * (1 + np.tanh(inputs / 2)) / 2,
}


def squashed_actor(student: PolicySpec, tensors: Arrays, spec: PolicySpec) -> Arrays:
    """The student's tensors, by their full names, for a policy of SAC's `spec`."""
    old, new = student.actions(), spec.actions()
    if student.actor is not None or old.categories or old.width != new.width:
        raise ConfigError(
            "SAC starts only from a student that has Corral's own MLP as its actor, and this env's actions. "
            "Set algo to ppo, or imitate on this env without actor."
        )
    # An open action may have been given bounds since.
    radius = np.where(new.radius > 0, new.radius, 1)
    stretch, shift = old.radius / radius, (old.centre - new.centre) / radius
    last = len(student.hidden)
    weight, bias = tensors[f"actor.{last}.weight"] * stretch, tensors[f"actor.{last}.bias"] * stretch + shift

    *bend, offset = _inverse_of_tanh(student.activation)
    means = np.kron(np.eye(new.width), np.array(bend)[:, None])
    log_std = tensors["log_std"] + np.log(np.maximum(stretch, 1e-6))
    unbounded = np.arctanh(((log_std - LOG_STD_CENTRE) / LOG_STD_RADIUS).clip(-0.99, 0.99))
    return {name: tensor for name, tensor in tensors.items() if name != "log_std"} | {
        f"actor.{last}.weight": _SLOPE * weight.repeat(len(_KNOTS), axis=1),
        f"actor.{last}.bias": _SLOPE * (bias[:, None] - _KNOTS).ravel(),
        f"actor.{last + 1}.weight": np.concatenate([means, np.zeros_like(means)], axis=1),
        f"actor.{last + 1}.bias": np.concatenate([np.full(new.width, offset), unbounded]),
    }


def _inverse_of_tanh(activation: str) -> np.ndarray:
    """The weight of each knot's unit, and then a bias, whose tanh is nearest to the clipped output."""
    beyond = np.geomspace(1, _REACH, 100)
    outputs = np.concatenate([-beyond, np.linspace(-1, 1, 400), beyond])
    actions = outputs.clip(-_NEAREST_TO_BOUND, _NEAREST_TO_BOUND)
    units = _ACTIVATIONS[activation](_SLOPE * (outputs[:, None] - _KNOTS))
    # An error counts by how far it would move the action.
    weights = np.sqrt(1 - actions**2)
    rows = np.column_stack([units, np.ones_like(outputs)]) * weights[:, None]
    return np.linalg.solve(
        rows.T @ rows + _RIDGE * np.eye(rows.shape[1]), rows.T @ (weights * np.arctanh(actions))
    )
