"""Plots of the distribution of y, from any model's array of rows by quantiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.interpolate import make_interp_spline
from scipy.special import ndtri

from bqr._maths.pinball import ascending_levels, check_levels
from bqr.plots._frame import framed_scatter
from bqr.plots._marks import Scale, band, band_entry
from bqr.plots._style import COLOURS, MARKERS, axes, finish

_MOST_REGIONS = 4
_CUSTOMARY = np.array([(0.01, 0.99), (0.05, 0.95), (0.25, 0.75)])


def fan_chart(
    x: ArrayLike,
    predicted: ArrayLike,
    quantiles: ArrayLike,
    *,
    regions: Sequence[tuple[float, float]] | None = None,
    points: tuple[Any, Any] | None = None,
    xlabel: str = "x",
    ylabel: str = "y",
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Shade the regions between quantiles, where y falls, and draw the median.

    Parameters
    ----------
    x : array_like, shape (rows,)
        Numbers, dates or categories, in any order.
    predicted : array_like, shape (rows, quantiles)
        The predicted quantiles.
    quantiles : sequence of float
        The level of each column. At least two are needed.
    regions : sequence of (float, float), optional
        Such as ``[(0.25, 0.75), (0.05, 0.95)]``. By default, up to four pairs of the given levels;
        for ten or more levels, those of 25–75%, 5–95% and 1–99% that they span. A level between the
        given ones is interpolated on the normal-score scale, as is the median.
    points : tuple of array_like, optional
        The data as ``(x, y)``. At most 5,000 are drawn. Any that lie far outside the regions are
        marked at the edge of the axes.
    xlabel, ylabel, title : str, optional
        Plain text.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
    """
    taus, values = _ordered(predicted, quantiles, "predicted")
    scale = Scale(x)
    at = scale(x)
    if len(at) != len(values):
        raise ValueError(
            f"x has {len(at)} values, and predicted {len(values)} rows. Give a row of predicted "
            f"for each x."
        )
    pairs = _regions(taus, regions)
    order = np.argsort(at)
    at = at[order]
    quantile = make_interp_spline(ndtri(taus), values[order], k=1, axis=1, check_finite=False)

    ax, legend = axes(ax), {}
    shades = colormaps["Blues"](np.linspace(0.2, min(0.1 + 0.2 * len(pairs), 0.65), len(pairs)))
    for pair, shade in zip(pairs, shades, strict=True):
        low, high = quantile(ndtri(pair)).T
        handle: Any
        if scale.is_category:
            handle = ax.bar(at, high - low, 0.7, low, color=shade)
            ax.use_sticky_edges = False
        else:
            handle = ax.fill_between(at, low, high, color=shade, linewidth=0)
        legend[f"{100 * pair[0]:.4g}–{100 * pair[1]:.4g}% of {ylabel}"] = handle
    if taus[0] <= 0.5 <= taus[-1]:
        label = "median" if np.isclose(taus, 0.5).any() else "median (interpolated)"
        style = "D" if scale.is_category else "-"
        legend[label] = ax.plot(at, quantile(0.0), style, color="#08306B")[0]
    if points is not None:
        legend |= framed_scatter(ax, scale, points[0], points[1], "#333333")
    return finish(ax, scale.label(ax.xaxis, xlabel), ylabel, title, legend)


def quantile_function(
    predicted: ArrayLike,
    quantiles: ArrayLike,
    *,
    labels: Sequence[object] | None = None,
    bands: tuple[ArrayLike, ArrayLike] | None = None,
    ci_prob: float = 0.95,
    ylabel: str = "y",
    title: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw the quantile against τ, with a line for each of a few inputs.

    Parameters
    ----------
    predicted : array_like, shape (rows, quantiles)
        The predicted quantiles, for at most 7 rows.
    quantiles : sequence of float
        The level of each column. At least two are needed.
    labels : sequence of str, optional
        The legend's name for each row.
    bands : tuple of array_like, optional
        The lower and upper ends of credible bands, each shaped like `predicted`.
    ci_prob : float, default 0.95
        The probability of the bands, for the legend.
    ylabel, title : str, optional
        Plain text.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
    """
    taus, values = _ordered(predicted, quantiles, "predicted")
    if len(values) > len(COLOURS):
        raise ValueError(f"Got {len(values)} rows, and the limit is {len(COLOURS)}. Choose a few.")
    names = [f"row {i}" for i in range(len(values))] if labels is None else list(map(str, labels))
    ends = [_ordered(end, quantiles, "bands")[1] for end in bands or ()]
    if {len(names), *map(len, ends)} != {len(values)}:
        raise ValueError(f"labels and bands need an entry for each of the {len(values)} rows.")
    ax, legend = axes(ax), dict[str, Any]()
    for i, (name, row) in enumerate(zip(names, values, strict=True)):
        if ends:
            band(ax, taus, ends[0][i], ends[1][i], COLOURS[i])
        marker = MARKERS[i] if len(taus) <= 25 else ""
        (line,) = ax.plot(taus, row, color=COLOURS[i], marker=marker, markersize=4)
        legend[f"{name} (row {i})" if name in legend else name] = line
    if ends:
        legend |= band_entry(ci_prob, "a quantile")
    return finish(ax, "quantile level τ", f"quantile of {ylabel}", title, legend)


def _ordered(values: ArrayLike, quantiles: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Check an array of rows by quantiles, and put its columns in ascending τ."""
    taus, array = ascending_levels(quantiles), np.atleast_2d(np.asarray(values, dtype=float))
    if len(taus) < 2:
        raise ValueError("This plot needs at least two quantiles. Fit several, as [0.1, 0.5, 0.9].")
    if array.shape[1:] != taus.shape or not len(array):
        raise ValueError(
            f"{name} needs some rows, and a column for each of the {len(taus)} quantiles; got the "
            f"shape {array.shape}."
        )
    return taus, array[:, np.argsort(check_levels(quantiles))]


def _regions(taus: np.ndarray, regions: Any) -> np.ndarray:
    """Return pairs of levels, the widest first."""
    if regions is None:
        half = len(taus) // 2
        spanned = (_CUSTOMARY[:, 0] > taus[0] - 1e-9) & (_CUSTOMARY[:, 1] < taus[-1] + 1e-9)
        if half > _MOST_REGIONS and spanned.sum() > 1:
            return _CUSTOMARY[spanned]
        inward = np.arange(0, half, -(-half // _MOST_REGIONS))
        return np.column_stack([taus[inward], taus[-1 - inward]])
    pairs = np.atleast_2d(np.asarray(regions, dtype=float))
    if pairs.shape[1:] != (2,) or not all(
        taus[0] - 1e-9 <= low < high <= taus[-1] + 1e-9 for low, high in pairs
    ):
        raise ValueError(
            f"Each region is a pair (lower, upper) of levels between {taus[0]:g} and "
            f"{taus[-1]:g}; got {regions!r}."
        )
    return pairs[np.argsort(pairs[:, 0] - pairs[:, 1])]
