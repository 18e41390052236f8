"""Says why a GPU is out of reach. The plan's errors and the doctor's findings share these sentences."""

from corral.devices.inventory import TITLES, Gpu, Inventory
from corral.devices.probes import TIMEOUT_VARIABLE
from corral.devices.variables import MASK, Variables

_DELIBERATELY_EMPTY = ("", "none", "nodevfiles", "void")


def mask_defect(inventory: Inventory, variables: Variables) -> str | None:
    """How the mask gives fewer GPUs than it names. CUDA drops them in silence."""
    mask = variables.get(MASK, "")
    entries = [entry.strip() for entry in mask.rstrip(",").split(",")]
    seen = len(inventory.visible)
    if inventory.probe("cuda").status not in ("ok", "absent") or seen >= len(entries):
        return None
    if entries[seen] == "-1" or (not seen and entries[0].lower() in _DELIBERATELY_EMPTY):
        return None
    if not seen and len(set(entries)) < len(entries):
        reason = "an entry is repeated, which hides every GPU"
    elif seen and entries[seen].startswith("MIG-"):
        reason = "one process can use one MIG instance"
    elif seen and entries[seen][:1].isalpha() != entries[0][:1].isalpha():
        reason = "numbers and UUIDs cannot be mixed"
    else:
        count = len(inventory.probe("nvml").devices)
        reason = f"{entries[seen]!r} is not a GPU here (nvidia-smi lists {count})"
        reason += ", and CUDA ignores the entries after it" if seen + 1 < len(entries) else ""
    return f"{MASK}={mask} gives {seen} of the {len(entries)} GPUs that it names: {reason}."


def order_mismatch(inventory: Inventory, variables: Variables) -> str | None:
    """Whether a mask written in nvidia-smi's numbers, as Slurm writes it, has selected other cards."""
    entries = [entry.strip() for entry in variables.get(MASK, "").split(",")][: len(inventory.visible)]
    numbers = [gpu.index("nvml") for gpu in inventory.visible]
    if not all(entry.isdecimal() for entry in entries) or None in numbers:
        return None
    if not entries or sorted(map(int, entries)) == sorted(number or 0 for number in numbers):
        return None
    owner = " Slurm means nvidia-smi's numbers, so these may be another job's GPUs."
    return (
        f"{MASK}={variables[MASK]} selects what nvidia-smi calls {','.join(map(str, numbers))}, because CUDA "
        f"counts the fastest card first.{owner if 'slurm' in inventory.surroundings else ''}"
    )


def index_defect(inventory: Inventory, name: str, variables: Variables) -> str | None:
    """Whether a variable that holds an EGL index points past the end of the list."""
    value, egl = variables.get(name), inventory.probe("egl")
    if value is None or egl.fatal or (value.isdecimal() and int(value) < len(egl.devices)):
        return None
    return f"{name}={value} is not an EGL device: EGL lists {len(egl.devices)}, counted from 0."


def no_cuda(inventory: Inventory, variables: Variables) -> str:
    """Why CUDA sees no GPU."""
    cuda = inventory.probe("cuda")
    if cuda.status == "absent":
        container = " Start the container with --gpus all." if "container" in inventory.surroundings else ""
        return f"NVIDIA's driver is not installed here (libcuda.so.1 does not load).{container}"
    if cuda.fatal:
        return failure(inventory, "cuda")
    if defect := mask_defect(inventory, variables):
        return defect
    if cuda.status == "error":
        return f"{cuda.detail}. Check that nvidia-smi works; after a driver upgrade, reboot."
    return f"{MASK}={variables[MASK]!r} hides them all." if MASK in variables else "The driver finds none."


def failure(inventory: Inventory, api: str) -> str:
    """How an API's probe crashed or hung, and which driver is to blame."""
    probe = inventory.failures[api]
    culprits = [
        f"{one.path} ({one.library}{f', named by {one.named_by}' if one.named_by else ''})"
        for one in inventory.guilty(api)
    ]
    blame = f" Tried alone, so does the driver of {' and of '.join(culprits)}." if culprits else ""
    slow = f" If it is only slow, run: export {TIMEOUT_VARIABLE}=120" if probe.status == "hang" else ""
    return f"A process that starts {'NVML' if api == 'nvml' else TITLES[api]} {probe.detail}.{blame}{slow}"


def no_graphics(inventory: Inventory, gpu: Gpu, api: str) -> str:
    """Why this GPU has no usable entry in EGL's or Vulkan's list, and what to do about it."""
    title, probe = TITLES[api], inventory.probe(api)
    if gpu.kind == "mig":
        return "A MIG instance has no graphics. Use a whole GPU."
    if "wsl" in inventory.surroundings:
        return f"WSL2 has no NVIDIA driver for {title}. Rendering on the GPU needs native Linux."
    if api in inventory.failures:
        return failure(inventory, api)
    if probe.status == "absent":
        return f"The {title} loader is missing. Install {'libegl1' if api == 'egl' else 'libvulkan1'}."
    if api in gpu.entries:
        return f"{title} lists it, but it does not open. Check the permissions of /dev/nvidia* and /dev/dri."
    if any(
        other.kind == "gpu" and not (other.uuid or other.pci) for other in inventory.gpus if other.device(api)
    ):
        return f"{title} lists devices that give no identity, and Corral does not guess. Update the driver."
    if any(other.device(api) and other.device("nvml") for other in inventory.gpus):
        return f"{title} lists other GPUs only. A remote DISPLAY can do that: run `unset DISPLAY`."
    if "container" in inventory.surroundings:
        return (
            "Start the container with NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics, "
            "and install libegl1 and libxext6 in the image."
        )
    return f"NVIDIA's {title} driver or its manifest is missing. On Ubuntu, libnvidia-gl-VERSION has both."
