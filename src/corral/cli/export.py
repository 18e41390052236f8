"""`corral export`."""

import argparse
import shlex

from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser)
    parser.add_argument(
        "--out",
        dest="file",
        metavar="FILE",
        required=True,
        help="FILE.onnx or FILE.pt (TorchScript) for the policy, or FILE.toml for its schedule of settings.",
    )
    parser.add_argument("--agent", metavar="NAME", help="In a game with several policies: whose to write.")
    parser.add_argument("--float32", action="store_true", help="For ONNX: take every input as float32.")


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.errors import ConfigError
    from corral.pbt.schedule import export_schedule
    from corral.runs.folder import RunFolder
    from corral.terminal import printable
    from corral.training.evaluation import load

    file = storage.output_file(arguments.file, ".onnx", ".pt", ".toml")
    if arguments.float32 and file.suffix != ".onnx":
        raise ConfigError("--float32 is for FILE.onnx. TorchScript takes any dtype as it is.")
    if file.suffix == ".toml":
        folder = RunFolder.open(arguments.folder)
        snapshot = folder.snapshots.open(arguments.snapshot)
        member = folder.chosen_member(snapshot, arguments.member)
        changes = export_schedule(folder, snapshot, member, file) - 1
        print(
            printable(
                f"Wrote the schedule of member {member} to {file}. Its settings change {changes} times."
            )
        )
        print(printable(f"To train one agent on it: corral train --config {shlex.quote(str(file))}"))
        return 0

    from corral.policy.torch.export import export_onnx, export_torchscript

    policy = load(
        arguments.folder, member=arguments.member, snapshot=arguments.snapshot, agent=arguments.agent
    )
    error = (
        export_torchscript(policy, file)
        if file.suffix == ".pt"
        else export_onnx(policy, file, arguments.float32)
    )
    print(printable(f"Wrote member {policy.member} to {file}. It agrees with corral.load to {error:.1e}."))
    return 0
