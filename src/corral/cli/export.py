"""`corral export`."""

import argparse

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
    from corral.terminal import printable
    from corral.training.exporting import write_export

    chosen = {
        name: getattr(arguments, name)
        for name in ("member", "snapshot", "agent", "float32", "opset", "trust")
    }
    for sentence in write_export(arguments.folder, arguments.file, code={}, **chosen):
        print(printable(sentence))
    return 0
