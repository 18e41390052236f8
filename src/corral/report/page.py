"""Pieces of HTML, in which all text stays text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from corral.terminal import printable

_HEAD = """<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>Corral report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">"""
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 1150px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dee4 } figure { margin: 0 } svg { width: 100%; height: auto }
figcaption { font-weight: 600; font-size: 14px } table { border-collapse: collapse; margin: .5em 0 }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #eaeef2 }
td { overflow-wrap: anywhere }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)); gap: 1em }
pre { background: #f6f8fa; padding: .8em; overflow-x: auto; font-size: 13px } summary { cursor: pointer }
"""


def whole(body: Iterable[str]) -> str:
    return f"{_HEAD}<style>{_STYLE}</style></head><body>{''.join(body)}</body></html>"


def text(value: Any) -> str:
    return html.escape(printable(str(value)))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [
        [f"<th>{name}</th>" for name in header],
        *([f"<td>{text(cell)}</td>" for cell in row] for row in rows),
    ]
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in cells) + "</table>"


def figure(caption: str, chart: str) -> str:
    return f"<figure><figcaption>{text(caption)}</figcaption>{chart}</figure>"


def grid(figures: Iterable[str]) -> str:
    return f"<div class='grid'>{''.join(figures)}</div>"


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{text(summary)}</summary><pre>{text(content)}</pre></details>"
