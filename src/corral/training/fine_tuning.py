"""`init`: starts every member of a new run from one trained agent."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from corral import storage
from corral.algorithms.config import Config
from corral.config.networks import ENCODERS
from corral.errors import ConfigError, SnapshotError, warn
from corral.learning.feature_scales import as_chosen
from corral.learning.learner import Learner
from corral.policy.architecture import Architecture
from corral.policy.normaliser import IS_SCALED
from corral.policy.parameters import Parts, Shapes
from corral.policy.spec import OWN_CODE, PolicySpec
from corral.policy.trained import REWARD_SCALE, STATISTICS, Trained
from corral.runs.folder import RunFolder
from corral.runs.trust import require_for_policy


def starting_agent(config: Config, trust: bool) -> tuple[Config, Trained | None]:
    """The agent that `init` names, and the config with that choice spelt out."""
    if config.init is None:
        return config, None
    if not isinstance(config.init, str):
        return config, config.init.as_policy().trained
    named = Path(config.init)
    if named.parent.name == "snapshots" and storage.is_file(named / "snapshot.json"):
        config = config.with_values(
            {"init": named.parent.parent, "init_snapshot": config.init_snapshot or named.name}
        )
    try:
        run = RunFolder.open(config.init)
        saved = run.snapshots.open(config.init_snapshot)
        code = {role: getattr(config, role) for role in ("encoder", "actor", "critic", "algo")}
        require_for_policy(run, saved, trust, **code)
        member = run.chosen_member(saved, config.init_member)
    except (ConfigError, SnapshotError) as error:
        text = re.sub(
            r"(?<= )snapshot=", "init_snapshot=", str(error).replace("--snapshot ", "--init-snapshot ")
        )
        raise type(error)(f"Cannot start from init. {text}") from None
    if saved.policy.other_groups:
        names = ", ".join(group.group for group in saved.policy.groups)
        raise ConfigError(
            f"init holds a policy for each of {names}, and a run starts from one. Choose it in Python, with "
            f"init=corral.load(folder, agent={saved.policy.group!r}), or leave init out."
        )
    agent = Trained.of_member(saved.policy, saved.groups["weights"], saved.groups["learner"], member)
    return dataclasses.replace(config, init=str(storage.real_path(run.path)), init_member=member), agent


def take_over(learner: Learner, agent: Trained) -> None:
    """Give every member the agent's networks and normalisers."""
    new = learner.policy
    # This run's code stands in for the agent's, which may have no import name, or one that is not to be trusted.
    old = agent.spec.with_code(**{role: getattr(new, role) for role in OWN_CODE})
    old_parts = _parts_of(old)
    agent.require_size(old_parts.size)
    _require_same_kind(old, new)
    old.require_constants(new.constants)
    _require_same_layers(old_parts, learner.architecture)
    _require_same_meaning(old, new)
    _require_same_normalisation(agent, learner)

    parameters = learner.state["parameters"].copy()
    old_columns = {name: columns for name, _, columns in old_parts.tensors()}
    for name, _, columns in learner.parts.tensors():
        if name in old_columns:
            parameters[:, columns] = agent.parameters[old_columns[name]]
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
    learner.start_from({"parameters": parameters, **statistics})
    _warn_of_another_reward_scale(agent, learner)


def _parts_of(spec: PolicySpec) -> Parts:
    if not spec.layers:
        return Architecture(spec).parts
    return Parts({part: {name: tuple(shape) for name, shape in layers} for part, layers in spec.layers})


def _scales_rewards(learner: Learner) -> bool:
    algorithm = learner.config.algorithm
    return getattr(algorithm, "normalise_rewards", False) or getattr(algorithm, "scales_rewards", False)


def _warn_of_another_reward_scale(agent: Trained, learner: Learner) -> None:
    normalised = "return.count" in agent.state
    normalises = "return.count" in learner.state and _scales_rewards(learner)
    has_same_factor = np.allclose(learner.state.get(REWARD_SCALE, 1.0), agent.state.get(REWARD_SCALE, 1.0))
    if normalised != normalises or not has_same_factor:
        warn(
            "init learned from rewards on another scale, so its critic's values are wrong until it has learned "
            "again. To keep them, give this run the same normalise_rewards, reward_scale or huber_delta."
        )


def _require_same_kind(old: PolicySpec, new: PolicySpec) -> None:
    if (old.declares_networks, old.critics_read_action) != (new.declares_networks, new.critics_read_action):
        raise ConfigError(
            "init was trained by another kind of algorithm, whose networks mean other things. Use the same algo, "
            "or clone the agent into an untrained policy's module and pass that."
        )
    if old.encoder != new.encoder and old.encoder in ENCODERS and new.encoder in ENCODERS:
        raise ConfigError(
            f"init was trained with the encoder {old.encoder}, and this run has {new.encoder}. "
            f"If the env is the same, set encoder to {old.encoder}."
        )


def _require_same_layers(old_parts: Parts, architecture: Architecture) -> None:
    """Subclasses of one built-in algorithm may each have networks of their own. An older policy has no counters."""
    old, new = old_parts.all_shapes(), architecture.parts.all_shapes()
    unshared = old_parts.sizes.keys() ^ architecture.parts.sizes.keys()
    for name in old | new:
        is_own = architecture.spec.declares_networks and name.partition(".")[0] in unshared
        is_new_counter = name in architecture.counters and name not in old
        if old.get(name) != new.get(name) and not (is_own or is_new_counter):
            raise ConfigError(
                f"init does not fit this run: the layer {name} is {_shown(old, name)} there, and {_shown(new, name)} "
                "here. Use the same sizes of observations and actions, and the same networks."
            )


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
        message = f"The weights in init read {', '.join(old_names)}, and now get {', '.join(new_names)}, in that order."
        warn(message)
    if before["actions"] != now["actions"]:
        message = "The action bounds are not those of init, so its actions are stretched onto the new ones."
        warn(message)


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
