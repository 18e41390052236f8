"""Plans a run as training would, and trains nothing."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from corral.algorithms.config import Config
from corral.host.simulators import says_batched
from corral.planning.explain import assumptions, settings_with_causes
from corral.planning.plan import Plan
from corral.pool.supervisor import Pool, warn_of_incident
from corral.runs import provenance
from corral.runs.commands import Command
from corral.runs.folder import RunFolder
from corral.runs.starting import holds_run, require_usable
from corral.terminal import printable
from corral.training import repeating, steering
from corral.training.building import Origin, open_source, planned_learner
from corral.training.fine_tuning import starting_agent
from corral.training.progress import counted
from corral.training.starting import require_config
from corral.training.teachers import named_teacher
from corral.training.trackers.sending import require_clients


@dataclasses.dataclass(frozen=True, repr=False)
class DryRun:
    """Printed, it shows every setting with its cause."""

    plan: Plan
    assumed: Mapping[str, str]
    """What the run would take for granted about its env."""

    @property
    def config(self) -> Config:
        """With every default decided."""
        return self.plan.config

    def __repr__(self) -> str:
        members, site = counted(self.config.population, "member"), self.plan.site
        lines = [
            f"{f'{key} = {value}':<48} ({cause})" for key, value, cause in settings_with_causes(self.plan)
        ]
        lines.append(
            f"It would train {members} with the {site.engine} engine on {site.device}. This was a dry run."
        )
        lines += [f"  {topic}: {sentence}" for topic, sentence in self.assumed.items()]
        return printable("\n".join(lines))


def dry_run(config: Config, *, trust: bool = False) -> DryRun:
    """Build one env, and decide every setting as `train` would. Nothing is trained or written."""
    require_config(config, "dry_run")
    earlier = _run_in_out(config)
    config, agent = starting_agent(config, trust)
    config, teacher = named_teacher(config, trust)
    require_clients(config.log_to)
    for source in config.callbacks:
        steering.find_callback(source)
    origin = Origin(agent=agent, teacher=teacher)
    with _open_pool(config, origin) as pool:
        plan, learner = planned_learner(config, origin, pool, env_bytes=0)
        assumed = assumptions(plan, learner.policy, len(pool.rows))
        if earlier:
            repeating.require_same_env(earlier, provenance.changes_in(earlier, pool.description))
            outcome = (
                "which training would go on with" if earlier.finished_at is None else "and it is finished"
            )
            assumed["out"] = f"{earlier.path} holds this run, {outcome}"
        return DryRun(plan, assumed)


def _run_in_out(config: Config) -> RunFolder | None:
    """Refuses an `out` that training would refuse."""
    if not config.out:
        return None
    require_usable(Path(config.out))
    folder = RunFolder(Path(config.out))
    if not holds_run(folder.path):
        return None
    repeating.require_same_run(folder, Command.of(config))
    return folder


def _open_pool(config: Config, origin: Origin) -> Pool:
    """With one worker, which builds one env. But where a batched simulator learns depends on all its workers."""
    if not says_batched(config.first_env):
        pool = open_source(config.with_values({"workers": 1}), origin, None, warn_of_incident).pool
        if not (pool.task.batch and (config.workers not in (None, 1) or config.gpus)):
            return pool
        pool.close()
    return open_source(config, origin, None, warn_of_incident).pool
