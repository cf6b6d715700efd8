"""The parts of a self-contained HTML report, for a run or a sweep. Each function takes plain text, and escapes it."""

import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from edgenet.formats import plots
from edgenet.formats.tables import csv_text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 900px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.6em 0 .4em } figure { margin: 0 }
th { text-align: left; padding-right: 1.5em; font-weight: 500; vertical-align: top; overflow-wrap: normal }
.rows { overflow-x: auto } .rows table { border-collapse: collapse } .rows th { font-weight: 600 }
.rows td { padding-right: 1.5em; border-top: 1px solid #ddd; white-space: nowrap }
.warning { background: #fff3cd; padding: .4em .8em } pre { overflow-x: auto; font-size: 13px }
.narrow { display: none; max-width: 460px }
@media (max-width: 780px) { .narrow { display: block } .wide { display: none } }
"""


class Link(NamedTuple):
    text: str
    address: str


def page(title: str, warnings: Iterable[str], parts: Iterable[str]) -> str:
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            f"<title>edgenet: {escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
            *(f'<p class="warning">{escape(text)}</p>' for text in warnings),
            *parts,
            "</html>\n",
        ]
    )


def figure(title: str, chart: plots.Chart) -> str:
    """Draws the chart twice, for a wide screen and for a phone, because a scaled-down chart cannot be read."""
    name, svg = re.sub(r"\W+", "-", title.lower()).strip("-"), chart.svg()
    links = [
        _download(f"{name}.svg", "image/svg+xml", svg),
        _download(f"{name}.csv", "text/csv", csv_text(chart.rows())),
    ]
    return (
        f'<figure id="{name}"><h2>{escape(title)}</h2><div class="wide">{svg}</div>'
        f'<div class="narrow">{chart.svg(plots.NARROW)}</div>'
        f"<figcaption>Save as {' or '.join(links)}</figcaption></figure>"
    )


def _download(file: str, media: str, text: str) -> str:
    address = f"data:{media};base64,{b64encode(text.encode()).decode()}"
    return f'<a download="{file}" href="{address}">{file[-3:].upper()}</a>'


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | list[Link]]]) -> str:
    def cell(value: str | list[Link]) -> str:
        if isinstance(value, str):
            return escape(value)
        return " ".join(f'<a href="{escape(link.address)}">{escape(link.text)}</a>' for link in value)

    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{cell(value)}</td>" for value in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<h2>{escape(title)}</h2><div class="rows"><table>{body}</table></div>'
