"""A member's settings through all its ancestors, as a config file that trains one agent."""

from pathlib import Path

from corral import storage
from corral.config.files import to_toml
from corral.config.population import PopulationConfig
from corral.config.trust import is_granted, refuse
from corral.errors import ConfigError, warn
from corral.learning.clock import TimeSpent, last_step
from corral.runs import edits
from corral.runs.folder import TEACHER, RunFolder
from corral.runs.snapshots import Snapshot
from corral.runs.stored_settings import as_written


def export_schedule(folder: RunFolder, snapshot: Snapshot, member: int, file: Path, trust: bool) -> int:
    """Write a member's schedule as a config file. Returns how many entries the schedule has."""
    if not is_granted(trust):  # `corral train --config` takes the file for the user's own.
        refuse(folder.path, folder.unsigned_settings(dict.fromkeys(("workspace", "backend"))))
    edits.require_trainable(folder.edits())
    config = folder.written_config()
    written = as_written(config)
    lineages = snapshot.details.get("lineages")
    was_steered = lineages and len(lineages[member]) > 1 and not config.schedule
    settings = {name: value for name, value in written.items() if name not in folder.unsaved()}
    if config.schedule and lineages and len(lineages[member]) > 1:
        raise ConfigError(
            f"{folder.path} had a schedule and was also steered, which no one schedule can repeat."
        )
    if not (config.search or was_steered):
        raise ConfigError(f"{folder.path} was trained without pbt or search, so its config.toml says it all.")
    if file.name == "config.toml" and file.with_name("run.json").exists():
        raise ConfigError(f"{file} belongs to a run, and is never overwritten. Choose another file.")
    lineage = snapshot.details["lineages"][member]
    of_population = PopulationConfig.fields_by_key().keys() - {"rank_by", "rank_order"}
    left_out = of_population | {"workers", "threads", "backend", "gpu_share", "share_replay"}
    settings = {name: value for name, value in settings.items() if name not in left_out}
    steps = config.step_limit
    # The entries hold from steps on, which another run would reach at other times.
    if settings.pop("minutes", None):
        share = TimeSpent.stored_in(snapshot.details).share_of(config.minutes)
        steps = last_step(snapshot.step, share, steps)
    # A member that shared replay learned from all members' envs, so one alone needs them all.
    sharers = config.members_per_replay
    settings["steps"] = steps * sharers
    if config.share_replay:
        settings["num_envs"] = config.envs_per_replay
    if config.teacher:  # The teacher's own run may have moved, or trained on.
        settings["teacher"] = str(folder.path / TEACHER)
    if config.member_env_kwargs:
        settings["env_kwargs"] = {**settings["env_kwargs"], **config.member_env_kwargs[member]}
    first = lineage[0]["settings"]
    section = settings[config.section]
    section.update({name: value for name, value in first.items() if name in section})
    varied = [
        name for name in first if name not in section or len({one["settings"][name] for one in lineage}) > 1
    ]
    # A copy from a group that was further on within the same round supersedes what that group did meanwhile.
    schedule: list[dict] = []
    for one in lineage:
        step = one["step"] * sharers
        schedule = [entry for entry in schedule if entry["step"] < step]
        schedule.append({"step": step, **{name: one["settings"][name] for name in varied}})
    storage.write_atomically(file, to_toml({**settings, "schedule": schedule}))
    if unsaved := " and ".join(folder.unsaved()):
        warn(
            f"The run's {unsaved} came from Python code, which {file} cannot name. Add that before you train."
        )
    if any(not call["is_shaping"] for call in snapshot.details.get("calls", ())):
        warn(
            f"{file} holds only settings. The run also called its envs, which takes the same loop or callbacks."
        )
    return len(schedule)
