"""Text and HTML for people to read. Users' text is escaped in the HTML."""

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from bqr._reports.findings import WIDTH

_MOST_ROWS = 30


class Card(NamedTuple):
    """A title, named facts, an optional table, and notes."""

    title: str
    facts: dict[str, str]
    table: pd.DataFrame | None = None
    notes: Sequence[str] = ()

    def text(self) -> str:
        """Lay the card out as plain text."""
        lines = [textwrap.fill(self.title, WIDTH)]
        pad = max(map(len, self.facts), default=0) + 2
        for name, fact in self.facts.items():
            first, rest = f"  {name:<{pad}}", " " * (pad + 2)
            lines.append(textwrap.fill(fact, WIDTH, initial_indent=first, subsequent_indent=rest))
        if self.table is not None:
            lines.append(
                self.table.to_string(float_format=_number, max_rows=_MOST_ROWS, line_width=WIDTH)
            )
        return "\n".join(lines + [textwrap.fill(note, WIDTH) for note in self.notes])

    def html(self) -> str:
        """Lay the card out for a notebook. The classes stop MathJax from reading $ as a formula."""
        left = ' style="text-align: left"'
        facts = "".join(
            f"<tr><th{left}>{name}</th><td{left}>{html.escape(fact)}</td></tr>"
            for name, fact in self.facts.items()
        )
        parts = [f"<p><strong>{html.escape(self.title)}</strong></p>"]
        if facts:
            parts.append(f"<table>{facts}</table>")
        if self.table is not None:
            parts.append(self.table.to_html(float_format=_number, max_rows=_MOST_ROWS, border=0))
        parts += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class NotedTable(pd.DataFrame):
    """A DataFrame that prints between ``attrs["title"]`` and ``attrs["notes"]``.

    Whatever is computed from it is a plain DataFrame.
    """

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()

    def _card(self) -> Card:
        return Card(self.attrs.get("title", ""), {}, self, self.attrs.get("notes", ()))


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
