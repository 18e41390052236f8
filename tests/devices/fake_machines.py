"""Multi-GPU machines made of the stand-in drivers. GPUs are lettered in nvidia-smi's order.

Each follows a public report. Where the report gives no order for an API, the order here is made up.
"""

import dataclasses
import json
import shutil
import subprocess
import uuid
from pathlib import Path

SOURCES = Path(__file__).with_name("fake_drivers")
_DEFAULT_FLAGS = {"nvml": "-", "cuda": "-", "egl": "uc", "vulkan": "up"}
_OTHERS = {"llvmpipe": "s", "intel": "upi", "radv": "upi", "dzn": "u"}


@dataclasses.dataclass(frozen=True)
class Machine:
    """Each list holds names, as NAME or NAME/FLAGS (see topology.h). Real Mesa follows the EGL list."""

    nvml: str
    cuda: str
    egl: str
    vulkan: str
    variables: dict = dataclasses.field(default_factory=dict)
    vulkan_manifests: int = 1


MACHINES = {
    "container_with_half_the_gpus": Machine(
        "A B C D",
        "A B C D",
        "C/c D/c A/c B/c E/d F/d G/d H/d",
        "A B C D",
        {"KUBERNETES_SERVICE_HOST": "localhost"},
    ),
    "seven_shuffled": Machine("A B C D E F G", "A B C D E F G", "C B A F G D E", "G F E D C B A"),
    "software_between_gpus": Machine("A B C", "A B C", "B C A", "C llvmpipe A B"),
    "software_second_of_nine": Machine(*["A B C D E F G H"] * 3, "A llvmpipe B C D E F G H"),
    "mixed_models": Machine("A B C D E F", "C A B D E F", "A B C D E F", "intel A B C D E F"),
    "slurm_cgroups": Machine(
        "C D",
        "C D",
        "A/d B/d C/c D/c",
        "C D",
        {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"},
    ),
    "login_node": Machine("A", "A", "A/c nouveau/x", "A"),
    "hybrid_laptop": Machine("A", "A", "A intel/u", "intel A"),
    "amd_apu": Machine("", "", "radv/u", "llvmpipe radv"),
    "two_manifests": Machine("A", "A", "A", "A", vulkan_manifests=2),
    "compute_only_container": Machine(*["A B C D E F G H"] * 2, "", "", {"NVIDIA_VISIBLE_DEVICES": "all"}),
    "wsl": Machine("A", "A", "", "dzn", {"WSL_DISTRO_NAME": "Ubuntu"}),
    "mig": Machine("A B", "B/m", "A B/u", "A B"),
    "three": Machine("A B C", "B C A", "C A B", "B llvmpipe A C"),
}


def serial(name):
    return 0x11 + ord(name) - ord("A") if len(name) == 1 else 0xA0 + sum(name.encode()) % 0x50


def uuid_of(name):
    return f"GPU-{uuid.UUID(bytes=bytes([serial(name)]) * 16)}"


def compile_drivers(folder):
    def build(source, library, *options):
        command = [
            "cc",
            "-shared",
            "-fPIC",
            SOURCES / source,
            "-o",
            folder / library,
            f"-Wl,-soname,{library}",
        ]
        subprocess.run([*command, *options], check=True)

    build("nvml.c", "libnvidia-ml.so.1")
    build("cuda.c", "libcuda.so.1")
    for variant in ("fake", "crash", "hang"):
        build("egl.c", f"libEGL_{variant}.so", f"-D{variant.upper()}", folder / "libcuda.so.1")
        build("vulkan.c", f"libvulkan_{variant}.so", f"-D{variant.upper()}")


def write_manifest(file, library):
    file.parent.mkdir(parents=True, exist_ok=True)
    icd = {"library_path": str(library), "api_version": "1.1.0"}
    file.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": icd}))
    return str(file)


def install(machine, drivers, folder):
    """Writes the topology and the manifests, and returns the variables that make them the machine."""
    lines = []
    for api, default in _DEFAULT_FLAGS.items():
        for entry in getattr(machine, api).split():
            name, _, flags = entry.partition("/")
            lines.append(
                f"{api} {name} {serial(name):x} {serial(name):x} {flags or _OTHERS.get(name, default)}\n"
            )
    (folder / "topology").write_text("".join(lines))
    write_manifest(folder / "egl/10_fake.json", drivers / "libEGL_fake.so")
    write_manifest(folder / "egl/50_mesa.json", "libEGL_mesa.so.0")
    for copy in range(machine.vulkan_manifests):
        library = shutil.copy(drivers / "libvulkan_fake.so", folder / f"libvulkan_{copy}.so")
        write_manifest(folder / f"vulkan/icd.d/fake_{copy}.json", library)
    return {
        "FAKE_TOPOLOGY": str(folder / "topology"),
        "LD_LIBRARY_PATH": str(drivers),
        "__EGL_VENDOR_LIBRARY_DIRS": str(folder / "egl"),
        "XDG_DATA_DIRS": str(folder),
        "VK_LOADER_DISABLE_SELECT": "1",  # The reports come from loaders that did not sort the devices yet.
        **machine.variables,
    }
