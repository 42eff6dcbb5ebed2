"""`Fit`: a thin front over predicting, summarising, reporting, plotting and saving."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from bqr._reports import checks, parameters, prediction, summary
from bqr._reports.findings import Findings
from bqr._reports.fit_plots import Plots
from bqr._runtime import blas_threads, seed_from

if TYPE_CHECKING:
    import xarray as xr


class Fit(Plots):
    """The posterior of a model's quantile curves, from `Model.fit` or `bqr.load`."""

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
        return not checks.convergence_failures(self._posterior, self._record)

    @property
    def seconds(self) -> float:
        """How long the fit took."""
        return self._record.seconds

    @property
    def hyperparameters(self) -> pd.DataFrame:
        """The amplitudes and lengthscales, in the data's units: a row for each one and each τ.

        ``treatment`` says whether it was ``"optimised"``, ``"integrated"`` over, ``"held"`` at a VB
        fit's value, ``"fixed"``, or learnt by the ``"pilot"``. The pilot's serve all levels, and
        have no ``tau``. Only integrated ones have an ``sd`` and a 95% interval beside the ``mean``.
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
        curve follows the data along each input, the bases, and the method's own bias.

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
        rows = self._rows("Fit again to see w.")
        return parameters.latent(self._posterior, self._record, rows)

    def predict(
        self, new: Any = None, ci_prob: float = 0.95, simultaneous: bool = False
    ) -> pd.DataFrame:
        """Tabulate the quantile curves, with their credible bands.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs. By default, the training rows.
        ci_prob : float, default 0.95
            The probability of the band.
        simultaneous : bool, default False
            Whether the band holds a curve at all the rows of `new` at once, not at each alone.

        Returns
        -------
        pandas.DataFrame
            One block for each τ, ascending, with the order and index of `new`. Beside the inputs
            are ``tau``, ``mean``, ``sd``, ``lower``, ``upper`` and ``extrapolated``. They describe
            the quantile curve, not y. A row with a missing input gives NaN.
        """
        with blas_threads(self._posterior.design.dense_size):
            return prediction.predict(self._posterior, self._table(new), ci_prob, simultaneous)

    def predict_draws(
        self, new: Any = None, *, draws: int | None = None, random_seed: Any = None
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

        Returns
        -------
        xarray.DataArray
            Dimensions ``(chain, draw, tau, obs)``. These are curves, not forecasts of y.
        """
        seed = self._posterior.seed if random_seed is None else seed_from(random_seed)
        return prediction.predict_draws(self._posterior, self._table(new), draws, seed)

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
            Whether to keep the training rows. Without them the file still holds the labels of
            categories and the points of each basis, which are training inputs.
        """
        from bqr._storage import save

        save(self._posterior, self._record, path, include_data)
