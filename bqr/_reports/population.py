"""Whether the training rows bear out the population that a fit mixes from its groups' effects.

A group term gives its effects a spread of one form along every input. Where the groups in fact lie
close together, as at birth, the population is too wide, and so it is too narrow elsewhere.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betainc

from bqr._data.rows import Rows
from bqr._data.tables import as_table
from bqr._lazy import is_lazy
from bqr._posterior.digest import inputs
from bqr._posterior.posterior import Posterior
from bqr._reports.forecasts import logits_between, part_way
from bqr._reports.prediction import averaged, has_column
from bqr._reports.tallies import bin_rows, describe_bins
from bqr._terms.design import Design

_MOST_ROWS, _BINS = 1000, 8
_FALSE_ALARM_RATE = 0.01
_LEAST_MISS = 0.25
"""For normal noise, 75% of rows between the quartiles is a spread that is 1.7 times too wide."""


def is_asked(design: Design, new: Any, *, by_new_groups: bool) -> bool:
    """Say whether some rows stand for the population. Those on Dask are not read."""
    table = pd.DataFrame(new._meta) if is_lazy(new) else as_table(new)
    for factor in design.groupings:
        if not has_column(table, factor.name):
            return True
        variable = design.variables[factor]
        if by_new_groups and (variable.read(table, new_levels=True) >= len(variable.levels)).any():
            return True
    return False


def misfit(posterior: Posterior, rows: Rows) -> list[str]:
    """Test, in bins of each number, that half the rows lie between the population's quartiles."""
    design, rng = posterior.design, np.random.default_rng(0)
    rows = rows.take(rng.permutation(len(rows.y))[:_MOST_ROWS])
    bounds = rows.intervals
    ends = logits_between(*averaged(posterior, rows.frame, design.groupings, len(rows.y)), bounds)
    # A censored row gets a random level within its interval.
    inside = np.abs(part_way(ends, rng.uniform(1e-12, 1, len(rows.y)))) < np.log(3)
    numbers, found = [variable for variable in inputs(design) if not variable.levels], []
    for variable in numbers:
        codes, edges = bin_rows(variable, variable.read(rows.table), rows.counts, _BINS)
        for code in range(len(edges)):
            counts = rows.counts * (codes == code)
            share = counts @ inside / counts.sum()
            # At worst a group's rows all agree, so there are as many trials as effective groups.
            sizes = (np.bincount(rows.frame[factor], counts) for factor in design.groupings)
            trials = min(own.sum() ** 2 / (own @ own) for own in sizes)
            most = trials * max(share, 1 - share)
            chance = 2 * betainc(most, trials - most + 1, 0.5) * _BINS * len(numbers)
            if abs(share - 0.5) > _LEAST_MISS and chance < _FALSE_ALARM_RATE:
                found.append((chance, share, describe_bins(variable, edges[[code]])))
    if not found:
        return []
    _, share, where = min(found)
    return [
        f"The predicted distribution of y over all groups is too "
        f"{'wide' if share > 0.5 else 'narrow'} where {where}: {share:.0%} of the training rows "
        f"there lie between its quartiles, in place of half. So predictions for a new group or "
        f"for the population are off. For those, leave out the groups' term and pass their column "
        f"as cluster=."
    ]
