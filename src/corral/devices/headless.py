"""Finds an OpenGL renderer for a machine with no display.

A worker runs this as a command when it is about to need OpenGL, so a run that never draws probes nothing.
"""

import json
import os
import sys
from pathlib import Path

from corral.devices import plan
from corral.devices.probes import Prober
from corral.devices.variables import Variables


def choose(python: str | None, variables: Variables) -> plan.Placement:
    prober = Prober(python, variables)
    placement = plan.headless(prober.inventory(["egl"]), variables)
    # OSMesa is the last resort and slow to load, so it is probed only when EGL gave nothing.
    return placement if placement.on_import else plan.headless(prober.inventory(["egl", "osmesa"]), variables)


def command(python: str | None) -> list[str]:
    """Prints the choice for the caller's variables. The caller may be a Python that cannot import Corral."""
    source = "import sys; sys.path.append(sys.argv[1]); from corral.devices.headless import main; main()"
    return [sys.executable, "-P", "-c", source, str(Path(__file__).parents[2]), python or sys.executable]


def main() -> None:
    placement = choose(sys.argv[2], dict(os.environ))
    print(json.dumps({"variables": placement.variables, "on_import": placement.on_import}))
