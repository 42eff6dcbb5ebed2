"""The data's points, in a frame that a few outliers cannot stretch."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bqr._data.censoring import stand_in
from bqr.plots._marks import Scale, scatter, shown_rows

_BULK = (0.05, 0.95)
_REACH = 0.5
"""How far past the curves and the bulk of the points the axis may go, as a share of that span."""
_LEAST_GAIN = 1.3
"""Points are left out only if they would make the frame this many times as high."""
_MARK: dict[str, Any] = {"color": "#333333", "linestyle": "", "markersize": 4, "markeredgewidth": 0}


def framed_scatter(ax: Axes, scale: Scale, x: Any, y: Any, colours: Any) -> dict[str, Any]:
    """Draw the data, and limit the y axis to the curves drawn so far and the points near them.

    Points outside those limits are marked at the edge. They are drawn too, so wider limits show
    them. The arguments and the result are those of `scatter`.
    """
    curves = ax.dataLim.intervaly.copy()
    legend = scatter(ax, scale, x, y, colours)
    values = np.asarray(y, dtype=float)
    values = stand_in(values.T) if values.shape[1:] == (2,) else values.ravel()
    rows = shown_rows(len(values))
    rows = rows[np.isfinite(values[rows])]
    if not rows.size or not np.isfinite(curves).all():
        return legend
    at, values = scale(x)[rows], values[rows]
    core = np.r_[curves, np.quantile(values, _BULK)]
    reach = _REACH * np.ptp(core)
    near = np.r_[core, values[(values >= core.min() - reach) & (values <= core.max() + reach)]]
    if not reach or np.ptp(np.r_[core, values]) < _LEAST_GAIN * np.ptp(near):
        return legend
    ax.dataLim.intervaly = near.min(), near.max()
    for is_top in (False, True):
        ax.add_artist(_EdgeMarks(ax, at, values, is_top=is_top)).set_in_layout(False)
    marker = "^" if values.max() > near.max() else "v"
    return legend | {"data beyond the axis": Line2D([], [], marker=marker, **_MARK)}


class _EdgeMarks(Line2D):
    """Triangles along the top or bottom edge, for the points beyond it at the current limits."""

    def __init__(self, ax: Axes, x: np.ndarray, y: np.ndarray, *, is_top: bool) -> None:
        marker = "^" if is_top else "v"
        super().__init__([], [], marker=marker, transform=ax.get_xaxis_transform(), **_MARK)
        self._points, self._is_top = np.column_stack([x, y]), is_top

    def draw(self, renderer: Any) -> None:
        """Choose the points, and mark them."""
        assert self.axes is not None
        heights = (self.axes.transScale + self.axes.transLimits).transform(self._points)[:, 1]
        x = self._points[heights > 1 if self._is_top else heights < 0, 0]
        self.set_data(x, np.full(len(x), 0.988 if self._is_top else 0.012))
        super().draw(renderer)
