"""Isaac Lab. The application must run before any task is imported, and a process gets one simulation."""

from __future__ import annotations

import inspect
import signal
from typing import Any

from .. import build
from . import groups, vector

_LAUNCHER_KEYS = ("device", "enable_cameras", "experience", "headless", "kit_args", "multi_gpu")
_applications: list[Any] = []


def make(order: vector.Order) -> Any:
    if _applications:
        raise build.Refusal("Isaac Lab runs one simulation per process. Use backend=process.")
    settings = {"headless": True, "device": "cuda:0", **order.planned, **order.kwargs}
    render_mode = settings.pop("render_mode", None)
    launch = {key: settings.pop(key) for key in _LAUNCHER_KEYS if key in settings}
    launch.setdefault("enable_cameras", render_mode == "rgb_array")
    # Older launchers catch these and exit quietly, which would hide the cause of a crash.
    fatal = {number: signal.getsignal(number) for number in (signal.SIGSEGV, signal.SIGABRT)}
    _applications.append(build.import_module("isaaclab.app").AppLauncher(dict(launch)).app)
    for number, handler in fatal.items():
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler or signal.SIG_DFL)
    gymnasium = order.require("gymnasium", "isaaclab_tasks")
    build.require_known(order.task, list(gymnasium.registry), "Isaac Lab")
    config = order.require("isaaclab_tasks.utils").parse_env_cfg(order.task, device=launch["device"])
    if hasattr(config, "compute_final_obs"):
        config.compute_final_obs = True
    groups.configure(config, order, settings, lambda: config.sim.dt)
    return gymnasium.make(order.task, cfg=config, render_mode=render_mode)


class Adapter(groups.Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.autoreset = vector.SAME_STEP
        # Only manager-based envs can reset some rows, and that adds a frame to every row's history.
        histories = getattr(self.find("observation_manager", None), "_group_obs_term_history_buffer", {})
        takes_rows = "env_ids" in inspect.signature(env.unwrapped.reset).parameters
        self.partial_reset = takes_rows and not any(histories.values())
