"""Pieces of HTML, in which all text stays text."""

import dataclasses
import html
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from corral.reporting.axes import Chart
from corral.reporting.markup import text

_HEAD = """<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>Corral report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; media-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">"""
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 1150px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dee4 } figure { margin: 0 }
figcaption { font-weight: 600; font-size: 14px; overflow-wrap: anywhere }
.table { overflow-x: auto } table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #eaeef2 }
td { overflow-wrap: break-word; min-width: 4em; max-width: 60em } .note { color: #57606a; font-size: 13px }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em; margin: 1em 0 }
.halves { grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
.panels { grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)) } html { background: white }
pre { background: #f6f8fa; padding: .8em; overflow-x: auto; font-size: 13px } summary { cursor: pointer }
svg, video { width: 100%; height: auto; display: block }
.legend { margin: 0; font-size: 13px; text-align: center }
.legend span { display: inline-block; margin: 0 .7em }
.legend i { display: inline-block; width: 18px; height: 3px; margin: 0 5px 3px 0; print-color-adjust: exact }
"""


@dataclasses.dataclass(frozen=True)
class Figure:
    caption: str
    chart: Chart
    topic: str = ""
    """What its file's name begins with, where the caption does not tell it from others."""

    def __str__(self) -> str:
        return captioned(self.caption, str(self.chart))


@dataclasses.dataclass(frozen=True)
class Grid:
    cells: Sequence[Figure | str]
    style: str = ""

    def __str__(self) -> str:
        return f"<div class='grid {self.style}'>{''.join(map(str, self.cells))}</div>" * bool(self.cells)


Part = str | Figure | Grid
"""Of a page. One that is a string is HTML."""


def whole(body: Iterable[Part]) -> str:
    return f"{_HEAD}<style>{_STYLE}</style></head><body>{''.join(map(str, body))}</body></html>"


def framed(body: Iterable[Part]) -> str:
    """The whole page as a piece of another, such as a notebook, whose styles it then leaves alone."""
    size = "width: 100%; height: 720px; border: 0; resize: vertical"
    return (
        f'<iframe sandbox title="Corral report" style="{size}" srcdoc="{html.escape(whole(body))}"></iframe>'
    )


def figures_in(body: Iterable[Part]) -> Iterator[Figure]:
    cells = (cell for part in body for cell in (part.cells if isinstance(part, Grid) else [part]))
    return (cell for cell in cells if isinstance(cell, Figure))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [
        [f"<th>{text(name)}</th>" for name in header],
        *([f"<td>{text(cell)}</td>" for cell in row] for row in rows),
    ]
    lines = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
    return f"<div class='table'><table>{lines}</table></div>"


def captioned(caption: str, content: str) -> str:
    return f"<figure><figcaption>{text(caption)}</figcaption>{content}</figure>"


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{text(summary)}</summary><pre>{text(content)}</pre></details>"
