"""`corral export`."""

import argparse
import functools
import shlex

from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser)
    parser.add_argument(
        "--out",
        dest="file",
        metavar="FILE",
        required=True,
        help="FILE.onnx, FILE.pt (TorchScript) or FILE.h (C) for the policy, or FILE.toml for its schedule.",
    )
    parser.add_argument("--agent", metavar="NAME", help="In a game with several policies: whose to write.")
    parser.add_argument("--float32", action="store_true", help="For ONNX: take every input as float32.")
    parser.add_argument(
        "--opset", type=int, metavar="N", help="For ONNX: the version of its operators. Default: 18."
    )
    flags.add_trust(parser)


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.errors import ConfigError
    from corral.pbt.schedule import export_schedule
    from corral.policy.trained import Trained
    from corral.runs import choice
    from corral.runs.deployment import read_deployment
    from corral.runs.folder import RunFolder
    from corral.runs.trust import require_for_policy
    from corral.terminal import printable
    from corral.training.observers.observation_sample import seen_by

    file = storage.output_file(arguments.file, ".onnx", ".pt", ".h", ".toml")
    if file.suffix != ".onnx" and (arguments.float32 or arguments.opset is not None):
        raise ConfigError(
            f"{'--float32' if arguments.float32 else '--opset'} is for FILE.onnx. Leave it out."
        )
    folder = RunFolder.open(arguments.folder)
    snapshot = folder.snapshots.open(arguments.snapshot)
    member = folder.chosen_member(snapshot, arguments.member)
    if file.suffix == ".toml":
        changes = export_schedule(folder, snapshot, member, file, arguments.trust) - 1
        print(
            printable(
                f"Wrote the schedule of member {member} to {file}. Its settings change {changes} times."
            )
        )
        print(printable(f"To train one agent on it: corral train --config {shlex.quote(str(file))}"))
        return 0

    require_for_policy(folder, snapshot, arguments.trust)
    weights, state = snapshot.groups["weights"], snapshot.groups["learner"]
    trained = Trained.of_member(snapshot.policy, weights, state, member, arguments.agent)
    seen = seen_by(snapshot, arguments.agent)
    if file.suffix == ".pt":
        from corral.policy.torch.export.torchscript import export_torchscript as export
    elif file.suffix == ".h":
        from corral.policy.torch.export.header import export_header as export
    else:
        from corral.policy.torch.export.onnx import export_onnx

        options = {
            "float32": arguments.float32,
            "opset": arguments.opset,
            "deployment": read_deployment(folder),
        }
        export = functools.partial(export_onnx, **options)
    agreement, usage = export(trained, file, seen)
    print(printable(f"Wrote member {member} at step {choice.step_of(snapshot, member):,} to {file}."))
    if reason := choice.reason(snapshot, member):
        print(printable(reason))
    if usage:
        print(printable(usage))
    real = f"{agreement.real_rows} observations that the run saw, and on " if agreement.real_rows else ""
    print(f"It agrees with corral.load to {agreement.error:.1e}, on {real}made-up observations.")
    return 0
