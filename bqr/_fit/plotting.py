"""The methods of `Fit` that draw. They import matplotlib only when they are called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bqr._reports import parameters, wording
from bqr._reports.slices import Slicer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from bqr._fit import Fit
    from bqr._reports.pictures import Painter


def plot(
    self: "Fit",
    x: str | None = None,
    *,
    by: str | None = None,
    at: Any = None,
    ci_prob: float | None = 0.95,
    simultaneous: bool = False,
    quantiles: Any = None,
    scale: str = "formula",
    panels: bool = False,
    ax: Any = None,
) -> "Axes":
    """Draw the data, and the quantile curves with their credible bands and their centiles.

    Parameters
    ----------
    x : str, optional
        The input to plot along. By default the first GP's, or else the first number.
    by : str, optional
        A category whose levels each get their own curves. By default a GP's ``by=``, or a
        category of at most three levels, unless `at` holds it.
    at : dict, optional
        Values for the other inputs. By default a number is held at its median, a category at
        its commonest level, and ``(1 | g)`` at a new group. The points drawn are the rows that
        have the held levels, whatever their other numbers. An input that never changes within a
        level that is drawn, such as a subject's diet, takes that level's own value.
    ci_prob : float or None, default 0.95
        The probability of the bands. None draws a centile chart, which has none.
    simultaneous : bool, default False
        Whether a band holds its whole curve at once.
    quantiles, scale
        As in `predict`.
    panels : bool, default False
        Whether each level of `by` has its own panel.
    ax : matplotlib.axes.Axes or array of them, optional
        By default, a new figure's. An array holds the panels.

    Returns
    -------
    matplotlib.axes.Axes
    """
    painter = _painter(self, quantiles, scale)
    return painter.curves(x, by, at, ci_prob, bool(simultaneous), ax, panels)


def plot_fan(
    self: "Fit",
    x: str | None = None,
    *,
    at: Any = None,
    regions: Sequence[tuple[float, float]] | None = None,
    quantiles: Any = None,
    scale: str = "formula",
    ax: "Axes | None" = None,
) -> "Axes":
    """Shade the regions between the quantiles, where y falls, and draw the median.

    Parameters
    ----------
    x, at, quantiles, scale, ax
        As in `plot`.
    regions : sequence of (float, float), optional
        Such as ``[(0.25, 0.75), (0.05, 0.95)]``. The default is that of `bqr.plots.fan_chart`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return _painter(self, quantiles, scale).fan(x, at, regions, ax)


