"""Makes any text safe inside HTML or SVG."""

import html
import re
from typing import Any

from corral.terminal import printable

_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")


def text(value: Any) -> str:
    return html.escape(_NOT_IN_XML.sub("?", printable(str(value))))
