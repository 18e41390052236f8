"""One list of physical devices, joined from the four numberings by identity and never by position."""

import dataclasses
import functools
from collections.abc import Mapping

from corral.devices.manifests import Manifest
from corral.devices.variables import Changes

APIS = ("nvml", "cuda", "egl", "vulkan")
TITLES = {"nvml": "nvidia-smi", "cuda": "CUDA", "egl": "EGL", "vulkan": "Vulkan", "osmesa": "OSMesa"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    """One entry in one API's list."""

    index: int
    name: str
    kind: str = "gpu"
    """gpu, integrated, software or mig."""
    uuid: str | None = None
    pci: str | None = None
    cuda: int | None = None
    """The CUDA ordinal that EGL reports, under the current mask."""
    hidden: bool = False
    """EGL says that this is a CUDA device, but not one inside the mask."""
    opens: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probe:
    """What one throw-away process found."""

    status: str = "ok"
    """ok, absent (no such library), error, crash or hang."""
    detail: str = ""
    version: str = ""
    devices: tuple[Device, ...] = ()
    packages: Mapping[str, str] = dataclasses.field(default_factory=dict)
    prefix: str = ""

    @property
    def fatal(self) -> bool:
        """Whether any program that used this driver would be lost too."""
        return self.status in ("crash", "hang")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu:
    """A physical device, a MIG instance or a software renderer."""

    name: str
    kind: str
    uuid: str | None
    pci: str | None
    entries: Mapping[str, tuple[Device, ...]]
    """By API, best first. Two manifests or two drivers can list one card twice."""

    def device(self, api: str) -> Device | None:
        return next((device for device in self.entries.get(api, ()) if device.opens), None)

    def index(self, api: str) -> int | None:
        device = self.device(api)
        return device.index if device else None

    @property
    def label(self) -> str:
        ordinal = self.index("cuda")
        return self.name if ordinal is None else f"cuda:{ordinal} ({self.name})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inventory:
    probes: Mapping[str, Probe]
    """By API, and also "osmesa" and "packages". With `repairs` applied."""
    drivers: Mapping[Manifest, Probe] = dataclasses.field(default_factory=dict)
    """What each manifest gives when it is the only one."""
    failures: Mapping[str, Probe] = dataclasses.field(default_factory=dict)
    """The APIs whose probe crashed or hung before any repair."""
    repairs: Mapping[str, Changes] = dataclasses.field(default_factory=dict)
    """By API, the changes that leave out guilty manifests or add a spare one. The indices hold only with them."""
    spares: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By API, the manifest that `repairs` add because the loader's own search does not find it."""
    surroundings: frozenset[str] = frozenset()
    """Any of container, slurm and wsl."""

    def probe(self, api: str) -> Probe:
        return self.probes.get(api, Probe(status="absent"))

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        return join({api: self.probe(api).devices for api in APIS})

    @property
    def visible(self) -> list[Gpu]:
        """The GPUs inside the mask, in the order of torch's ordinals. The driver itself has read the mask."""
        return sorted(
            (gpu for gpu in self.gpus if gpu.device("cuda")), key=lambda gpu: gpu.index("cuda") or 0
        )

    @property
    def egl_choices(self) -> list[Device]:
        """The EGL devices that open and that the mask allows: CUDA's in its order, other hardware, software."""
        usable = [one for one in self.probe("egl").devices if one.opens and not one.hidden]
        return sorted(usable, key=lambda one: (one.kind == "software", one.cuda is None, one.cuda or 0))

    @property
    def repair(self) -> Changes:
        """All APIs' `repairs` together."""
        return {name: value for changes in self.repairs.values() for name, value in changes.items()}

    def count_reached(self, api: str) -> int:
        """How many of CUDA's GPUs this API can render on. If CUDA shows none, how many of any hardware."""
        if self.visible:
            return sum(gpu.device(api) is not None for gpu in self.visible)
        devices = self.probe(api).devices
        return sum(one.opens and not one.hidden and one.kind != "software" for one in devices)

    def guilty(self, api: str) -> list[Manifest]:
        """The manifests in use whose driver crashes or hangs even when it is the only one."""
        return [one for one, alone in self.drivers.items() if one.api == api and one.in_use and alone.fatal]


def join(lists: Mapping[str, tuple[Device, ...]]) -> list[Gpu]:
    """Group the APIs' entries by physical device. One that shares no identity with an earlier one stands alone."""
    rows: list[list[tuple[int, str, Device]]] = []
    for api in APIS:
        for device in lists.get(api, ()):
            ties = [(min(_tie(device, *member[1:]) for member in row), at) for at, row in enumerate(rows)]
            strength, at = min(ties, default=(_UNRELATED, 0))
            if strength == _UNRELATED:
                rows.append([(_SAME, api, device)])
            else:
                rows[at].append((strength, api, device))
    return sorted((_merge(row) for row in rows), key=lambda gpu: gpu.kind == "software")


_SAME, _SAME_SLOT, _UNRELATED = range(3)


def _tie(device: Device, api: str, other: Device) -> int:
    """How surely `device` is the same hardware as `other`, which `api` lists. Lower is surer."""
    kinds = {device.kind, other.kind}
    if "software" in kinds:  # Their UUIDs name a version of Mesa, not a device.
        return _UNRELATED
    if (device.uuid and device.uuid == other.uuid) or (api == "cuda" and device.cuda == other.index):
        return _SAME
    # A MIG instance shares its card's address, and cannot use that card's graphics.
    return _SAME_SLOT if device.pci and device.pci == other.pci and "mig" not in kinds else _UNRELATED


def _merge(row: list[tuple[int, str, Device]]) -> Gpu:
    devices = [device for _, _, device in row]
    best_first = sorted(row, key=lambda member: (member[0], member[2].index))
    entries = {api: tuple(device for _, own, device in best_first if own == api) for api in APIS}
    return Gpu(
        name=devices[-1].name if row[0][1] == "egl" else devices[0].name,  # Mesa's EGL gives no name.
        kind=next((device.kind for device in devices if device.kind != "gpu"), "gpu"),
        uuid=next((device.uuid for device in devices if device.uuid and device.kind != "software"), None),
        pci=next((device.pci for device in devices if device.pci), None),
        entries={api: listed for api, listed in entries.items() if listed},
    )
