"""What all plots share: colours, axes, legends, and the escaping of users' text."""

import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Polygon
from matplotlib.transforms import ScaledTranslation

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's palette for colour-blind readers, less its faint yellow."""
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#777777"


def plain(text: object) -> str:
    """Escape text, so that $ starts no formula and a leading _ does not hide a legend entry."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def wrapped_title(title: str, width: int) -> str:
    """Escape a title, and wrap it at so many characters without breaking a ``name = value``."""
    joined = "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"
    lines = [
        textwrap.fill(line, width) for line in title.replace(" = ", joined).splitlines() if line
    ]
    return plain("\n".join(lines).replace(joined, " = "))


def zero_line(ax: Axes) -> None:
    """Draw a thin horizontal line at zero."""
    ax.axhline(0, color=GREY, linewidth=0.8)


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


def dodge(k: int, count: int) -> float:
    """Return the offset of the k-th of some marks that stand side by side, between −½ and ½."""
    return (k + 0.5) / count - 0.5


def colour_and_marker(k: int) -> tuple[str, str]:
    """Style the k-th of many series. Each time that the colours run out, the markers shift."""
    return COLOURS[k % len(COLOURS)], MARKERS[(k + k // len(COLOURS)) % len(MARKERS)]


def finish(
    ax: Axes, xlabel: str, ylabel: str, title: str, legend: Mapping[str, Any], *, full: bool = False
) -> Axes:
    """Label the axes, and add a legend from labels and their handles. All text is escaped here.

    `full` says that the plot has no empty corner for the legend.
    """
    ax.set_xlabel(plain(xlabel))
    ax.set_ylabel(plain(ylabel))
    width = max(int(13 * ax.bbox.width / ax.figure.dpi), 30)
    ax.set_title(wrapped_title(title, width), fontsize="medium")
    if legend:
        # Only a constrained layout makes room beside the axes.
        beside = ax.figure.get_constrained_layout() and (full or ax.bbox.width > 6 * ax.figure.dpi)
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {}
        add_legend(ax, legend, frameon=not beside, **place)
        # That layout resizes the axes as it draws, so a clear corner may not stay clear.
        if not beside and (ax.figure.get_constrained_layout() or _hides_a_curve(ax)):
            _raise_legend(ax, legend)
    return ax


def _hides_a_curve(ax: Axes) -> bool:
    """Say whether the legend lies on a line or a band, even in matplotlib's best place."""
    ax.autoscale_view()
    box = ax.get_legend().get_window_extent()  # type: ignore[union-attr]
    paths = [line.get_transform().transform_path(line.get_path()) for line in ax.lines]
    bands = (drawn for drawn in ax.collections if isinstance(drawn, PolyCollection))
    paths += [ax.transData.transform_path(path) for band in bands for path in band.get_paths()]
    return any(len(path) and path.intersects_bbox(box, filled=False) for path in paths)


def _raise_legend(ax: Axes, legend: Mapping[str, Any]) -> None:
    """Put the legend over the title, in as many columns as fit. A user may then set another."""
    # In inches, with room for a title in a larger font, even if there is none yet.
    gap = max(ax.title.get_window_extent().height / ax.figure.dpi, 0.16) + 0.12
    lifted = ax.transAxes + ScaledTranslation(0, gap, ax.figure.dpi_scale_trans)
    style: dict[str, Any] = {"frameon": False, "columnspacing": 1, "borderaxespad": 0}
    style["bbox_transform"] = lifted
    for columns in range(min(len(legend), 4), 0, -1):
        add_legend(ax, legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, **style)
        box = ax.get_legend().get_window_extent()  # type: ignore[union-attr]
        if box.width <= 1.1 * ax.bbox.width:
            break
    if not ax.figure.get_constrained_layout() and (cell := ax.get_subplotspec()):
        # Nothing else will make room. From the grid's cell, so a second plot takes no more.
        place = cell.get_position(ax.figure)  # type: ignore[arg-type]
        place.y1 -= min(box.height / ax.figure.bbox.height, place.height / 2)
        ax.set_position(place)
        ax.set_in_layout(True)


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
