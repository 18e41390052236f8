"""The JSON files through which the EGL and Vulkan loaders find their drivers."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from corral.devices.variables import Changes, Variables

EXCLUSIVE = {"egl": ("__EGL_VENDOR_LIBRARY_FILENAMES",), "vulkan": ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")}
"""Variables that replace a loader's search, strongest first. Old Vulkan loaders know only the second."""
_FOLDER_VARIABLES = {"egl": "__EGL_VENDOR_LIBRARY_DIRS", "vulkan": "VK_ADD_DRIVER_FILES"}
_SUBFOLDERS = {"egl": "glvnd/egl_vendor.d", "vulkan": "vulkan/icd.d"}
DRIVER_MOUNT = "/usr/local/nvidia"
"""Where cloud containers get NVIDIA's driver from their host. No loader searches it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    api: str
    path: str
    named_by: str | None = None
    """The variable that points here, if the loader's own search does not."""
    in_use: bool = True
    library: str | None = None
    defect: str | None = None
    """Why the file names no library."""


def only(api: str, paths: Sequence[str]) -> Changes:
    """The changes that make a loader use these manifests and no others."""
    return dict.fromkeys(EXCLUSIVE[api], ":".join(paths))


def find_manifests(api: str, variables: Variables, prefixes: Iterable[str] = ()) -> list[Manifest]:
    """Those that the loader will read, in its order; then those that it won't, the spare ones among them."""
    exclusive = next((name for name in EXCLUSIVE[api] if variables.get(name)), None)
    variable = exclusive or _FOLDER_VARIABLES[api]
    entries = [Path(entry) for entry in variables.get(variable, "").split(":") if entry]
    takes_folders = api == "vulkan" or not exclusive
    named = [
        file
        for entry in entries
        for file in (_files([entry]) if takes_folders and entry.is_dir() else [entry])
    ]
    searched = _files(Path(base, _SUBFOLDERS[api]) for base in _search_bases(api, variables))
    spare = spare_files(api, prefixes)
    searches = not exclusive and (api == "vulkan" or not entries)
    found: dict[Path, Manifest] = {}
    for files, named_by, in_use in (
        (named, variable, True),
        (searched, None, searches),
        (spare, None, False),
    ):
        for file in files:
            found.setdefault(file, dataclasses.replace(_read(api, file), named_by=named_by, in_use=in_use))
    return list(found.values())


def spare_files(api: str, prefixes: Iterable[str] = ()) -> list[Path]:
    """The manifests outside the loader's search: those of a mounted driver, then those under `prefixes`."""
    bases = [Path(prefix, base) for prefix in (DRIVER_MOUNT, *prefixes) for base in ("etc", "share")]
    return _files(base / _SUBFOLDERS[api] for base in (Path(DRIVER_MOUNT), *bases))


def are_listed(api: str, variables: Variables) -> bool:
    """Whether the user has listed the only manifests to use."""
    return any(variables.get(name) for name in EXCLUSIVE[api])


def _search_bases(api: str, variables: Variables) -> list[str]:
    if api == "egl":
        return ["/etc", "/usr/share"]
    home = variables.get("HOME", "/")
    lists = (
        variables.get("XDG_CONFIG_HOME") or f"{home}/.config",
        variables.get("XDG_CONFIG_DIRS") or "/etc/xdg",
        "/etc",
        variables.get("XDG_DATA_HOME") or f"{home}/.local/share",
        variables.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share",
    )
    return [base for bases in lists for base in bases.split(":") if base]


def _files(folders: Iterable[Path]) -> list[Path]:
    return [
        file for folder in folders if os.access(folder, os.R_OK) for file in sorted(folder.glob("*.json"))
    ]


def _read(api: str, file: Path) -> Manifest:
    manifest = Manifest(api=api, path=str(file))
    try:
        library = str(json.loads(file.read_text())["ICD"]["library_path"])
    except OSError as error:
        return dataclasses.replace(manifest, defect=f"cannot be read ({error.strerror})")
    except (ValueError, KeyError, TypeError):
        return dataclasses.replace(manifest, defect="is not JSON with an ICD.library_path")
    # A bare name goes to the dynamic linker's search; a relative path starts at the manifest.
    return dataclasses.replace(manifest, library=str(file.parent / library) if "/" in library else library)
