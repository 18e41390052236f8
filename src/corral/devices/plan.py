"""The plan: an inventory and a request in, each worker's variables and simulator arguments out. Pure."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from corral.devices import causes, families
from corral.devices.families import MUJOCO_ID, Needs
from corral.devices.inventory import TITLES, Device, Gpu, Inventory
from corral.devices.variables import EGL_INDEX_VARIABLES, MASK, Changes, Variables
from corral.errors import PlacementError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    variables: Changes = dataclasses.field(default_factory=dict)
    """To apply before the process starts."""
    on_import: Mapping[str, Changes] = dataclasses.field(default_factory=dict)
    """To apply just before the process imports one of these modules."""
    arguments: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """By family, for the simulator's constructor."""
    warnings: tuple[str, ...] = ()


def plan(
    inventory: Inventory, request: Sequence[str], workers: int, needs: Needs, variables: Variables
) -> list[Placement]:
    """Deal the requested GPUs to the workers in turn. `variables` are the user's, and they win."""
    gpus = select(inventory, request, variables)
    for name in EGL_INDEX_VARIABLES if needs.renders else ():
        if defect := causes.index_defect(inventory, name, variables):
            raise PlacementError(f"{defect} Run: unset {name}")
    notes = [causes.failure(inventory, api) for api in inventory.failures]
    if "slurm" in inventory.surroundings and (mismatch := causes.order_mismatch(inventory, variables)):
        notes.append(f"{mismatch} Run: export CUDA_DEVICE_ORDER=PCI_BUS_ID")
    if workers < len(gpus):
        notes.append(f"gpus names {len(gpus)} GPUs for {workers} workers, so some stay idle. Raise workers.")
    placements = [place(inventory, gpu, needs, variables) for gpu in gpus[:workers]]
    placements = [dataclasses.replace(one, warnings=(*notes, *one.warnings)) for one in placements]
    return [placements[worker % len(placements)] for worker in range(workers)]


def select(inventory: Inventory, request: Sequence[str], variables: Variables) -> list[Gpu]:
    """The GPUs for torch's ordinals, UUIDs (or their unique beginnings) and "all"."""
    visible = inventory.visible
    if not visible:
        raise PlacementError(
            f"gpus is {','.join(request)}, but CUDA sees no GPU. {causes.no_cuda(inventory, variables)} "
            "To run on the CPU, leave gpus out, or set it to none."
        )
    chosen: list[Gpu] = []
    for word in request:
        matches = [gpu for gpu in visible if _is_called(gpu, word)]
        if len(matches) != 1 and word.lower() != "all":
            if matches:
                problem = "fits several GPUs"
            elif any(_is_called(gpu, word) for gpu in inventory.gpus):
                problem = f"is outside {MASK}"
            else:
                problem = "is not a GPU here"
            mask = f" Ordinals count from 0 inside {MASK}={variables[MASK]}." if MASK in variables else ""
            choices = "; ".join(f"{gpu.index('cuda')} or {gpu.uuid} ({gpu.name})" for gpu in visible)
            raise PlacementError(
                f"gpus names {word!r}, which {problem}.{mask} Use all, or any of: {choices}."
            )
        chosen += matches
    return chosen


def place(inventory: Inventory, gpu: Gpu, needs: Needs, variables: Variables) -> Placement:
    """Compute and graphics on one card. The mask becomes its UUID, which no ordering can misread."""
    own: dict[str, str | None] = {
        MASK: gpu.uuid,
        "CORRAL_GPU_UUID": gpu.uuid,
        "CORRAL_CUDA_ORDINAL": "0",
        "CORRAL_EGL_INDEX": _text(gpu.index("egl")),
        "CORRAL_VULKAN_INDEX": _text(gpu.index("vulkan")),
    }
    device = gpu.device("egl")
    warnings = []
    chosen = _chosen_backend(variables)
    if not any(gpu.device(api) for api in needs.apis):
        missing = " or ".join(TITLES[api] for api in needs.apis)
        cause = f"{gpu.label} has no {missing} device. {causes.no_graphics(inventory, gpu, needs.apis[0])}"
        if needs.renders and chosen in (None, "egl") and not needs.window:
            raise PlacementError(f"The env renders, but {cause} To render on the CPU, leave gpus out.")
        warnings.append(f"{cause} The GPU will compute but not render.")
    elif device is None and "egl" in needs.apis:
        warnings.append(f"{gpu.label} has no EGL device, so OpenGL will not render on it.")
    if needs.window:
        opengl = Placement()
    elif device:
        opengl = _on_egl(inventory, device, None if device.cuda is None else 0, variables)
        if chosen not in (None, "egl"):
            name = "MUJOCO_GL" if variables.get("MUJOCO_GL") else "PYOPENGL_PLATFORM"
            warnings.append(f"{name}={chosen} is set, so OpenGL will not follow gpus. Run: unset {name}")
    else:
        opengl = _on_cpu(inventory, variables)
    return Placement(
        variables={**inventory.repair, **own, **opengl.variables},
        on_import=opengl.on_import,
        arguments=families.arguments(gpu),
        warnings=(*warnings, *opengl.warnings),
    )


