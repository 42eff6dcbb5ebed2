"""Centiles' names at the ends of their curves."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Annotation
from scipy.optimize import isotonic_regression

MOST_LABELS = 21
_POINTS = 8
_ROOM_INCHES = 0.5


class End(NamedTuple):
    """Where a curve ends."""

    x: float
    y: float
    tau: float
    colour: str


def centile_name(tau: float) -> str:
    """Write a level as a centile, such as ``3rd`` or ``99.6th``."""
    number = f"{100 * tau:.8g}"
    suffix = {"1": "st", "2": "nd", "3": "rd"}.get(number[-1], "th")
    return number + (suffix if number.isdigit() and number not in ("11", "12", "13") else "th")


def label_ends(ax: Axes, ends: list[End]) -> None:
    """Name each curve, in a margin on the right."""
    ends = sorted(ends, key=lambda end: (end.y, end.tau))
    for rank in range(len(ends)):
        ax.add_artist(_Label(ends, rank)).set_clip_on(False)
    inches = ax.bbox.width / ax.figure.dpi
    ax.set_xmargin(_ROOM_INCHES / max(inches - _ROOM_INCHES, 1))
    ax.lines[0].sticky_edges.x.append(ax.dataLim.x0)  # type: ignore[union-attr]


class _Label(Annotation):
    """A curve's label, which keeps clear of its neighbours however the axes are resized."""

    def __init__(self, ends: list[End], rank: int) -> None:
        x, y, tau, colour = ends[rank]
        style: dict[str, Any] = {"color": colour, "fontsize": _POINTS, "va": "center_baseline"}
        super().__init__(centile_name(tau), (x, y), (3, 0), textcoords="offset points", **style)
        self._ends, self._rank = np.array([end[:2] for end in ends]), rank

    def update_positions(self, renderer: Any) -> None:
        """Move the labels as little as keeps them within the axes and a line's height apart."""
        assert self.axes is not None
        sign = -1 if self.axes.yaxis_inverted() else 1
        heights = sign * self.axes.transData.transform(self._ends)[:, 1]
        packed = heights / renderer.points_to_pixels(1) - 1.1 * _POINTS * np.arange(len(heights))
        bottom, top = np.sort(sign * self.axes.bbox.intervaly) / renderer.points_to_pixels(1)
        highest = top - 1.1 * _POINTS * (len(heights) - 0.5)
        # A curve that ends outside the axes has no label, and must not push the others.
        lowest = bottom + _POINTS / 2 if packed[0] >= bottom else -np.inf
        is_inside = heights[-1] <= renderer.points_to_pixels(top)
        placed = np.clip(isotonic_regression(packed).x, lowest, highest if is_inside else np.inf)
        self.xyann = 3, sign * (placed - packed)[self._rank]
        super().update_positions(renderer)
