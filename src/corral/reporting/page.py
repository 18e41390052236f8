"""Pieces of HTML, in which all text stays text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from corral.terminal import printable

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
pre { background: #f6f8fa; padding: .8em; overflow-x: auto; font-size: 13px } summary { cursor: pointer }
svg, video { width: 100%; height: auto; display: block } svg text { font-size: 11.5px; fill: #424a53 }
svg path { fill: none; stroke-linejoin: round } .rules { stroke: #eaeef2 } .axis { stroke: #8c959f }
.band { opacity: .2 } .legend { margin: 0; font-size: 13px; text-align: center }
.legend span { display: inline-block; margin: 0 .7em }
.legend i { display: inline-block; width: 18px; height: 3px; margin: 0 5px 3px 0; print-color-adjust: exact }
"""


def whole(body: Iterable[str]) -> str:
    return f"{_HEAD}<style>{_STYLE}</style></head><body>{''.join(body)}</body></html>"


def text(value: Any) -> str:
    return html.escape(printable(str(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [
        [f"<th>{text(name)}</th>" for name in header],
        *([f"<td>{text(cell)}</td>" for cell in row] for row in rows),
    ]
    lines = "".join(f"<tr>{''.join(row)}</tr>" for row in cells)
    return f"<div class='table'><table>{lines}</table></div>"


def figure(caption: str, chart: str) -> str:
    return f"<figure><figcaption>{text(caption)}</figcaption>{chart}</figure>"


def grid(figures: Iterable[str], style: str = "") -> str:
    return f"<div class='grid {style}'>{''.join(figures)}</div>"


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{text(summary)}</summary><pre>{text(content)}</pre></details>"
