"""Isaac Lab 2 and 3. A process gets one simulation.

Version 2 must start Isaac Sim before any task is imported. Version 3 reads the task's configuration first, and
starts only the runtime that its physics and its renderer need.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import inspect
import re
import signal
from typing import Any, Container, Iterator

from ..batched import vector
from ..envs import build
from . import env_settings, groups, task_defaults

_LAUNCHER_KEYS = ("device", "enable_cameras", "experience", "headless", "kit_args", "multi_gpu")
_PRESET_KEYS = ("physics", "renderer", "presets")
_ENTRY = "_cfg_entry_point"
_RSL_RL, _RL_GAMES = f"rsl_rl{_ENTRY}", f"rl_games{_ENTRY}"
_FINALS = "compute_final_obs"
_TAKEN_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGINT, signal.SIGTERM)
_SIGACTION_BYTES = 256
"""More than the C library's `struct sigaction` has on Linux and macOS."""

_NO_FINALS = (
    "This task stacks or filters its observations, and Isaac Lab would add a frame for every env whenever it "
    "computes a final observation. So compute_final_obs is off."
)
_DOUBLED_FRAMES = (
    "This task stacks or filters its observations, and compute_final_obs is on. Whenever any env ends, Isaac Lab "
    "adds a frame twice for all the others. Set compute_final_obs to false in env_kwargs."
)
_NO_AGENT = (
    "The task's {entry} cannot be loaded, so its training settings and observation groups are not taken from "
    "there. Install what it needs. {error}"
)

_runtimes: list[Any] = []
"""What was started. It is kept until the process ends, because closing Isaac Sim ends the process."""


def make(request: vector.BuildRequest) -> Any:
    if _runtimes:
        raise build.Refusal("Isaac Lab runs one simulation per process. Use backend=process.")
    settings = {"headless": True, "device": "cuda:0", **request.planned, **request.kwargs}
    render_mode = settings.pop("render_mode", None)
    launch = {key: settings.pop(key) for key in _LAUNCHER_KEYS if key in settings}
    launch.setdefault("enable_cameras", render_mode == "rgb_array")
    presets = [_preset(key, settings.pop(key)) for key in _PRESET_KEYS if key in settings]

    app = build.import_module("isaaclab.app")
    is_version_2 = not hasattr(app, "launch_simulation")
    if is_version_2:
        _start_version_2(app, launch, presets)
    gymnasium = request.require("gymnasium", "isaaclab_tasks")
    build.require_known(request.task, list(gymnasium.registry), "Isaac Lab")
    tasks = build.import_module("isaaclab_tasks.utils")
    plays = groups.asks_for_play(settings)
    name = _play_task(request.task, gymnasium.registry) if plays and is_version_2 else request.task
    warnings: list[str] = []
    registered = gymnasium.spec(name).kwargs
    entry, agent = _agent_configuration(tasks, name, registered, warnings)
    if is_version_2:
        config = tasks.parse_env_cfg(name, device=launch["device"])
    else:
        config, agent = _resolve(tasks, name, entry, presets)
        config.sim.device = launch["device"]
    defaults = (
        _agent_defaults(entry, agent, config.scene.num_envs) if entry else other_defaults(registered, config)
    )
    if plays and is_version_2:
        in_training = tasks.parse_env_cfg(request.task, device=launch["device"])
        settings = env_settings.for_play(settings, in_training, config)
    elif plays:
        in_training = copy.deepcopy(config)
        config.play_mode()
        settings = env_settings.for_play(settings, in_training, config)

    chooses_finals = hasattr(config, _FINALS) and _FINALS not in settings
    if chooses_finals:
        config.compute_final_obs = True
    groups.configure(config, request, settings, lambda: config.sim.dt)
    draws_with_visualizer = render_mode == "rgb_array" and not is_version_2
    if not is_version_2:
        _start_version_3(app, config, launch, draws_with_visualizer)
    env = gymnasium.make(name, cfg=config, render_mode=render_mode)

    if chooses_finals and _keeps_frames(env.unwrapped):
        env.unwrapped.cfg.compute_final_obs = False
        warnings.append(_NO_FINALS)
    sim = env.unwrapped.sim
    if _is_a(env.unwrapped, "DirectMARLEnv"):  # One policy acts for all agents, as under rsl_rl and rl_games.
        env = build.import_module("isaaclab.envs").multi_agent_to_single_agent(env)
    if draws_with_visualizer:
        env.render = functools.partial(_frame, sim)
    env.task_defaults = defaults
    env.construction_warnings = warnings
    return env


def _preset(key: str, names: Any) -> str:
    """As Isaac Lab's command line has it."""
    return f"{key}={names if isinstance(names, str) else ','.join(map(str, names))}"


def _play_task(task: str, registry: Container[str]) -> str:
    """Version 2 registers a task's play configuration as a task of its own."""
    name = re.sub(r"(-Play)?(-v\d+)?$", r"-Play\2", task, count=1)
    if name not in registry:
        raise build.Refusal(f"env_kwargs has play, but Isaac Lab has no {name}. Leave it out.")
    return name


def _start_version_2(app: Any, launch: dict[str, Any], presets: list[str]) -> None:
    if presets:
        raise build.Refusal(f"env_kwargs has {presets[0]}, but presets need Isaac Lab 3. Leave it out.")
    with _signal_handlers_kept():
        _runtimes.append(app.AppLauncher(dict(launch)).app)


