"""The default priors, for y scaled to an sd of 1 and each input to a span of about 1."""

from collections.abc import Mapping
from dataclasses import replace

from bqr._maths.distributions import LogDensity
from bqr._terms.terms import Hyperpriors
from bqr.priors._families import Family

_log_normal = LogDensity.log_normal

LOG_SCALE = Hyperpriors(
    amplitude=_log_normal(0.12, 1.6),
    lengthscale=_log_normal(0.45, 0.7),
    trend=_log_normal(0.5, 1.5),
    coefficient=_log_normal(0.1, 1.5),
)
SKEW = Hyperpriors(
    amplitude=_log_normal(0.04, 1.2),
    lengthscale=_log_normal(0.5, 0.7),
    trend=_log_normal(0.1, 1.5),
    coefficient=_log_normal(0.04, 1.2),
    intercept_sd=0.1,
    learn_lengthscales=False,
)
SHAPE = LOG_SCALE, SKEW
NOISE_AMPLITUDE = _log_normal(0.15, 1.5)


def main_hyperpriors(
    response_scale: float, priors: Mapping[str, Family], calibrate: bool
) -> Hyperpriors:
    """Return those of the paper's curve f, or of the distribution model's g.

    In the calibrated model a gp() also holds a straight line, so that the GP can shrink away
    where the truth is straight. A user's prior on an amplitude should bind the whole term, so it
    turns that line off.
    """
    line = calibrate and not any(key.endswith("amplitude") for key in priors)
    return Hyperpriors(
        amplitude=_log_normal(0.3, 2.2) if line else _log_normal(1.5, 1.5),
        lengthscale=_log_normal(1.0, 1.0),
        trend=_log_normal(1.0, 1.5) if line else None,
        main=True,
        adaptive=calibrate,
        response_scale=response_scale,
        user_priors={key: prior._log_density() for key, prior in priors.items()},
    )


def departure_hyperpriors(row_error: float, main: Hyperpriors) -> Hyperpriors:
    """Return those of a quantile's departure, in units of one row's error √(τ(1−τ))/p."""
    amplitude = _log_normal(0.2 * row_error, 2.2)
    defaults = Hyperpriors(
        amplitude=amplitude,
        lengthscale=_log_normal(0.3, 0.7),
        coefficient=amplitude,
        intercept_sd=0.1 * row_error,
        learn_lengthscales=False,
        response_scale=main.response_scale,
    )
    return with_lengthscales_of(main, defaults)


def with_lengthscales_of(main: Hyperpriors, other: Hyperpriors) -> Hyperpriors:
    """Apply the user's priors on lengthscales to another curve, which could otherwise undo them."""
    priors = {key: prior for key, prior in main.user_priors.items() if "lengthscale" in key}
    return replace(other, user_priors=priors) if priors else other
