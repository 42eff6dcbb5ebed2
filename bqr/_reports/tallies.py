"""Counts of the points below each curve, by bin: as a table, and as findings."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from bqr._data.expressions import quote
from bqr._data.rows import Rows
from bqr._data.sampling import Sampling, read_sampling
from bqr._data.tables import as_table
from bqr._data.variables import Frame, Variable, is_missing, take
from bqr._errors import listing, warn
from bqr._posterior import levels
from bqr._posterior.digest import inputs
from bqr._posterior.posterior import Posterior
from bqr._posterior.response_forecast import logits_between
from bqr._reports import shares
from bqr._reports.inputs import describe_value, find_input
from bqr._reports.prediction import check_count, check_probability, has_column, read
from bqr._terms.gp_binding import MOST_CURVES

_FINEST_BINS, _MERGES = 24, (8, 4, 2, 1)
_MOST_CHECKED_LEVELS, _MOST_PAIRED_LEVELS, _MOST_PAIRED_INPUTS = 100, 10, 15
_FALSE_ALARM_RATE = 0.01
"""For the checks along single inputs in all, and again for those of pairs."""
_NEGLIGIBLE_MISS = 2e-3
"""In sds of y. With next to no noise, all points can lie this little to one side of a curve."""


class Observed(NamedTuple):
    """Complete rows to check a posterior against. `ends` has each y as (low, high]."""

    posterior: Posterior
    frame: Frame
    ends: np.ndarray
    counts: np.ndarray
    sampling: Sampling

    @classmethod
    def training(cls, posterior: Posterior, rows: Rows) -> "Observed":
        """Take the rows that were fitted."""
        ends = rows.intervals
        return cls(posterior, rows.frame, ends, rows.counts, rows.sampling)

    def curves(self) -> np.ndarray:
        """Return the curves, with shape (τ, rows)."""
        return levels.means(self.posterior, self.frame, len(self.counts), self.posterior.taus)

    def marks(
        self, curves: np.ndarray, slack: float | None, sd: np.ndarray | None = None
    ) -> shares.Marks:
        """Place each y against each curve. With `slack`, one that is near it is tied with it.

        If a curve passes through a censored row's interval, or a count's, the fitted law gives the
        chance that y is below it. With no law the row may count either way, as a tied one does.

        With the curves' posterior `sd`, each mark is its mean over the posterior. A fitted curve
        leans towards its own rows, so too few of them lie beyond it where each has much leverage,
        as in groups of two. Under a right model a draw of the curve is exchangeable with the true
        one, so a share τ of the rows lies below it.
        """
        (low, high), posterior = self.ends, self.posterior
        exact, widths = np.equal(*posterior.domain.cells(self.ends)), np.zeros(len(low))
        if slack is not None and exact.any():
            scale = posterior.scale if posterior.domain.link.is_identity else 0.0
            widths[exact] = shares.tie_widths(low[exact], scale, slack)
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
        return shares.Marks(posterior.taus, below, tied, self.counts, self.sampling)


class Binned(NamedTuple):
    """Rows in bins of a `variable`. `ends` has each bin's lowest, middle and highest value."""

    rows: Observed
    variable: Variable | None
    codes: np.ndarray
    ends: np.ndarray

    @classmethod
    def read(
        cls,
        posterior: Posterior,
        own: Rows | None,
        names: dict[str, str],
        new: Any,
        x: Any,
        bins: int,
    ) -> "Binned":
        """Read a table, and drop incomplete rows.

        The fit's `own` rows know their weights and clusters. For others, `names` has the columns.
        """
        check_count(bins, "bins")
        table, design = as_table(new), posterior.design
        counts, sampling = (own.counts, own.sampling) if own else _sampling_of(table, names)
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
        rows = Observed(posterior, frame, ends[:, usable], counts, sampling.take(usable))
        return cls(rows, variable, *bin_rows(variable, along[usable], counts, bins))


def calibration(binned: Binned, ci_prob: float) -> pd.DataFrame:
    """Tabulate the share of points below each curve, by bin."""
    from scipy.stats import binom

    (rows, variable, codes, ends), probability = binned, check_probability(ci_prob)
    tally, taus = rows.marks(rows.curves(), 0.0).tally(codes), rows.posterior.taus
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


