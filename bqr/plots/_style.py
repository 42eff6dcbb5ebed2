"""What all plots share: colours, axes, legends, and the escaping of users' text."""

import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Polygon

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's palette for colour-blind readers, less its faint yellow."""
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"


def plain(text: object) -> str:
    """Escape text, so that $ starts no formula and a leading _ does not hide a legend entry."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def axes(ax: Axes | None) -> Axes:
    """Return the user's axes, or those of a new figure."""
    if ax is None:
        return plt.subplots(figsize=(8.5, 4.8), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, or None; got {type(ax).__name__}.")
    return ax


def highlighted(count: int) -> np.ndarray:
    """Pick the quantiles that get a colour and a legend entry: all of a few, or five of many."""
    if count <= len(COLOURS):
        return np.arange(count)
    return np.round(np.linspace(0, count - 1, 5)).astype(int)


def finish(
    ax: Axes, xlabel: str, ylabel: str, title: str, legend: Mapping[str, Any], *, full: bool = False
) -> Axes:
    """Label the axes, and add a legend from labels and their handles. All text is escaped here.

    `full` says that the plot has no empty corner for the legend.
    """
    ax.set_xlabel(plain(xlabel))
    ax.set_ylabel(plain(ylabel))
    width = max(int(13 * ax.bbox.width / ax.figure.dpi), 30)
    lines = [textwrap.fill(line, width) for line in title.splitlines()]
    ax.set_title(plain("\n".join(lines)), fontsize="medium")
    if legend:
        # Only a constrained layout makes room beside the axes.
        beside = ax.figure.get_constrained_layout() and (full or ax.bbox.width > 6 * ax.figure.dpi)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {}
        add_legend(ax, legend, frameon=not beside, **place)
    return ax


def add_legend(ax: Axes, legend: Mapping[str, Any], **options: Any) -> None:
    """Draw a legend. Its handles are labelled and join the axes, so `ax.legend()` finds them."""
    for label, handle in legend.items():
        handle.set_label(plain(textwrap.fill(label, 36)))
        if isinstance(handle, Artist) and handle.axes is None:
            ax.add_artist(handle).set_in_layout(False)
    ax.legend(handles=list(legend.values()), fontsize="small", **options)


def swatch(**style: Any) -> Polygon:
    """Make a patch that shows only in a legend."""
    return Polygon(np.empty((0, 2)), **style)
