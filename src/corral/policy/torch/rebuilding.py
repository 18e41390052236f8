"""Tries, at a run's start, whether the user's networks come out the same wherever they are built again."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from corral.errors import ConfigError, warn
from corral.policy.architecture import Architecture
from corral.policy.spec import Fingerprint, PolicySpec, changed_constant
from corral.policy.torch.constants import fingerprints
from corral.policy.torch.export.inputs import within_range
from corral.policy.torch.seeding import all_seeded
from corral.policy.torch.stacked import unregistered_layers
from corral.policy.torch.state import KEEP_IN_A_BUFFER

_ROWS = 8
_REBUILDS = 2
_TIMEOUT_S = 120
_FIX = (
    "So the workers and a loaded policy would not have the network that is trained. Draw constants in the "
    "constructor, from the global generator of torch, NumPy or random, or from one with a fixed seed. "
    "Or keep them in a floating-point buffer, which is saved."
)


def require_rebuildable(spec: PolicySpec, constants: Mapping[str, Fingerprint]) -> None:
    """Refuse a network that its saved tensors and its code do not determine. `constants` are the learner's."""
    first, *others = (Architecture(spec) for _ in range(1 + _REBUILDS))
    if "encoder" in spec.own_code and (problem := unregistered_layers(first.own_module("encoder").template)):
        raise ConfigError(f"The encoder {problem}.")
    for other in others:
        if name := changed_constant(constants, other.constants):
            raise ConfigError(f"{name} holds other values each time the network is built. {_FIX}")
    for role in spec.own_code:
        _require_same_answers(role, first, others)
    has_constants = any(map(any, constants.values()))
    if has_constants and (name := changed_constant(constants, _constants_in_new_process(spec))):
        raise ConfigError(f"{name} holds other values in each process, as a draw on import does. {_FIX}")


def depends_on_mode(spec: PolicySpec) -> bool:
    """Whether any of the user's networks answers otherwise when it learns than when it acts."""
    architecture = Architecture(spec)
    for role in spec.own_code:
        try:
            answer = _answer(architecture, role, _made_up_parameters(architecture, role), seed=0)
        except Exception:  # The user's code need not take what its env never gives.
            return True
        if not _are_close(*answer.chunk(2)):
            return True
    return False


def _made_up_parameters(architecture: Architecture, role: str) -> Tensor:
    generator, agent = np.random.default_rng(0), architecture.agent
    initial = (agent if role == "algorithm" and agent else architecture.own_module(role)).initial(generator)
    # A layer that starts at zero would hide all that comes before it.
    return torch.tensor(initial + 0.1 * generator.random(len(initial)), dtype=torch.float32, device="cpu")[
        None
    ]


def _require_same_answers(role: str, first: Architecture, others: list[Architecture]) -> None:
    """This also finds what has no fingerprint, such as a plain number or a closure."""
    parameters = _made_up_parameters(first, role)
    try:
        rebuilt = [_answer(other, role, parameters.clone(), seed=0) for other in others]
        answer = _answer(first, role, parameters, seed=0)
        before = _state(first, role, parameters)
        _answer(first, role, parameters, seed=1)
        again = _answer(first, role, parameters, seed=0)
        acting = [_outputs(first, role, parameters, seed=0, noise=noise) for noise in (0, 1)]
    except ConfigError:
        raise
    except Exception:  # The user's code need not take what its env never gives.
        return
    if _are_close(answer, again):
        if not all(_are_close(answer, other) for other in rebuilt):
            raise ConfigError(
                f"The {role} gives other outputs each time it is built, with equal weights. {_FIX}"
            )
        if not _are_close(*acting):
            warn(
                f"The {role} draws random numbers when it acts, so evaluation and a loaded policy are random too. "
                "Draw only if self.training, as in F.dropout(x, training=self.training)."
            )
    elif before != _state(first, role, parameters):  # Else it only draws noise.
        raise ConfigError(
            f"The {role} changes itself when it is called, in something that is not saved. So the workers and a "
            f"loaded policy would not have the network that is trained. {KEEP_IN_A_BUFFER}."
        )


def _answer(architecture: Architecture, role: str, parameters: Tensor, seed: int) -> Tensor:
    """The outputs of one of the user's networks for made-up inputs, when it acts and when it learns."""
    acting = _outputs(architecture, role, parameters, seed)
    with architecture.own_module(role).state.learning(keeps_changes=False):
        return torch.cat([acting, _outputs(architecture, role, parameters, seed)])


def _outputs(architecture: Architecture, role: str, parameters: Tensor, seed: int, noise: int = 0) -> Tensor:
    """With another `noise`, the network draws other numbers for the same inputs."""
    spec, generator = architecture.spec, np.random.default_rng(seed)
    module = architecture.own_module(role)

    def features(width: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal((1, _ROWS, width), np.float32))

    with torch.no_grad(), all_seeded(seed + noise):
        if role == "encoder":
            leaves = [raw.leaf for raw in architecture.features.raw]
            arrays = [within_range(leaf, generator.random((1, _ROWS, *leaf.shape)), 1) for leaf in leaves]
            return module(parameters, *map(torch.from_numpy, arrays))
        if role != "algorithm" or not (agent := architecture.agent):
            return module(parameters, features(getattr(architecture, role).inputs))
        values_of_settings = [spec.algorithm_settings[name] for name in spec.member_settings]
        settings = torch.tensor([[*values_of_settings, 0.5]], device="cpu")
        inputs = (parameters, settings, features(architecture.critic_inputs))
        values = [agent.values(*inputs)[..., None]] if agent.has_value else []
        return torch.cat([agent.outputs(*inputs), *values], dim=-1)


def _state(architecture: Architecture, role: str, parameters: Tensor) -> list:
    """Every number that one of the user's networks holds."""
    module = architecture.own_module(role)
    template = module.template
    attributes = [value for inner in template.modules() for value in vars(inner).values()]
    numbers = [value for value in attributes if isinstance(value, int | float | np.number)]
    unsaved = [one.tolist() for name, one in template.named_buffers() if name not in module.shapes]
    return [parameters.numpy().tobytes(), fingerprints(template, role), numbers, unsaved]


def _are_close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)


def _constants_in_new_process(spec: PolicySpec) -> Mapping[str, Fingerprint]:
    """Empty if the networks cannot be built there."""
    try:
        finished = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=cloudpickle.dumps(spec),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            capture_output=True,
            check=True,
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError, pickle.PicklingError, TypeError):
        return {}
    return json.loads(finished.stdout)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as result:
        os.dup2(2, 1)  # The user's code may print.
        json.dump(Architecture(pickle.load(sys.stdin.buffer)).constants, result)
