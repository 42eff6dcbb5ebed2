"""`Fit`: a thin front over predicting, summarising, reporting, plotting and saving."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from bqr._results import prediction
from bqr._results.curves import Curves
from bqr._results.record import Record
from bqr._runtime import blas_threads, seed_from

if TYPE_CHECKING:
    import xarray as xr


class Fit:
    """The posterior of a model's quantile curves, from `Model.fit` or `bqr.load`."""

    def __init__(self, curves: Curves, record: Record) -> None:
        self._curves, self._record = curves, record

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
        with blas_threads(self._curves.design.dense_size):
            return prediction.predict(self._curves, self._rows(new), ci_prob, simultaneous)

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
        seed = self._curves.seed if random_seed is None else seed_from(random_seed)
        return prediction.predict_draws(self._curves, self._rows(new), draws, seed)

    @cached_property
    def idata(self) -> Any:
        """The fit as the installed ArviZ takes it: an `InferenceData`, or a `DataTree` for ArviZ 1.

        The posterior has ``f`` at the training rows, and ``sigma``, ``w`` and the hyperparameters
        where the fit has a posterior for them. Select one level with ``.sel(tau=...)`` for
        ``az.loo``. On a large table the draws are thinned, with a warning.
        """
        from bqr._results.inference_data import inference_data

        return inference_data(self._curves, self._record)

    def _rows(self, new: Any) -> Any:
        if new is not None:
            return new
        if self._record.sample is None:
            raise ValueError("This fit was saved without its training rows. Pass the rows to use.")
        return self._record.sample.table
