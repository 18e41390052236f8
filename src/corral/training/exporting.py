"""`export`: writes a run's policy for use without Corral, or its schedule for another run."""

import functools
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from corral import storage
from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import Source
from corral.errors import ConfigError
from corral.pbt.schedule import export_schedule
from corral.runs import choice
from corral.runs.deployment import read_deployment
from corral.runs.folder import RunFolder
from corral.training.evaluation.scoring import trained_agent
from corral.training.observers.observation_sample import seen_by
from corral.training.progress import counted


def export(
    folder: str | Path,
    out: str | Path,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    agent: str | None = None,
    float32: bool = False,
    opset: int | None = None,
    encoder: Source | None = None,
    actor: Source | None = None,
    critic: Source | None = None,
    algo: Source | None = None,
    trust: bool = False,
) -> Path:
    """Write the policy that `load` gives as FILE.onnx, FILE.pt (TorchScript) or FILE.h (C), and return that path.

    The file is checked against the policy. FILE.toml gets the member's PBT schedule.
    For ONNX, `float32` takes every input as one, and `opset` is the version of its operators.
    """
    code = {"encoder": encoder, "actor": actor, "critic": critic, "algo": algo}
    write_export(folder, out, member, snapshot, agent, float32, opset, code, trust)
    return storage.given_path("out", out)


def write_export(
    folder: str | Path,
    out: str | Path,
    member: int | None,
    snapshot: str | int | None,
    agent: str | None,
    float32: bool,
    opset: int | None,
    code: Mapping[str, Source | None],
    trust: bool,
) -> list[str]:
    """Returns what there is to say about the file."""
    file = storage.output_file(out, ".onnx", ".pt", ".h", ".toml")
    float32 = checked("float32", float32, values.switch)
    if file.suffix != ".onnx" and (float32 or opset is not None):
        raise ConfigError(f"{'--float32' if float32 else '--opset'} is for FILE.onnx. Leave it out.")
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    member = run.chosen_member(saved, member)
    if file.suffix == ".toml":
        changes = export_schedule(run, saved, member, file, trust) - 1
        return [
            f"Wrote the schedule of member {member} to {file}. Its settings change {counted(changes, 'time')}.",
            f"To train one agent on it: corral train --config {shlex.quote(str(file))}",
        ]
    trained = trained_agent(run, saved, member, agent, trust, **code)
    agreement, usage = _exporter(file.suffix, run, float32, opset)(trained, file, seen_by(saved, agent))
    real = f"{agreement.real_rows} observations that the run saw, and on " if agreement.real_rows else ""
    sentences = [
        f"Wrote member {member} at step {choice.step_of(saved, member):,} to {file}.",
        choice.reason(saved, member),
        usage,
        f"It agrees with corral.load to {agreement.error:.1e}, on {real}made-up observations.",
    ]
    return [sentence for sentence in sentences if sentence]


def _exporter(suffix: str, run: RunFolder, float32: bool, opset: int | None) -> Callable[..., Any]:
    """Each is slow to import."""
    if suffix == ".pt":
        from corral.policy.torch.export.torchscript import export_torchscript

        return export_torchscript
    if suffix == ".h":
        from corral.policy.torch.export.header import export_header

        return export_header
    from corral.policy.torch.export.onnx import export_onnx

    return functools.partial(export_onnx, float32=float32, opset=opset, deployment=read_deployment(run))
