"""The candidate fixes for a failed trial, and the search for one that works."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from corral.devices import plan
from corral.devices.families import Needs
from corral.devices.inventory import TITLES, Inventory
from corral.devices.manifests import only
from corral.devices.variables import (
    EGL_INDEX_VARIABLES,
    GRAPHICS_VARIABLES,
    Changes,
    Variables,
    applied,
    effective,
)
from corral.doctor.findings import Finding, working_backends
from corral.doctor.trials import Outcome


@dataclasses.dataclass(frozen=True)
class Attempt:
    label: str
    changes: Changes
    outcome: Outcome


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    outcome: Outcome
    """With the variables as they are."""
    ruled_out: Sequence[Attempt] = ()
    fix: Attempt | None = None
    intermittent: bool = False
    """It later passed with no change, so no candidate can take the credit."""


def diagnose(
    run: Callable[[Variables], Outcome],
    inventory: Inventory,
    findings: Sequence[Finding],
    variables: Variables,
    announce: Callable[[str], None],
) -> Diagnosis:
    first = run(variables)
    if not first.failure or first.mistake:
        return Diagnosis(first)
    ruled_out: list[Attempt] = []
    for label, proposed in _candidates(inventory, findings, variables, first):
        changes = effective(variables, proposed)
        if not changes or any(changes == earlier.changes for earlier in ruled_out):
            continue
        announce(label)
        attempt = Attempt(label, changes, run(applied(variables, changes)))
        if attempt.outcome.failure or attempt.outcome.black:
            ruled_out.append(attempt)
            continue
        announce("no change, to see the failure come back")
        if run(variables).failure:
            return Diagnosis(first, ruled_out, attempt)
        return Diagnosis(first, ruled_out, intermittent=True)
    return Diagnosis(first, ruled_out)


def _candidates(
    inventory: Inventory, findings: Sequence[Finding], variables: Variables, failed: Outcome
) -> Iterator[tuple[str, Changes]]:
    """Likeliest and smallest first, and hardware before software. None reaches a GPU outside the mask."""
    repairs = [one.changes for one in findings if one.changes and "CUDA_DEVICE_ORDER" not in one.changes]
    for changes in repairs:
        yield f"{next(iter(changes))} corrected", changes
    yield (
        "all the corrections together",
        {name: value for one in repairs[::-1] for name, value in one.items()},
    )
    if "libpython" in failed.output + (failed.failure or ""):
        folders = [f"{inventory.probe('packages').prefix}/lib", variables.get("LD_LIBRARY_PATH")]
        yield "Python's own lib folder", {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
    backends = working_backends(inventory)
    strays = [name for name in (*GRAPHICS_VARIABLES, "LD_PRELOAD", "LD_LIBRARY_PATH") if name in variables]
    clean: Changes = dict.fromkeys(name for name in strays if name in GRAPHICS_VARIABLES)
    for gpu in inventory.visible:
        yield f"{gpu.label} alone", plan.place(inventory, gpu, Needs(), applied(variables, clean)).variables
    for backend in backends[:-1]:
        yield "EGL", backend
    for name in strays:
        yield f"no {name}", {name: None}
    for manifest, alone in inventory.drivers.items():
        if alone.devices:
            yield (
                f"the {TITLES[manifest.api]} driver of {manifest.path} alone",
                only(manifest.api, [manifest.path]),
            )
    devices = [one for one in inventory.probe("egl").devices if one.opens and not one.hidden]
    for device in devices if len(devices) > 1 else ():
        indices = dict.fromkeys(EGL_INDEX_VARIABLES, str(device.index))
        yield f"EGL device {device.index}", {**backends[0], **indices}
    for backend in backends[-1:]:
        yield TITLES[str(backend["MUJOCO_GL"])], backend
    if inventory.probe("vulkan").status != "absent":
        yield "no implicit Vulkan layers", {"VK_LOADER_LAYERS_DISABLE": "~implicit~", "NODEVICE_SELECT": "1"}
    for backend in ({}, *backends) if clean else ():
        title = f", with {TITLES[str(backend['MUJOCO_GL'])]}" if backend else ""
        yield f"no graphics variables at all{title}", {**clean, **backend}
