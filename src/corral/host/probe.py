"""Asks one driver for its devices, in a process that may die: `python probe.py SECONDS API [LIBRARY]`.

It prints one JSON object. Only the standard library is used, because the simulator's own Python must run
this: that Python decides which copy of a loader is found.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
import struct
import sys
import uuid
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p, create_string_buffer
from pathlib import Path
from typing import Any

_EGL_EXTENSIONS, _EGL_RENDERER, _EGL_UUID, _EGL_CUDA_DEVICE = 0x3055, 0x335F, 0x335C, 0x323A
_EGL_CARD_NODE, _EGL_RENDER_NODE, _EGL_PLATFORM_DEVICE = 0x3233, 0x3377, 0x313F
_VULKAN_1_1 = 0x401000
_VULKAN_PROPERTIES, _VULKAN_IDENTITY, _VULKAN_BUS = 1000059001, 1000071004, 1000212000
_VULKAN_EXTENSION_BYTES = 260
_VULKAN_KINDS = {1: "integrated", 4: "software"}


class DriverError(Exception):
    """The library loaded, and a call to it failed."""


def nvml() -> dict[str, Any]:
    library = ctypes.CDLL("libnvidia-ml.so.1")
    library.nvmlErrorString.restype = c_char_p
    status, count = library.nvmlInit_v2(), c_uint()
    if status:
        raise DriverError(f"Failed to initialize NVML: {library.nvmlErrorString(status).decode()}")
    library.nvmlDeviceGetCount_v2(byref(count))
    devices = []
    for index in range(count.value):
        handle, bus = c_void_p(), create_string_buffer(128)
        if library.nvmlDeviceGetHandleByIndex_v2(index, byref(handle)):
            devices.append({"name": "inaccessible GPU", "opens": False})
            continue
        has_bus = not library.nvmlDeviceGetPciInfo_v3(handle, bus)
        devices.append(
            {
                "name": _text(library.nvmlDeviceGetName, handle),
                "uuid": _text(library.nvmlDeviceGetUUID, handle) or None,
                "pci": _pci(*struct.unpack_from("3I", bus, 16)) if has_bus else None,
            }
        )
    return {"devices": devices, "version": _text(library.nvmlSystemGetDriverVersion)}


def cuda() -> dict[str, Any]:
    library = ctypes.CDLL("libcuda.so.1")
    version, count, name = c_int(), c_int(), c_char_p()
    library.cuDriverGetVersion(byref(version))
    status = library.cuInit(0)
    if status not in (0, 100):  # 100 is "no device", as under an empty mask.
        library.cuGetErrorName(status, byref(name))
        raise DriverError(f"cuInit failed with {(name.value or b'').decode()} ({status})")
    library.cuDeviceGetCount(byref(count))
    devices = []
    for ordinal in range(count.value):
        handle, card, own = c_int(), create_string_buffer(16), create_string_buffer(16)
        label, bus = create_string_buffer(256), create_string_buffer(32)
        library.cuDeviceGet(byref(handle), ordinal)
        library.cuDeviceGetName(label, len(label), handle)
        library.cuDeviceGetPCIBusId(bus, len(bus), handle)
        library.cuDeviceGetUuid(card, handle)
        getattr(library, "cuDeviceGetUuid_v2", library.cuDeviceGetUuid)(own, handle)
        is_slice = own.raw != card.raw or b" MIG " in label.value
        address = bus.value.decode().partition(".")[0].split(":")
        devices.append(
            {
                "name": label.value.decode(errors="replace"),
                "uuid": _uuid(own.raw, "MIG" if is_slice else "GPU"),
                "pci": _pci(*(int(part, 16) for part in address)) if len(address) == 3 else None,
                "kind": "mig" if is_slice else "gpu",
            }
        )
    return {"devices": devices, "version": f"{version.value // 1000}.{version.value % 1000 // 10}"}


def egl() -> dict[str, Any]:
    library = ctypes.CDLL("libEGL.so.1")
    library.eglGetProcAddress.restype = c_void_p

    def call(name: str, result: Any, *arguments: Any) -> Any:
        address = library.eglGetProcAddress(name.encode())
        return CFUNCTYPE(result)(address)(*arguments) if address else None

    def describe(device: c_void_p) -> dict[str, Any]:
        def text(key: int) -> str:
            return (call("eglQueryDeviceStringEXT", c_char_p, device, key) or b"").decode(errors="replace")

        extensions = text(_EGL_EXTENSIONS).split()
        if not extensions:  # Some drivers crash on any further question about a GPU that a cgroup denies.
            return {"name": "inaccessible GPU", "opens": False}
        software = "EGL_MESA_device_software" in extensions
        found: dict[str, Any] = {"kind": "software" if software else "gpu"}
        name = text(_EGL_RENDERER) if "EGL_EXT_device_query_name" in extensions else ""
        found["name"] = name or ("Mesa software renderer" if software else "unnamed device")
        raw, size, ordinal = create_string_buffer(16), c_int(), c_ssize_t()
        if "EGL_EXT_device_persistent_id" in extensions:
            call("eglQueryDeviceBinaryEXT", c_uint, device, _EGL_UUID, 16, raw, byref(size))
            found["uuid"] = _uuid(raw.raw)
        found["pci"] = pci_of_node(text(_EGL_RENDER_NODE) or text(_EGL_CARD_NODE))
        if "EGL_NV_device_cuda" in extensions:
            if call("eglQueryDeviceAttribEXT", c_uint, device, _EGL_CUDA_DEVICE, byref(ordinal)):
                found["cuda"] = ordinal.value
            elif "CUDA_VISIBLE_DEVICES" in os.environ:
                return {**found, "hidden": True}  # It may be someone else's GPU, so it is not opened.
        display = call("eglGetPlatformDisplayEXT", c_void_p, _EGL_PLATFORM_DEVICE, device, None)
        return {**found, "opens": bool(display and library.eglInitialize(c_void_p(display), None, None))}

    handles, count = (c_void_p * 256)(), c_int()
    call("eglQueryDevicesEXT", c_uint, len(handles), handles, byref(count))
    return {"devices": [describe(c_void_p(handle)) for handle in handles[: count.value]]}


def vulkan() -> dict[str, Any]:
    library = ctypes.CDLL("libvulkan.so.1")
    # Version 1.1 gives the UUIDs. It also makes the loader sort the devices, as it does for simulators.
    application = _structure(0, 48)
    struct.pack_into("I", application, 44, _VULKAN_1_1)
    request = _structure(1, 64)
    struct.pack_into("P", request, 24, ctypes.addressof(application))
    instance, handles, count, version = c_void_p(), (c_void_p * 256)(), c_uint(256), c_uint()
    library.vkEnumerateInstanceVersion(byref(version))
    status = library.vkCreateInstance(request, None, byref(instance))
    status = status or library.vkEnumeratePhysicalDevices(instance, byref(count), handles)
    if status not in (0, -3, -9):  # These two errors are how the loader says "no driver has a device".
        raise DriverError(f"Vulkan failed to start, with VkResult {status}")
    return {
        "devices": [
            _vulkan_device(library, c_void_p(one)) for one in handles[: 0 if status else count.value]
        ],
        "version": f"{version.value >> 22}.{version.value >> 12 & 0x3FF}.{version.value & 0xFFF}",
    }


def _vulkan_device(library: ctypes.CDLL, device: c_void_p) -> dict[str, Any]:
    count = c_uint(1024)
    extensions = create_string_buffer(count.value * _VULKAN_EXTENSION_BYTES)
    library.vkEnumerateDeviceExtensionProperties(device, None, byref(count), extensions)
    bus = _structure(_VULKAN_BUS, 32) if b"VK_EXT_pci_bus_info\0" in extensions.raw else None
    identity = _structure(_VULKAN_IDENTITY, 64, bus)
    properties = _structure(_VULKAN_PROPERTIES, 840, identity)
    library.vkGetPhysicalDeviceProperties2(device, properties)
    kind, name = struct.unpack_from("I256s", properties, 32)
    return {
        "name": name.partition(b"\0")[0].decode(errors="replace"),
        "kind": _VULKAN_KINDS.get(kind, "gpu"),
        "uuid": _uuid(identity.raw[16:32]),
        "pci": _pci(*struct.unpack_from("3I", bus, 16)) if bus else None,
    }


def osmesa() -> dict[str, Any]:
    from ctypes.util import find_library  # The way PyOpenGL finds it.

    library = ctypes.CDLL(find_library("OSMesa") or "libOSMesa.so")
    library.OSMesaCreateContext.restype = c_void_p
    if not library.OSMesaCreateContext(0x1908, None):  # GL_RGBA
        raise DriverError("OSMesa cannot create a context")
    return {}


def packages(*names: str) -> dict[str, Any]:
    """Versions as installed. Importing a simulator to ask it could crash, and torch takes seconds."""
    from importlib import metadata

    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {"version": sys.version.split()[0], "packages": versions, "prefix": sys.prefix}


def pci_of_node(node: str, root: Path = Path("/")) -> str | None:
    """The PCI address behind a file such as /dev/dri/renderD128."""
    address = (root / "sys/class/drm" / Path(node).name / "device").resolve().name
    return address.partition(".")[0] if node and address.count(":") == 2 else None


def _structure(kind: int, size_bytes: int, following: Any = None) -> Any:
    """A Vulkan structure with its type and its link to the next one filled in."""
    buffer = create_string_buffer(size_bytes)
    struct.pack_into("IP", buffer, 0, kind, ctypes.addressof(following) if following else 0)
    return buffer


def _text(function: Any, *arguments: Any) -> str:
    buffer = create_string_buffer(256)
    function(*arguments, buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def _uuid(raw: bytes, prefix: str = "GPU") -> str | None:
    return f"{prefix}-{uuid.UUID(bytes=raw)}" if any(raw) else None


def _pci(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def main() -> None:
    seconds, api, *rest = sys.argv[1:]
    signal.alarm(int(seconds))  # Ends a probe that hangs in a driver, even if its parent is gone.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the driver to return.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Drivers print.
    try:
        if api == "packages":
            result = packages(*rest)
        else:
            for library in rest:  # A loader skips a driver that does not load, and keeps the reason.
                ctypes.CDLL(library)
            result = {"nvml": nvml, "cuda": cuda, "egl": egl, "vulkan": vulkan, "osmesa": osmesa}[api]()
    except OSError as error:
        result = {"status": "absent", "detail": str(error)}
    except (DriverError, AttributeError) as error:
        result = {"status": "error", "detail": str(error)}
    json.dump(result, answer)
    answer.flush()
    os._exit(0)  # A driver's exit handlers are one more chance to crash.


if __name__ == "__main__":
    main()
