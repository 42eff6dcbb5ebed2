"""The methods of `Fit` that give the tables which analysts report."""

from typing import Any

import pandas as pd

from bqr._reports import effects, reports, tallies
from bqr._reports.fit_base import FitBase


class Reports(FitBase):
    """Each table is in the user's units, and a row with a missing input gives NaN."""

    def prediction_interval(
        self, new: Any = None, lower: float | None = None, upper: float | None = None
    ) -> pd.DataFrame:
        """Tabulate an interval for a new y, between two quantile curves.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs. By default, the training rows.
        lower, upper : float, optional
            Two of the fitted levels. By default, the outer ones.

        Returns
        -------
        pandas.DataFrame
            The inputs, ``lower``, ``upper``, ``probability`` and ``extrapolated``. The ends are the
            curves' means, so they leave out the uncertainty of the curves themselves.
        """
        return reports.prediction_interval(self._posterior, self._table(new), lower, upper)

    def centile(self, rows: Any = None, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate the centile of each observation, P(Y ≤ y | x), from 0 to 1.

        It is interpolated between the fitted quantiles on the normal-score scale.

        Parameters
        ----------
        rows : DataFrame or dict, optional
            The inputs and the response. By default, the training rows.
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            The inputs and the response; ``mean``, ``sd``, ``lower`` and ``upper`` of the centile;
            ``extrapolated``; and ``beyond``, which flags a y outside the outer curves, where the
            figures assume a normal tail.
        """
        return reports.centile(self._posterior, self._table(rows), ci_prob)

    def exceedance(self, new: Any, threshold: Any, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate the probability that y exceeds a threshold.

        Parameters
        ----------
        new : DataFrame, dict or None
            The inputs. None stands for the training rows.
        threshold : float or array_like
            One value, or one for each row. It is on the scale of the curves: for ``log(y) ~ ...``,
            pass a logarithm.
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            The inputs and ``threshold``, then the columns of `centile`, for P(Y > threshold | x).
        """
        return reports.exceedance(self._posterior, self._table(new), threshold, ci_prob)

    def contrast(self, a: Any, b: Any, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate each quantile at the inputs `a`, minus the same quantile at `b`.

        Parameters
        ----------
        a, b : DataFrame or dict
            Inputs, paired by position. A single row is paired with every row of the other.
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            One block for each τ, with the index of `a`. It has the inputs, suffixed ``_a`` and
            ``_b``, then the columns of `predict`.
        """
        return reports.contrast(self._posterior, a, b, ci_prob)

    def spread(
        self,
        new: Any = None,
        lower: float | None = None,
        upper: float | None = None,
        *,
        ci_prob: float = 0.95,
    ) -> pd.DataFrame:
        """Tabulate the distance between two quantiles, such as the interquartile range.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The inputs. By default, the training rows.
        lower, upper : float, optional
            Two of the fitted levels. By default, the outer ones.
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            The inputs, ``mean``, ``sd``, ``lower``, ``upper`` and ``extrapolated``.

        Warns
        -----
        bqr.BqrWarning
            For a sampler or ADVI, whose draws are not joint across τ.
        """
        return reports.spread(self._posterior, self._table(new), lower, upper, ci_prob)

    def coefficients(self, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Tabulate the coefficients of the intercept and of linear and categorical terms.

        They apply to the inputs as given: the intercept is at 0 and at each first level, and a
        level's coefficient is its difference from the first. A date counts in days since 1970. Each
        GP is centred on its training rows. The curves are taken before any sorting across τ.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the interval.

        Returns
        -------
        pandas.DataFrame
            One block for each τ: ``term``, ``tau``, ``mean``, ``sd``, ``lower`` and ``upper``.
        """
        return effects.coefficients(self._posterior, self._digest.feature_means, ci_prob)

    def effects(
        self, new: Any = None, *, term: str | None = None, ci_prob: float = 0.95
    ) -> pd.DataFrame:
        """Tabulate each term's effect. They add up to the curve, before any sorting across τ.

        Every term but ``(1 | g)`` is centred on the training rows, so the ``"Intercept"`` here is
        the average height of the curve.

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
        return effects.effects(self._posterior, means, self._table(new), term, ci_prob)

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
            of that share for a right curve.
        """
        return tallies.calibration(
            self._posterior, self._record.rows, self._table(rows), x, bins, ci_prob
        )
