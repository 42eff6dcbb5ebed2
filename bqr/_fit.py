"""`Fit`: a thin front over predicting, summarising, reporting, plotting and saving."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from bqr._data.rows import Rows
from bqr._data.transform import Transform
from bqr._data.variables import Variable
from bqr._lazy import refuse_lazy
from bqr._posterior.digest import Digest, digest_of, inputs
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Additive, Record
from bqr._reports import (
    calibration,
    checks,
    convergence,
    differences,
    effects,
    equal_slopes,
    forecasts,
    importance,
    parameters,
    prediction,
    slopes,
    summary,
    variance_components,
    wording,
)
from bqr._reports.arguments import check_count, transform_for
from bqr._reports.averages import Averaging
from bqr._reports.calibration import BinnedRows
from bqr._reports.display import NotedTable
from bqr._reports.findings import Findings
from bqr._reports.given import Given
from bqr._reports.inputs import find_input
from bqr._reports.least_squares import least_squares_coefficients
from bqr._reports.partitioned import row_by_row
from bqr._reports.ranking import axis_input
from bqr._reports.slices import Slicer
from bqr._reports.wide import as_wide
from bqr._runtime import blas_threads, seed_from
from bqr._terms.dot import expanded_formula

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

    from bqr._reports.pictures import PlotContext


class Fit:
    """The posterior of a model's quantile curves, from `Model.fit` or `bqr.load`.

    Tables are in the data's units, and a row with a missing input gives NaN unless the model keeps
    such rows. Each plot takes `ax` and returns it, and its title names the inputs that it
    holds. A plot in panels takes an array of axes, and returns the first.

    Given a Dask DataFrame, `predict`, `prediction_interval`, `centile`, `exceedance`, `derivative`,
    `spread` and `effects` return one, which is not yet computed.
    """

    def __init__(self, posterior: Posterior, record: Record) -> None:
        self._posterior, self._record = posterior, record

    def __repr__(self) -> str:
        return summary.fit_card(self._posterior, self._record).text()

    def _repr_html_(self) -> str:
        return summary.fit_card(self._posterior, self._record).html()

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self._posterior.design.formula.text

    @property
    def expanded_formula(self) -> str:
        """The formula with the terms that were found in place of its ``.``, which refits them.

        It leaves out the columns that showed no effect.
        """
        return expanded_formula(summary.designs_of(self._posterior))

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The levels τ, ascending."""
        return tuple(self._posterior.taus.tolist())

    @property
    def calibrate(self) -> bool:
        """Whether the model is the calibrated one, and not the paper's."""
        return self._posterior.calibrated

    @property
    def noncrossing(self) -> bool:
        """Whether the curves are sorted across τ, so that they cannot cross."""
        return self._posterior.noncrossing

    @property
    def method(self) -> str:
        """How the posterior was computed."""
        return self._record.method

    @property
    def converged(self) -> bool:
        """Whether the method converged at every τ. If not, `diagnose` says what to do."""
        return not convergence.failures(self._posterior.taus, self._record)

    @property
    def seconds(self) -> float:
        """How long the fit took."""
        return self._record.seconds

    @property
    def hyperparameters(self) -> pd.DataFrame:
        """The amplitudes and lengthscales, in the data's units: a row for each one and each τ.

        ``treatment`` says whether it was ``"optimised"``, ``"integrated"`` over, ``"held"`` at a VB
        fit's value, ``"fixed"``, or learnt with the distribution of y (``"pilot"``). Those serve
        all levels, and have no ``tau``. Only integrated ones have an ``sd`` and a 95% interval.
        """
        return parameters.hyperparameters(self._posterior, self._record)

    def summary(self) -> pd.DataFrame:
        """Tabulate how the fit went, with a row for each τ.

        Returns
        -------
        pandas.DataFrame
            The ``model`` and ``method``; on the training rows, the ``share_below`` the curve and
            the ``pinball_loss``; the mean ``sigma``; the bound or the chains' statistics; and
            ``converged``. It prints with its caveats, which are kept in ``attrs["notes"]``.
        """
        return summary.summary(self._posterior, self._record)

    def diagnose(self) -> Findings:
        """Say in words what is wrong with the fit, and what to do.

        It checks convergence, ties, outliers, the points beyond extreme quantiles, whether each
        curve follows the data along each input and each pair, the bases, and the method's bias.

        Returns
        -------
        list of str
            One finding for each problem, so it is empty for a sound fit. It prints as a report.
        """
        return checks.diagnose(self._posterior, self._record)

    def bound(self) -> pd.DataFrame:
        """Tabulate a variational fit's lower bound by iteration, for y in its own units.

        Returns
        -------
        pandas.DataFrame
            ``tau``, ``iteration`` and ``bound``. The bound includes the log prior of any learnt
            hyperparameters, up to a constant.
        """
        return parameters.bound_table(self._posterior, self._record)

    def sigma(self, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate the posterior of the likelihood's scale σ, in the units of y.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            ``mean``, ``sd``, ``lower`` and ``upper`` by τ. VB adds the ``shape`` and ``scale`` of
            its inverse-gamma q(σ). The calibrated model sets a σ for each row, and gives the mean.
        """
        return parameters.sigma(self._posterior, self._record, ci_prob)

    def latent(self) -> pd.DataFrame:
        """Tabulate the posterior of the mixture's latent w, for a method that keeps it.

        Returns
        -------
        pandas.DataFrame
            A block of training rows for each ``tau``, with the ``mean`` and ``sd`` of w, which has
            no units, and ``mean_inverse``. ``method="vb"`` adds ``a`` and ``b``, the parameters of
            q(w) ∝ w^−½ exp(−(a·w + b/w)/2).
        """
        rows = self._rows("Fit again, in memory, to see the latent variables.")
        rows = self._posterior.domain.latent_rows(rows)[0]
        return parameters.latent(self._posterior, self._record, rows)

    def coefficients(
        self, *, ci_prob: float = 0.95, least_squares: bool = False, wide: bool | str = False
    ) -> pd.DataFrame:
        """Tabulate the coefficients of the intercept and of linear and categorical terms.

        They apply to the inputs as given: the intercept is at 0 and at each first level, and a
        level's coefficient is its difference from the first. A date counts in days since 1970. Each
        GP is centred on its training rows. The curves are taken before any sorting across τ.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the interval.
        least_squares : bool, default False
            Whether to add a last block, with no ``tau``, for the same formula by least squares. Its
            confidence intervals allow for unequal spread, and for clusters, times and weights.
        wide : bool or str, default False
            True gives the estimates, with a row for each term and a column for each τ. A format,
            such as ``"{mean:.3f} ({sd:.3f})"``, gives them as text.

        Returns
        -------
        pandas.DataFrame
            One block for each τ: ``term``, ``tau``, ``mean``, ``sd``, ``lower`` and ``upper``.
        """
        posterior, means = self._additive
        table = effects.coefficients(posterior, means, ci_prob)
        if least_squares:
            rows = self._rows("Least squares needs them, so leave least_squares= out.")
            rows = self._on_scale_of_terms(rows)
            block = least_squares_coefficients(posterior.design, rows, means, ci_prob)
            table = pd.concat([table, block], ignore_index=True)
        return self._noted(as_wide(table, wide), "Coefficients")

    def coefficient_draws(
        self, *, draws: int | None = None, random_seed: Any = None
    ) -> "xr.DataArray":
        """Draw the `coefficients` at all levels from their joint posterior.

        Parameters
        ----------
        draws, random_seed
            As in `predict_draws`.

        Returns
        -------
        xarray.DataArray
            Dimensions ``(chain, draw, tau, term)``. For a sampler or ADVI with several quantiles,
            they are one chain from normals that have its moments, coupled across τ.
        """
        return effects.coefficient_draws(*self._additive, draws, self._seed(random_seed))

    def equal_slopes(self) -> pd.DataFrame:
        """Test whether each coefficient but the intercept is the same at every fitted level.

        Returns
        -------
        pandas.DataFrame
            A row for each term of `coefficients`, and ``"all"`` for the joint test. It has Wald's
            χ² ``statistic`` under the joint posterior across τ, its ``df`` and its ``p_value``.
        """
        return equal_slopes.equal_slopes(*self._additive)

    def predict(
        self,
        new: Any = None,
        ci_prob: float = 0.95,
        simultaneous: bool = False,
        *,
        quantiles: Any = None,
        scale: str = "formula",
        wide: bool | str = False,
        given: Any = None,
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
            which the paper's model does not have. The first such question takes a little longer.
        scale : {"formula", "response"}, default "formula"
            ``"response"`` undoes a monotone transform of the response, such as ``log(y)``.
        wide : bool or str, default False
            True gives a centile table: the estimates, with the inputs as its index and a column for
            each τ. A format, such as ``"{mean:.1f} ({lower:.1f}, {upper:.1f})"``, gives it as text.
        given : DataFrame or dict, optional
            As in `prediction_interval`. The curves are then a group's own, or the quantiles of y
            given the noise that was seen.

        Returns
        -------
        pandas.DataFrame
            One block for each τ, ascending, with the order and index of `new`. Beside the inputs
            are ``tau``, ``mean``, ``sd``, ``lower``, ``upper`` and ``extrapolated``. They describe
            the quantile curve, not y. ``extrapolated`` also flags a level with less than one row
            beyond it, and a quantile that censoring hides.
        """
        if wide is not False:
            refuse_lazy("wide=", new, remedy="Leave it out, or pass the few rows to print.")
        options = _band_options(new, ci_prob, simultaneous, quantiles, self._transform(scale))
        answer = partial(prediction.predict, self._posterior, **options)
        if seen := Given.checked(self._posterior, given, new):
            answer = partial(forecasts.predict_given, self._posterior, given=seen, **options)
        return as_wide(self._row_by_row(answer, new), wide)

    def predict_draws(
        self,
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
        table, seed, transform = self._table(new), self._seed(random_seed), self._transform(scale)
        return prediction.predict_draws(self._posterior, table, draws, seed, quantiles, transform)

    def prediction_interval(
        self,
        new: Any = None,
        lower: float | None = None,
        upper: float | None = None,
        *,
        scale: str = "formula",
        given: Any = None,
    ) -> pd.DataFrame:
        """Tabulate an interval for a new y, between two of its posterior predictive quantiles.

        It allows for the noise and for the uncertainty of the curves. The paper's model has no
        distribution of y, and gives two of its fitted curves.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs. By default, the training rows. A new group, or no column for a grouping,
            stands for a group that is drawn from the population.
        lower, upper : float, optional
            Two levels. By default, the outer fitted ones.
        scale : {"formula", "response"}, default "formula"
            As in `predict`.
        given : DataFrame or dict, optional
            Rows whose y is known, with the columns of their groups, cluster or time. New rows of
            the same group, cluster or series are conditioned on them, and the fit is unchanged.
            A group's count as new, on top of those that were fitted. The noise of a cluster or a
            series is conditioned on no others, so pass the last training rows if need be.

        Returns
        -------
        pandas.DataFrame
            The inputs, ``lower``, ``upper``, ``probability`` and ``extrapolated``.
        """
        answer = partial(
            forecasts.prediction_interval,
            self._posterior,
            lower=lower,
            upper=upper,
            transform=self._transform(scale),
            given=Given.checked(self._posterior, given, new),
        )
        return self._row_by_row(answer, new)

    def centile(
        self, rows: Any = None, *, ci_prob: float = 0.95, given: Any = None
    ) -> pd.DataFrame:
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
        given : DataFrame or dict, optional
            As in `prediction_interval`. The centile and its z-score are then posterior predictive.

        Returns
        -------
        pandas.DataFrame
            The inputs and the response; ``mean``, ``sd``, ``lower`` and ``upper`` of the centile;
            ``beyond``, which flags a y outside the outer fitted curves; ``extrapolated``; and
            ``z``. A ``censored`` row gets the middle of the centiles that it may have.
        """
        seen = Given.checked(self._posterior, given, rows)
        answer = partial(forecasts.centile, self._posterior, ci_prob=ci_prob, given=seen)
        return self._row_by_row(answer, rows)

    def exceedance(
        self,
        new: Any,
        threshold: Any,
        *,
        ci_prob: float = 0.95,
        scale: str = "formula",
        given: Any = None,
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
        given : DataFrame or dict, optional
            As in `prediction_interval`. The probability is then posterior predictive.

        Returns
        -------
        pandas.DataFrame
            The inputs and ``threshold``, then the figures and flags of `centile`.

        Warns
        -----
        bqr.BqrWarning
            If the response is transformed, and the threshold seems not to be.
        """
        answer = partial(
            forecasts.exceedance,
            self._posterior,
            ci_prob=ci_prob,
            transform=self._transform(scale),
            given=Given.checked(self._posterior, given, new),
        )
        return self._row_by_row(answer, new, threshold=threshold)

    def simulate(
        self,
        new: Any = None,
        draws: int = 1000,
        random_seed: Any = None,
        *,
        scale: str = "formula",
        given: Any = None,
    ) -> "xr.DataArray":
        """Draw paths of y from the posterior predictive distribution.

        In each draw the rows share one set of curves. Those of a group, a cluster or a series are
        dependent as the fit has learnt, so totals, maxima and runs can be read from the draws.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs, as in `prediction_interval`. Add any columns of clusters and times.
        draws : int, default 1000
            How many paths.
        random_seed : int or numpy.random.Generator, optional
            By default, the fit's own seed.
        scale : {"formula", "response"}, default "formula"
            As in `predict`.
        given : DataFrame or dict, optional
            As in `prediction_interval`.

        Returns
        -------
        xarray.DataArray
            Dimensions ``(draw, obs)``. No value is censored.
        """
        refuse_lazy("simulate", new)
        table, seed = self._table(new), self._seed(random_seed)
        transform, seen = self._transform(scale), Given.checked(self._posterior, given, new)
        sampling = self._record.rows.sampling if new is None and self._record.rows else None
        with blas_threads(self._posterior.design.dense_size):
            return forecasts.simulate(
                self._posterior, table, draws, seed, transform, seen, sampling
            )

    def derivative(
        self,
        new: Any = None,
        x: str | None = None,
        *,
        per: Any = 1,
        ci_prob: float = 0.95,
        simultaneous: bool = False,
        quantiles: Any = None,
        scale: str = "formula",
        average: bool = False,
    ) -> pd.DataFrame:
        """Tabulate the slope of each quantile curve in one input, such as a growth velocity.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs, as in `predict`.
        x : str, optional
            A column, as it is before any transform. By default the first curve's input, or else the
            first number.
        per : float or str, default 1
            The slope is for this many units of `x`. A date or a duration counts in days, and also
            takes a span: ``"3652.5D"`` gives a trend for each decade.
        ci_prob, simultaneous, quantiles, scale
            As in `predict`.
        average : bool, default False
            Whether to give one row for each τ, with the mean slope over the rows, as in `contrast`.

        Returns
        -------
        pandas.DataFrame
            The table of `predict`. ``attrs["per"]`` names the step.
        """
        options = _band_options(new, ci_prob, simultaneous, quantiles, self._transform(scale))
        answer = partial(slopes.derivative, self._slopes(x, per), **options)
        if not average:
            return self._row_by_row(answer, new)
        if simultaneous:
            raise ValueError(
                "An average is one value, so it has no simultaneous band. Leave out simultaneous= "
                "or average=."
            )
        refuse_lazy("average=True", new, remedy="Pass a sample of the rows, as a pandas table.")
        training = self._rows_or_sample
        table = training.table if new is None and training else self._table(new)
        return answer(new=table, averaging=self._averaging)

    def contrast(
        self,
        a: Any,
        b: Any,
        *,
        ci_prob: float = 0.95,
        quantiles: Any = None,
        scale: str = "formula",
        average: bool = False,
    ) -> pd.DataFrame:
        """Tabulate each quantile at the inputs `a`, minus the same quantile at `b`.

        Parameters
        ----------
        a, b : DataFrame or dict
            Inputs, paired by position. A single row is paired with every row of the other.
        ci_prob, quantiles, scale
            As in `predict`.
        average : bool, default False
            Whether to give one row for each τ, with the mean difference over the pairs. The
            training rows count by their weights, and others by the column of sampling weights.
            The band is for these rows, and leaves out the error of having sampled them.

        Returns
        -------
        pandas.DataFrame
            One block for each τ, with the index of `a`. It has the inputs, suffixed ``_a`` and
            ``_b``, then the columns of `predict`.
        """
        refuse_lazy("contrast", a, b)
        transform, averaging = self._transform(scale), self._averaging if average else None
        return differences.contrast(self._posterior, a, b, ci_prob, quantiles, transform, averaging)

    def spread(
        self,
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
        """
        answer = partial(
            differences.spread,
            self._posterior,
            lower=lower,
            upper=upper,
            ci_prob=ci_prob,
            transform=self._transform(scale),
        )
        return self._row_by_row(answer, new)

    def effects(
        self, new: Any = None, *, term: str | None = None, ci_prob: float = 0.95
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
        answer = partial(effects.effects, *self._additive, term=term, ci_prob=ci_prob)
        return self._noted(self._row_by_row(answer, new), "Effects")

    def importance(self, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate how much each term matters: the sd of its effect over the training rows.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            One block for each ``tau``, with a row for each ``term`` of `effects` but the intercept.
            ``mean``, ``sd``, ``lower`` and ``upper`` describe the posterior of that sd, which is
            never quite zero. ``p_value`` tests that the effect is zero in every row. It does not
            allow for the search by which a ``.`` chose the term.
        """
        rows = self._rows_or_sample or self._rows(
            "Importance is measured over those rows, so fit again or use a file saved with "
            "include_data=True."
        )
        table = importance.importance(*self._additive, self._on_scale_of_terms(rows), ci_prob)
        return self._noted(table, "Importance")

    def variance_components(self) -> pd.DataFrame:
        """Tabulate the sds and the correlations of the groups' effects.

        Returns
        -------
        pandas.DataFrame
            The ``curve`` on which the groups act (the median or the log scale, or in the paper's
            model each quantile), the ``grouping``, the ``statistic`` (``"sd"`` or
            ``"correlation"``), the ``effect`` and its ``estimate``. A height is taken at the mean
            of each number that has a slope, and a slope is for one unit of its number.
        """
        table = variance_components.variance_components(self._additive.posterior)
        return self._noted(table, "Variance components")

    def calibration(
        self, rows: Any = None, *, x: str | None = None, bins: int = 8, ci_prob: float = 0.95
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
        return calibration.calibration(self._binned(rows, x, bins), ci_prob)

    def plot(
        self,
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
            The input to plot along. By default the first ``gp()``'s, or else the most important
            number of a ``.``, or else the first number.
        by : str, optional
            A category whose levels each get their own curves. By default a GP's ``by=``, or a
            category of at most three levels, unless `at` holds it or it is one of several other
            columns of a ``.``.
        at : dict, optional
            Values for the other inputs. By default a number is held at its median, and a category
            at its commonest level. The curves are those of all groups together, or in the paper's
            model those of a new group. The points drawn are the rows that have the held levels,
            whatever their other numbers. An input that never changes within a level that is drawn,
            such as a subject's diet, takes that level's own value.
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
        from bqr._reports import pictures

        context = self._plot_context(quantiles, scale)
        return pictures.draw_curves(
            context,
            x,
            by=by,
            at=at,
            ci_prob=ci_prob,
            simultaneous=bool(simultaneous),
            panels=panels,
            ax=ax,
        )

    def plot_fan(
        self,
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
        from bqr._reports import pictures

        return pictures.draw_fan(self._plot_context(quantiles, scale), x, at, regions, ax)

    def plot_quantile_function(
        self,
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
        from bqr._reports import pictures

        return pictures.draw_quantile_function(
            self._plot_context(quantiles, scale), at, ci_prob, ax
        )

    def plot_return_levels(
        self,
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
        from bqr._reports import pictures

        return pictures.draw_return_levels(
            self._plot_context(None, scale), at, per_year, tail, ci_prob, ax
        )

    def plot_derivative(
        self,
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
        from bqr._reports import pictures

        context, slopes = self._plot_context(quantiles, scale), self._slopes(x, per)
        return pictures.draw_derivative(
            context,
            slopes,
            by=by,
            at=at,
            ci_prob=ci_prob,
            simultaneous=bool(simultaneous),
            panels=panels,
            ax=ax,
        )

    def plot_contrast(
        self,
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
            As in `plot`, but both sides are in one new group.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from bqr._reports import pictures

        return pictures.draw_contrast(
            self._plot_context(quantiles, scale), a, b, x, at, ci_prob, ax
        )

    def plot_surface(
        self,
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
            The two inputs. By default those of a term of several numbers, or else the first two
            numbers. The terms of a ``.`` are taken in the order of their importance.
        tau : float, optional
            A fitted level. By default, the nearest to the median.
        at, scale, ax
            As in `plot`, but a grouping is held at a new group.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from bqr._reports import pictures

        return pictures.draw_surface(self._plot_context(None, scale), x, y, tau, at, ax)

    def plot_effect(
        self,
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
            A term as `effects` names it. By default the first ``gp()``, or else the most important
            term of a ``.``, or else the first term.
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
        from bqr._reports import pictures

        context, means = self._term_context(), self._additive.feature_means
        return pictures.draw_effect(context, means, term, x, tau, at, ci_prob, ax)

    def plot_importance(
        self, *, most: int = 20, ci_prob: float = 0.95, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the terms in the order of their `importance`, with credible intervals.

        Parameters
        ----------
        most : int, default 20
            How many terms to show.
        ci_prob, ax
            As in `plot`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from bqr._reports import pictures

        check_count(most, "most")
        table = self.importance(ci_prob=ci_prob)
        return pictures.draw_importance(self._term_context(), table, most, ci_prob, ax)

    def plot_coefficients(
        self,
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
        from bqr._reports import pictures

        table = self.coefficients(ci_prob=ci_prob, least_squares=least_squares)
        return pictures.draw_coefficients(self._term_context(), table, terms, ci_prob, panels, ax)

    def plot_calibration(
        self,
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
        from bqr._reports import pictures

        rows, title = self._rows_to_check(rows)
        table = self.calibration(rows, x=x, bins=bins, ci_prob=ci_prob)
        return pictures.draw_calibration(table, ci_prob, title, panels, ax)

    def plot_worm(
        self,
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
        from bqr._reports import pictures

        rows, title = self._rows_to_check(rows)
        return pictures.draw_worms(self._binned(rows, x, bins), ci_prob, title, ax)

    def plot_bound(self, *, ax: "Axes | None" = None) -> "Axes":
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
        from bqr._reports import pictures

        bounds = parameters.bounds(self._posterior, self._record)
        return pictures.draw_bounds(self._posterior.taus, bounds, wording.caption(self._record), ax)

    @cached_property
    def idata(self) -> Any:
        """The fit as the installed ArviZ takes it: an `InferenceData`, or a `DataTree` for ArviZ 1.

        The posterior has ``f`` at the training rows, and ``sigma``, ``w`` and the hyperparameters
        where the fit has a posterior for them. Select one level with ``.sel(tau=...)`` for
        ``az.loo``. On a large table the draws are thinned, with a warning.
        """
        from bqr._reports.inference_data import inference_data

        return inference_data(self._posterior, self._record)

    def save(self, path: str | os.PathLike[str], *, include_data: bool = True) -> None:
        """Write the fit to one netCDF file, which `bqr.load` and ArviZ read.

        Parameters
        ----------
        path : path
            The file, such as ``"fit.nc"``. If writing fails, any file already there is kept.
        include_data : bool, default True
            Whether to keep the training rows, or their sample for a fit made on Dask. Without them
            the file still holds the labels of categories and the points of each basis, which are
            training inputs.
        """
        from bqr import _storage

        _storage.save(self._posterior, self._record, path, include_data)

    @cached_property
    def _digest(self) -> Digest:
        return digest_of(self._posterior.design, self._record)

    @property
    def _additive(self) -> Additive:
        """The curves whose terms are reported, with the training means of their features.

        They are on the link's scale. If the user asked for no link and the model has one, as for
        counts, they come from a second fit on the scale of y.
        """
        if self._record.on_scale_of_y:
            return self._record.on_scale_of_y[0]
        return Additive(self._posterior.latent, self._digest.feature_means)

    def _on_scale_of_terms(self, rows: Rows) -> Rows:
        """Return the rows that the `_additive` curves were fitted to, with y on their scale."""
        domain = self._posterior.domain
        return rows if domain.hides_link else domain.latent_rows(rows)[0]

    def _noted(self, table: Any, title: str) -> Any:
        """Say under a table of terms which scale they are on, if that is not plain."""
        note = wording.scale_of_terms(self._posterior)
        if note and isinstance(table, pd.DataFrame):
            attrs, table = table.attrs, NotedTable(table)
            table.attrs = attrs | {"title": title, "notes": [note]}
        return table

    @property
    def _averaging(self) -> Averaging:
        return Averaging(self._rows_or_sample, self._record.sampling)

    @property
    def _ranges(self) -> dict[Variable, Any]:
        """Each input's lowest, typical and highest value."""
        return dict(zip(inputs(self._posterior.design), self._digest.input_ranges, strict=True))

    @property
    def _rows_or_sample(self) -> Rows | None:
        """The training rows, or a sample of those on Dask, or None if the file had neither."""
        return self._record.rows or self._record.sample

    def _rows(self, remedy: str) -> Rows:
        """Return all the training rows, or raise an error that ends with the `remedy`."""
        if self._record.rows is None:
            raise ValueError(
                f"This fit was made on Dask or saved without its training rows. {remedy}"
            )
        return self._record.rows

    def _table(self, new: Any) -> Any:
        """Return the `new` rows, which by default are the training rows."""
        return self._rows("Pass the rows to use.").table if new is None else new

    def _seed(self, random_seed: Any) -> int:
        return self._posterior.seed if random_seed is None else seed_from(random_seed)

    def _transform(self, scale: str) -> Transform:
        return transform_for(self._posterior.design, self._rows_or_sample, scale)

    def _slopes(self, x: str | None, per: Any) -> slopes.Slopes:
        variable = find_input(self._posterior.design, x)
        return slopes.Slopes.of(self._posterior, variable, self._ranges, per)

    def _binned(self, rows: Any, x: str | None, bins: int) -> BinnedRows:
        """Read the arguments of `calibration`."""
        refuse_lazy("A check of calibration", rows)
        table, training = self._table(rows), self._rows_or_sample
        if x is None and (along := axis_input(self._posterior, training, None)):
            x = along.factor.name
        if training and table is not training.table:
            training = None
        return BinnedRows.read(self._posterior, training, self._record.sampling, table, x, bins)

    def _row_by_row(self, answer: Callable[..., pd.DataFrame], new: Any, **row_values: Any) -> Any:
        """Apply a function that tabulates each row, to a table in memory or on Dask."""
        design, dependence = self._posterior.design, self._posterior.dependent_on.values()
        return row_by_row(answer, design, self._table(new), dependence, **row_values)

    def _rows_to_check(self, rows: Any) -> tuple[Any, str]:
        """Choose the rows for a plot that checks the fit, and name them in its title."""
        which = "the training" if rows is None else "the given"
        if rows is None and not self._record.rows and self._rows_or_sample:
            rows, which = self._rows_or_sample.table, "a sample of the training"
        return rows, f"{wording.caption(self._record)}\non {which} rows"

    def _plot_context(self, quantiles: Any = None, scale: str = "formula") -> "PlotContext":
        from bqr._reports.pictures import PlotContext

        slicer = Slicer(self._posterior, self._ranges, quantiles, self._transform(scale))
        caption = wording.caption(self._record)
        return PlotContext.of(
            slicer, self._rows_or_sample, caption, is_sample=not self._record.rows
        )

    def _term_context(self) -> "PlotContext":
        return self._plot_context().for_terms(self._additive.posterior)


def _band_options(
    new: Any, ci_prob: float, simultaneous: bool, quantiles: Any, transform: Transform
) -> dict[str, Any]:
    """Check and name the arguments that `predict` and `derivative` share."""
    if simultaneous:
        refuse_lazy("simultaneous=True", new, remedy="Pass a grid of inputs, as a pandas table.")
    return {
        "ci_prob": ci_prob,
        "simultaneous": simultaneous,
        "quantiles": quantiles,
        "transform": transform,
    }


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit that `Fit.save` wrote. This never runs code from the file.

    Parameters
    ----------
    path : path
        The file.

    Returns
    -------
    Fit
        A fit with the same predictions, draws and reports as the one that was saved.

    Raises
    ------
    ValueError
        If the file is missing or damaged, is not a saved fit, or needs a newer bqr.
    """
    from bqr import _storage

    return Fit(*_storage.load(path))
