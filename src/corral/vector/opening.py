"""The arguments that both `make_vec` functions, `share` and `Sampler` take."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import MAX_ENVS, SimulatorConfig, Source
from corral.errors import ConfigError
from corral.pool.hosts import HOST
from corral.pool.incident import Incident
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident


def as_list(value: Any) -> list[Any] | None:
    """The items of any sequence, array or iterator. None for text and for a single value."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim else None
    is_many = isinstance(value, Sequence | Iterator) and not isinstance(value, str | bytes)
    return list(value) if is_many else None


def log_folder(log_dir: str | Path | None) -> Path | None:
    return None if log_dir is None else Path(checked("log_dir", log_dir, values.path)).absolute()


def open_pool(
    env: Source | Sequence[Source],
    num_envs: int | None,
    log_dir: str | Path | None,
    settings: dict[str, Any],
    on_incident: IncidentHandler = warn_of_incident,
) -> Pool:
    listed = as_list(env)
    if listed == []:
        raise ConfigError("The list of envs is empty. Give at least one.")
    implied = 1 if listed is None else len(listed)
    count = checked("num_envs", implied if num_envs is None else num_envs, values.whole(1, MAX_ENVS))
    if listed is not None and len(listed) != count:
        raise ConfigError(f"num_envs is {count}, but {len(listed)} factories were given. Leave num_envs out.")
    given = {key: value for key, value in settings.items() if value is not None}
    configs = [SimulatorConfig.from_mapping({**given, "env": source}) for source in listed or [env]]
    sources = [config.first_env for config in configs] * (1 if listed else count)
    folder = log_folder(log_dir)

    def keep(incident: Incident, replacing: bool) -> None:
        if folder:
            incident.save_in(folder / "incidents")
        on_incident(incident, replacing)

    own_size = num_envs is None and count == 1
    return Pool(HOST, configs[0], sources, folder, keep, own_size=own_size, keeps_error_types=True)