def plot_quantile_function(
    self: "Fit",
    at: Any = None,
    *,
    ci_prob: float = 0.95,
    quantiles: Any = None,
    scale: str = "formula",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the quantile against τ at chosen inputs, with credible bands.

    Parameters
    ----------
    at : DataFrame or dict, optional
        At most 7 rows. Inputs left out are held as in `plot`. By default, three values of the
        input that `plot` goes along.
    ci_prob, quantiles, scale, ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return _painter(self, quantiles, scale).quantile_function(at, ci_prob, ax)


def plot_return_levels(
    self: "Fit",
    at: Any = None,
    *,
    per_year: float | None = None,
    tail: str = "upper",
    ci_prob: float = 0.95,
    scale: str = "formula",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the level that y passes once in a return period, against that period.

    Parameters
    ----------
    at : DataFrame or dict, optional
        As in `plot_quantile_function`.
    per_year : float, optional
        The number of rows in a year. By default, periods are counted in rows.
    tail : {"upper", "lower"}, default "upper"
        Whether the extremes are the highest values or the lowest.
    ci_prob, scale, ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return _painter(self, None, scale).return_levels(at, per_year, tail, ci_prob, ax)


def plot_derivative(
    self: "Fit",
    x: str | None = None,
    *,
    per: Any = 1,
    by: str | None = None,
    at: Any = None,
    ci_prob: float = 0.95,
    simultaneous: bool = False,
    quantiles: Any = None,
    scale: str = "formula",
    panels: bool = False,
    ax: Any = None,
) -> "Axes":
    """Draw the curves' slopes along an input, with their credible bands.

    Parameters
    ----------
    x, per
        As in `derivative`.
    by, at, ci_prob, simultaneous, quantiles, scale, panels, ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    painter, whole = _painter(self, quantiles, scale), bool(simultaneous)
    return painter.derivative(self._slopes(x, per), by, at, ci_prob, whole, ax, panels)


def plot_contrast(
    self: "Fit",
    a: Any = None,
    b: Any = None,
    *,
    x: str | None = None,
    at: Any = None,
    ci_prob: float = 0.95,
    quantiles: Any = None,
    scale: str = "formula",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each quantile at the inputs `a` minus the same at `b`, with credible bands.

    Parameters
    ----------
    a, b : dict or DataFrame, optional
        The inputs to compare, such as ``{"sex": "f"}`` and ``{"sex": "m"}``. Both may also have
        the same values along the axis. By default, the second level of the first category and
        its first level, or else a high and a low value of the first number.
    x : str, optional
        The input to plot along. By default the first GP's that is not compared. With none, the
        difference is drawn against τ.
    at, ci_prob, quantiles, scale, ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return _painter(self, quantiles, scale).contrast(a, b, x, at, ci_prob, ax)


def plot_surface(
    self: "Fit",
    x: str | None = None,
    y: str | None = None,
    *,
    tau: float | None = None,
    at: Any = None,
    scale: str = "formula",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a map of one quantile over two inputs. Places far from the data are hatched.

    Parameters
    ----------
    x, y : str, optional
        The two inputs. By default, the first two of a GP of several inputs.
    tau : float, optional
        A fitted level. By default, the nearest to the median.
    at, scale, ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return _painter(self, None, scale).surface(x, y, tau, at, ax)


def plot_effect(
    self: "Fit",
    term: str | None = None,
    *,
    x: str | None = None,
    tau: float | None = None,
    at: Any = None,
    ci_prob: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one term's centred effect at each τ, or a map if it reads several numbers.

    Parameters
    ----------
    term : str, optional
        A term as `effects` names it. By default, the first GP.
    x : str, optional
        An input of the term, along which to draw curves in place of a map.
    tau : float, optional
        The one level to show. By default all, or on a map the nearest to the median.
    at, ci_prob, ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    return _painter(self).effect(self._digest.feature_means, term, x, tau, at, ci_prob, ax)


def plot_coefficients(
    self: "Fit",
    terms: str | Sequence[str] | None = None,
    *,
    ci_prob: float = 0.95,
    least_squares: bool = False,
    panels: bool | None = None,
    ax: Any = None,
) -> "Axes":
    """Draw coefficients against τ, with credible bands.

    Parameters
    ----------
    terms : str or sequence of str, optional
        Names from `coefficients`. By default, all but the intercept.
    ci_prob, least_squares
        As in `coefficients`.
    panels : bool, optional
        Whether each coefficient has its own panel. A new figure has panels by default for more
        than 7 coefficients, or for several with least squares.
    ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    table = self.coefficients(ci_prob=ci_prob, least_squares=least_squares)
    return _painter(self).coefficients(table, terms, ci_prob, panels, ax)


def plot_calibration(
    self: "Fit",
    rows: Any = None,
    *,
    x: str | None = None,
    bins: int = 8,
    ci_prob: float = 0.95,
    panels: bool = False,
    ax: Any = None,
) -> "Axes":
    """Draw the share of points below each curve, by bin, against binomial limits.

    Parameters
    ----------
    rows, x, bins, ci_prob
        As in `calibration`.
    panels : bool, default False
        Whether each τ has its own panel.
    ax
        As in `plot`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from bqr import plots

    rows, title = _checked(self, rows)
    table = self.calibration(rows, x=x, bins=bins, ci_prob=ci_prob)
    xlabel = table.attrs["x"]
    return plots.calibration(
        table, ci_prob=ci_prob, xlabel=xlabel, title=title, panels=panels, ax=ax
    )


def plot_worm(
    self: "Fit",
    rows: Any = None,
    *,
    x: str | None = None,
    bins: int = 4,
    ci_prob: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a worm plot, a detrended Q–Q plot of the z-scores, for each range of one column.

    Parameters
    ----------
    rows, x, bins, ci_prob
        As in `calibration`, with at most 7 bins.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
        A worm is flat where the fit is right. Its height shows an error in the median, its
        slope one in the spread, and a bend one in the skew or the tails.
    """
    from bqr._reports import worms

    rows, title = _checked(self, rows)
    return worms.draw(self._binned(rows, x, bins), ci_prob, title, ax)


def plot_bound(self: "Fit", *, ax: "Axes | None" = None) -> "Axes":
    """Draw a variational fit's lower bound by iteration.

    Parameters
    ----------
    ax : matplotlib.axes.Axes, optional
        By default, a new figure's.

    Returns
    -------
    matplotlib.axes.Axes
        Each τ's bound is shown less its final value, so that all share one scale.
    """
    from bqr import plots

    pairs = zip(self._posterior.taus, parameters.bounds(self._posterior, self._record), strict=True)
    traces = {f"τ = {tau:g} (ends at {b[-1]:.6g})": b - b[-1] for tau, b in pairs}
    return plots.trace(traces, ylabel="lower bound − final value", title=_caption(self), ax=ax)


def _caption(fit: "Fit") -> str:
    return wording.caption(fit._posterior.calibrated, fit._record)


def _checked(fit: "Fit", rows: Any) -> tuple[Any, str]:
    """Choose the rows for a plot that checks the fit, and name them in its title."""
    which = "the training" if rows is None else "the given"
    if rows is None and not fit._record.rows and fit._shown:
        rows, which = fit._shown.table, "a sample of the training"
    return rows, f"{_caption(fit)}\non {which} rows"


def _painter(fit: "Fit", quantiles: Any = None, scale: str = "formula") -> "Painter":
    from bqr._reports.pictures import Painter, response_label

    design, undo = fit._posterior.design, fit._undo(scale)
    slicer = Slicer(fit._posterior, fit._ranges, quantiles, undo)
    label, is_sample = response_label(design, undo), not fit._record.rows
    return Painter(slicer, fit._shown, _caption(fit), label, is_sample)
