"""Gathers everything that the doctor reports, as plain data. The text and the JSON both come from it."""

import dataclasses
import functools
import os
import platform
import resource
import shutil
from collections.abc import Callable
from typing import Any, ClassVar

from corral import fused
from corral.config import values
from corral.config.settings import setting
from corral.config.simulators import SimulatorConfig
from corral.devices import causes, families, machine, plan
from corral.devices.inventory import APIS, Gpu, Inventory
from corral.devices.known_errors import recognise
from corral.devices.probes import Prober
from corral.devices.variables import GRAPHICS_VARIABLES, MASK, Variables, applied, shell_lines, undecided
from corral.diagnosis import trials
from corral.diagnosis.findings import Finding, examine
from corral.diagnosis.fixes import Attempt, Diagnosis, diagnose
from corral.errors import ConfigError, PlacementError
from corral.version import VERSION

Report = dict[str, Any]

_PACKAGES = """torch numpy gymnasium gym mujoco dm_control robosuite pybullet pyrender PyOpenGL ale-py
    habitat-sim habitat-lab mani_skill sapien isaacgym isaacsim isaaclab mjlab warp-lang ray"""
_SHOWN_VARIABLES = (MASK, "CUDA_DEVICE_ORDER", "NVIDIA_DRIVER_CAPABILITIES", "LD_PRELOAD", "LD_LIBRARY_PATH")
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast")
_QUICK_PROBE_S, _PATIENT_PROBE_S = 4.0, 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorConfig(SimulatorConfig):
    """What to examine. With no env and no command, only the machine."""

    needs_env: ClassVar[bool] = False

    command: tuple[str, ...] = setting((), values.listed(str), "A command to try.")
    render: bool = setting(False, values.switch, "Also render the env.")
    action_mask: bool | None = setting(None, values.switch, "Play only legal actions.")
    timeout_s: float = setting(60.0, values.positive, "Seconds for one phase, or one run of the command.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env and self.command:
            raise ConfigError("Give either ENV or -- COMMAND, not both.")
        if not self.env and (self.render or self.env_kwargs or self.wrappers or self.max_episode_steps):
            raise ConfigError(
                "--wrappers, --max-episode-steps, --render and --env-kwargs need an ENV, as in: "
                "corral doctor Hopper-v5 --render"
            )
        if self.command and not shutil.which(self.command[0]):
            raise ConfigError(
                f"{self.command[0]!r} is not a program. Write: corral doctor -- python train.py"
            )


def check_up(config: DoctorConfig, announce: Callable[[str], None]) -> Report:
    """Examine the machine, then try the env or the command. `announce` hears of each candidate fix."""
    variables = dict(os.environ)
    run = _runner(config)
    prober = Prober(config.python, variables, _PATIENT_PROBE_S if run else _QUICK_PROBE_S)
    inventory = prober.inventory([*APIS, "osmesa"], _PACKAGES.split(), every_driver=True)
    findings = examine(inventory, variables)
    try:
        gpus = plan.select(inventory, config.gpus, variables) if config.gpus else []
    except PlacementError as error:
        findings = [Finding("problem", str(error)), *findings]
        gpus = []
        run = None  # Without the GPUs that were asked for, there is nothing to try.
    setups = [_setup(inventory, gpu, variables) for gpu in gpus]
    if config.command and gpus:
        variables = applied(variables, plan.place(inventory, gpus[0], families.Needs(), variables).variables)
    diagnosis = diagnose(run, inventory, findings, variables, announce) if run else None
    if diagnosis:
        outcome = (diagnosis.fix or diagnosis).outcome
        findings += [Finding("warning", text) for text in dict.fromkeys([*outcome.warnings, *outcome.faults])]
        findings += _about_images(outcome, inventory)
    failed = bool(diagnosis and diagnosis.outcome.failure)
    return {
        "healthy": not failed and all(finding.severity != "problem" for finding in findings),
        **_system(inventory, config.python),
        "variables": {
            name: os.environ[name] for name in (*_SHOWN_VARIABLES, *GRAPHICS_VARIABLES) if name in os.environ
        },
        "gpus": [_row(gpu) for gpu in inventory.gpus],
        "probes": {
            api: {"status": inventory.probe(api).status, "detail": inventory.probe(api).detail}
            for api in (*APIS, "osmesa")
        },
        "manifests": [
            {
                **dataclasses.asdict(one),
                "status": alone.status,
                "detail": alone.detail,
                "devices": len(alone.devices),
            }
            for one, alone in inventory.drivers.items()
        ],
        "findings": [
            {"severity": one.severity, "cause": one.cause, "fix": shell_lines(one.changes)}
            for one in findings
        ],
        "setups": setups,
        "trial": diagnosis and _trial(diagnosis),
    }


def _runner(config: DoctorConfig) -> Callable[[Variables], trials.TrialOutcome] | None:
    """A function that tries the command or the env under given variables. None if neither was named."""
    if config.command:
        return functools.partial(trials.try_command, config.command, config.timeout_s)
    names = ("env", "env_kwargs", "wrappers", "max_episode_steps", "gpus", "python", "render", "action_mask")
    settings = {name: getattr(config, name) for name in names}
    limits = {"start_timeout_s": config.timeout_s, "step_timeout_s": config.timeout_s}
    return functools.partial(trials.try_env, {**settings, **limits}) if config.env else None


def _system(inventory: Inventory, python: str | None) -> Report:
    probe, instructions = inventory.probe("packages"), fused.instruction_set()
    drivers = {"NVIDIA driver": "nvml", "CUDA driver": "cuda", "Vulkan loader": "vulkan"}
    versions = {
        "corral": VERSION,
        "python": platform.python_version(),
        **({"simulators' python": probe.version} if python else {}),
        **probe.packages,
        **{
            name: inventory.probe(api).version
            for name, api in drivers.items()
            if inventory.probe(api).version
        },
    }
    limits = {"open_files": resource.RLIMIT_NOFILE, "processes": resource.RLIMIT_NPROC}
    return {
        "platform": ", ".join([platform.platform(), *sorted(inventory.surroundings)]),
        "versions": versions,
        "engine": f"fused ({instructions})" if instructions else "torch (the C++ core is not built)",
        "resources": {
            "usable_cores": machine.usable_cores(),
            "cores": os.cpu_count(),
            "threads_per_worker": os.environ.get("OMP_NUM_THREADS", "1"),
            "available_memory_bytes": machine.available_memory(),
            **{name: _limit(kind) for name, kind in limits.items()},
        },
    }


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def _row(gpu: Gpu) -> Report:
    return {
        "name": gpu.name,
        "kind": gpu.kind,
        "uuid": gpu.uuid,
        "pci": gpu.pci,
        **{api: gpu.index(api) for api in APIS},
        "listed": {api: [device.index for device in devices] for api, devices in gpu.entries.items()},
    }


def _setup(inventory: Inventory, gpu: Gpu, variables: Variables) -> Report:
    """What the user's own script needs. These lines replace the user's choices, so those are set aside."""
    placement = plan.place(inventory, gpu, families.Needs(), undecided(variables))
    changes = {name: value for name, value in placement.variables.items() if value or name in variables}
    device = gpu.device("egl")
    versions = {"mujoco_3": "3", "mujoco_4": "4"}
    by_family = {}
    if device:
        ordinal = None if device.cuda is None else 0
        by_family = {
            name: families.egl_variables(device, major, ordinal)["mujoco"] for name, major in versions.items()
        }
        raw = families.egl_variables(device, "3", ordinal)
        by_family.update({name: raw[name] for name in ("dm_control", "robosuite", "pybullet", "pyrender")})
    return {
        "gpu": gpu.label,
        "exports": shell_lines(changes),
        "variables": by_family,
        "arguments": placement.arguments,
        "warnings": placement.warnings,
    }


def _about_images(outcome: trials.TrialOutcome, inventory: Inventory) -> list[Finding]:
    findings = []
    in_software = any(name in outcome.renderer for name in _SOFTWARE_RENDERERS)
    if in_software and inventory.visible:
        gpu = inventory.visible[0]
        cause = f"The env renders in software ({outcome.renderer}) while {gpu.label} is idle."
        if gpu.device("egl"):
            findings.append(
                Finding("warning", f"{cause} `corral doctor --gpus 0` prints the exports that use it.")
            )
        else:
            findings.append(Finding("warning", f"{cause} {causes.no_graphics(inventory, gpu, 'egl')}"))
    if outcome.black:
        cause = (
            "An image is all black. OpenGL draws nothing, with no error, from a thread other than the one "
            "that made its context: render in one thread. Else check the camera and the lights."
        )
        findings.append(Finding("warning", cause))
    return findings


def _trial(diagnosis: Diagnosis) -> Report:
    def attempt(one: Attempt) -> Report:
        failure = one.outcome.failure or ("the images are all black" if one.outcome.black else None)
        return {
            "label": one.label,
            "lines": shell_lines(one.changes),
            "failure": failure,
            "still_running": one.outcome.still_running,
        }

    outcome = diagnosis.outcome
    known = recognise(f"{outcome.failure}\n{outcome.output}") if outcome.failure else []
    return {
        **dataclasses.asdict(outcome),
        "known_errors": [dataclasses.asdict(one) for one in known],
        "ruled_out": [attempt(one) for one in diagnosis.ruled_out],
        "fix": diagnosis.fix and attempt(diagnosis.fix),
        "intermittent": diagnosis.intermittent,
    }
