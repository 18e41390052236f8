"""`corral spread`."""

import argparse
import math
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.cli import train
from corral.config import values
from corral.config.settings import checked

_LINE_INTERVAL_S = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--groups", metavar="N", help="Default: one on each GPU, or if none is used on each node."
    )
    train.add_settings(parser)
    parser.usage = "corral spread ENV --population P [--groups N] [--out DIR] [the flags of corral train]"


def run(arguments: argparse.Namespace) -> int:
    from corral.pbt import spread

    groups = arguments.groups and checked("groups", arguments.groups, values.whole(1, 4096))
    return follow(spread.plan(train.settings_of(arguments), groups), {}, arguments.trust)


def follow(folder: Path, changes: Mapping[str, Any], trust: bool) -> int:
    from corral.pbt import spread
    from corral.reporting.reports import report
    from corral.runs.folder import RunFolder
    from corral.terminal import printable

    shown: dict[str, tuple[float, str]] = {}

    def show(name: str, line: str) -> None:
        at, before = shown.get(name, (-math.inf, ""))
        if line != before and time.monotonic() > at + _LINE_INTERVAL_S:
            shown[name] = time.monotonic(), line
            print(printable(f"{name}: {line}"), flush=True)

    print(printable(f"Results go to {folder}"), flush=True)
    folder = spread.run(folder, changes, show, trust)
    page = report(folder).path
    print(printable(f"Done. The best member is in {RunFolder.open(folder).path.name}."))
    print(printable(f"  Report: {page}"))
    print(printable(f"  Score:  corral eval {shlex.quote(str(folder))}"))
    return 0
