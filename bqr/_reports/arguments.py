"""Reading and checking the arguments that many methods of `Fit` share."""

from numbers import Real
from typing import Any

import numpy as np

from bqr._data.rows import Rows
from bqr._data.tables import column
from bqr._data.transform import Transform, measured_quantity
from bqr._data.variables import numbers
from bqr._errors import listing, unknown, warn
from bqr._maths.pinball import ascending_levels
from bqr._posterior.ladder import with_ladder
from bqr._posterior.posterior import Posterior
from bqr._terms.design import Design

AS_FITTED = Transform()
"""The transform that leaves the curves on the scale of the formula's response."""


def require_law(posterior: Posterior, what: str) -> None:
    """Refuse what needs the fitted distribution of y, if the fit has none."""
    if posterior.law is not None:
        return
    if posterior.calibrated:
        cause = "a file of an earlier release does not hold. Fit the model again."
    else:
        cause = "the paper's model (calibrate=False) does not have. Fit with calibrate=True."
    raise ValueError(f"{what} needs the whole distribution of y, which {cause}")


def transform_for(design: Design, rows: Rows | None, scale: Any) -> Transform:
    """Read ``scale=``. The training rows, if they are kept, check that the inverse is right."""
    if scale not in ("formula", "response"):
        raise unknown("value of scale", scale, ["formula", "response"])
    if scale == "formula":
        return AS_FITTED
    response, censoring = design.response.factor.expression, design.formula.censoring
    if censoring and censoring.kind == "between":
        response = measured_quantity(response, censoring.second)
    transform = Transform.of(response)
    if rows and transform.steps:
        name = transform.expression.columns()[0]
        given = numbers(column(rows.table, name), name, finite=False)
        given = given[np.isfinite(given) & np.isfinite(transform.apply(given))]
        back = transform.undo(transform.apply(given))
        if not np.allclose(back, given, 1e-6, 1e-6 * np.abs(given).max(initial=0)):
            raise ValueError(
                f"scale='response' cannot undo {transform.expression.text}, because "
                f"{name!r} has negative values. Leave scale= out."
            )
    return transform


def find_levels(posterior: Posterior, quantiles: Any, transform: Transform) -> np.ndarray:
    """Read ``quantiles=`` as ascending levels of the curves: by default, the fitted ones."""
    if quantiles is None:
        return posterior.taus
    levels = transform.levels(ascending_levels(quantiles))
    nearest = posterior.taus[np.abs(levels[:, None] - posterior.taus).argmin(axis=1)]
    fitted = np.abs(levels - nearest) <= 1e-9 * np.minimum(nearest, 1 - nearest)
    if not fitted.all():
        asked, known = (transform.levels(taus) for taus in (levels[~fitted], posterior.taus))
        among = f"is not among the fitted quantiles, {listing(known.round(9).tolist())}"
        require_law(posterior, f"{asked[0]:g} {among}. Another level")
        ends = with_ladder(posterior).taus[[0, -1]] if posterior.design.is_monotone else (0, 1)
        if (outer := ~fitted & ((levels < ends[0]) | (levels > ends[1]))).any():
            low, high = transform.levels(np.array(ends))
            warn(
                f"monotone= holds from the level {low:.3g} to {high:.3g}, so the curve at "
                f"{transform.levels(levels[outer])[0]:g} may not keep to it. Add that level to the "
                f"model's quantiles."
            )
    return np.unique(np.where(fitted, nearest, levels))


def check_probability(value: Any, name: str = "ci_prob") -> float:
    """Check the probability of an interval."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, such as 0.95; got {value!r}.")
    return float(value)


def check_count(value: Any, name: str) -> None:
    """Check that an argument, such as a number of draws, is a positive whole number."""
    if not (isinstance(value, int | np.integer) and value > 0):
        raise ValueError(f"{name} must be a positive whole number; got {value!r}.")


def level_to_plot(taus: np.ndarray, tau: Any) -> int:
    """Read ``tau=`` as the position of a fitted level: by default, the nearest to the median."""
    if tau is None:
        return int(np.abs(taus - 0.5).argmin())
    if not isinstance(tau, Real) or np.abs(taus - float(tau)).min() > 1e-9:
        raise ValueError(
            f"tau={tau!r} is not among the fitted quantiles, {listing(taus.round(9).tolist())}. "
            f"Choose one of them, or add it to the model's quantiles."
        )
    return int(np.abs(taus - float(tau)).argmin())


def find_pair(
    posterior: Posterior, lower: Any, upper: Any, transform: Transform, what: str
) -> np.ndarray:
    """Read ``lower=`` and ``upper=``, which by default are the outer fitted levels."""
    fitted = transform.levels(posterior.taus)
    if len(fitted) < 2 and lower is None and upper is None:
        remedy = "Fit" if posterior.law is None else "Give lower= and upper=, or fit"
        raise ValueError(
            f"{what} needs at least two quantiles, and this fit has one. {remedy} several, such "
            f"as quantiles=[0.05, 0.25, 0.5, 0.75, 0.95]."
        )
    low, high = fitted[0] if lower is None else lower, fitted[-1] if upper is None else upper
    low, high = check_probability(low, "lower"), check_probability(high, "upper")
    if low >= high - 1e-9:
        raise ValueError(f"lower must be below upper; got {low:g} and {high:g}.")
    return find_levels(posterior, [low, high], transform)