def misses(posterior: Posterior, rows: Rows) -> list[str]:
    """Say where the curves miss the training rows: overall, along each input, and in pairs."""
    observed, taus = Observed.training(posterior, rows), posterior.taus
    if posterior.domain.has_ties:
        marks = observed.marks(observed.curves(), _NEGLIGIBLE_MISS)
    else:
        bands = levels.bands(posterior, rows.frame, len(rows.y), taus, 0.5, False)
        sd = np.maximum(bands.sd, np.finfo(float).tiny ** 0.5)
        marks = observed.marks(bands.mean, _NEGLIGIBLE_MISS, sd)
    found = []
    checked = [v for v in inputs(posterior.design) if len(v.levels) <= _MOST_CHECKED_LEVELS]
    budget = _FALSE_ALARM_RATE / (1 + len(checked))
    passed: dict[Variable, list[tuple[np.ndarray, np.ndarray]]] = {}
    if miss := shares.worst_miss(taus, [marks.tally(np.zeros(len(rows.y), dtype=int))], budget):
        found.append(
            f"The curve misses the data at {miss[0]} overall. See fit.plot_calibration(), and "
            f"loosen any fixed amplitude, fixed lengthscale or tight prior."
        )
    for variable in checked:
        values = variable.read(rows.table)
        if (gaps := is_missing(values)).any():
            # Spread evenly over the bins, the rows that lack the input favour none.
            values = values.copy()
            values[gaps] = np.random.default_rng(0).choice(values[~gaps], gaps.sum())
        codes, ends = bin_rows(variable, values, rows.counts, _FINEST_BINS)
        steps = (1,) if variable.levels else _MERGES
        if miss := shares.worst_miss(taus, [marks.tally(codes // step) for step in steps], budget):
            runs = [ends[i : i + step] for step in steps for i in range(0, len(ends), step)]
            found.append(
                f"The curve misses the data at {miss[0]} where "
                f"{describe_bins(variable, runs[miss[1]])}. See fit.plot_calibration(), and make "
                f"the formula more flexible there: {_remedies(variable, values)}."
            )
        elif len(variable.levels) <= _MOST_PAIRED_LEVELS and len(passed) < _MOST_PAIRED_INPUTS:
            passed[variable] = [bin_rows(variable, values, rows.counts, count) for count in (2, 3)]
    return found or _missing_interactions(marks, passed, rows)


def describe_bins(variable: Variable, ends: np.ndarray) -> str:
    """Name a run of bins, as in ``age is between 3 and 5``."""
    low, high = describe_value(variable, ends[0, 0]), describe_value(variable, ends[-1, 2])
    return f"{variable.factor.name} is " + (low if low == high else f"between {low} and {high}")


def _can_curve(variable: Variable, values: np.ndarray) -> bool:
    """Say whether a curve in an input could differ from a line, which fits any two values."""
    is_inner = (values > np.nanmin(values)) & (values < np.nanmax(values))
    return not variable.levels and bool(is_inner.any())


def _remedies(variable: Variable, values: np.ndarray) -> str:
    name = quote(variable.factor.name)
    if _can_curve(variable, values):
        return f"a gp() of {name}, an interaction, or a rougher kernel such as 'matern32'"
    by = f", or gp(..., by={name})" if 0 < len(variable.levels) <= MOST_CURVES else ""
    return f"an interaction of {name} with another input{by}"


def _missing_interactions(
    marks: shares.Marks, binnings: dict[Variable, list[tuple[np.ndarray, np.ndarray]]], rows: Rows
) -> list[str]:
    """Test the cells of each pair of inputs, and the two colours of their 2 × 2 checkerboard."""
    pairs, found = list(combinations(binnings, 2)), []
    for a, b in pairs:
        (half_a, (third_a, ends_a)), (half_b, (third_b, ends_b)) = binnings[a], binnings[b]
        cells, codes = np.unique(third_a * len(ends_b) + third_b, return_inverse=True)
        tallies = [marks.tally(codes)]
        if len(half_a[1]) == len(half_b[1]) == 2 and np.ptp(colours := half_a[0] ^ half_b[0]):
            tallies.append(marks.tally(colours))
        if not (miss := shares.worst_miss(marks.taus, tallies, _FALSE_ALARM_RATE / len(pairs))):
            continue
        curved = [v for v in (a, b) if _can_curve(v, v.read(rows.table))]
        first, second = sorted((a, b), key=lambda v: (v not in curved, bool(v.levels)))
        x, z = quote(first.factor.name), quote(second.factor.name)
        if miss[1] < len(cells):
            i, j = divmod(cells[miss[1]], len(ends_b))
            where = f"{describe_bins(a, ends_a[[i]])} and {describe_bins(b, ends_b[[j]])}"
        else:
            sides = "the same side" if miss[1] == len(cells) else "opposite sides"
            where = f"{x} and {z} are on {sides} of their middles"
        if second in curved:
            smooth = f"gp({x}, {z})"
        else:
            smooth = f"gp({x}, by={z})" if second.levels else f"{z}:gp({x})"
        found.append(
            f"The curve misses the data at {miss[0]} where {where}. The formula may lack an "
            f"interaction of {x} and {z}. Add {x}:{z}{f' or {smooth}' if curved else ''}."
        )
    return found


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


def bin_rows(
    variable: Variable | None, values: np.ndarray, counts: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's bin, and each bin's lowest, middle and highest value."""
    if variable is None or variable.kind == "category":
        levels, codes = np.unique(values, return_inverse=True)
        return codes, np.repeat(levels[:, None], 3, axis=1)
    codes = shares.equal_bins(values, counts, min(bins, len(values)))
    return codes, pd.Series(values).groupby(codes).agg(["min", "median", "max"]).to_numpy()
