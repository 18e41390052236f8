"""How each family of simulators is told which GPU to use, in its own numbering."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from corral.devices.inventory import Device, Gpu
from corral.devices.variables import Changes, Variables

MUJOCO_ID = "MUJOCO_EGL_DEVICE_ID"


@dataclasses.dataclass(frozen=True)
class Family:
    pattern: str
    """Matches the ids and module names of its envs."""
    api: str
    always_renders: bool = False


FAMILIES = {
    "dm_control": Family(r"dm_control|dm-control", "egl"),
    "robosuite": Family(r"robosuite|libero", "egl"),
    "mjlab": Family(r"mjlab", "egl"),
    "mujoco": Family(r"mujoco|\b(brax|playground)/", "egl"),
    "pybullet": Family(r"pybullet|panda_gym", "egl"),
    "pyrender": Family(r"pyrender", "egl"),
    "habitat": Family(r"habitat", "egl", always_renders=True),
    "maniskill": Family(r"mani_?skill|sapien", "vulkan"),
    "isaac_gym": Family(r"isaacgym", "vulkan"),
    "isaac_lab": Family(r"isaaclab|\bisaac-", "vulkan"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Needs:
    """What is known about a simulator before it is imported."""

    family: str | None = None
    renders: bool = False
    """It was asked for images."""
    window: bool = False

    @property
    def apis(self) -> tuple[str, ...]:
        """Any one of these gives it graphics."""
        return (FAMILIES[self.family].api,) if self.family else ("egl", "vulkan")


def needs_of(names: str, env_kwargs: Mapping[str, Any]) -> Needs:
    """`names` holds the env's id and the module that defines it."""
    family = next((key for key, one in FAMILIES.items() if re.search(one.pattern, names.lower())), None)
    modes = f"{env_kwargs.get('render_mode')} {env_kwargs.get('obs_mode')}"
    renders = bool(re.search("rgb|depth|pointcloud|segmentation", modes) or env_kwargs.get("enable_cameras"))
    return Needs(
        family=family,
        renders=renders or bool(family and FAMILIES[family].always_renders),
        window=env_kwargs.get("render_mode") == "human",
    )


def reads_ordinals(mujoco_version: str) -> bool:
    """From version 4, MuJoCo takes its variable as a CUDA ordinal if EGL gives any. The raw index misleads it."""
    major = mujoco_version.partition(".")[0]
    return major.isdigit() and int(major) >= 4


def egl_variables(device: Device, mujoco_version: str, ordinal: int | None) -> dict[str, Variables]:
    """By family, the variables that select this EGL device. `ordinal` is its CUDA ordinal in that process."""
    raw = str(device.index)
    mujoco = {MUJOCO_ID: str(ordinal) if reads_ordinals(mujoco_version) and ordinal is not None else raw}
    return {
        "mujoco": mujoco,
        "mjlab": mujoco,
        "dm_control": {MUJOCO_ID: raw},
        "robosuite": {MUJOCO_ID: raw},
        "pybullet": {"EGL_VISIBLE_DEVICES": raw},
        "pyrender": {"EGL_DEVICE_ID": raw},
    }


def import_changes(variables: Mapping[str, Variables]) -> dict[str, Changes]:
    """What to change just before a module is imported, for the families that disagree with MuJoCo."""
    return {
        "dm_control._render": variables["dm_control"],
        # robosuite's import asserts that the index is a piece of the mask's text, and reads it again later.
        "robosuite.utils.binding_utils": {MUJOCO_ID: None},
        "robosuite.renderers.context.egl_context": variables["robosuite"],
    }


def arguments(gpu: Gpu) -> dict[str, dict[str, Any]]:
    """By family, the constructor's arguments in a process whose mask holds this GPU alone."""
    vulkan = gpu.index("vulkan")
    return {
        "habitat": {"gpu_device_id": 0},
        "maniskill": {
            "sim_backend": "physx_cuda:0",
            "render_backend": "none" if vulkan is None else "sapien_cuda:0",
        },
        "sapien": {"device": "cuda:0"},
        "isaac_gym": {
            "sim_device": "cuda:0",
            "rl_device": "cuda:0",
            "graphics_device_id": -1 if vulkan is None else vulkan,
        },
        "isaac_lab": {
            "device": "cuda:0",
            "multi_gpu": False,
            "kit_args": "--/renderer/multiGpu/activeCudaGpus=0,",
        },
        "mjlab": {"device": "cuda:0"},
    }
