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
        help="FILE.onnx for the policy, or FILE.toml for its schedule of settings.",
    )


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.pbt.schedule import export_schedule
    from corral.runs.folder import RunFolder
    from corral.terminal import printable
    from corral.training.evaluation import chosen_member, load

    file = storage.output_file(arguments.file, ".onnx", ".toml")
    if file.suffix == ".toml":
        folder = RunFolder.open(arguments.folder)
        snapshot = folder.snapshots.open(arguments.snapshot)
        member = chosen_member(folder, snapshot, arguments.member)
        changes = export_schedule(folder, snapshot, member, file) - 1
        print(
            printable(
                f"Wrote the schedule of member {member} to {file}. Its settings change {changes} times."
            )
        )
        print(printable(f"To train one agent on it: corral train --config {shlex.quote(str(file))}"))
        return 0

    from corral.policy.torch.export import export

    policy = load(arguments.folder, member=arguments.member, snapshot=arguments.snapshot)
    error = export(policy.spec, policy.weights, policy.member, file)
    print(printable(f"Wrote member {policy.member} to {file}. onnxruntime agrees with torch to {error:.1e}."))
    return 0
