"""Decides how many workers there are, and the surroundings that each starts in."""

import itertools
import os
import sys
from pathlib import Path

from corral.config.simulators import SimulatorConfig
from corral.devices.machine import usable_cores
from corral.pool.process import Launch

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_PLACEMENT_VARIABLES = ("CUDA_VISIBLE_DEVICES", "MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID", "DISPLAY")


def split_rows(config: SimulatorConfig, envs: int) -> list[slice]:
    """Each worker's envs: consecutive, and as even as can be."""
    workers = min(config.workers or (1 if config.backend == "inline" else usable_cores()), envs)
    edges = [-(-envs * index // workers) for index in range(workers + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def plan_launches(config: SimulatorConfig, rows: list[slice], log_folder: Path | None) -> list[Launch]:
    # The other libraries' variables outrank OpenMP's, so they must repeat a value that the user gave it.
    threads = dict.fromkeys(_THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS", "1"))
    variables = {**threads, **os.environ}
    placement = {name: variables[name] for name in _PLACEMENT_VARIABLES if name in variables}
    folder = Path.cwd()
    return [
        Launch(
            index=index,
            first_env=own.start,
            config=config,
            variables=variables,
            placement={"python": config.python or sys.executable, **placement},
            search_path=_search_path(config, folder),
            folder=folder,
            log_file=log_folder and log_folder / f"worker-{index}.log",
        )
        for index, own in enumerate(rows)
    ]


def _search_path(config: SimulatorConfig, folder: Path) -> list[str]:
    """Another Python must not see this one's packages. It gets the current folder and the script's."""
    if not config.python:
        return [str(folder / entry) for entry in dict.fromkeys([*sys.path, ""])]
    script = getattr(sys.modules["__main__"], "__file__", None)
    is_script = script and not getattr(sys.modules["__main__"], "__spec__", None)
    return [str(folder), *([str(Path(str(script)).resolve().parent)] if is_script else [])]
