"""What is wrong with the machine or the variables, judged from the inventory alone. Pure."""

import dataclasses
from collections.abc import Iterator

from corral.devices import causes, plan
from corral.devices.families import MUJOCO_ID, reads_ordinals
from corral.devices.inventory import TITLES, Inventory
from corral.devices.manifests import EXCLUSIVE, only
from corral.devices.variables import (
    EGL_INDEX_VARIABLES,
    MASK,
    Changes,
    Variables,
    effective,
    has_display,
    undecided,
)

_MUJOCO_BACKENDS = ("egl", "osmesa", "glfw", "glx", "cgl", "enable", "enabled", "on", "true", "1")
_MUJOCO_OFF = ("", "disable", "disabled", "off", "false", "0")


@dataclasses.dataclass(frozen=True)
class Finding:
    severity: str
    """It is "problem" if something that the user configured or asked for is broken, and else "warning"."""
    cause: str
    changes: Changes = dataclasses.field(default_factory=dict)
    """The fix, where variables can make one. Otherwise `cause` ends with what to do."""


def examine(inventory: Inventory, variables: Variables) -> list[Finding]:
    checks = (_compute, _drivers, _backend, _egl_indices, _coverage)
    found = [finding for check in checks for finding in check(inventory, variables)]
    found = [dataclasses.replace(one, changes=effective(variables, one.changes)) for one in found]
    return sorted(found, key=lambda finding: finding.severity != "problem")


def working_backends(inventory: Inventory) -> list[Changes]:
    """The settings of MuJoCo and PyOpenGL that can render with no display here, best first."""
    works = {
        "egl": bool(inventory.egl_choices),
        "osmesa": inventory.probe("osmesa").status == "ok",
    }
    return [{"MUJOCO_GL": name, "PYOPENGL_PLATFORM": name} for name, ok in works.items() if ok]


def _compute(inventory: Inventory, variables: Variables) -> Iterator[Finding]:
    for api in ("nvml", "cuda"):
        probe = inventory.probe(api)
        if probe.fatal:
            yield Finding("problem", f"{causes.failure(inventory, api)} Else reinstall NVIDIA's driver.")
        elif probe.status == "error":
            advice = "If this machine has a GPU, reboot it, or recreate the container."
            yield Finding("warning", f"{probe.detail}. {advice}")
    if defect := causes.mask_defect(inventory, variables):
        # With nothing visible there is no safe guess: the other GPUs may be someone else's.
        entries = list(dict.fromkeys(entry.strip() for entry in variables[MASK].split(",")))
        repeated = not inventory.visible and len(entries) <= variables[MASK].rstrip(",").count(",")
        kept = ",".join(entries if repeated else entries[: len(inventory.visible)])
        if kept or not inventory.probe("nvml").devices:
            yield Finding("problem", defect, {MASK: kept or None})
        else:
            yield Finding("problem", f"{defect} Export it as the UUID of a GPU above that is yours to use.")
    if mismatch := causes.order_mismatch(inventory, variables):
        severity = "problem" if "slurm" in inventory.surroundings else "warning"
        yield Finding(
            severity, f"{mismatch} To count as nvidia-smi does:", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        )
    torch = inventory.probe("packages").packages.get("torch", "")
    if inventory.visible and torch.endswith("+cpu"):
        yield Finding("warning", f"torch {torch} cannot use the GPU. Install a CUDA build to learn on it.")


def _drivers(inventory: Inventory, variables: Variables) -> Iterator[Finding]:
    for api, names in EXCLUSIVE.items():
        drivers = {one: alone for one, alone in inventory.drivers.items() if one.api == api}
        giving = [one for one, alone in drivers.items() if alone.devices]
        sound = [one.path for one in giving if one.in_use] or [one.path for one in giving]
        fix = only(api, sound) if sound else dict.fromkeys(names)
        if api in inventory.failures:
            yield Finding("problem", causes.failure(inventory, api), inventory.repairs.get(api, fix))
        for manifest, alone in drivers.items():
            # Multi-architecture systems install a manifest for each word size, and only one can load.
            if manifest.in_use and alone.status == "absent" and "wrong ELF class" not in alone.detail:
                defect = manifest.defect or f"has a library that does not load: {alone.detail}"
                if manifest.named_by:
                    yield Finding(
                        "problem", f"{manifest.named_by} names {manifest.path}, which {defect}.", fix
                    )
                elif inventory.probe(api).status != "absent":
                    advice = "Install that driver's libraries, or leave the manifest out."
                    yield Finding("warning", f"{manifest.path} {defect}. {advice}", fix if sound else {})
        used = [one for one in drivers if one.in_use]
        chooser = next((one.named_by for one in used if one.named_by), None)
        if chooser and giving and all(drivers[one].status == "ok" and one not in giving for one in used):
            yield Finding("problem", f"{chooser} names only drivers that have no device here.", fix)
        by_devices: dict[tuple[str, ...], str] = {}
        for one in (one for one in giving if one.in_use):
            cards = [
                device.uuid for device in drivers[one].devices if device.uuid and device.kind != "software"
            ]
            by_devices.setdefault(tuple(cards or [one.path]), one.path)
        if 0 < len(by_devices) < len(sound):
            spare = ", ".join(path for path in sound if path not in by_devices.values())
            cause = f"{TITLES[api]} lists a GPU twice: {spare} repeats the devices of another manifest."
            yield Finding("warning", cause, only(api, list(by_devices.values())))


