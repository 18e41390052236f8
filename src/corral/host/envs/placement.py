"""The part of a placement that has to wait until the worker shows which simulator it uses.

MuJoCo 4, dm_control and robosuite read one variable in different numberings, and a factory does not say which
of them it will import, or whether it will render. So the worker watches its imports, and edits its variables
just before the one that reads them.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OPEN_AT_IMPORT = ("dm_control._render", "robosuite", "pyrender")
_DECIDING_VARIABLES = ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY")


class _ImportWatcher:
    """A finder that notices which modules are looked for."""

    def __init__(self, placement: dict[str, Any]) -> None:
        self._on_import = dict(placement["on_import"])
        self._command = placement["choose_renderer"]
        self._expected = dict(os.environ)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        # MuJoCo settles on its window backend at import, where most envs never draw. With no display that
        # backend can only fail, so one that postpones the choice takes its place.
        if name == "mujoco.glfw" and self._undecided():
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name in _OPEN_AT_IMPORT and self._undecided():
            self._choose_renderer()
        self._apply(self._on_import.get(name, {}))
        return None

    def create_module(self, _: ModuleSpec) -> None:
        """The default module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["GLContext"] = self._mujoco_context

    def _mujoco_context(self, width: int, height: int) -> Any:
        self._choose_renderer()
        backend = os.environ.get("MUJOCO_GL")
        if backend not in ("egl", "osmesa"):
            raise RuntimeError(
                "There is no display, and neither EGL nor OSMesa can render. "
                "Install libegl1 and libegl-mesa0, or libosmesa6."
            )
        return importlib.import_module(f"mujoco.{backend}").GLContext(width, height)

    def _undecided(self) -> bool:
        return bool(self._command) and not any(map(os.environ.get, _DECIDING_VARIABLES))

    def _choose_renderer(self) -> None:
        if self._command and not os.environ.get("MUJOCO_GL"):
            command, self._command = self._command, None
            choice = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            self._on_import.update(choice["on_import"])
            self._apply(choice["variables"])

    def _apply(self, changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            if os.environ.get(name) == self._expected.get(name):  # Else the user's code has set it since.
                for variables in (os.environ, self._expected):
                    variables.pop(name, None)
                    variables.update({} if value is None else {name: value})


def follow(placement: dict[str, Any]) -> None:
    """Start watching imports, if the placement needs that and nobody is watching yet."""
    watching = any(isinstance(finder, _ImportWatcher) for finder in sys.meta_path)
    if (placement["on_import"] or placement["choose_renderer"]) and not watching:
        sys.meta_path.insert(0, _ImportWatcher(placement))
