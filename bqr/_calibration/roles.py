"""The default priors, for y scaled to an sd of 1 and each input to a span of about 1."""

from collections.abc import Mapping

from bqr._calibration.scores import T
from bqr._design.sample import Sample
from bqr._design.terms import Role
from bqr._maths.distributions import LogDensity

_log_normal = LogDensity.log_normal


def main_role(sample: Sample, priors: Mapping[str, LogDensity], calibrate: bool) -> Role:
    """Return the role of the paper's curve f, or of the pilot's g.

    In the calibrated model a gp() also holds a straight line, so that the GP can shrink away
    where the truth is straight. A user's prior on an amplitude should bind the whole term, so it
    turns that line off.
    """
    line = calibrate and not any(key.endswith("amplitude") for key in priors)
    return Role(
        amplitude=_log_normal(T.get("ga", 1.5), T.get("gas", 1.5)),
        lengthscale=_log_normal(T.get("gl", 1.0), T.get("gls", 1.0)),
        trend=_log_normal(T.get("gt", 1.0), 1.5) if line else None,
        main=True,
        response_scale=sample.scale,
        user_priors=priors,
    )


def scale_role() -> Role:
    """Return the role of log s."""
    return Role(
        amplitude=_log_normal(T.get("sa", 0.2), T.get("sas", 1.5)),
        lengthscale=_log_normal(T.get("sl", 0.5), T.get("sls", 0.7)),
        trend=_log_normal(T.get("st", 0.5), 1.5),
        coefficient=_log_normal(0.1, 1.5),
    )


def skew_role() -> Role:
    """Return the role of the skew k, which is zero on average by its definition."""
    return Role(
        amplitude=_log_normal(T.get("ka", 0.02), T.get("kas", 1.2)),
        lengthscale=_log_normal(T.get("kl", 0.5), 0.7),
        trend=_log_normal(T.get("kt", 0.1), T.get("kts", 1.2)),
        coefficient=_log_normal(0.02, 1.2),
        intercept_sd=1.0,
        learn_lengthscales=False,
    )


def departure_role(sample: Sample, unit: float) -> Role:
    """Return the role of a quantile's departure from the pilot.

    `unit` is the sd with which one row measures that quantile, √(τ(1−τ))/p.
    """
    amplitude = _log_normal(T.get("da", 0.2) * unit, T.get("dsd", 1.5))
    return Role(
        amplitude=amplitude,
        lengthscale=_log_normal(T.get("dl", 0.33), T.get("dls", 0.7)),
        coefficient=amplitude,
        intercept_sd=T.get("di", 0.1) * unit,
        learn_lengthscales=T.get("dlearn", False),
        response_scale=sample.scale,
    )
