"""The arguments that both `make_vec` functions, `share` and `Sampler` take."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import MAX_ENVS, SimulatorConfig, Source
from corral.errors import ConfigError
from corral.pool.hosts import HOST
from corral.pool.incident import Incident
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident


def as_list(value: Any) -> list[Any] | None:
    """The items of any sequence, array or iterator. None for text and for a single value."""
    if isinstance(value, Iterator) or (values.is_sequence(value) and not callable(value)):
        return list(values.native(value))
    return None


def simulator_config(env: Source | Sequence[Source], settings: dict[str, Any]) -> SimulatorConfig:
    listed = as_list(env)
    return SimulatorConfig.from_mapping({**settings, "env": env if listed is None else listed})


def log_folder(log_dir: str | Path | None) -> Path | None:
    return None if log_dir is None else Path(checked("log_dir", log_dir, values.path)).absolute()


def open_pool(
    env: Source | Sequence[Source],
    num_envs: int | None,
    log_dir: str | Path | None,
    settings: dict[str, Any],
    on_incident: IncidentHandler = warn_of_incident,
) -> Pool:
    """A pool of hosts for the user's arguments. A setting that is None keeps its default."""
    given = {key: value for key, value in settings.items() if value is not None}
    config = simulator_config(env, given)
    listed = config.listed_envs
    count = checked("num_envs", (listed or 1) if num_envs is None else num_envs, values.whole(1, MAX_ENVS))
    if listed and listed != count:
        raise ConfigError(f"num_envs is {count}, but {listed} factories were given. Leave num_envs out.")
    folder = log_folder(log_dir)

    def keep(incident: Incident, replacing: bool) -> None:
        if folder:
            incident.save_in(folder / "incidents")
        on_incident(incident, replacing)

    own_size = num_envs is None and count == 1
    return Pool(
        HOST, config, config.env_sources(count), folder, keep, own_size=own_size, keeps_error_types=True
    )
