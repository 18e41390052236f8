"""Takes one env through its phases in a worker: `python -m corral.doctor.exercise SETTINGS RESULT_FILE`.

This is a command of its own, so that a trial's variables arrive exactly as a pasted fix would bring them.
"""

import dataclasses
import json
import sys
import warnings
from pathlib import Path
from typing import Any

from corral.config.simulators import SimulatorConfig
from corral.errors import ConfigError, CorralWarning, PlacementError, SimulatorError
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

_ENTRY = "corral.host.trial:Trial"


def exercise(config: SimulatorConfig, render: bool) -> dict[str, Any]:
    """The fields of an `Outcome`."""
    passed = ["import", "construction"]
    seen: dict[str, Any] = {"black": False}
    try:
        with _open(config, render) as pool:
            renders = render or pool.description["render_mode"] == "rgb_array"
            for phase in ("reset", "step", "render")[: 2 + renders]:
                found = pool.require({0: Request(f"try_{phase}")})[0] or {}
                seen.update({key: value for key, value in found.items() if value})
                passed.append(phase)
    except WorkerFailed as failure:
        return _failed(failure.incident, phase, passed)
    except SimulatorError as error:
        at = error.incident.phase
        return _failed(error.incident, at, ["import"] if at == "construction" else [])
    except PlacementError as error:
        return {"failure": str(error), "phase": "placement"}
    except ConfigError as error:
        refusal = error.__context__
        at = refusal.incident.phase if isinstance(refusal, WorkerFailed) else "start"
        return {"failure": str(error), "phase": at, "mistake": True}
    return {"passed": passed, **seen}


def _open(config: SimulatorConfig, render: bool) -> Pool:
    if render and "render_mode" not in config.env_kwargs:
        asking = dataclasses.replace(config, env_kwargs={**config.env_kwargs, "render_mode": "rgb_array"})
        try:
            return Pool(_ENTRY, asking, [config.env])
        except ConfigError as error:
            if "render_mode" not in str(error):  # Else the factory chooses the mode itself.
                raise
    return Pool(_ENTRY, config, [config.env])


def _failed(incident: Incident, phase: str, passed: list[str]) -> dict[str, Any]:
    output = f"{incident.output.strip()}\n{incident.stack.strip()}".strip()
    return {"failure": incident.summary, "phase": phase, "passed": passed, "output": output}


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    wants_frames = settings.pop("render")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CorralWarning)
        result = exercise(SimulatorConfig(**settings), wants_frames)
    Path(sys.argv[2]).write_text(json.dumps({**result, "warnings": [str(one.message) for one in caught]}))
