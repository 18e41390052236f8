"""`corral report`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="Run folders, or a study: a folder of runs. Several are compared.",
    )
    parser.add_argument(
        "--out",
        dest="file",
        metavar="PATH",
        help="The page; FILE.csv, FILE.tex or FILE.json for only its results; or a folder for all of these, and each "
        "figure as SVG and PDF. Default: report.html in the first folder.",
    )


def run(arguments: argparse.Namespace) -> int:
    from corral.reporting.reports import report
    from corral.terminal import printable

    print(printable(f"Wrote {report(arguments.folders, out=arguments.file or None).path}"))
    return 0
