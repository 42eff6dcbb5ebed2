"""Finding where the curves miss the training rows, and which term would mend that."""

from itertools import combinations

import numpy as np

from bqr._data.expressions import quote
from bqr._data.rows import Rows
from bqr._data.variables import Variable, is_missing
from bqr._posterior import levels
from bqr._posterior.digest import inputs
from bqr._posterior.posterior import Posterior
from bqr._reports.binomial_tests import Indicators, worst_miss
from bqr._reports.calibration import Bins, ObservedRows, bin_rows, describe_bins
from bqr._terms.gp_binding import MOST_CURVES

_FINEST_BINS, _MERGES = 24, (8, 4, 2, 1)
"""An input is cut into this many bins, which are tested in runs of each of these lengths."""
_MOST_CHECKED_LEVELS, _MOST_PAIRED_LEVELS, _MOST_PAIRED_INPUTS = 100, 10, 15
_FALSE_ALARM_RATE = 0.01
"""The chance of any false finding along single inputs, and again the chance among pairs."""
_NEGLIGIBLE_MISS = 2e-3
"""A tie, in sds of y. With almost no noise, all points can lie this little to one side."""


def misses(posterior: Posterior, rows: Rows) -> list[str]:
    """Say where the curves miss the training rows: overall, along each input, and in pairs."""
    observed, taus = ObservedRows.training(posterior, rows), posterior.taus
    if posterior.domain.has_ties:
        indicators = observed.indicators(observed.curves(), _NEGLIGIBLE_MISS)
    else:
        bands = levels.bands(posterior, rows.frame, len(rows.y), taus, 0.5, False)
        sd = np.maximum(bands.sd, np.finfo(float).tiny ** 0.5)
        indicators = observed.indicators(bands.mean, _NEGLIGIBLE_MISS, sd)
    found = []
    checked = [v for v in inputs(posterior.design) if len(v.levels) <= _MOST_CHECKED_LEVELS]
    rate = _FALSE_ALARM_RATE / (1 + len(checked))
    to_pair: dict[Variable, list[Bins]] = {}
    overall = indicators.tally(np.zeros(len(rows.y), dtype=int))
    if miss := worst_miss(taus, [overall], rate):
        found.append(
            f"The curve misses the data at {miss.description} overall. See "
            f"fit.plot_calibration(), and loosen any fixed amplitude, fixed lengthscale or tight "
            f"prior."
        )
    for variable in checked:
        values = variable.read(rows.table)
        if (gaps := is_missing(values)).any():
            # The rows that lack the input are spread over the bins at random, so they favour none.
            values = values.copy()
            values[gaps] = np.random.default_rng(0).choice(values[~gaps], gaps.sum())
        codes, ends = bin_rows(variable, values, rows.counts, _FINEST_BINS)
        steps = (1,) if variable.levels else _MERGES
        tallies = [indicators.tally(codes // step) for step in steps]
        if miss := worst_miss(taus, tallies, rate):
            runs = [ends[i : i + step] for step in steps for i in range(0, len(ends), step)]
            where = describe_bins(variable, runs[miss.position])
            found.append(
                f"The curve misses the data at {miss.description} where {where}. See "
                f"fit.plot_calibration(), and make the formula more flexible there: "
                f"{_remedies(variable, values)}."
            )
        elif len(variable.levels) <= _MOST_PAIRED_LEVELS and len(to_pair) < _MOST_PAIRED_INPUTS:
            to_pair[variable] = [bin_rows(variable, values, rows.counts, count) for count in (2, 3)]
    return found or _missing_interactions(indicators, to_pair, rows)


def _can_curve(variable: Variable, values: np.ndarray) -> bool:
    """Say whether a curve in an input could differ from a line, which fits any two values."""
    is_inner = (values > np.nanmin(values)) & (values < np.nanmax(values))
    return not variable.levels and bool(is_inner.any())


def _remedies(variable: Variable, values: np.ndarray) -> str:
    """Name the terms that would make a curve more flexible along an input."""
    name = quote(variable.factor.name)
    if _can_curve(variable, values):
        return f"a gp() of {name}, an interaction, or a rougher kernel such as 'matern32'"
    by = f", or gp(..., by={name})" if 0 < len(variable.levels) <= MOST_CURVES else ""
    return f"an interaction of {name} with another input{by}"


def _missing_interactions(
    indicators: Indicators,
    binnings: dict[Variable, list[Bins]],
    rows: Rows,
) -> list[str]:
    """Test the cells of each pair of inputs, and the two colours of their 2 × 2 checkerboard.

    `binnings` has each input's halves and its thirds.
    """
    pairs, found = list(combinations(binnings, 2)), []
    for a, b in pairs:
        (halves_a, thirds_a), (halves_b, thirds_b) = binnings[a], binnings[b]
        width = len(thirds_b.ends)
        cells, codes = np.unique(thirds_a.codes * width + thirds_b.codes, return_inverse=True)
        tallies = [indicators.tally(codes)]
        colours = halves_a.codes ^ halves_b.codes
        if len(halves_a.ends) == len(halves_b.ends) == 2 and np.ptp(colours):
            tallies.append(indicators.tally(colours))
        if not (miss := worst_miss(indicators.taus, tallies, _FALSE_ALARM_RATE / len(pairs))):
            continue
        curved = [v for v in (a, b) if _can_curve(v, v.read(rows.table))]
        first, second = sorted((a, b), key=lambda v: (v not in curved, bool(v.levels)))
        x, z = quote(first.factor.name), quote(second.factor.name)
        if miss.position < len(cells):
            i, j = divmod(cells[miss.position], width)
            cell = describe_bins(a, thirds_a.ends[[i]]), describe_bins(b, thirds_b.ends[[j]])
            where = " and ".join(cell)
        else:
            sides = "the same side" if miss.position == len(cells) else "opposite sides"
            where = f"{x} and {z} are on {sides} of their middles"
        if second in curved:
            smooth = f"gp({x}, {z})"
        else:
            smooth = f"gp({x}, by={z})" if second.levels else f"{z}:gp({x})"
        found.append(
            f"The curve misses the data at {miss.description} where {where}. The formula may lack "
            f"an interaction of {x} and {z}. Add {x}:{z}{f' or {smooth}' if curved else ''}."
        )
    return found
