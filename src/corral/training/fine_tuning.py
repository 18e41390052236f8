"""`init`: starts every member of a new run from one trained agent."""

import dataclasses

import numpy as np

from corral.algorithms.config import Config
from corral.config.networks import ENCODERS
from corral.config.run import USUAL_STEPS
from corral.data.shared import Arrays
from corral.errors import ConfigError, warn
from corral.learning.feature_scales import as_chosen
from corral.learning.learner import Learner
from corral.policy.architecture import Architecture
from corral.policy.held_inputs import holding_constants
from corral.policy.normaliser import IS_SCALED, observation_weights
from corral.policy.parameters import Parts, Shapes
from corral.policy.spec import OWN_CODE, PolicySpec
from corral.policy.trained import REWARD_SCALE, STATISTICS, Trained
from corral.training.stored_agents import stored_agent

_FEWEST_OBSERVATIONS = 1e6
"""A student's normaliser counts as at least so many, and as the new run's steps, so that it moves slowly."""


def starting_agent(config: Config, trust: bool) -> tuple[Config, Trained | None]:
    """The agent that `init` names, and the config with that choice spelt out."""
    if config.init is None:
        return config, None
    if not isinstance(config.init, str):
        return config, config.init.as_policy().trained
    code = {role: getattr(config, role) for role in ("encoder", "actor", "critic", "algo")}
    agent, folder, snapshot, member = stored_agent(
        "init", config.init, trust, config.init_snapshot, config.init_member, code
    )
    return dataclasses.replace(config, init=folder, init_snapshot=snapshot, init_member=member), agent


def take_over(learner: Learner, agent: Trained) -> None:
    """Give every member the agent's networks and normalisers."""
    new = learner.policy
    # This run's code stands in for the agent's, which may have no import name, or one that is not to be trusted.
    old = agent.spec.with_code(**{role: getattr(new, role) for role in OWN_CODE})
    old_parts = _parts_of(old)
    agent.require_size(old_parts.size)
    _require_same_kind(old, new)
    old.require_constants(new.constants)
    tensors = {name: agent.parameters[columns].reshape(shape) for name, shape, columns in old_parts.tensors()}
    unshared = old_parts.sizes.keys() ^ learner.parts.sizes.keys()
    if old.is_student:
        tensors = learner.from_student(old, tensors)
        if not _fits_critic(tensors, learner):  # It has a warm-up in which to learn.
            tensors = {name: one for name, one in tensors.items() if not name.startswith("critic.")}
            unshared.add("critic")
    shapes = {name: one.shape for name, one in tensors.items()}
    _require_same_layers(shapes, unshared, learner.architecture, _other_networks(old, new))
    _require_same_meaning(old, new)
    _require_same_normalisation(agent, learner)
    if old.is_student:
        tensors |= _without_constant_inputs(tensors, agent, learner.architecture)

    parameters = learner.state["parameters"].copy()
    for name, _, columns in learner.parts.tensors():
        if name in tensors:
            parameters[:, columns] = tensors[name].ravel()
    if not np.isfinite(parameters).all():
        raise ConfigError("The weights in init hold a NaN or an infinity.")
    statistics = {
        name: array
        for name, array in agent.state.items()
        if name.startswith(STATISTICS) and name in learner.state
    }
    if IS_SCALED in learner.state and IS_SCALED not in statistics and "observation.mean" in statistics:
        statistics = as_chosen(statistics, new, learner.features)
    if not _scales_rewards(learner):
        statistics = {name: array for name, array in statistics.items() if not name.startswith("return.")}
    if old.is_student and "observation.count" in statistics:
        fewest = max(_FEWEST_OBSERVATIONS, learner.config.steps or USUAL_STEPS)
        statistics["observation.count"] = np.maximum(statistics["observation.count"], fewest)
    learner.start_from({"parameters": parameters, **statistics})
    if not getattr(learner.config.algorithm, "critic_warm_up_steps", 0):
        _warn_of_another_reward_scale(agent, learner)


def _without_constant_inputs(tensors: Arrays, student: Trained, architecture: Architecture) -> Arrays:
    """The first layers, changed so that they themselves ignore the features that never varied for the student.

    Their weights for those are still random, and would swing its actions as soon as one varies in the new run.
    """
    spec, state, trunk = student.spec, student.state, architecture.trunk
    normaliser = observation_weights(state, spec, architecture.features)
    reading = holding_constants(normaliser, state, spec, for_critic=True)
    if not reading:
        return {}
    remembered, encoded = (trunk.memory_outputs, trunk.encoder_width) if trunk else (0, 0)
    features = slice(remembered + encoded, remembered + encoded + architecture.features.size)
    is_constant, held = inputs = np.zeros((2, architecture.critic_inputs), np.float32)
    is_constant[features], held[features] = reading["scale"] == 0, reading.get("held", 0)
    layers = {"trunk.memory.on_inputs": inputs[:, remembered : architecture.actor_inputs]}
    if spec.actor is None:
        layers["actor.0"] = inputs[:, : architecture.actor_inputs]
    if spec.critic is None:
        layers["critic.0"] = architecture.for_critic(inputs)
    changed = {}
    for layer, (is_constant, held) in layers.items():
        if (weight := tensors.get(f"{layer}.weight")) is not None:
            changed[f"{layer}.weight"] = np.where(is_constant[:, None], 0, weight)
            changed[f"{layer}.bias"] = tensors[f"{layer}.bias"] + held @ weight
    return changed


def _fits_critic(tensors: Arrays, learner: Learner) -> bool:
    shapes = {name: one.shape for name, one in tensors.items() if name.startswith("critic.")}
    return shapes == {f"critic.{name}": shape for name, shape in learner.parts.shapes["critic"].items()}


