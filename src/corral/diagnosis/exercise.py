"""Takes one env through its phases in a worker: `python -m corral.diagnosis.exercise SETTINGS_FILE RESULT_FILE`.

This is a command of its own, so that a trial's variables arrive exactly as a pasted fix would bring them.
"""

import contextlib
import dataclasses
import json
import pickle
import sys
import warnings
from pathlib import Path
from typing import Any

import psutil

from corral.config.simulators import SimulatorConfig
from corral.data import games
from corral.diagnosis.contract import Measurements, judge, judge_close
from corral.errors import ConfigError, CorralWarning, PlacementError, SimulatorError
from corral.host.envs.masking import mask_usage
from corral.pool.incident import Incident
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

_ENTRY = "corral.host.trial:Trial"
_CHILD_GRACE_S = 0.5


def exercise(config: SimulatorConfig, render: bool, action_mask: bool | None = None) -> dict[str, Any]:
    """Run the env and check its contract. Returns the fields of a `TrialOutcome`."""
    passed = ["import", "construction"]
    seen: dict[str, Any] = {"black": False}
    seating = {"games": {**games.USUAL_SEATING, "action_mask": action_mask}}
    learning = mask_usage(action_mask) | seating | {"own_policy": True}
    try:
        with _open(config, render, learning) as pool:
            renders = render or pool.description["render_mode"] == "rgb_array"
            for phase in ("reset", "step", "render")[: 2 + renders]:
                found = pool.require({0: Request(f"try_{phase}")})[0] or {}
                seen.update({key: value for key, value in found.items() if value})
                passed.append(phase)
            phase = "step"
            seen |= _check_contract(pool, seating)
    except WorkerFailed as failure:
        incident = failure.incident
        is_explained = failure.refusal or failure.refusal_if_repeated is not None
        if is_explained:  # The message has the cause and the fix, and a stack would only bury them.
            incident = dataclasses.replace(
                incident, summary=failure.refusal_if_repeated or incident.summary, stack=""
            )
        is_envs_own = is_explained or bool(failure.onset) or incident.summary.startswith("BadValue")
        return {**_failed(incident, phase, passed), "mistake": is_envs_own, "faults": seen.get("faults", [])}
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


def _check_contract(pool: Pool, seating: dict[str, Any]) -> dict[str, Any]:
    """Measure the env, build more of it beside it, and close it."""
    measured = Measurements(**pool.require({0: Request("measure")})[0])
    faults = [*judge(pool.description, measured), *_try_copies(pool.config, seating), *_try_close(pool)]
    return {"faults": faults, "steps": len(measured.rewards), "episodes": measured.episodes}


def _try_copies(config: SimulatorConfig, seating: dict[str, Any]) -> list[str]:
    """While the first env is open, build one in another process, and then a second one there."""
    where = "at once"
    advice = "If each copy needs a port, a display or a folder, give the factory a parameter named env_index."
    try:
        with Pool(
            _ENTRY, config, [config.env], on_incident=lambda *_: None, first_index=1, learning=seating
        ) as other:
            other.require({0: Request("try_reset")})
            where = "in one process"
            advice = "Set workers to the number of envs, so that each has a process of its own."
            other.require({0: Request("try_another")})
        return []
    except WorkerFailed as failure:
        cause = failure.incident.summary
    except SimulatorError as error:
        cause = error.incident.summary
    except ConfigError as error:
        cause = str(error)
    return [f"The env cannot exist twice {where}: another copy failed with {cause.rstrip('.')}. {advice}"]


def _try_close(pool: Pool) -> list[str]:
    children = psutil.Process(pool.pids[0]).children(recursive=True)
    try:
        seconds = pool.require({0: Request("try_close")})[0]
    except WorkerFailed as failure:
        return [f"close() failed: {failure.incident.summary}"]
    left_behind = []
    for child in psutil.wait_procs(children, _CHILD_GRACE_S)[1]:
        with contextlib.suppress(psutil.Error):
            is_pythons_own = "multiprocessing.resource_tracker" in " ".join(child.cmdline())
            if child.status() != psutil.STATUS_ZOMBIE and not is_pythons_own:
                left_behind.append(child.name())
    return list(judge_close(seconds, left_behind))


def _open(config: SimulatorConfig, render: bool, learning: dict[str, Any]) -> Pool:
    if render and "render_mode" not in config.env_kwargs:
        asking = dataclasses.replace(config, env_kwargs={**config.env_kwargs, "render_mode": "rgb_array"})
        try:
            return Pool(_ENTRY, asking, [config.env], learning=learning)
        except ConfigError as error:
            if "render_mode" not in str(error):  # Else the factory chooses the mode itself.
                raise
    return Pool(_ENTRY, config, [config.env], learning=learning)


def _failed(incident: Incident, phase: str, passed: list[str]) -> dict[str, Any]:
    output = f"{incident.output.strip()}\n{incident.stack.strip()}".strip()
    return {"failure": incident.summary, "phase": phase, "passed": passed, "output": output}


if __name__ == "__main__":
    with Path(sys.argv[1]).open("rb") as given:
        sys.path[:] = pickle.load(given)  # The caller's, on which its env's modules are found.
        settings = pickle.load(given)
    wants_frames = settings.pop("render")
    uses_mask = settings.pop("action_mask")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CorralWarning)
        result = exercise(SimulatorConfig(**settings), wants_frames, uses_mask)
    Path(sys.argv[2]).write_text(json.dumps({**result, "warnings": [str(one.message) for one in caught]}))
