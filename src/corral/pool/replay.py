"""Plays an incident's episode again, alone, to see whether the failure comes back."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corral.config import credentials
from corral.config.env_kwargs import left_out
from corral.config.simulators import SimulatorConfig
from corral.config.trust import is_granted, refuse
from corral.data import games, steps
from corral.errors import ConfigError, SimulatorError
from corral.pool import episodes
from corral.pool.hosts import HOST, Hosts
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool


def replay(incident: Incident | str | Path, *, trust: bool = False, **settings: Any) -> Incident | None:
    """Play the episode of a recorded crash again. Returns the new incident, or None if the env did not fail.

    `settings` override the recorded ones, such as `env`. With `backend="inline"`, the env's error is raised here.
    """
    failure = play_again(*prepared(incident, settings, trust))
    if failure and failure.__cause__ and settings.get("backend") == "inline":
        raise failure.__cause__
    return failure.incident if failure else None


def prepared(
    incident: Incident | str | Path, settings: Mapping[str, Any], is_trusted: bool
) -> tuple[Incident, dict[str, Any]]:
    """The incident, if it is trusted, and the changes to its settings."""
    loaded = incident if isinstance(incident, Incident) else Incident.load(incident)
    recorded, given = loaded.recipe.get("env_kwargs", {}), settings.get("env_kwargs")
    # Given arguments supply what is missing. Where nothing is, they take the place of all that was recorded.
    if given is not None and not (left_out(recorded) or credentials.placeholders_in(recorded)):
        recorded = {}
        loaded = dataclasses.replace(loaded, recipe={**loaded.recipe, "env_kwargs": recorded})
    if not is_granted(is_trusted):
        refuse("The incident" if isinstance(incident, Incident) else incident, loaded.unsigned(settings))
    return loaded, {**settings, "env_kwargs": {**recorded, **(given or {})}}


def play_again(incident: Incident, changes: Mapping[str, Any]) -> SimulatorError | None:
    """The failure, if there is one. `changes` override the recorded settings."""
    settings = {**incident.recipe, **changes, "max_restarts": 0}
    for key in [key for key, value in settings.items() if value is None]:
        flag = key.replace("_", "-")
        raise ConfigError(
            f"The incident's {key} came from Python and could not be written down. "
            f"Give --{flag}, or {key}=... in Python."
        )
    if incident.episode is None and incident.phase not in ("import", "construction", "close"):
        raise ConfigError(
            "This incident has no episode to play. Either the simulator is batched, or no env was running, or the "
            "episode was too long to record, or it began with neither a seed nor Gymnasium's np_random."
        )
    config = SimulatorConfig.from_mapping(settings)
    learning = {"games": (incident.episode or {}).get("games", games.USUAL_SEATING)}
    try:
        with Pool(
            HOST,
            config,
            [config.env],
            on_incident=lambda *_: None,
            first_index=incident.env or 0,
            learning=learning,
        ) as pool:
            if incident.episode:
                hosts = Hosts(pool, False, _info_format(incident))
                _play(hosts, incident.episode)
                if incident.phase == "call":  # Which call is not recorded, but rendering is what crashes.
                    hosts.call("call", "render", {0: ((), {})})
    except SimulatorError as failure:
        return failure if failure.incident else None
    return next((SimulatorError(str(again), again) for again in pool.incidents), None)


def _info_format(incident: Incident) -> str:
    """One episode is no flood, so where values that are not finite were the failure, the first one is."""
    if not (incident.episode and incident.episode["finite"]):
        return "dicts"
    return "strict" if "is not finite" in incident.summary else "training"


def _play(hosts: Hosts, record: Mapping[str, Any]) -> None:
    episode = episodes.from_record(record)
    hosts.reset(
        np.ones(1, bool), [{key: episode[key] for key in ("seed", "generator", "options") if key in episode}]
    )
    for leaves in zip(*episode["actions"], strict=True):
        hosts.arrays["command"][:] = steps.STEP
        for position, action in enumerate(leaves):
            hosts.arrays[f"action.{position}"][0] = action
        hosts.step()
        if hosts.arrays["terminated"][0] or hosts.arrays["truncated"][0]:
            break
