"""The methods of `Fit` that answer at some rows: tables and draws."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from bqr._data.transform import Transform
from bqr._errors import warn
from bqr._lazy import refuse_lazy
from bqr._reports import differences, forecasts, prediction, slopes, tallies
from bqr._reports.effects import effects as effect_table
from bqr._reports.partitioned import row_by_row
from bqr._reports.population import is_asked
from bqr._reports.wide import laid_out

if TYPE_CHECKING:
    import xarray as xr

    from bqr._fit import Fit


def predict(
    self: "Fit",
    new: Any = None,
    ci_prob: float = 0.95,
    simultaneous: bool = False,
    *,
    quantiles: Any = None,
    scale: str = "formula",
    wide: bool | str = False,
) -> pd.DataFrame:
    """Tabulate the quantile curves, with their credible bands.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs. By default, the training rows. With no column for a grouping, the curves
        are the quantiles of y over all groups.
    ci_prob : float, default 0.95
        The probability of the band.
    simultaneous : bool, default False
        Whether the band holds a curve at all the rows of `new` at once, not at each alone.
    quantiles : float or sequence of float, optional
        Any levels; by default the fitted ones. Others come from the fitted distribution of y,
        which the paper's model does not have.
    scale : {"formula", "response"}, default "formula"
        ``"response"`` undoes a monotone transform of the response, such as ``log(y)``.
    wide : bool or str, default False
        True gives a centile table: the estimates, with the inputs as its index and a column for
        each τ. A format, such as ``"{mean:.1f} ({lower:.1f}, {upper:.1f})"``, gives it as text.

    Returns
    -------
    pandas.DataFrame
        One block for each τ, ascending, with the order and index of `new`. Beside the inputs
        are ``tau``, ``mean``, ``sd``, ``lower``, ``upper`` and ``extrapolated``. They describe
        the quantile curve, not y. ``extrapolated`` also flags a level with less than one row
        beyond it, and a quantile that censoring hides.
    """
    _check_population(self, new)
    if wide is not False:
        refuse_lazy("wide=", new, remedy="Leave it out, or pass the few rows to print.")
    asked = _band(new, ci_prob, simultaneous, quantiles, self._undo(scale))
    return laid_out(_answer(self, partial(prediction.predict, self._posterior, **asked), new), wide)


def predict_draws(
    self: "Fit",
    new: Any = None,
    *,
    draws: int | None = None,
    random_seed: Any = None,
    quantiles: Any = None,
    scale: str = "formula",
) -> "xr.DataArray":
    """Draw whole quantile curves from the posterior.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs. By default, the training rows.
    draws : int, optional
        How many draws. By default 1,000, or all those that a sampler made.
    random_seed : int or numpy.random.Generator, optional
        By default the fit's own seed, so that a second call gives the same curves.
    quantiles, scale
        As in `predict`.

    Returns
    -------
    xarray.DataArray
        Dimensions ``(chain, draw, tau, obs)``. These are curves, not forecasts of y.
    """
    refuse_lazy("predict_draws", new)
    _check_population(self, new)
    table, seed, undo = self._table(new), self._seed(random_seed), self._undo(scale)
    return prediction.predict_draws(self._posterior, table, draws, seed, quantiles, undo)


def prediction_interval(
    self: "Fit",
    new: Any = None,
    lower: float | None = None,
    upper: float | None = None,
    *,
    scale: str = "formula",
) -> pd.DataFrame:
    """Tabulate an interval for a new y, between two of its quantiles.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs. By default, the training rows. A new group, or no column for a grouping,
        stands for a group that is drawn from the population.
    lower, upper : float, optional
        Two levels. By default, the outer fitted ones.
    scale : {"formula", "response"}, default "formula"
        As in `predict`.

    Returns
    -------
    pandas.DataFrame
        The inputs, ``lower``, ``upper``, ``probability`` and ``extrapolated``. The ends are
        estimates, so they leave out the uncertainty of the curves themselves.
    """
    _check_population(self, new, by_new_groups=True)
    asked: dict[str, Any] = {"lower": lower, "upper": upper, "transform": self._undo(scale)}
    return _answer(self, partial(forecasts.prediction_interval, self._posterior, **asked), new)


def centile(self: "Fit", rows: Any = None, *, ci_prob: float = 0.95) -> pd.DataFrame:
    """Tabulate the centile of each observation, P(Y ≤ y | x), from 0 to 1, and its z-score.

    It is read from the fitted distribution of y. The paper's model has none, and interpolates
    between its quantiles on the normal-score scale.

    Parameters
    ----------
    rows : DataFrame or dict, optional
        The inputs and the response. By default, the training rows. Groups are read as in
        `prediction_interval`.
    ci_prob : float, default 0.95
        The probability of the interval.

    Returns
    -------
    pandas.DataFrame
        The inputs and the response; ``mean``, ``sd``, ``lower`` and ``upper`` of the centile;
        ``beyond``, which flags a y outside the outer fitted curves; ``extrapolated``; and
        ``z``. A ``censored`` row gets the middle of the centiles that it may have.
    """
    _check_population(self, rows, by_new_groups=True)
    return _answer(self, partial(forecasts.centile, self._posterior, ci_prob=ci_prob), rows)


def exceedance(
    self: "Fit", new: Any, threshold: Any, *, ci_prob: float = 0.95, scale: str = "formula"
) -> pd.DataFrame:
    """Tabulate the probability that y exceeds a threshold.

    Parameters
    ----------
    new : DataFrame, dict or None
        The inputs, as in `prediction_interval`. None stands for the training rows.
    threshold : float or array_like
        One value, or one for each row. Beside a Dask DataFrame, that is one of its columns.
    ci_prob : float, default 0.95
        The probability of the interval.
    scale : {"formula", "response"}, default "formula"
        The threshold's scale. For ``log(y) ~ ...`` it is by default a logarithm.

    Returns
    -------
    pandas.DataFrame
        The inputs and ``threshold``, then the figures and flags of `centile`.

    Warns
    -----
    bqr.BqrWarning
        If the response is transformed, and the threshold seems not to be.
    """
    _check_population(self, new, by_new_groups=True)
    answer = partial(
        forecasts.exceedance, self._posterior, ci_prob=ci_prob, transform=self._undo(scale)
    )
    return _answer(self, answer, new, threshold=threshold)


def simulate(
    self: "Fit",
    new: Any = None,
    draws: int = 1000,
    random_seed: Any = None,
    *,
    scale: str = "formula",
) -> "xr.DataArray":
    """Draw new values of y from the distribution that `predict` and `centile` describe.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs, as in `prediction_interval`. The rows of one new group share its effects.
    draws : int, default 1000
        How many values for each row.
    random_seed : int or numpy.random.Generator, optional
        By default, the fit's own seed.
    scale : {"formula", "response"}, default "formula"
        As in `predict`.

    Returns
    -------
    xarray.DataArray
        Dimensions ``(draw, obs)``. Rows are otherwise independent, also under ``cluster=`` or
        ``serial=``, and none is censored.
    """
    refuse_lazy("simulate", new)
    _check_population(self, new, by_new_groups=True)
    table, seed = self._table(new), self._seed(random_seed)
    return forecasts.simulate(self._posterior, table, draws, seed, self._undo(scale))


def derivative(
    self: "Fit",
    new: Any = None,
    x: str | None = None,
    *,
    per: Any = 1,
    ci_prob: float = 0.95,
    simultaneous: bool = False,
    quantiles: Any = None,
    scale: str = "formula",
) -> pd.DataFrame:
    """Tabulate the slope of each quantile curve in one input, such as a growth velocity.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs, as in `predict`.
    x : str, optional
        A column, as it is before any transform. By default, the one that `plot` goes along.
    per : float or str, default 1
        The slope is for this many units of `x`. A date or a duration counts in days, and also
        takes a span: ``"3652.5D"`` gives a trend for each decade.
    ci_prob, simultaneous, quantiles, scale
        As in `predict`.

    Returns
    -------
    pandas.DataFrame
        The table of `predict`. ``attrs["per"]`` names the step.
    """
    _check_population(self, new)
    asked = _band(new, ci_prob, simultaneous, quantiles, self._undo(scale))
    return _answer(self, partial(slopes.derivative, self._slopes(x, per), **asked), new)


def contrast(
    self: "Fit",
    a: Any,
    b: Any,
    *,
    ci_prob: float = 0.95,
    quantiles: Any = None,
    scale: str = "formula",
) -> pd.DataFrame:
    """Tabulate each quantile at the inputs `a`, minus the same quantile at `b`.

    Parameters
    ----------
    a, b : DataFrame or dict
        Inputs, paired by position. A single row is paired with every row of the other.
    ci_prob, quantiles, scale
        As in `predict`.

    Returns
    -------
    pandas.DataFrame
        One block for each τ, with the index of `a`. It has the inputs, suffixed ``_a`` and
        ``_b``, then the columns of `predict`.
    """
    refuse_lazy("contrast", a, b)
    _check_population(self, a)
    return differences.contrast(self._posterior, a, b, ci_prob, quantiles, self._undo(scale))


def spread(
    self: "Fit",
    new: Any = None,
    lower: float | None = None,
    upper: float | None = None,
    *,
    ci_prob: float = 0.95,
    scale: str = "formula",
) -> pd.DataFrame:
    """Tabulate the distance between two quantiles, such as the interquartile range.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs. By default, the training rows.
    lower, upper : float, optional
        Two levels. By default, the outer fitted ones.
    ci_prob, scale
        As in `predict`.

    Returns
    -------
    pandas.DataFrame
        The inputs, ``mean``, ``sd``, ``lower``, ``upper`` and ``extrapolated``.

    Warns
    -----
    bqr.BqrWarning
        For a sampler or ADVI, whose draws are not joint across τ.
    """
    _check_population(self, new)
    asked: dict[str, Any] = {
        "lower": lower,
        "upper": upper,
        "ci_prob": ci_prob,
        "transform": self._undo(scale),
    }
    return _answer(self, partial(differences.spread, self._posterior, **asked), new)


def effects(
    self: "Fit", new: Any = None, *, term: str | None = None, ci_prob: float = 0.95
) -> pd.DataFrame:
    """Tabulate each term's effect. They add up to the curve, before any sorting across τ.

    Every term but ``(1 | g)`` is centred on the training rows, so the ``"Intercept"`` here is
    the average height of the curve. The effect of ``z:gp(x)`` is z times its coefficient, with
    z measured from its mean if ``gp(x)`` is a term too. `derivative` gives the coefficient.

    Parameters
    ----------
    new : DataFrame or dict, optional
        The inputs. By default, the training rows.
    term : str, optional
        One term, such as ``"gp(x)"``; `new` then needs only its inputs. By default, all.
    ci_prob : float, default 0.95
        The probability of the band.

    Returns
    -------
    pandas.DataFrame
        For each term in turn, a table like that of `predict`, with the column ``term``.
    """
    means = self._digest.feature_means
    return _answer(
        self, partial(effect_table, self._posterior, means, term=term, ci_prob=ci_prob), new
    )


def calibration(
    self: "Fit", rows: Any = None, *, x: str | None = None, bins: int = 8, ci_prob: float = 0.95
) -> pd.DataFrame:
    """Tabulate the share of points below each curve, in bins of one column.

    Parameters
    ----------
    rows : DataFrame or dict, optional
        The inputs and the response. By default the training rows, with their weights; new rows
        are the harder test. Incomplete rows are left out.
    x : str, optional
        Any column of the rows. By default, the input that `plot` goes along.
    bins : int, default 8
        How many bins, of equal weight. A category has one for each level.
    ci_prob : float, default 0.95
        The probability of the binomial limits.

    Returns
    -------
    pandas.DataFrame
        ``tau``; the bin's middle ``at`` and its number of ``rows``; the shares ``below`` the
        curve and ``tied`` with it; and ``lower_limit`` and ``upper_limit``, the binomial limits
        of that share for a right curve. They allow for declared clusters, times and weights.
    """
    return tallies.calibration(self._binned(rows, x, bins), ci_prob)


def _answer(fit: "Fit", answer: Callable[..., pd.DataFrame], new: Any, **each: Any) -> Any:
    return row_by_row(answer, fit._posterior.design, fit._table(new), **each)


def _check_population(fit: "Fit", new: Any, *, by_new_groups: bool = False) -> None:
    """Warn if the rows ask for a population of groups that the training rows contradict."""
    design = fit._posterior.design
    if new is not None and design.groupings and is_asked(design, new, by_new_groups=by_new_groups):
        for text in fit._population_misfit:
            warn(text)


def _band(
    new: Any, ci_prob: float, simultaneous: bool, quantiles: Any, transform: Transform
) -> dict[str, Any]:
    """Name the arguments that `predict` and `derivative` share."""
    if simultaneous:
        refuse_lazy("simultaneous=True", new, remedy="Pass a grid of inputs, as a pandas table.")
    return {
        "ci_prob": ci_prob,
        "simultaneous": simultaneous,
        "quantiles": quantiles,
        "transform": transform,
    }
