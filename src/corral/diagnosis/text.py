"""The report as plain text that survives a paste: no colour, and no shell line is ever wrapped."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from corral.devices.inventory import APIS, TITLES
from corral.devices.known_errors import KnownError
from corral.diagnosis.checkup import Report
from corral.terminal import printable

_WIDTH = 100
_OUTPUT_LINES = 15
_FAMILIES = {
    "mujoco_3": "MuJoCo 3, mjlab",
    "mujoco_4": "MuJoCo 4",
    "pybullet": "PyBullet",
    "habitat": "Habitat",
    "maniskill": "ManiSkill",
    "sapien": "sapien.Device",
    "isaac_gym": "IsaacGymEnvs",
    "isaac_lab": "Isaac Lab",
}


def as_text(report: Report) -> str:
    blocks = [
        _system(report),
        _devices(report),
        _manifests(report["manifests"]),
        *map(_setup, report["setups"]),
        *map(_finding, report["findings"]),
        *(_trial(report["trial"]) if report["trial"] else ()),
        ["Only warnings." if report["findings"] else "No problems found."] if report["healthy"] else [],
    ]
    return printable("\n\n".join(text for block in blocks if (text := "\n".join(block))))


def _system(report: Report) -> list[str]:
    resources = report["resources"]
    limits = [
        f"{resources[name] or 'unlimited'} {name.replace('_', ' ')}" for name in ("open_files", "processes")
    ]
    rows = {
        "Platform": report["platform"],
        "Versions": ", ".join(
            f"{name} {version}".replace(" ", "\xa0") for name, version in report["versions"].items()
        ),
        "Engine": report["engine"],
        "Resources": f"{resources['usable_cores']} of {resources['cores']} cores usable, "
        f"threads per worker: {resources['threads_per_worker']}, "
        f"{resources['available_memory_bytes'] / 1e9:.1f} GB of memory available",
        "Limits": ", ".join(limits),
        "Variables": " ".join(f"{name}={value!r}" for name, value in report["variables"].items())
        or "none set",
    }
    return [_wrap(text, f"{title:11}").replace("\xa0", " ") for title, text in rows.items()]


def _devices(report: Report) -> Iterator[str]:
    def number(gpu: Report, api: str) -> str:
        listed = gpu["listed"].get(api, [])
        if not listed:
            return "hidden" if api == "cuda" and gpu["nvml"] is not None and masked else "-"
        return ",".join(map(str, listed)) + (" (closed)" if gpu[api] is None else "")

    masked = "CUDA_VISIBLE_DEVICES" in report["variables"]
    rows = [
        [
            gpu["name"] + (f" [{gpu['kind']}]" if gpu["kind"] != "gpu" else ""),
            *(number(gpu, api) for api in APIS),
            gpu["pci"] or "-",
            gpu["uuid"]
            or ("-" if gpu["pci"] or gpu["kind"] == "software" else "no identity, so not matched"),
        ]
        for gpu in report["gpus"]
    ]
    if rows:
        yield from _table([["Device", *(TITLES[api] for api in APIS), "PCI", "UUID"], *rows])
    absent = [TITLES[api] for api, probe in report["probes"].items() if probe["status"] == "absent"]
    if all(gpu["kind"] == "software" for gpu in report["gpus"]):
        yield "No GPU was found. Corral does not need one."
    if absent:
        yield f"Not installed: {', '.join(absent)}."


def _manifests(manifests: Sequence[Report]) -> list[str]:
    def state(one: Report) -> str:
        count = f"{one['devices'] or 'no'} device{'s' * (one['devices'] != 1)}"
        verdict = {"ok": f"loads, {count}", "absent": one["defect"] or "does not load"}
        return str(verdict.get(one["status"], one["detail"])) + ("" if one["in_use"] else " (not in use)")

    rows = [[TITLES[one["api"]], one["path"], state(one)] for one in manifests]
    return _table([["Driver", "Manifest", "Alone"], *rows]) if rows else []


def _setup(setup: Report) -> Iterator[str]:
    def call(arguments: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())

    yield f"To put your own script's compute and graphics on {setup['gpu']}:"
    yield from _indented(setup["exports"])
    yield "It is then cuda:0, and each simulator takes:"
    rows = [
        [_FAMILIES.get(family, family), f"os.environ[{name!r}] = {value!r}, after the import"]
        if family == "robosuite"
        else [_FAMILIES.get(family, family), f"export {name}={value}"]
        for family, variables in setup["variables"].items()
        for name, value in variables.items()
    ]
    rows += [[_FAMILIES.get(family, family), call(own)] for family, own in setup["arguments"].items()]
    graphics = setup["arguments"]["isaac_gym"]["graphics_device_id"]
    rows.append(["Isaac Gym", f"gym.create_sim(0, {graphics}, gymapi.SIM_PHYSX, sim_params)"])
    yield from _indented(_table(rows))
    yield from (_wrap(warning, "Warning: ") for warning in setup["warnings"])


def _finding(finding: Report) -> list[str]:
    return [_wrap(finding["cause"], f"{finding['severity'].title()}: "), *_indented(finding["fix"])]


def _trial(trial: Report) -> Iterator[list[str]]:
    passed = [f"Passed: {', '.join(trial['passed'])}."] if trial["passed"] else []
    if not trial["failure"]:
        busy = "The command was still at work, with no failure, when its time was up."
        drawn = [f"OpenGL renderer: {trial['renderer']}"] if trial["renderer"] else []
        chosen = [f"MUJOCO_GL in the worker: {trial['backend']}"] if trial["backend"] else []
        played = f"Checked its contract over {trial['steps']:,} random steps; episodes ended: {trial['episodes']:,}."
        yield (
            [*passed, played, *drawn, *chosen]
            if passed
            else [busy if trial["still_running"] else "The command succeeded."]
        )
        return
    subject = f"Failed in {trial['phase']}: " if trial["phase"] else "The command failed: "
    library = [f"Faulting library: {trial['library']}"] if trial["library"] else []
    yield [*passed, _wrap(trial["failure"], subject, "  "), *library]
    lines = [
        line
        for line in trial["output"].splitlines()
        if line.strip(" ^~") and not line.startswith("Extension modules")
    ]
    yield ["End of its output:", *(f"  | {line}" for line in lines[-_OUTPUT_LINES:])] if lines else []
    yield [_wrap(str(KnownError(**one)), "Known error: ", "  ") for one in trial["known_errors"]]
    tried = [f"  {one['label']}: {_verdict(one['failure'], trial['failure'])}" for one in trial["ruled_out"]]
    yield ["Tried and ruled out:", *tried] if tried else []
    if fix := trial["fix"]:
        result = "it ran until its time was up" if fix["still_running"] else "it worked"
        yield [
            f"Verified fix: {fix['label']}. With these lines {result}, and without them it failed again.",
            *_indented(fix["lines"]),
        ]
    elif trial["intermittent"]:
        yield ["It later passed with no change, so the failure is intermittent and no fix can be verified."]
    elif not trial["mistake"]:
        yield ["No change of variables or drivers helped. The cause is likely in the code or its packages."]


def _verdict(failure: str, original: str) -> str:
    return "same failure" if failure == original else textwrap.shorten(failure, _WIDTH)


def _wrap(text: str, label: str, indent: str | None = None) -> str:
    following = " " * len(label) if indent is None else indent
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=label,
        subsequent_indent=following,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