def headless(inventory: Inventory, variables: Variables) -> Placement:
    """An OpenGL renderer for a worker with no display and no requested GPU: hardware inside the mask first."""
    devices = inventory.egl_choices
    opengl = on_device(inventory, devices[0], variables) if devices else _on_cpu(inventory, variables)
    return Placement(variables={**inventory.repair, **opengl.variables}, on_import=opengl.on_import)


def on_device(inventory: Inventory, device: Device, variables: Variables) -> Placement:
    """OpenGL on this EGL device, under the mask as it is."""
    return _on_egl(inventory, device, _mujoco_ordinal(device, variables), variables)


def _mujoco_ordinal(device: Device, variables: Variables) -> int | None:
    """MuJoCo 4 applies a mask such as 1,0 a second time, and then the entry's position undoes that."""
    entries = [entry.strip() for entry in variables.get(MASK, "").split(",")]
    is_permutation = sorted(entries) == sorted(map(str, range(len(entries))))
    return entries.index(str(device.cuda)) if is_permutation and str(device.cuda) in entries else device.cuda


def _on_cpu(inventory: Inventory, variables: Variables) -> Placement:
    software = next((one for one in inventory.egl_choices if one.kind == "software"), None)
    if software:
        return _on_egl(inventory, software, None, variables)
    has_osmesa = inventory.probe("osmesa").status == "ok"
    return Placement(variables=_backend("osmesa", variables) if has_osmesa else {})


def _on_egl(inventory: Inventory, device: Device, ordinal: int | None, variables: Variables) -> Placement:
    backend = _backend("egl", variables)
    if _chosen_backend(variables) not in (None, "egl"):
        return Placement(variables=backend)
    version = inventory.probe("packages").packages.get("mujoco", "")
    by_family = families.egl_variables(device, version, ordinal)
    planned = {**by_family["mujoco"], **by_family["pybullet"], **by_family["pyrender"]}
    kept = [name for name in EGL_INDEX_VARIABLES if name in variables]
    return Placement(
        variables={**backend, **{name: value for name, value in planned.items() if name not in kept}},
        on_import={} if MUJOCO_ID in kept else families.import_changes(by_family),
        warnings=tuple(
            f"{name}={variables[name]} is set, so it stays, but gpus calls for {planned[name]}. "
            f"Rendering may land on another card than compute. Run: unset {name}"
            for name in kept
            if variables[name] != planned[name]
        ),
    )


def _chosen_backend(variables: Variables) -> str | None:
    return (variables.get("MUJOCO_GL") or variables.get("PYOPENGL_PLATFORM") or "").lower() or None


def _backend(default: str, variables: Variables) -> Changes:
    """The two variables have to agree, so one that the user has set decides the other."""
    backend = _chosen_backend(variables) or default
    names = ("MUJOCO_GL", "PYOPENGL_PLATFORM") if backend in ("egl", "osmesa") else ()
    return {name: backend for name in names if not variables.get(name)}


def _is_called(gpu: Gpu, word: str) -> bool:
    word, uuid = word.lower().removeprefix("cuda:"), (gpu.uuid or "").lower()
    if word.isdecimal():
        return int(word) == gpu.index("cuda")
    return word == "all" or (word.startswith(("gpu-", "mig-")) and uuid.startswith(word))


def _text(index: int | None) -> str | None:
    return None if index is None else str(index)
