"""Changes to environment variables, as data and as shell lines."""

import shlex
from collections.abc import Mapping

Variables = Mapping[str, str]
Changes = Mapping[str, str | None]
"""None unsets a variable."""

MASK = "CUDA_VISIBLE_DEVICES"
EGL_INDEX_VARIABLES = ("MUJOCO_EGL_DEVICE_ID", "EGL_DEVICE_ID", "EGL_VISIBLE_DEVICES")
OPENGL_CHOICES = ("MUJOCO_GL", "PYOPENGL_PLATFORM", *EGL_INDEX_VARIABLES)
GRAPHICS_VARIABLES = (
    *OPENGL_CHOICES,
    "EGL_PLATFORM",
    "__EGL_VENDOR_LIBRARY_FILENAMES",
    "__EGL_VENDOR_LIBRARY_DIRS",
    "__GLX_VENDOR_LIBRARY_NAME",
    "__NV_PRIME_RENDER_OFFLOAD",
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
    "VK_ADD_DRIVER_FILES",
    "VK_LOADER_DRIVERS_SELECT",
    "VK_LOADER_DRIVERS_DISABLE",
    "VK_INSTANCE_LAYERS",
    "MESA_VK_DEVICE_SELECT",
    "MESA_GL_VERSION_OVERRIDE",
    "MESA_LOADER_DRIVER_OVERRIDE",
    "GALLIUM_DRIVER",
    "LIBGL_ALWAYS_SOFTWARE",
    "LIBGL_ALWAYS_INDIRECT",
    "LIBGL_DRIVERS_PATH",
    "DRI_PRIME",
    "DISPLAY",
    "WAYLAND_DISPLAY",
)


def applied(variables: Variables, changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**variables, **changes}.items() if value is not None}


def undecided(variables: Variables) -> dict[str, str]:
    """Without the user's choice of OpenGL device, for a plan that is meant to replace it."""
    return applied(variables, dict.fromkeys(OPENGL_CHOICES))


def effective(variables: Variables, changes: Changes) -> dict[str, str | None]:
    """The changes that make a difference."""
    return {name: value for name, value in changes.items() if variables.get(name) != value}


def shell_lines(changes: Changes) -> list[str]:
    """The changes as commands. They export, because a plain assignment never reaches the program."""
    return [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in changes.items()
    ]


def has_display(variables: Variables) -> bool:
    return bool(variables.get("DISPLAY") or variables.get("WAYLAND_DISPLAY"))
