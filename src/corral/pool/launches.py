"""Decides how many workers there are, and the surroundings that each starts in."""

import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from corral.config.simulators import SimulatorConfig, Source
from corral.devices import headless
from corral.devices.families import Needs, needs_of
from corral.devices.inventory import APIS
from corral.devices.manifests import spare_files
from corral.devices.plan import Placement, plan
from corral.devices.probes import Prober
from corral.devices.variables import GRAPHICS_VARIABLES, MASK, Variables, applied, has_display
from corral.errors import ConfigError, PlacementError
from corral.host import own_modules
from corral.host.simulators import split_name
from corral.pool.process import Launch
from corral.pool.reaper import MARKER
from corral.pool.recipes import origin

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def count_workers(
    config: SimulatorConfig, sources: Sequence[Source], batched: bool, available: Callable[[], int]
) -> int:
    """How many workers to start. By default `available()`, which counts GPUs if batched, and else cores."""
    if re.search(r"(^|:)Habitat|\bhabitat\.", origin(sources[0])) and not batched:
        if len(sources) > (config.workers or (1 if config.backend == "inline" else len(sources))):
            raise ConfigError("Habitat runs one env per process. Leave workers out, and use backend=process.")
        return len(sources)
    return min(config.workers or (1 if config.backend == "inline" else available() or 1), len(sources))


def split_rows(envs: int, workers: int) -> list[slice]:
    """Each worker's envs: consecutive, and as even as can be."""
    edges = [-(-envs * index // workers) for index in range(workers + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def make_log_folder(folder: Path) -> Path:
    try:
        folder = folder.absolute()  # Not resolved: a run's folder is a link that follows a move.
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot keep the workers' logs in {folder}: {error}. Name a folder that you can write to."
        ) from None
    return folder


def plan_launches(
    config: SimulatorConfig, names: str, rows: list[slice], log_folder: Path | None
) -> list[Launch]:
    """Each worker's variables, folder and log. `names` is the env's `origin`."""
    # The other libraries' variables outrank OpenMP's, so they must repeat a value that the user gave it.
    threads = dict.fromkeys(_THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS", "1"))
    # JAX would take most of a GPU's memory as soon as an env's module makes an array.
    inherited = {**threads, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    folder = Path.cwd()
    if config.python and os.sep in config.python:
        # As if that Python's environment were activated: Isaac Gym runs ninja at its import.
        programs = (folder / config.python).parent
        inherited["PATH"] = os.pathsep.join([str(programs), *filter(None, [inherited.get("PATH")])])
    placements = _place(config, names, len(rows), inherited)
    launches = []
    for index, (own, placement) in enumerate(zip(rows, placements, strict=True)):
        variables = applied(inherited, placement.variables)
        shown = {
            name: variables[name]
            for name in (MASK, *GRAPHICS_VARIABLES, *placement.variables)
            if name in variables
        }
        undecided = not config.gpus and _needs_renderer(config, variables)
        launch = Launch(
            index=index,
            first_env=own.start,
            config=config,
            variables=variables,
            placement={"python": config.python or sys.executable, **shown},
            recipe_placement={
                "arguments": placement.arguments,
                "on_import": placement.on_import,
                "choose_renderer": headless.command(config.python) if undecided else None,
            },
            search_path=_search_path(config, names, folder),
            folder=folder,
            warnings=placement.warnings,
            log_file=log_folder and log_folder / f"worker-{index}.log",
        )
        launches.append(launch)
    return launches


def _place(config: SimulatorConfig, names: str, workers: int, variables: Variables) -> list[Placement]:
    """Nothing is probed unless GPUs are requested, or the simulator is known to need graphics."""
    needs = needs_of(names, config.env_kwargs)
    if config.gpus:
        if config.backend == "inline":
            raise PlacementError(
                "backend=inline runs in this process, whose GPU cannot be changed any more. Leave gpus out, "
                "and use the exports that `corral doctor --gpus N` prints."
            )
        inventory = Prober(config.python, variables).inventory([*APIS, "osmesa"])
        return plan(inventory, config.gpus, workers, needs, variables)
    if needs.renders and needs.family in ("mujoco", "dm_control") and _needs_renderer(config, variables):
        return [headless.choose(config.python, variables)] * workers
    if config.backend != "inline" and (apis := _apis_with_mounted_driver(needs, variables)):
        return [Placement(variables=Prober(config.python, variables).inventory(apis).repair)] * workers
    return [Placement()] * workers


def _apis_with_mounted_driver(needs: Needs, variables: Variables) -> list[str]:
    """The graphics APIs that the simulator will use, and whose driver is mounted where no loader searches."""
    used = set(needs.apis if needs.renders else ())
    if variables.get("MUJOCO_GL", "").lower() == "egl":
        used.add("egl")
    return [api for api in sorted(used) if spare_files(api)]


def _needs_renderer(config: SimulatorConfig, variables: Variables) -> bool:
    is_headless = sys.platform == "linux" and not has_display(variables)
    return is_headless and config.backend != "inline" and not variables.get("MUJOCO_GL")


def own_search_path(folder: Path) -> list[str]:
    """For a worker in this Python: this process's, and then the current folder for the modules that the user names."""
    return [str(folder / entry) for entry in dict.fromkeys([*sys.path, own_modules.marker(folder)])]


def _search_path(config: SimulatorConfig, names: str, folder: Path) -> list[str]:
    """Another Python must not see this one's packages. It gets the current folder and the script's."""
    # A program that asks for a simulator by an id may run in a checkout of it. A command's folder may be anyone's.
    is_open = _needs_its_own_package(names) and own_modules.search_path() == sys.path
    if not config.python:
        return [*own_search_path(folder), *([str(folder)] if is_open else [])]
    script = getattr(sys.modules["__main__"], "__file__", None)
    is_script = script and not getattr(sys.modules["__main__"], "__spec__", None)
    current = str(folder) if is_open else own_modules.marker(folder)
    return [current, *([str(Path(str(script)).resolve().parent)] if is_script else [])]


def _needs_its_own_package(name: str) -> bool:
    """Whether it is an id such as `isaacgym/Ant`, which Gymnasium alone cannot build."""
    return split_name(name)[1] not in (None, "vector") or name.startswith("Habitat")


def refuse_endless_starts() -> None:
    """Refuse to start workers while a worker is importing a module, since each of them would do the same."""
    frames = (frame for frame, _ in traceback.walk_stack(None)) if MARKER in os.environ else ()
    for frame in frames:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__") and module != "__main__":
            raise ConfigError(
                f"Importing {module} starts Corral's workers, which import it in turn. "
                'Put that code under `if __name__ == "__main__":`.'
            )
