"""Spreads a population over a Ray cluster, as groups of decentralised PBT that are restarted when lost."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from corral import storage
from corral.algorithms.config import Config
from corral.config import credentials, keyring, trust
from corral.config.files import from_toml, overlay, read_settings, to_toml
from corral.config.literals import to_literal
from corral.config.run import LENGTHS
from corral.errors import ConfigError, CorralError, PlacementError, warn
from corral.host.simulators import says_batched
from corral.interrupts import Interrupts, Stop
from corral.pbt.groups import Group, Rights
from corral.pbt.search import round_steps
from corral.pbt.workspace import group_name
from corral.pool.cluster import connection, modules, scaling
from corral.pool.cluster.silence import Silences
from corral.pool.launches import split_rows
from corral.runs import commands, provenance
from corral.runs.commands import Command
from corral.runs.folder import SPREAD_RECORD, RunFolder, group_names
from corral.runs.migrations import migrated
from corral.runs.starting import holds_run, taken_folder
from corral.runs.stored_settings import CODE, as_literals, parsed
from corral.runs.trust import strangers_links, unsigned_for_resuming

_POLL_S = 0.5
_PATIENCE_S = 60.0
_GIVEN_AT_START = {"workspace": "workspace"}


def plan(settings: Mapping[str, Any], groups: int | None) -> Path:
    """Make the folder, with a config file for each group. The default is a group per GPU, or else per node.

    A folder that the same command made is left as it is.
    """
    whole = _as_config(settings)
    refused = {
        "It has a workspace of its own: leave workspace out.": settings.get("workspace"),
        "It restarts groups from their snapshots: leave snapshot_mode out.": whole.snapshot_mode == "none",
        "Its groups meet through PBT: leave pbt on.": not whole.pbt,
        "Each group has its workers on its own node: leave backend out.": whole.backend == "ray",
        "Ray gives each group one GPU: set gpus to all, and device to cuda.": (
            whole.gpus not in ((), ("all",)) or whole.device.startswith("cuda:")
        ),
    }
    if reasons := [reason for reason, applies in refused.items() if applies]:
        raise ConfigError(f"These settings do not suit spread. {reasons[0]}")
    least_population = max((groups or 0) * _least_members(whole), 2)
    if whole.population < least_population:
        raise ConfigError(
            f"population is {whole.population}, and counts the members of all groups together. "
            f"Set it to at least {least_population}."
        )
    command = Command.of(whole)
    command = Command({**command.settings, **({"groups": str(groups)} if groups else {})}, command.code)
    with taken_folder(whole) as folder:
        if holds_run(folder.path):
            _require_same(folder.path, whole, command)
        else:
            texts = _group_files(settings, whole, groups)
            command.write(folder.path)
            _write_groups(folder.path, texts)
    return folder.path


def _least_members(config: Config) -> int:
    """Of a group. Replay is shared only within one."""
    return 2 if config.share_replay else 1


def _require_same(folder: Path, whole: Config, command: Command) -> None:
    if not group_names(folder):
        raise ConfigError(
            f"{folder} holds a run of corral train, and is never overwritten. Choose another out."
        )
    in_use = _as_config(read_settings(folder / f"{group_names(folder)[0]}.toml"))
    lengths = {key: text for key, text in commands.as_text(in_use).items() if key in LENGTHS}
    commands.require_same(folder, command, lengths, resumable=LENGTHS)
    # These are the files that the groups would be sent.
    here = {
        ".".join(Path(name).with_suffix("").parts).removesuffix(".__init__"): provenance.of_file(
            Path(root, name)
        )
        for root, name in modules.gather([*whole.env_sources(whole.listed_envs or 1), *whole.wrappers]).files
        if name.endswith(".py")
    }
    changes = [
        line
        for group in RunFolder.open_all(folder)
        for line in provenance.changes_in(group, {"provenance": here})
    ]
    if changes:
        raise commands.other_command(folder, [*dict.fromkeys(changes)])


def _group_files(settings: Mapping[str, Any], whole: Config, groups: int | None) -> dict[str, bytes]:
    _scale_from_zero(whole, groups or 1)
    nodes = max(len(connection.nodes()), 1)
    gpus = connection.total("GPU")
    if gpus and not _uses_gpus(whole):
        warn("The groups leave the cluster's GPUs free. To give each one, set gpus to all or device to cuda.")
    places = gpus if gpus and _uses_gpus(whole) else nodes
    groups = groups or min(places, whole.population // _least_members(whole))
    cores = {}
    if groups > nodes and not says_batched(whole.first_env):  # Groups then share a node's cores.
        cores = dict.fromkeys(("workers", "threads"), max(connection.total("CPU") // groups, 1))
    texts = {}
    for seed, members in enumerate(split_rows(whole.population, groups), whole.seed):
        own: dict[str, Any] = {
            "population": members.stop - members.start,
            "seed": seed,
            "pbt": True,
            "pbt_episodes": whole.pbt_episodes,
        }
        if rounds := round_steps(whole):
            own["pbt_steps"] = rounds
        listed = {
            name: one[members] for name, one in whole.algorithm.tunables().items() if isinstance(one, tuple)
        }
        own[whole.section] = listed
        if whole.member_env_kwargs:
            own["env_kwargs"] = whole.env_kwargs
            own["member_env_kwargs"] = as_literals(whole.member_env_kwargs[members])
        if whole.eval_env_kwargs:
            own["eval_env_kwargs"] = to_literal(whole.eval_env_kwargs)
        texts[group_name(seed)] = to_toml(overlay(overlay(cores, settings), own))
    return texts


def run(
    folder: Path,
    changes: Mapping[str, Any],
    on_progress: Callable[[str, str], None],
    is_trusted: bool,
) -> Path:
    """Take every group to its end, from wherever it stands. Returns where the folder is by then.

    `on_progress` gets each group's name and latest line.
    """
    if others := sorted(changes.keys() - {*LENGTHS}):
        raise ConfigError(
            f"A spread population can change only steps and minutes when it is resumed, not {others[0]}."
        )
    names = group_names(folder)
    record = storage.read_record(folder / SPREAD_RECORD)
    settings = {name: migrated(read_settings(folder / f"{name}.toml"), record["format"]) for name in names}
    is_trusted = trust.is_granted(is_trusted)
    if not is_trusted:
        trust.refuse(folder, _unsigned(folder, record, settings.values()))
    population = RunFolder(folder)
    with population.locked():
        before = _as_config(settings[names[0]])
        config = dataclasses.replace(before, **changes)
        had_steps = before.steps or not before.minutes
        if had_steps and config.step_limit < before.step_limit:
            raise ConfigError(
                f"steps is {config.steps:,}, but the population has {before.step_limit:,}. Give more."
            )
        if config.minutes and before.minutes and config.minutes < before.minutes:
            raise ConfigError(
                f"minutes is {config.minutes:g}, but the population has {before.minutes:g}. Give more."
            )
        # A group that has not started reads only its file.
        if changes or is_trusted or record["format"] < storage.FORMAT:
            _write_groups(folder, {name: to_toml(overlay(settings[name], changes)) for name in names})
        ends = [_finished_at(RunFolder(folder / name), config) for name in names]
        if all(ends):
            commands.warn_of_finished(folder, min(ends))
            return population.path
        secrets = credentials.placeholders_in(
            [(folder / f"{name}.toml").read_text("utf-8") for name in names]
        )
        _supervise(population, config, on_progress, Rights(keyring.lend(secrets), is_trusted))
    return population.path


def _finished_at(group: RunFolder, config: Config) -> int:
    """The step at which a group reached the end that `config` gives it, or else 0."""
    if not (step := group.finished_at):
        return 0
    trained = group.trained_config()
    return step if (trained.step_limit, trained.minutes) == (config.step_limit, config.minutes) else 0


def _write_groups(folder: Path, texts: Mapping[str, bytes]) -> None:
    for name, text in texts.items():
        storage.write_atomically(folder / f"{name}.toml", text)
    risks = _risks(from_toml(text.decode(), folder) for text in texts.values())
    record = {"groups": list(texts), "signatures": trust.signatures_of([trust.FOLDER, *risks])}
    storage.write_record(folder / SPREAD_RECORD, record)


def _risks(groups: Iterable[Mapping[str, Any]]) -> list[trust.Risk]:
    configs = [parsed(_as_group(settings), ()) for settings in groups]
    return [risk for config in configs for risk in trust.risks_in(vars(config), _GIVEN_AT_START)]


def _unsigned(
    folder: Path, record: Mapping[str, Any], groups: Iterable[Mapping[str, Any]]
) -> list[trust.Risk]:
    risks = [*trust.unsigned(_risks(groups), record), *strangers_links(folder, record)]
    for name in group_names(folder):
        run = RunFolder(folder / name)
        if run.snapshots.listed():
            risks += unsigned_for_resuming(run, run.snapshots.newest_readable(), _GIVEN_AT_START)
    return risks


def _scale_from_zero(config: Config, groups: int) -> None:
    """If the cluster is empty, ask for a CPU for each worker, and for a GPU for each group that needs one."""
    needs_gpu = bool(config.gpus) or config.device.startswith("cuda")
    first_worker = scaling.one_cpu(gpu_share=1 if needs_gpu else 0)
    other_workers = [scaling.one_cpu()] * ((config.workers or 1) - 1)
    scaling.scale_from_zero([first_worker] * groups + other_workers * groups, config.start_timeout_s)


def _supervise(
    folder: RunFolder, config: Config, on_progress: Callable[[str, str], None], rights: Rights
) -> None:
    names = group_names(folder.path)
    _scale_from_zero(config, len(names))
    ray = connection.connect()
    gpus = connection.total("GPU") if _uses_gpus(config) else 0
    if config.gpus and not gpus:
        raise PlacementError(
            "gpus is set, but the Ray cluster has no GPU. Add a node with one, or leave gpus out."
        )
    code = [*(getattr(config, key) for key in CODE), *config.callbacks, *config.wrappers]
    shipped = ray.put(modules.gather([*config.env_sources(config.listed_envs or 1), *code]))
    share = connection.even_share(len(names)) if gpus else 0
    silences = Silences()
    groups = [
        Group(folder, index, name, config, share, shipped, rights, silences)
        for index, name in enumerate(names)
    ]
    try:
        with Interrupts() as interrupts:
            last_running = time.monotonic()
            while active := [group for group in groups if group.status is None]:
                for group in active:
                    group.tend()
                    on_progress(group.name, group.news)
                if any(group.is_running for group in active):
                    last_running = time.monotonic()
                elif time.monotonic() > last_running + config.start_timeout_s:
                    raise PlacementError(
                        f"No group has run for {config.start_timeout_s:g} s, and {active[0].name} is "
                        f"{active[0].news}. See `ray status` for nodes and free GPUs."
                    )
                with interrupts.interruptible():
                    time.sleep(_POLL_S)
    except Stop as reason:
        saving = [group.actor.interrupt.remote(_PATIENCE_S) for group in groups if group.is_running]
        ray.wait(saving, num_returns=len(saving), timeout=_PATIENCE_S)
        reason.add_note(f"To go on: {commands.resuming_line(folder.path)}")
        raise
    finally:
        for group in groups:
            group.dismiss()
    for group in groups:
        if group.status:
            raise CorralError(f"{group.name} failed. The end of {group.log}:\n{group.last_words(20)}")


def _uses_gpus(config: Config) -> bool:
    """Whether each group should get a GPU, going by the settings alone.

    Whether other envs show images is known only once they are built.
    """
    if config.gpus or config.record.learns_in_workers:
        return bool(config.gpus)
    learns_in_torch = config.engine == "torch" or config.needs_torch or config.is_atari
    return config.device != "cpu" and (learns_in_torch or says_batched(config.first_env))


def _as_config(settings: Mapping[str, Any]) -> Config:
    return Config.from_mapping(_as_group(settings))


def _as_group(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as those of a group, with a stand-in for the workspace.

    The workspace is named only when a group starts, so that the folder can be moved.
    """
    return {"pbt": True, **settings, **_GIVEN_AT_START}
