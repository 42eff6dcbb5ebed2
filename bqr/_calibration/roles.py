"""The default priors, for y scaled to an sd of 1 and each input to a span of about 1."""

from collections.abc import Mapping

from bqr._data.rows import Rows
from bqr._maths.distributions import LogDensity
from bqr._terms.terms import Hyperpriors

_log_normal = LogDensity.log_normal


def main_hyperpriors(rows: Rows, priors: Mapping[str, LogDensity], calibrate: bool) -> Hyperpriors:
    """Return the role of the paper's curve f, or of the pilot's g.

    In the calibrated model a gp() also holds a straight line, so that the GP can shrink away
    where the truth is straight. A user's prior on an amplitude should bind the whole term, so it
    turns that line off.
    """
    line = calibrate and not any(key.endswith("amplitude") for key in priors)
    return Hyperpriors(
        amplitude=_log_normal(0.3, 2.5) if line else _log_normal(1.5, 1.5),
        lengthscale=_log_normal(1.0, 1.0),
        trend=_log_normal(1.0, 1.5) if line else None,
        main=True,
        response_scale=rows.scale,
        user_priors=priors,
    )


def scale_hyperpriors() -> Hyperpriors:
    """Return the role of log s."""
    return Hyperpriors(
        amplitude=_log_normal(0.15, 2.0),
        lengthscale=_log_normal(0.45, 0.7),
        trend=_log_normal(0.25, 1.5),
        coefficient=_log_normal(0.1, 1.5),
    )


def skew_hyperpriors() -> Hyperpriors:
    """Return the role of the skew k, which is zero on average by its definition."""
    return Hyperpriors(
        amplitude=_log_normal(0.02, 1.2),
        lengthscale=_log_normal(0.5, 0.7),
        trend=_log_normal(0.05, 1.2),
        coefficient=_log_normal(0.02, 1.2),
        intercept_sd=1.0,
        learn_lengthscales=False,
    )


def departure_hyperpriors(rows: Rows, unit: float) -> Hyperpriors:
    """Return the role of a quantile's departure from the pilot.

    `unit` is the mean noise scale. Each τ then multiplies the prior by the error with which one
    row measures its quantile, √(τ(1−τ))/p.
    """
    amplitude = _log_normal(0.2 * unit, 2.2)
    return Hyperpriors(
        amplitude=amplitude,
        lengthscale=_log_normal(0.3, 0.7),
        coefficient=amplitude,
        intercept_sd=0.1 * unit,
        learn_lengthscales=False,
        response_scale=rows.scale,
    )
