"""Takes the inventory. Every driver is loaded in a throw-away process with a deadline, never in this one."""

import dataclasses
import json
import math
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from corral.config import values
from corral.devices.inventory import APIS, Device, Inventory, Probe
from corral.devices.manifests import EXCLUSIVE, Manifest, are_listed, find_manifests, only, spare_files
from corral.devices.variables import Variables, applied
from corral.errors import ConfigError

TIMEOUT_VARIABLE = "CORRAL_PROBE_TIMEOUT_S"
_SCRIPT = Path(__file__).parents[1] / "host/probe.py"
_CONTAINER_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER")


@dataclasses.dataclass(frozen=True)
class Prober:
    """Probes as a worker with this interpreter and these variables would see things."""

    python: str | None
    variables: Variables
    timeout_s: float = 30.0
    """The variable `TIMEOUT_VARIABLE` outranks this."""

    def inventory(
        self, apis: Sequence[str] = APIS, packages: Sequence[str] = ("mujoco",), every_driver: bool = False
    ) -> Inventory:
        """Manifests are tried alone if their API crashes or hangs, or with `every_driver` in any case."""
        with ThreadPoolExecutor(32) as threads:
            pending = {api: threads.submit(self.run, api) for api in apis}
            pending["packages"] = threads.submit(self.run, "packages", *packages)
            if (interpreter := pending["packages"].result()).status != "ok":
                raise ConfigError(
                    f"{self.python or sys.executable} cannot run a probe: it {interpreter.detail}. "
                    "Use a Python of version 3.8 or later."
                )
            prefixes = [one for one in (interpreter.prefix, self.variables.get("CONDA_PREFIX")) if one]
            alone = {
                manifest: threads.submit(self._alone, manifest)
                for api in EXCLUSIVE
                if api in pending and (every_driver or pending[api].result().fatal)
                for manifest in find_manifests(api, self.variables, prefixes)
            }
        probes = {api: future.result() for api, future in pending.items()}
        found = Inventory(
            probes=probes,
            drivers={manifest: future.result() for manifest, future in alone.items()},
            failures={api: probe for api, probe in probes.items() if probe.fatal},
            surroundings=_surroundings(self.variables),
        )
        for api in EXCLUSIVE:
            found = self._repaired(found, api)
            if api in apis:
                found = self._with_spare(found, api, prefixes)
        return found

    def run(self, api: str, *arguments: str) -> Probe:
        python, limit_s = self.python or sys.executable, self._limit_s()
        command = [python, "-B", str(_SCRIPT), str(math.ceil(limit_s) + 1), api, *arguments]
        # Files, not pipes: a process stuck in the kernel would keep a pipe open past its deadline.
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as noise:
            try:
                process = subprocess.Popen(
                    command, env=self.variables, stdin=subprocess.DEVNULL, stdout=answer, stderr=noise
                )
            except OSError as error:
                raise ConfigError(
                    f"Cannot start {python}: {error.strerror}. Give the path of a Python interpreter."
                ) from None
            try:
                status = process.wait(limit_s)
            except subprocess.TimeoutExpired:
                return Probe(status="hang", detail=f"gives no answer in {limit_s:g} s")
            finally:
                process.kill()
            answer.seek(0)
            noise.seek(0)
            try:  # An interpreter's start-up hooks may have printed first.
                found = json.loads(answer.read().splitlines()[-1])
            except (IndexError, ValueError):
                last_line = noise.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
                return Probe(status="crash", detail=describe_exit(status) + (last_line and f" ({last_line})"))
        devices = tuple(Device(index=index, **one) for index, one in enumerate(found.pop("devices", ())))
        return Probe(**found, devices=devices)

    def _alone(self, manifest: Manifest) -> Probe:
        if manifest.library is None:
            return Probe(status="absent", detail=manifest.defect or "")
        variables = applied(self.variables, only(manifest.api, [manifest.path]))
        return dataclasses.replace(self, variables=variables).run(manifest.api, manifest.library)

    def _repaired(self, found: Inventory, api: str) -> Inventory:
        """Leave out the guilty manifests, unless the user has listed the manifests to use."""
        guilty = found.guilty(api)
        sound = [one.path for one in found.drivers if one.api == api and one.in_use and one not in guilty]
        if api not in found.failures or are_listed(api, self.variables) or not (guilty and sound):
            return found
        changes = only(api, sound)
        again = dataclasses.replace(self, variables=applied(self.variables, changes)).run(api)
        if again.fatal:
            return found
        return dataclasses.replace(
            found, probes={**found.probes, api: again}, repairs={**found.repairs, api: changes}
        )

    def _with_spare(self, found: Inventory, api: str, prefixes: Sequence[str]) -> Inventory:
        """Add the first spare manifest that reaches more GPUs, unless the user has listed the manifests to use."""
        reached = found.count_reached(api)
        wanted = max(len(found.visible), 1)
        if reached >= wanted or are_listed(api, self.variables):
            return found
        in_use = [one for one in find_manifests(api, self.variables) if one.in_use]
        sound = [one.path for one in in_use if one not in found.guilty(api)]
        for spare in map(str, spare_files(api, prefixes)):
            if any(one.path == spare for one in in_use):
                continue
            changes = only(api, [spare, *sound])  # The first driver has the default device.
            probe = dataclasses.replace(self, variables=applied(self.variables, changes)).run(api)
            candidate = dataclasses.replace(
                found,
                probes={**found.probes, api: probe},
                repairs={**found.repairs, api: changes},
                spares={**found.spares, api: spare},
            )
            if candidate.count_reached(api) > reached:
                return candidate
        return found

    def _limit_s(self) -> float:
        value = self.variables.get(TIMEOUT_VARIABLE, self.timeout_s)
        try:
            return values.number(0, 86_400, above=True)(value)
        except ValueError as expected:
            raise ConfigError(f"{TIMEOUT_VARIABLE} is {value!r}. Use {expected}.") from None


def describe_exit(status: int) -> str:
    """For a status as `subprocess` gives it."""
    return f"exits with status {status}" if status >= 0 else f"dies of {signal_name(-status)}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _surroundings(variables: Variables) -> frozenset[str]:
    signs = {
        "container": any(name in variables for name in _CONTAINER_VARIABLES)
        or any(Path(file).exists() for file in ("/.dockerenv", "/run/.containerenv")),
        "slurm": "SLURM_JOB_ID" in variables,
        "wsl": "WSL_DISTRO_NAME" in variables or "microsoft" in platform.release().lower(),
    }
    return frozenset(name for name, present in signs.items() if present)