def _parts_of(spec: PolicySpec) -> Parts:
    if not spec.layers:
        return Architecture(spec).parts
    return Parts({part: {name: tuple(shape) for name, shape in layers} for part, layers in spec.layers})


def _scales_rewards(learner: Learner) -> bool:
    algorithm = learner.config.algorithm
    return getattr(algorithm, "normalise_rewards", False) or getattr(algorithm, "scales_rewards", False)


def _warn_of_another_reward_scale(agent: Trained, learner: Learner) -> None:
    normalises = "return.count" in learner.state and _scales_rewards(learner)
    # With nothing counted, the agent has either not scaled its rewards or not learned yet.
    normalised = "return.count" in agent.state and bool(agent.state["return.count"].any() or normalises)
    has_same_factor = np.allclose(learner.state.get(REWARD_SCALE, 1.0), agent.state.get(REWARD_SCALE, 1.0))
    if normalised != normalises or not has_same_factor:
        warn(
            "init learned from rewards on another scale, so its critic's values are wrong until it has learned "
            "again. To keep them, give this run the same normalise_rewards, reward_scale or huber_delta."
        )


def _require_same_kind(old: PolicySpec, new: PolicySpec) -> None:
    has_other_critics = old.critics_read_action != new.critics_read_action and not old.is_student
    if old.declares_networks != new.declares_networks or has_other_critics:
        raise ConfigError(
            "init was trained by another kind of algorithm, whose networks mean other things. Use the same algo, "
            "or clone the agent into an untrained policy's module and pass that."
        )
    if old.encoder != new.encoder and old.encoder in ENCODERS and new.encoder in ENCODERS:
        raise ConfigError(
            f"init was trained with the encoder {old.encoder}, and this run has {new.encoder}. "
            f"If the env is the same, set encoder to {old.encoder}."
        )


def _require_same_layers(
    old: Shapes, unshared: set[str], architecture: Architecture, other_networks: str
) -> None:
    """Subclasses of one built-in algorithm may each have networks of their own. An older policy has no counters."""
    new = architecture.parts.all_shapes()
    for name in old | new:
        is_own = architecture.spec.declares_networks and name.partition(".")[0] in unshared
        is_new_counter = name in architecture.counters and name not in old
        if old.get(name) != new.get(name) and not (is_own or is_new_counter):
            raise ConfigError(
                f"init does not fit this run: the layer {name} is {_shown(old, name)} there, and {_shown(new, name)} "
                f"here. Use the same sizes of observations and actions, preset and networks{other_networks}."
            )


def _other_networks(old: PolicySpec, new: PolicySpec) -> str:
    """The old values of the settings in which the networks differ, to end a sentence with."""
    names = ["hidden", "critic_hidden", "channels", "kernel_sizes", "memory"]
    names += ["memory_size", "memory_layers"] * (old.memory != "none")
    before, now = (
        {name: ",".join(map(str, np.ravel(getattr(spec, name)))) for name in names} for spec in (old, new)
    )
    differences = [f"{name}={value}" for name, value in before.items() if value and value != now[name]]
    return f": init has {', '.join(differences)}" if differences else ""


def _shown(shapes: Shapes, name: str) -> str:
    return f"of shape {shapes[name]}" if name in shapes else "missing"


def _require_same_meaning(old: PolicySpec, new: PolicySpec) -> None:
    # A subclass of a built-in algorithm gives the same distribution in another form.
    for name in ("activation", "normalises_layers") if new.declares_networks else ("distribution",):
        if getattr(old, name) != getattr(new, name):
            raise ConfigError(
                f"init does not fit this run: its {name} is {getattr(old, name)}, "
                f"and this run's is {getattr(new, name)}."
            )
    before, now = old.meaning(), new.meaning()
    if any(before[key] != now[key] for key in ("readings", "averaged")):
        raise ConfigError(
            "init does not fit this run: it reads the observation in another way. Give this run the same read_as."
        )
    if before["strides"] != now["strides"]:
        raise ConfigError("init does not fit this run: its CNN has other strides. Give this run the same.")
    old_names, new_names = ([reading.name for reading in spec.readings] for spec in (old, new))
    if moved := [
        name for name in old_names if name in new_names and new_names.index(name) != old_names.index(name)
    ]:
        raise ConfigError(
            f"init does not fit this run: it reads {', '.join(old_names)}, in that order, and this env has {moved[0]} "
            "in another place. Give the env's Dict space the same order."
        )
    if old_names != new_names:
        warn(
            f"The weights in init read {', '.join(old_names)}, and now get {', '.join(new_names)}, in that order."
        )
    if before["actions"] != now["actions"] and old.critics_read_action == new.critics_read_action:
        warn("The action bounds are not those of init, so its actions are stretched onto the new ones.")


def _require_same_normalisation(agent: Trained, learner: Learner) -> None:
    """A run that chooses which features to normalise takes over the agent's choice, whatever that is."""
    if IS_SCALED in learner.state:
        return
    setting = f"{learner.config.algorithm.prefix}normalise_observations"
    if IS_SCALED in agent.state and (agent.state[IS_SCALED] != learner.features.continuous).any():
        raise ConfigError(
            f"init was trained on partly normalised observations. Leave {setting} out, or where a preset or "
            "hindsight turns it on, start from an agent that was trained with it on."
        )
    normalised = "observation.mean" in agent.state
    if normalised != ("observation.mean" in learner.state):
        raise ConfigError(
            f"init was trained on {'normalised' if normalised else 'raw'} observations. "
            f"Turn {setting} {'on' if normalised else 'off'}."
        )
