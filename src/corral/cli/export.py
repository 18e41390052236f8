"""`corral export`."""

import argparse

from corral.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser)
    parser.add_argument("--out", dest="file", metavar="FILE.onnx", required=True, help="The file to write.")


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.pool.incident import printable
    from corral.runs.export import export
    from corral.training.evaluation import load

    file = storage.output_file(arguments.file, ".onnx")
    policy = load(arguments.folder, arguments.member, arguments.snapshot)
    error = export(policy.spec, policy.weights, policy.member, file)
    print(printable(f"Wrote member {policy.member} to {file}. onnxruntime agrees with torch to {error:.1e}."))
    return 0
