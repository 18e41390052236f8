"""The part of a placement that has to wait until the worker shows which simulator it uses.

MuJoCo 4, dm_control and robosuite read one variable in different numberings, and a factory does not say which
of them it will import. So the worker watches its imports, and edits its variables just before each one.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any

_OPENGL_USERS = ("mujoco", "dm_control", "robosuite", "pyrender")


class _ImportWatcher:
    """A finder that finds nothing. It only notices which modules are looked for."""

    def __init__(self, placement: dict[str, Any]) -> None:
        self._on_import = dict(placement["on_import"])
        self._choose_renderer = placement["choose_renderer"]
        self._expected = dict(os.environ)

    def find_spec(self, name: str, *_: Any) -> None:
        if name in _OPENGL_USERS and self._choose_renderer:
            command, self._choose_renderer = self._choose_renderer, None
            choice = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            self._on_import.update(choice["on_import"])
            self._apply(choice["variables"])
        self._apply(self._on_import.get(name, {}))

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
