"""`corral report`."""

import argparse
from pathlib import Path

from corral.errors import ConfigError, SnapshotError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="Run folders. Several are compared.")
    parser.add_argument(
        "--out",
        dest="file",
        metavar="FILE",
        help="The page, or as FILE.csv or FILE.json only its results. Default: report.html in the first folder.",
    )


def run(arguments: argparse.Namespace) -> int:
    from corral import storage
    from corral.reporting.files import require_own_records
    from corral.reporting.render import FORMS
    from corral.runs.folder import RunFolder
    from corral.terminal import printable

    for folder in arguments.folders:
        require_own_records(folder)
    folders = RunFolder.open_several(arguments.folders)
    file = storage.output_file(arguments.file or Path(arguments.folders[0], "report.html"), *FORMS)
    if file.suffix == ".json" and _is_a_runs_own(file):
        raise ConfigError(f"{file} is a file of a run. Choose another name, such as results.json.")
    storage.write_atomically(file, FORMS[file.suffix](folders).encode(errors="replace"))
    print(printable(f"Wrote {file}"))
    return 0


def _is_a_runs_own(file: Path) -> bool:
    from corral import storage

    try:
        return storage.is_file(file) and bool(storage.read_record(file))
    except SnapshotError:
        return False
