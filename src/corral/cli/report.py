"""`corral report`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="Run folders. Several are drawn together.")
    parser.add_argument(
        "--out", dest="file", metavar="FILE", help="Default: report.html in the first folder."
    )


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.report.render import render
    from corral.runs.folder import RunFolder
    from corral.terminal import printable

    folders = [one for folder in dict.fromkeys(arguments.folders) for one in RunFolder.open_all(folder)]
    file = storage.output_file(arguments.file or Path(arguments.folders[0], "report.html"), ".html")
    storage.write_atomically(file, render(folders).encode(errors="replace"))
    print(printable(f"Wrote {file}"))
    return 0
