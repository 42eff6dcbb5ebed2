"""Traits of y that make a quantile fit misleading: ties, gross outliers and thin tails."""

import numpy as np

from bqr._data.rows import Rows
from bqr._maths.pinball import pinball
from bqr._reports.findings import at_levels

FEWEST_BEYOND = 10
_GROSS = 10
"""A residual is gross at this many times the size that 90% of residuals stay within."""
_MOST_INFLATION = 1.5


def heavy_ties(rows: Rows) -> list[str]:
    """Find values that many rows share, or a y that takes few values."""
    if rows.exact is not rows:
        # A limit that many rows share is no tie.
        return heavy_ties(rows.exact) if rows.exact else []
    values, shares = rows.atoms
    ordered = rows.y_quantiles.values
    distinct = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
    count = min(len(ordered), rows.total)
    # A tie matters once it is wider than the sampling error of a share: three times √(¼/n).
    if shares.size and shares.max() >= 1.5 / np.sqrt(rows.total):
        cause = f"{shares.max():.0%} of the rows hold the value {values[shares.argmax()]:g}"
    elif distinct <= min(count / 5, 50):
        cause = f"it takes only {distinct} distinct values"
    else:
        return []
    return [
        f"{rows.response.factor.name!r} has heavy ties: {cause}. Its true quantiles move in "
        f"steps, so near a tied value the bands do not have their stated coverage. Fit with "
        f"calibrate=True, which has a model for counts, zeros and rounding."
    ]


def gross_outliers(residuals: np.ndarray, tau: float, rows: Rows) -> list[str]:
    """Find residuals that inflate the paper's σ, which is their mean pinball loss."""
    sizes = np.abs(residuals)
    # Rows on the curve say nothing of the noise's size, and ties can put most rows there.
    off_curve = sizes[sizes > 0.05 * rows.scale]
    bulk = sizes if len(off_curve) < 10 or 2 * len(off_curve) > len(sizes) else off_curve
    rank = int(0.9 * (len(bulk) - 1))
    # If a curve passes through most rows, ordinary noise looks huge. So y's own sd is a floor.
    limit = max(_GROSS * np.partition(bulk, rank)[rank], rows.scale)
    worst = int(sizes.argmax())
    if sizes[worst] <= limit:
        return []
    loss, winsorised = (
        rows.counts @ pinball(r, tau) for r in (residuals, np.clip(residuals, -limit, limit))
    )
    if loss < _MOST_INFLATION * winsorised:
        return []
    count = np.count_nonzero(sizes > limit)
    subject = "A gross outlier inflates" if count == 1 else f"{count:,} gross outliers inflate"
    return [
        f"{subject} σ about {loss / winsorised:,.1f} times at τ = {tau:g}, which flattens the "
        f"curves and widens the bands. The worst is {rows.y[worst]:g}, in the row with index "
        f"{rows.table.index[worst]}. Correct it if it is a mistake, or use calibrate=True, "
        f"which resists outliers."
    ]


def thin_tails(taus: np.ndarray, rows: float) -> list[str]:
    """Find levels with too few points expected beyond the curve."""
    tails = np.minimum(taus, 1 - taus)
    thin = rows * tails < FEWEST_BEYOND - 1e-9
    if not thin.any():
        return []
    least = FEWEST_BEYOND / rows
    milder = f", or keep τ at least {least:.2g} from 0 and 1" if least < 0.5 else ""
    return [
        f"Too few points lie beyond the curve at {at_levels(taus[thin])}: as few as "
        f"{rows * tails.min():.2g} are expected, where {FEWEST_BEYOND} are needed. Such a "
        f"quantile is extrapolated from the model's tail, and its band may be too narrow. Use at "
        f"least {np.ceil(FEWEST_BEYOND / tails.min() - 1e-06):,.0f} rows{milder}."
    ]
