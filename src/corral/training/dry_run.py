"""Plans a run as training would, and trains nothing."""

from pathlib import Path

from corral.algorithms.config import Config
from corral.host.simulators import says_batched
from corral.planning.explain import assumptions
from corral.planning.plan import Plan
from corral.pool.supervisor import Pool, warn_of_incident
from corral.runs.starting import require_free
from corral.training import steering
from corral.training.building import Origin, open_source, planned_learner
from corral.training.fine_tuning import starting_agent
from corral.training.teachers import named_teacher
from corral.training.trackers.sending import require_clients


def dry_run(config: Config, trust: bool) -> tuple[Plan, dict[str, str]]:
    """The plan, and what the run would take for granted about its env. Nothing is written."""
    config, agent = starting_agent(config, trust)
    config, teacher = named_teacher(config, trust)
    if config.out:
        require_free(Path(config.out))
    require_clients(config.log_to)
    for source in config.callbacks:
        steering.find_callback(source)
    origin = Origin(agent=agent, teacher=teacher)
    with _open_pool(config, origin) as pool:
        plan, learner = planned_learner(config, origin, pool, env_bytes=0)
        return plan, assumptions(plan, learner.policy, len(pool.rows))


def _open_pool(config: Config, origin: Origin) -> Pool:
    """With one worker, which builds one env. But where a batched simulator learns depends on all its workers."""
    if not says_batched(config.first_env):
        pool = open_source(config.with_values({"workers": 1}), origin, None, warn_of_incident).pool
        if not (pool.task.batch and (config.workers not in (None, 1) or config.gpus)):
            return pool
        pool.close()
    return open_source(config, origin, None, warn_of_incident).pool
