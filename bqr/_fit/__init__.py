"""`Fit`: a thin front over predicting, summarising, reporting, plotting and saving."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from bqr._data.rows import Rows
from bqr._data.transform import Transform
from bqr._data.variables import Variable
from bqr._fit import at_rows, plotting
from bqr._lazy import refuse_lazy
from bqr._posterior.digest import Digest, digest_of, inputs
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports import (
    checks,
    convergence,
    effects,
    equal_slopes,
    parameters,
    population,
    prediction,
    slopes,
    summary,
    tallies,
)
from bqr._reports.findings import Findings
from bqr._reports.least_squares import mean_coefficients
from bqr._reports.slices import find_input
from bqr._reports.wide import laid_out
from bqr._runtime import seed_from

if TYPE_CHECKING:
    import xarray as xr


class Fit:
    """The posterior of a model's quantile curves, from `Model.fit` or `bqr.load`.

    Tables are in the data's units, and a row with a missing input gives NaN. Each plot takes `ax`
    and returns it, and its title names the model and the held inputs. A plot in panels takes an
    array of axes, and returns the first.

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
        fit's value, ``"fixed"``, or learnt by stage 1 (``"pilot"``). Those serve all levels,
        and have no ``tau``. Only integrated ones have an ``sd`` and a 95% interval.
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
        rows = self._rows("Fit again, in memory, to see w.")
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
        design, means = self._posterior.design, self._digest.feature_means
        table = effects.coefficients(self._posterior, means, ci_prob)
        if least_squares:
            rows = self._rows("Least squares needs them, so leave least_squares= out.")
            block = mean_coefficients(design, rows, means, ci_prob)
            table = pd.concat([table, block], ignore_index=True)
        return laid_out(table, wide)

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
            Dimensions ``(chain, draw, tau, term)``.

        Warns
        -----
        bqr.BqrWarning
            For a sampler or ADVI, whose draws are not joint across τ.
        """
        means, seed = self._digest.feature_means, self._seed(random_seed)
        return effects.coefficient_draws(self._posterior, means, draws, seed)

    def equal_slopes(self) -> pd.DataFrame:
        """Test whether each coefficient but the intercept is the same at every fitted level.

        Returns
        -------
        pandas.DataFrame
            A row for each term of `coefficients`, and ``"all"`` for the joint test. It has Wald's
            χ² ``statistic`` under the joint posterior across τ, its ``df`` and its ``p_value``.
        """
        return equal_slopes.equal_slopes(self._posterior, self._digest.feature_means)

    predict = at_rows.predict
    predict_draws = at_rows.predict_draws
    prediction_interval = at_rows.prediction_interval
    centile = at_rows.centile
    exceedance = at_rows.exceedance
    simulate = at_rows.simulate
    derivative = at_rows.derivative
    contrast = at_rows.contrast
    spread = at_rows.spread
    effects = at_rows.effects
    calibration = at_rows.calibration

    plot = plotting.plot
    plot_fan = plotting.plot_fan
    plot_quantile_function = plotting.plot_quantile_function
    plot_return_levels = plotting.plot_return_levels
    plot_derivative = plotting.plot_derivative
    plot_contrast = plotting.plot_contrast
    plot_surface = plotting.plot_surface
    plot_effect = plotting.plot_effect
    plot_coefficients = plotting.plot_coefficients
    plot_calibration = plotting.plot_calibration
    plot_worm = plotting.plot_worm
    plot_bound = plotting.plot_bound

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
    def _ranges(self) -> dict[Variable, Any]:
        return dict(zip(inputs(self._posterior.design), self._digest.input_ranges, strict=True))

    @property
    def _shown(self) -> Rows | None:
        """The rows that plots show: all of them, or a sample of those on Dask."""
        return self._record.rows or self._record.sample

    @cached_property
    def _population_misfit(self) -> list[str]:
        rows, law = self._shown, self._posterior.law
        return population.misfit(self._posterior, rows) if rows and law else []

    def _rows(self, remedy: str) -> Rows:
        if self._record.rows is None:
            raise ValueError(
                f"This fit was made on Dask or saved without its training rows. {remedy}"
            )
        return self._record.rows

    def _table(self, new: Any) -> Any:
        return self._rows("Pass the rows to use.").table if new is None else new

    def _seed(self, random_seed: Any) -> int:
        return self._posterior.seed if random_seed is None else seed_from(random_seed)

    def _undo(self, scale: str) -> Transform:
        return prediction.transform_for(self._posterior.design, self._shown, scale)

    def _slopes(self, x: str | None, per: Any) -> slopes.Slopes:
        variable = find_input(self._posterior.design, x)
        return slopes.Slopes.of(self._posterior, variable, self._ranges, per)

    def _binned(self, rows: Any, x: str | None, bins: int) -> tallies.Binned:
        refuse_lazy("A check of calibration", rows)
        table = self._table(rows)
        own = self._shown if self._shown and table is self._shown.table else None
        return tallies.Binned.read(self._posterior, own, self._record.sampling, table, x, bins)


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