def _backend(inventory: Inventory, variables: Variables) -> Iterator[Finding]:
    mujoco, pyopengl = (
        variables.get(name, "").lower().strip() for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM")
    )
    working = working_backends(inventory)
    usable = [backend["MUJOCO_GL"] for backend in working]
    best = working[0] if working else {}
    install = "" if working else " Install libegl1 and libegl-mesa0, or libosmesa6."
    if mujoco not in (*_MUJOCO_BACKENDS, *_MUJOCO_OFF):
        yield Finding("problem", f"MUJOCO_GL={mujoco} is not a backend of MuJoCo.{install}", best)
    elif mujoco in ("glfw", "glx") and not has_display(variables) and working:
        yield Finding("problem", f"MUJOCO_GL={mujoco} needs a display, and DISPLAY is not set.", best)
    elif mujoco in usable and pyopengl not in ("", mujoco):
        cause = f"PYOPENGL_PLATFORM={pyopengl} contradicts MUJOCO_GL={mujoco}."
        yield Finding("problem", cause, {"PYOPENGL_PLATFORM": mujoco})
    else:
        name, value = ("MUJOCO_GL", mujoco) if mujoco else ("PYOPENGL_PLATFORM", pyopengl)
        if value in ("egl", "osmesa") and value not in usable:
            reason = inventory.probe(value).detail or "it has no device that opens"
            yield Finding(
                "problem", f"{name}={value}, but {TITLES[value]} cannot render: {reason}.{install}", best
            )
        elif value == "osmesa" and any(gpu.device("egl") for gpu in inventory.visible):
            yield Finding(
                "warning", f"{name}=osmesa renders on the CPU, beside a GPU that could do it.", best
            )


def _egl_indices(inventory: Inventory, variables: Variables) -> Iterator[Finding]:
    best = plan.headless(inventory, undecided(variables)).variables
    for name in filter(variables.__contains__, EGL_INDEX_VARIABLES):
        value, defect = variables[name], causes.index_defect(inventory, name, variables)
        if not defect and inventory.egl_choices and not _is_ordinal(name, value, inventory):
            device = inventory.probe("egl").devices[int(value)]
            state = f"is outside {MASK}" if device.hidden else None if device.opens else "does not open"
            defect = state and f"{name}={value} is an EGL device that {state}."
        if defect:
            yield Finding("problem", defect, {name: best.get(name)})


def _is_ordinal(name: str, value: str, inventory: Inventory) -> bool:
    """MuJoCo 4 reads its variable as a CUDA ordinal where it can."""
    is_ordinal = any(device.cuda == int(value) for device in inventory.probe("egl").devices)
    return (
        name == MUJOCO_ID
        and is_ordinal
        and reads_ordinals(inventory.probe("packages").packages.get("mujoco", ""))
    )


def _coverage(inventory: Inventory, _: Variables) -> Iterator[Finding]:
    for api in EXCLUSIVE:
        if added := inventory.spares.get(api):
            cause = (
                f"{TITLES[api]} reaches a GPU only through {added}, which its loader does not find. "
                "Corral adds it when it places workers. For other programs:"
            )
            yield Finding("warning", cause, inventory.repairs[api])
        lacking: dict[str, list[str]] = {}
        for gpu in inventory.visible:
            if not gpu.device(api) and api not in inventory.failures:
                lacking.setdefault(causes.no_graphics(inventory, gpu, api), []).append(
                    f"cuda:{gpu.index('cuda')}"
                )
        spare = [
            one.path
            for one, alone in inventory.drivers.items()
            if one.api == api and not one.in_use and any(device.kind == "gpu" for device in alone.devices)
            if one.path != added
        ]
        for cause, gpus in lacking.items():
            effect = f"{TITLES[api]} has no device for {', '.join(gpus)}, so it cannot render there."
            advice = "The manifest that would give one is not in use." if spare else cause
            yield Finding("warning", f"{effect} {advice}", only(api, spare) if spare else {})
