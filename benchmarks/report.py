"""Markdown for the benchmarks' results."""

import os
import platform

import pandas as pd

import bqr


def section(title: str, table: pd.DataFrame, note: str = "") -> str:
    """Set a table of text under a heading, with columns that line up in a terminal too."""
    cells = [[str(cell) for cell in row] for row in [table.columns, *table.fillna("").to_numpy()]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    return "\n\n".join(filter(None, [f"## {title}", note, "\n".join(lines)])) + "\n"


def verdict(met: bool) -> str:
    """Say whether a target is met."""
    return "met" if met else "**missed**"


def machine() -> str:
    """Describe what the benchmark ran on."""
    return (
        f"bqr {bqr.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    )
