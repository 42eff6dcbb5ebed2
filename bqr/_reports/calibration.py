"""The table of calibration: the share of points below each curve, in bins of one column."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from bqr._data.rows import Rows
from bqr._data.sampling import Sampling, read_sampling
from bqr._data.tables import as_table
from bqr._data.variables import Frame, Variable, is_missing, take
from bqr._errors import listing, warn
from bqr._posterior import levels
from bqr._posterior.posterior import Posterior
from bqr._posterior.response_forecast import logits_between
from bqr._reports import binomial_tests
from bqr._reports.arguments import check_count, check_probability
from bqr._reports.inputs import describe_value, find_input
from bqr._reports.prediction import has_column, read


class ObservedRows(NamedTuple):
    """Complete rows against which to check a posterior. `ends` has each y as (low, high]."""

    posterior: Posterior
    frame: Frame
    ends: np.ndarray
    counts: np.ndarray
    sampling: Sampling

    @classmethod
    def training(cls, posterior: Posterior, rows: Rows) -> "ObservedRows":
        """Take the rows that were fitted."""
        return cls(posterior, rows.frame, rows.intervals, rows.counts, rows.sampling)

    def curves(self) -> np.ndarray:
        """Return the curves, with shape (τ, rows)."""
        return levels.means(self.posterior, self.frame, len(self.counts), self.posterior.taus)

    def indicators(
        self, curves: np.ndarray, slack: float | None, sd: np.ndarray | None = None
    ) -> binomial_tests.Indicators:
        """Say whether each y is below each curve. With `slack`, a y that is near it is tied.

        `slack` is the `least` of `tie_widths`. If a curve passes through a censored row's interval,
        or a count's, the fitted distribution gives the chance that y is below it. The paper's model
        has no such distribution, so the row then counts as tied.

        With the curves' posterior `sd`, each indicator is averaged over the posterior. A fitted
        curve leans towards its own rows, so too few of them lie beyond it where each has much
        leverage, as in groups of two. Under a right model a draw of the curve is exchangeable with
        the true one, so a share τ of the rows lies below it.
        """
        (low, high), posterior = self.ends, self.posterior
        exact, widths = np.equal(*posterior.domain.cells(self.ends)), np.zeros(len(low))
        if slack is not None and exact.any():
            scale = posterior.scale if posterior.domain.link.is_identity else 0.0
            widths[exact] = binomial_tests.tie_widths(low[exact], scale, slack)
        if sd is None:
            below, not_above = curves > high + widths, curves >= low - widths
        else:
            below, not_above = (ndtr((curves - end) / sd) for end in (high + widths, low - widths))
        below = below.astype(np.float32)
        tied = not_above.astype(np.float32) - below
        if posterior.law is not None and not exact.all():
            ends = expit(logits_between(posterior, take(self.frame, ~exact), self.ends[:, ~exact]))
            chances = (posterior.taus[:, None] - ends[0]) / np.maximum(ends[1] - ends[0], 1e-12)
            below[:, ~exact] += tied[:, ~exact] * np.clip(chances, 0, 1)
            tied[:, ~exact] = 0
        return binomial_tests.Indicators(posterior.taus, below, tied, self.counts, self.sampling)


class Bins(NamedTuple):
    """Each row's bin in `codes`, and each bin's lowest, middle and highest value in `ends`."""

    codes: np.ndarray
    ends: np.ndarray


class BinnedRows(NamedTuple):
    """Some `rows`, with the fields of their `Bins` along a `variable`."""

    rows: ObservedRows
    variable: Variable | None
    codes: np.ndarray
    ends: np.ndarray

    @classmethod
    def read(
        cls,
        posterior: Posterior,
        training: Rows | None,
        sampling_columns: dict[str, str],
        new: Any,
        x: Any,
        bins: int,
    ) -> "BinnedRows":
        """Read a `new` table, drop its incomplete rows, and bin the rest by the column `x`.

        If the table is that of the `training` rows, those give its weights and clusters. Otherwise
        they are read from the `sampling_columns`.
        """
        check_count(bins, "bins")
        table, design = as_table(new), posterior.design
        if training:
            counts, sampling = training.counts, training.sampling
        else:
            counts, sampling = _sampling_of(table, sampling_columns)
        variable, ends = find_input(design, x, table), design.read_response(table)
        posterior, frame, complete = read(posterior, table)
        along = (
            variable.read(table, new_levels=True) if variable else np.zeros(len(table), dtype=int)
        )
        gaps = [np.isnan(ends[0]), is_missing(along), counts == 0, *sampling.gaps().values()]
        usable = complete & ~np.any(gaps, axis=0)
        if not usable.any():
            raise ValueError("No row is complete. Pass rows that hold the inputs and the response.")
        frame, counts = take(frame, usable[complete]), counts[usable]
        rows = ObservedRows(posterior, frame, ends[:, usable], counts, sampling.take(usable))
        return cls(rows, variable, *bin_rows(variable, along[usable], counts, bins))


def calibration(binned: BinnedRows, ci_prob: float) -> pd.DataFrame:
    """Tabulate the share of points below each curve, by bin."""
    from scipy.stats import binom

    probability = check_probability(ci_prob)
    rows, variable, codes, ends = binned
    tally, taus = rows.indicators(rows.curves(), 0.0).tally(codes), rows.posterior.taus
    trials = np.maximum(np.round(tally.trials), 1)
    lower, upper = np.array(binom.interval(probability, trials, taus[:, None])) / trials
    sizes = tally.rows.astype(int) if (rows.counts == 1).all() else tally.rows
    result = pd.DataFrame(
        {
            "tau": np.repeat(taus, len(ends)),
            "at": variable.restore(np.tile(ends[:, 1], len(taus))) if variable else "all",
            "rows": np.tile(sizes, len(taus)),
            "below": (tally.below / tally.rows).ravel(),
            "tied": (tally.tied / tally.rows).ravel(),
            "lower_limit": lower.ravel(),
            "upper_limit": upper.ravel(),
        }
    )
    result.attrs["x"] = variable.factor.name if variable else "rows"
    return result


def describe_bins(variable: Variable, ends: np.ndarray) -> str:
    """Name a run of bins, as in ``age is between 3 and 5``."""
    low, high = describe_value(variable, ends[0, 0]), describe_value(variable, ends[-1, 2])
    return f"{variable.factor.name} is " + (low if low == high else f"between {low} and {high}")


def _sampling_of(table: pd.DataFrame, names: dict[str, str]) -> tuple[np.ndarray, Sampling]:
    """Read new rows' clusters, times and sampling weights, from the columns that the model used."""
    if lacking := [name for name in names.values() if not has_column(table, name)]:
        warn(
            f"These rows have no column {listing(lacking)}, which the model used for dependent or "
            f"weighted rows, so the limits of this check may be too narrow. Add it to the table."
        )
    given = {key: name for key, name in names.items() if name not in lacking}
    counts, sampling = read_sampling(
        table, None, *map(given.get, ("sampling_weights", "cluster", "serial"))
    )
    return counts if sampling.weights is None else counts * sampling.weights, sampling


def bin_rows(variable: Variable | None, values: np.ndarray, counts: np.ndarray, bins: int) -> Bins:
    """Cut a number into bins of about equal weight. A category has a bin for each level."""
    if variable is None or variable.kind == "category":
        levels, codes = np.unique(values, return_inverse=True)
        return Bins(codes, np.repeat(levels[:, None], 3, axis=1))
    codes = binomial_tests.equal_bins(values, counts, min(bins, len(values)))
    return Bins(codes, pd.Series(values).groupby(codes).agg(["min", "median", "max"]).to_numpy())
