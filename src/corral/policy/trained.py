"""One trained agent as plain data, whether it comes from a snapshot, a running trainer or a torch module."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from corral.data.shared import Arrays
from corral.errors import ConfigError
from corral.policy.acting import Weights
from corral.policy.held_inputs import VARIATION, holding_constants
from corral.policy.normaliser import reward_scale, without_idle_normaliser
from corral.policy.seats import own_arrays
from corral.policy.spec import PolicySpec

STATISTICS = ("observation.", "return.", f"{VARIATION}.")
"""The starts of the names of the normalisers' arrays in a learner's state."""
REWARD_SCALE = "setting.reward_scale"
GAMMA = "setting.gamma"


def policy_state(state: Arrays) -> Arrays:
    """Of a learner's state, what makes its policies, for every group of a game: all that `Trained` takes."""
    wanted = ("parameters", REWARD_SCALE, *STATISTICS)
    return {
        name: array for name, array in state.items() if re.sub(r"^group\d+\.", "", name).startswith(wanted)
    }


@dataclass(frozen=True)
class Trained:
    """One agent's spec and arrays, as a population of one: every array has a leading axis of length 1."""

    spec: PolicySpec
    weights: Weights
    state: Arrays
    """Of the learner's state, the `parameters` of all networks, the normalisers, what scaled the rewards, and gamma."""

    @classmethod
    def of_member(
        cls, spec: PolicySpec, weights: Weights, state: Arrays, member: int, agent: str | None = None
    ) -> Self:
        """Copy one member out of a population. In a game, `agent` says which of its policies."""
        group = spec.group_of(agent)
        spec, weights, state = spec.groups[group], own_arrays(weights, group), own_arrays(state, group)
        weights = {name: array[[member]] for name, array in weights.items() if name != "random"}
        kept = policy_state(state) | ({GAMMA: state[GAMMA]} if GAMMA in state else {})
        state = {name: array[[member]] for name, array in kept.items()}
        weights, state = without_idle_normaliser(weights, state)
        return cls(spec, holding_constants(weights, state, spec), state)

    @property
    def parameters(self) -> np.ndarray:
        return self.state["parameters"][0]

    @property
    def reward_scale(self) -> float:
        """What rewards were multiplied by before the critics learned from them."""
        running = reward_scale(self.state).item() if "return.count" in self.state else 1.0
        # Another algorithm than SAC may have a setting of that name, but then its `value` answers for it.
        is_scaled = REWARD_SCALE in self.state and self.spec.critics_read_action
        return running * (self.state[REWARD_SCALE].item() if is_scaled else 1.0)

    def require_size(self, built: int) -> None:
        if built != len(self.parameters):
            raise ConfigError(
                f"These are not the networks that were trained: they have {built:,} parameters, and the weights "
                f"{len(self.parameters):,}. Use your code as it was in training."
            )
