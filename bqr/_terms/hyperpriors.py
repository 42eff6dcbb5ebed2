"""The priors of the hyperparameters, for y scaled to an sd of 1 and inputs to a span of 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bqr._maths.distributions import LogDensity
from bqr._terms.prior import Hyperparameter, Prior
from bqr.priors._families import Family

WIDE_SD = 10.0
"""The prior sd of the intercept and of linear coefficients, in sds of y for each sd of input."""


@dataclass(frozen=True)
class Hyperpriors:
    """The priors of one curve's hyperparameters, in standardised units.

    Attributes
    ----------
    amplitude, lengthscale
        The priors for a ``gp()``.
    trend
        The prior on the sd of a ``gp()``'s straight line. With None, it has no such line.
    coefficient
        The prior on the sd of a linear term's weights. With None, that sd is `WIDE_SD`.
    intercept_sd
        The prior sd of the intercept.
    learn_lengthscales
        Whether lengthscales and correlations are learnt, or held at the modes of their priors.
    main
        Whether this is the curve that the formula describes, and not log s, the skew or a
        quantile's departure. Amplitudes that the formula fixes apply to that curve alone.
    adaptive
        Whether the curve's GPs may be given foci.
    student_groups
        Whether the heights of groups are Student t, and not normal.
    only_location
        Whether the scale, the skew and the shape of the noise are held fixed.
    response_scale
        The scale of y, which turns an amplitude into the user's units.
    user_priors
        The user's priors by name, in the user's units.
    least_at_foci
        For each term, the shortest lengthscale from which each focus starts.
    """

    amplitude: LogDensity
    lengthscale: LogDensity
    trend: LogDensity | None = None
    coefficient: LogDensity | None = None
    intercept_sd: float = WIDE_SD
    learn_lengthscales: bool = True
    main: bool = False
    adaptive: bool = False
    student_groups: bool = False
    only_location: bool = False
    response_scale: float = 1.0
    user_priors: Mapping[str, LogDensity] = field(default_factory=dict)
    least_at_foci: Mapping[str, np.ndarray] = field(default_factory=dict)

    def hyperparameter(
        self, term: str, kind: str, default: LogDensity, input: str = "", unit: float | None = None
    ) -> Hyperparameter:
        """Make an entry of θ, under the most specific of the user's priors that names it."""
        unit = self.response_scale if unit is None else unit
        entry = Hyperparameter(term, kind, input, unit, default, default.mode(), True)
        for key in (entry.label, f"{term} {kind}", kind):
            if key in self.user_priors:
                prior = self.user_priors[key].times(1 / unit)
                return entry._replace(prior=prior, start=prior.mode())
        return entry

    def amplitude_limits(self, prior: Prior) -> dict[str, float]:
        """Return the largest amplitude that the user allows each term, where there is a limit.

        The limit is a fixed value, or two sds of the logarithm above the mode of the user's prior.
        """
        limits = {}
        for entry in prior.hyperparameters:
            if entry.kind == "amplitude" and not entry.free:
                limits[entry.term] = math.exp(entry.start)
            elif entry.kind == "amplitude" and {entry.label, entry.kind} & set(self.user_priors):
                curvature = entry.prior.slope_and_curvature(np.array(entry.start))[1]
                limits[entry.term] = math.exp(min(entry.start + 2 / curvature**0.5, 100))
        return limits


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
"""The hyperpriors of the two curves that shape the noise."""
NOISE_AMPLITUDE = _log_normal(0.15, 1.5)


def main_hyperpriors(
    response_scale: float, priors: Mapping[str, Family], calibrate: bool
) -> Hyperpriors:
    """Return the hyperpriors of the paper's curve f, or of the distribution model's g.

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
    """Return the hyperpriors of a quantile's departure from the fitted distribution.

    They scale with `row_error`, which is √(τ(1−τ))/p for the density p at the quantile.
    """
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
