"""Run the manual's examples, and write their real output and pictures into the pages.

    python docs/refresh.py [PAGE ...]

An example is a ``python`` block. What it prints goes in a ``text`` block after it, and the figure
that it draws goes in the picture that the page shows next. A page's examples share their variables.
"""

import contextlib
import io
import re
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

import bqr

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_LINES = r"(?:(?!```).*\n)*"
EXAMPLE = re.compile(
    rf"^(?P<block>```python\n(?P<code>{_LINES})```\n)"
    rf"(?:\n```text\n(?P<output>{_LINES})```\n)?"
    r"(?P<image>\n!\[[^]]*\]\((?P<picture>[^)]+)\)\n)?",
    re.MULTILINE,
)
_WIDTH = 100


class Result(NamedTuple):
    """An `example`, what it `printed` after any warnings from bqr, and its last `figure`."""

    example: re.Match[str]
    printed: str
    figure: Figure | None


def run(page: Path) -> Iterator[Result]:
    """Run a page's examples from top to bottom, in the current folder and with no screen."""
    text = page.read_text(encoding="utf-8")
    namespace: dict[str, Any] = {"__name__": "__main__"}
    plt.switch_backend("agg")
    for example in EXAMPLE.finditer(text):
        # With this padding, a traceback shows the page's own lines.
        padding = "\n" * text.count("\n", 0, example.start("code"))
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            warnings.catch_warnings(record=True) as caught,
            pd.option_context("display.width", _WIDTH, "display.max_columns", None),
        ):
            warnings.simplefilter("always", bqr.BqrWarning)
            exec(compile(padding + example["code"], page, "exec"), namespace)
        lines = [
            textwrap.fill(f"{warning.category.__name__}: {warning.message}", _WIDTH)
            for warning in caught
            if issubclass(warning.category, bqr.BqrWarning)
        ]
        lines += [line.rstrip() for line in printed.getvalue().splitlines()]
        figure = plt.gcf() if plt.get_fignums() else None
        yield Result(example, "".join(f"{line}\n" for line in lines), figure)
        plt.close("all")


def refresh(page: Path) -> None:
    """Rewrite one page's output and pictures."""
    text, pieces, end = page.read_text(encoding="utf-8"), [], 0
    for example, printed, figure in run(page):
        output = f"\n```text\n{printed}```\n" if printed else ""
        pieces += [text[end : example.start()], example["block"], output, example["image"] or ""]
        end = example.end()
        if figure and example["picture"]:
            _save(figure, page.parent / example["picture"])
    page.write_text("".join([*pieces, text[end:]]), encoding="utf-8")


def _save(figure: Figure, path: Path) -> None:
    """Save a figure with a palette, which makes the file a third of the size."""
    figure.savefig(whole := io.BytesIO(), dpi=100, bbox_inches="tight")
    colours = Image.open(whole).convert("RGB")
    colours.quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            refresh(page)
