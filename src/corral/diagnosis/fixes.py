"""The candidate fixes for a failed trial, and the search for one that works."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from corral.devices import plan
from corral.devices.families import Needs
from corral.devices.inventory import TITLES, Device, Inventory
from corral.devices.manifests import only
from corral.devices.variables import GRAPHICS_VARIABLES, Changes, Variables, applied, effective, undecided
from corral.diagnosis.findings import Finding, working_backends
from corral.diagnosis.trials import TrialOutcome

_ON_CPU = " (renders on the CPU)"


@dataclasses.dataclass(frozen=True)
class Attempt:
    label: str
    changes: Changes
    outcome: TrialOutcome


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    outcome: TrialOutcome
    """With the variables as they are."""
    ruled_out: Sequence[Attempt] = ()
    fix: Attempt | None = None
    intermittent: bool = False
    """It later passed with no change, so no candidate can take the credit."""


def diagnose(
    run: Callable[[Variables], TrialOutcome],
    inventory: Inventory,
    findings: Sequence[Finding],
    variables: Variables,
    announce: Callable[[str], None],
) -> Diagnosis:
    """Run a trial. If it fails, find a change of variables with which it passes, and without which it fails again."""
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
    inventory: Inventory, findings: Sequence[Finding], variables: Variables, failed: TrialOutcome
) -> Iterator[tuple[str, Changes]]:
    """The fixes to try, each with a label. No fix reaches a GPU outside the mask.

    The likeliest and smallest come first, and hardware before software.
    """
    repairs = [one.changes for one in findings if one.changes and "CUDA_DEVICE_ORDER" not in one.changes]
    for changes in repairs:
        yield f"{next(iter(changes))} corrected", changes
    together = {name: value for changes in reversed(repairs) for name, value in changes.items()}
    yield "all the corrections together", together
    if "libpython" in failed.output + (failed.failure or ""):
        folders = [f"{inventory.probe('packages').prefix}/lib", variables.get("LD_LIBRARY_PATH")]
        yield "Python's own lib folder", {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
    for gpu in inventory.visible:
        yield f"{gpu.label} alone", plan.place(inventory, gpu, Needs(), undecided(variables)).variables
    backends = {
        TITLES[str(one["MUJOCO_GL"])]: {**inventory.repair, **one} for one in working_backends(inventory)
    }
    if not inventory.visible:  # Else EGL's default device could be outside the mask.
        yield "EGL", backends.get("EGL", {})
    for name in (*GRAPHICS_VARIABLES, "LD_PRELOAD", "LD_LIBRARY_PATH"):
        yield f"no {name}", {name: None}
    drivers = [(_note(alone.devices), one) for one, alone in inventory.drivers.items() if alone.devices]
    for note, one in sorted(drivers, key=lambda pair: pair[0]):
        yield f"the {TITLES[one.api]} driver of {one.path} alone{note}", only(one.api, [one.path])
    for device in inventory.egl_choices if len(inventory.probe("egl").devices) > 1 else ():
        changes = plan.on_device(inventory, device, undecided(variables)).variables
        yield f"EGL device {device.index}{_note([device])}", {**inventory.repair, **changes}
    yield f"OSMesa{_ON_CPU}", backends.get("OSMesa", {})
    if inventory.probe("vulkan").status != "absent":
        yield "no implicit Vulkan layers", {"VK_LOADER_LAYERS_DISABLE": "~implicit~", "NODEVICE_SELECT": "1"}
    clean = effective(variables, dict.fromkeys(GRAPHICS_VARIABLES))
    yield "no graphics variables at all", clean
    for title, backend in backends.items() if clean else ():
        yield f"{title} and no other graphics variables", {**clean, **backend}


def _note(devices: Sequence[Device]) -> str:
    return _ON_CPU if all(device.kind == "software" for device in devices) else ""