def _start_version_3(app: Any, config: Any, launch: dict[str, Any], for_video: bool) -> None:
    launch = {**launch, "device": config.sim.device}  # The launcher writes its own over the configuration's.
    try:
        _, needs_isaac_sim = app.validate_launch(config, dict(launch))
    except ValueError as error:
        raise build.Refusal(f"Isaac Lab cannot start with these env_kwargs. {error}") from None
    if for_video:
        _add_visualizer(config.sim, bool(needs_isaac_sim))
    runtime = contextlib.ExitStack()
    with _signal_handlers_kept():
        runtime.enter_context(app.launch_simulation(config, {**launch, "video": for_video}))
    _runtimes.append(runtime)


@contextlib.contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """Isaac Sim's handlers exit quietly, which would hide the cause of a crash.

    Python's `signal` cannot see faulthandler's handlers, which write the stack. So the C library puts them back.
    """
    sigaction = ctypes.CDLL(None).sigaction
    in_python = {number: signal.getsignal(number) for number in _TAKEN_SIGNALS}
    in_c = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in _TAKEN_SIGNALS}
    for number, action in in_c.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, handler in in_python.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler or signal.SIG_DFL)
            sigaction(number, in_c[number], None)


def _agent_configuration(
    tasks: Any, task: str, registered: dict[str, Any], warnings: list[str]
) -> tuple[str | None, Any]:
    """The first of the task's entries for rsl_rl and rl_games that loads, and what it holds."""
    for entry in (_RSL_RL, _RL_GAMES):
        if registered.get(entry):
            try:
                return entry, tasks.load_cfg_from_registry(task, entry)
            except ImportError as error:
                warnings.append(_NO_AGENT.format(entry=entry, error=error))
    return None, None


def _resolve(tasks: Any, task: str, entry: str | None, presets: list[str]) -> tuple[Any, Any]:
    """The configurations of the task and of its agent. A preset may change both."""
    try:
        return tasks.resolve_task_config(task, entry, overrides=presets)
    except ValueError as error:
        if not presets:
            raise
        raise build.Refusal(f"{task} does not take {' '.join(presets)}. {error}") from None


def _agent_defaults(entry: str, agent: Any, task_rows: int) -> dict[str, Any]:
    """From the configuration that is registered under this entry, for rl_games or for rsl_rl."""
    if entry.startswith("rl_games"):
        return task_defaults.of_rl_games(agent["params"], task_rows)
    return task_defaults.of_rsl_rl(agent, precision="tf32")


def other_defaults(registered: dict[str, Any], config: Any) -> dict[str, Any]:
    """For a task that ships configurations only for trainers whose files Corral does not read."""
    entries = [key for key in registered if key.endswith(_ENTRY) and registered[key]]
    others = {key: str(registered[key]) for key in entries if key not in (f"env{_ENTRY}", _RSL_RL, _RL_GAMES)}
    if f"skrl_amp{_ENTRY}" in others:
        return {"origin": "skrl", "lacking_algorithm": "AMP"}
    if f"robomimic_bc{_ENTRY}" in others and getattr(config, "rewards", True) is None:
        return {"origin": "robomimic", "lacking_algorithm": "robomimic's behaviour cloning"}
    return {"not_taken": others} if others else {}


def _add_visualizer(sim_config: Any, has_isaac_sim: bool) -> None:
    """In version 3 `render` gives nothing, and frames come from a visualizer."""
    if has_isaac_sim:
        kind = build.import_module("isaaclab_visualizers.kit").KitVisualizerCfg
    else:
        kind = build.import_module("isaaclab_visualizers.newton").NewtonGLVisualizerCfg
    own = sim_config.visualizer_cfgs or []
    own = own if isinstance(own, list) else [own]
    if not any(isinstance(one, kind) for one in own):
        sim_config.visualizer_cfgs = [*own, kind(headless=True)]


def _frame(sim: Any) -> Any:
    if not sim.is_rendering:
        sim.forward()  # Else the visualizer has the poses of an earlier step.
    drawers = (one for one in sim.visualizers if one.cfg.visualizer_type in ("kit", "newton_gl"))
    return next(drawers).render_rgb_array()


def _keeps_frames(task: Any) -> bool:
    """Whether each computation of the observations moves a frame stack or a filter on."""
    manager = getattr(task, "observation_manager", None)
    terms = [
        term.func for group in getattr(manager, "_group_obs_class_term_cfgs", {}).values() for term in group
    ]
    parts = [part for holder in (task, *terms) for part in vars(holder).values()]
    modifiers = getattr(manager, "_group_obs_class_instances", [])
    return any(map(_is_frame_stack, parts)) or any(_is_a(one, "ModifierBase") for one in modifiers)


def _is_frame_stack(part: Any) -> bool:
    if _is_a(part, "CameraFrameStack"):
        return part._buffer is not None  # A stack of one frame has none.
    return _is_a(part, "CircularBuffer")


def _is_a(value: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


def _has_history(task: Any) -> bool:
    """Whether the observation manager keeps earlier values of some term. Final observations leave those alone."""
    manager = getattr(task, "observation_manager", None)
    names = ("_group_obs_term_history_buffer", "_group_obs_term_delay_buffer")
    return any(buffers for name in names for buffers in getattr(manager, name, {}).values())


class Adapter(groups.Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        task = self.task
        keeps_frames = _keeps_frames(task)
        self.autoreset = vector.SAME_STEP
        # Only manager-based envs can reset some rows, and that adds a frame to every row's history.
        takes_rows = "env_ids" in inspect.signature(task.reset).parameters
        self.partial_reset = takes_rows and not keeps_frames and not _has_history(task)
        self.warnings.extend(self.find("construction_warnings", []))
        if keeps_frames and getattr(task.cfg, _FINALS, False):
            self.warnings.append(_DOUBLED_FRAMES)
        self.warm_up()
