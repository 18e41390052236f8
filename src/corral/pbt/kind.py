"""What the groups of a workspace must share for their scores to be comparable, and their weights to fit."""

import json
from typing import Any

from corral import storage
from corral.algorithms.config import Config
from corral.collection.env_calls import reward_weights
from corral.data import spaces
from corral.learning.learner import Learner
from corral.policy.distributions import DISTRIBUTIONS
from corral.pool.recipes import import_name
from corral.runs.snapshots import code_names


def kind_of(learner: Learner) -> dict[str, Any]:
    """What must be equal in two groups for one to copy the other's members, as a record stores it.

    An entry that a record lacks counts as None.
    """
    config, policy = learner.config, learner.policy
    assert isinstance(config, Config)
    shapes = {name: array.shape[1:] for name, array in learner.heritable_state().items()}
    outputs = DISTRIBUTIONS[policy.distribution].outputs(learner.actions)
    sizes = [learner.architecture.actor_inputs, *policy.hidden, outputs]
    code = code_names(policy)
    kind = {
        "env": import_name(config.first_env),
        "algo": import_name(config.algo) or config.record.title,
        "action_mask": policy.masked or None,
        "rank_by": config.rank_by,
        "rank_order": None if config.rank_order == "highest" else config.rank_order,
        "shaping": sorted(reward_weights(learner, 0)),
        "spaces": [str(spaces.signature(one)) for one in (policy.public_space, policy.action_space)],
        "meaning": policy.meaning(),
        "networks": [sizes, policy.activation, code["encoder"], policy.memory, shapes],
        "normalise_layers": policy.normalises_layers or None,
        "actor": code.get("actor"),
        "critic": code.get("critic"),
        "constants": {
            f"{group.group}.{name}": one for group in policy.groups for name, one in group.constants.items()
        },
    }
    return json.loads(storage.to_json(kind))
