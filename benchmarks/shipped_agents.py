"""The part of shipped_tasks.py that plans a run from each agent configuration of Isaac Lab and Isaac Gym.

It then changes one key at a time. A key is taken or listed if that changes the translation, and a setting of the
translation if the plan has it, or its summary lists it.
"""

import dataclasses
import functools
import importlib.util
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import corral
from corral.data.spaces import describe
from corral.host.simulators import isaac_lab, task_defaults
from corral.host.simulators.task_defaults import hydra_files
from corral.planning.explain import changed_defaults
from corral.planning.plan import Given, Plan, plan
from corral.planning.site import Machine
from corral.pool.task import Task

ISAAC_LAB_ROWS = 32_768
"""Enough for every task's minibatch. A task's own count is in its env's configuration, which may need Isaac Sim."""
NOT_LEARNING = re.compile(
    r"(^|\.)(seed|device|device_name|multi_gpu|num_actors|env_name|env_config\..*|player\..*|check_for_nan"
    r"|max_(iterations|epochs|frames)|score_to_win|save_.*|load_.*|resume|logger|store_code_state|.*_project|.*summaries.*"
    r"|force_interval_writer|print_stats|use_diagnostics|torch_compile_mode|.*experiment_name|run_name)$"
    r"|^config\.name$"
)
CONDITIONAL = re.compile(
    r"(desired_kl|kl_threshold|seq_len|seq_length|scale_value|separate|noise_std_type|mirror_loss_coeff)$"
)
"""Keys that have an effect only if another key says so."""


class Agent(NamedTuple):
    name: str
    config: Any
    translate: Callable[[Any], dict[str, Any]]
    rows: int


def isaac_lab_agents() -> Iterator[Agent]:
    """Of Isaac Lab 3, whose configurations load without Isaac Sim."""
    import gymnasium
    from isaaclab_tasks.utils import load_cfg_from_registry, resolve_presets

    for task, spec in gymnasium.registry.items():
        if "env_cfg_entry_point" not in spec.kwargs:
            continue
        entries = [entry for entry in spec.kwargs if entry.startswith(("rsl_rl", "rl_games"))]
        for entry in entries:
            agent = resolve_presets(load_cfg_from_registry(task, entry))
            if entry.startswith("rl_games"):
                translate = functools.partial(task_defaults.of_rl_games, task_rows=ISAAC_LAB_ROWS)
                yield Agent(f"{task} {entry}", agent["params"], translate, ISAAC_LAB_ROWS)
            else:
                translate = functools.partial(task_defaults.of_rsl_rl, precision="tf32")
                yield Agent(f"{task} {entry}", agent, translate, ISAAC_LAB_ROWS)
        if not entries:
            yield Agent(
                task, {}, lambda _, own=spec.kwargs: isaac_lab.other_defaults(own, None), ISAAC_LAB_ROWS
            )


def isaac_gym_agents() -> Iterator[Agent]:
    folder = Path(importlib.util.find_spec("isaacgymenvs").origin).with_name("cfg")
    tasks = [file.stem for file in (folder / "task").glob("*.yaml")]
    for file in sorted((folder / "train").glob("*.yaml")):
        task = max((one for one in tasks if file.stem.startswith(one)), key=len)
        parameters, rows = hydra_files.read(folder, task, file.stem)
        yield Agent(file.stem, parameters, functools.partial(task_defaults.of_rl_games, task_rows=rows), rows)


FAMILIES = {"isaaclab": isaac_lab_agents, "isaacgym": isaac_gym_agents}


def planned(defaults: dict[str, Any], rows: int) -> Plan:
    """For a simulator on a GPU whose observation has the groups that the configuration names."""
    groups = {*defaults.get("actor_groups", ["policy"]), *defaults.get("critic_groups", [])}
    observation = dict.fromkeys(groups, spaces.Box(-np.inf, np.inf, (8,)))
    if "encoder" in defaults:
        observation[defaults["actor_groups"][-1]] = spaces.Box(0, 255, (100, 100, 3), np.uint8)
    if "mirrors" in defaults:  # Only a running simulator can turn the task's function into tables.
        defaults = {**defaults, "mirrors": []}
    description = {
        "observation_space": describe(spaces.Dict(observation)),
        "action_space": describe(spaces.Box(-np.inf, np.inf, (8,))),
        **{"batched": True, "rows": rows, "autoreset": "SameStep", "device": "cuda:0", "time_limit": 1000},
        **{"has_ages": True, "differs_by_position": True, "provenance": {}, "task_defaults": defaults},
    }
    machine = Machine(
        rows=[slice(0, rows)],
        cores=1,
        has_core=True,
        may_have_gpu=True,
        preferred_device=lambda _: "cuda:0",
        can_send=lambda _: True,
    )
    return plan(Given(corral.Config(env="Unbuilt-v0", num_envs=rows)), Task.of(description), machine)


def variations(config: Any) -> Iterator[tuple[str, Any]]:
    """Each key that is set, and the configuration with another value for it."""
    table = vars(config) if dataclasses.is_dataclass(config) else config
    for name, value in table.items():
        if isinstance(value, dict) or dataclasses.is_dataclass(value):
            yield from ((f"{name}.{key}", {**table, name: inner}) for key, inner in variations(value))
        elif isinstance(value, bool):
            yield name, {**table, name: not value}
        elif isinstance(value, int | float):
            yield name, {**table, name: type(value)(value / 4) or 1 + 2 * value}
        elif isinstance(value, list | tuple):
            yield name, {**table, name: value[1:] or [1, 2]}
        elif value is not None and type(value) is not type(dataclasses.MISSING):
            yield name, {**table, name: "?"}


def listed_in(summary: str) -> str:
    listed = re.search("Corral has no (.*), which the task asks for", summary)
    return listed[1] if listed else "nothing"


def check(agent: Agent) -> tuple[str, list[str]]:
    """What the run would say, and the keys that are neither taken nor listed."""
    defaults = agent.translate(agent.config)
    try:
        decided = planned(defaults, agent.rows)
    except corral.ConfigError as refusal:
        return f"refused. {refusal}", [] if "lacking_algorithm" in defaults else ["all"]
    listed = listed_in(changed_defaults(decided))
    idle = [key for key, varied in variations(agent.config) if agent.translate(varied) == defaults]
    lost = [key for key in idle if not (NOT_LEARNING.search(key) or CONDITIONAL.search(key))]
    lost += [key for key in defaults.get("not_taken", ()) if f"{key}=" not in listed]
    own = decided.task.batch.defaults
    for name in [*own.settings, *(f"ppo.{name}" for name in own.sections.get("ppo", ()))]:
        key = own.sources.get(name, name.removeprefix("ppo."))
        if "task's own" not in decided.cause_of(name) and f"{key}=" not in listed:
            lost.append(key)
    return f"Not taken: {listed}", lost


def check_family(family: str, only: str) -> list[str]:
    """Returns the configurations that failed."""
    failed = []
    for agent in FAMILIES[family]():
        if only in agent.name:
            said, lost = check(agent)
            print(f"{agent.name}: {f'FAILED to take or list {lost}. ' if lost else ''}{said}", flush=True)
            failed += [agent.name] * bool(lost)
    return failed
