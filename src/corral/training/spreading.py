"""`spread`: one population across a Ray cluster, from Python."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from corral.algorithms.config import Config
from corral.config import values
from corral.config.env_kwargs import left_out
from corral.config.settings import checked
from corral.errors import ConfigError
from corral.pbt import spread as spreading
from corral.reporting.reports import report
from corral.runs.folder import RunFolder
from corral.runs.stored_settings import as_written
from corral.training.repeating import as_logged
from corral.training.run import Run
from corral.training.starting import require_config


def spread(
    config: Config,
    groups: int | None = None,
    *,
    on_progress: Callable[[str, str], None] | None = None,
    trust: bool = False,
) -> Path:
    """Train one population with PBT, in `groups` across a Ray cluster. Returns its folder, which has a report.

    The same call again goes on with it. `on_progress` gets each group's name and its latest line of output.
    """
    require_config(config, "spread")
    groups = None if groups is None else checked("groups", groups, values.whole(1, 4096))
    written = as_written(config)
    nameless = [key for key, value in written.items() if value is None]
    nameless += [key for key in ("init", "teacher") if not isinstance(getattr(config, key), str | None)]
    nameless += [f"env_kwargs[{key!r}]" for key in left_out(written["env_kwargs"])]
    if nameless:
        raise ConfigError(
            f"Each group is a command on another node, which cannot be given this {nameless[0]}. Put such code in a "
            "module, and name a policy by its run's folder."
        )
    settings = {key: written.get(key, value) for key, value in config.chosen().items() if value is not None}
    own = config.algorithm.chosen()
    settings[config.section] = {name: one for name, one in written[config.section].items() if name in own}
    folder = spreading.run(spreading.plan(settings, groups), {}, on_progress or (lambda *_: None), trust)
    report(folder)
    return folder


def resume_spread(folder: Path, changes: Mapping[str, Any], trust: bool) -> Run:
    """Take a spread population to its end. The result is that of the group with the best member."""
    folder = spreading.run(folder, changes, lambda *_: None, trust)
    report(folder)
    best = RunFolder.open(folder)
    return as_logged(best, best.finished_at or 0)
