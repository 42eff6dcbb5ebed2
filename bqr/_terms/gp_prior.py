"""The prior of a ``gp()`` term: its hyperparameters, and the covariance that they give."""

import math
from typing import TYPE_CHECKING

import numpy as np

from bqr._maths.distributions import LogDensity
from bqr._terms.components import Scaled, Stationary
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Hyperparameter, Place, Prior

if TYPE_CHECKING:
    from bqr._terms.gp_term import GPTerm

FLAT_LENGTHSCALE = 1e3
"""A lengthscale so long that a curve does not change along its coordinate."""
_LINE_LENGTHSCALE = 2.0
"""Past the data, a gp()'s straight line goes on as a GP with this lengthscale, in spans of x."""
_BASIS_ERROR = 0.02
"""The error of interpolating a curve from one basis to another, as a share of its amplitude."""
_HEIGHT_PRIOR = LogDensity.log_normal(1.0, 1.5)
"""The prior on the sd of the constant part of z's coefficient, in ``z:gp(x)``."""


def add_prior(term: "GPTerm", prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
    """Add a²·k(r), and a straight line of its own amplitude if `hyperpriors` has a trend."""
    unit = hyperpriors.response_scale / math.prod(n.spread for n in term.multipliers)
    amplitude = hyperpriors.hyperparameter(term.name, "amplitude", hyperpriors.amplitude, unit=unit)
    if hyperpriors.main and term.amplitude is not None:
        amplitude = amplitude._replace(start=np.log(term.amplitude / amplitude.unit), free=False)
    lengthscales = _lengthscales(term, hyperpriors)

    geometry, points = term.basis.geometry, term.basis.points
    first = prior.declare(amplitude, *lengthscales)
    component = Stationary(geometry.kernel, geometry.squared_gaps(points, points))
    if any(entry.free for entry in lengthscales):
        prior.add(place, first, component)
    else:
        # With fixed lengthscales, the correlation matrix is computed only once.
        theta = np.array([0.0] + [entry.start for entry in lengthscales])
        prior.add(place, first, Scaled(component.matrix(theta)))

    if hyperpriors.trend is not None and term.period is None and term.amplitude is None:
        # As in a linear term, a line in log s or the skew must stay moderate at a far input.
        farthest = 1.0 if hyperpriors.main else max(float(np.abs(points).max()), 1.0)
        default = hyperpriors.trend.times(1 / farthest)
        trend = hyperpriors.hyperparameter(term.name, "trend", default, unit=unit)
        prior.add(place, prior.declare(trend), Scaled(points @ points.T))
    if term.multipliers:
        # The intercept carries the height of a curve, but not that of a coefficient.
        default = hyperpriors.coefficient or _HEIGHT_PRIOR
        height = hyperpriors.hyperparameter(term.name, "height", default, unit=unit)
        prior.add(place, prior.declare(height), Scaled(np.ones((term.size, term.size))))


def _lengthscales(term: "GPTerm", hyperpriors: Hyperpriors) -> list[Hyperparameter]:
    """Make the entries of θ for the lengthscale of each input, and then for that at each focus."""
    # Distances grow with the root of the number of inputs.
    default = hyperpriors.lengthscale.times(len(term.numbers) ** 0.5)
    entries = [
        hyperpriors.hyperparameter(term.name, "lengthscale", default, name, unit)
        for name, unit in term.lengthscale_units()
    ]
    if foci := term.basis.geometry.foci:
        # The foci fit the bulk of a skewed input, so the main lengthscale suits its whole range.
        wide = default.times(term.span)
        entries[0] = entries[0]._replace(prior=wide, start=wide.mode())
    for j, focus in enumerate(foci, 1):
        if focus.of_spread and hyperpriors.main:
            entries[j] = entries[j]._replace(start=np.log(FLAT_LENGTHSCALE), free=False)
    for j, least in enumerate(np.log(hyperpriors.least_at_foci.get(term.name, [])), 1):
        entries[j] = entries[j]._replace(start=max(least, entries[j].start))
    if term.lengthscale is not None:
        fixed = zip(entries, np.log(term.lengthscale), strict=True)
        return [entry._replace(start=value, free=False) for entry, value in fixed]
    if not hyperpriors.learn_lengthscales:
        return [entry._replace(free=False) for entry in entries]
    return entries


def covariance(term: "GPTerm", curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
    """Write the term's kernel, line and constant in each of some curves as a sum of kernels.

    `curves` is as in `Term.covariance`.
    """
    amplitudes, lengthscales = [], []
    foci = len(term.basis.geometry.foci)
    for prior, theta, factor in curves:
        learnt = prior.values(theta, term.name, "lengthscale")
        of_line = [_LINE_LENGTHSCALE] * (len(learnt) - foci) + [FLAT_LENGTHSCALE] * foci
        for kind, multiple, lengthscale in [
            ("amplitude", 1.0, learnt),
            ("trend", _LINE_LENGTHSCALE, of_line),
            ("height", 1.0, [FLAT_LENGTHSCALE] * len(learnt)),
        ]:
            for amplitude in prior.values(theta, term.name, kind):
                amplitudes.append(factor * amplitude * multiple)
                lengthscales.append(lengthscale)
    if len(curves) > 1 and term.basis.geometry.kernel == "rbf" and len(term.numbers) == 1:
        # A sum of curves was interpolated between bases, and an RBF kernel would magnify the errors
        # of that past the data. So the sum gets a small part that is as rough as the basis.
        amplitudes.append(_BASIS_ERROR * math.hypot(*amplitudes))
        lengthscales.append([2 * term.span / term.size, *[FLAT_LENGTHSCALE] * foci])
    return TermCovariance(np.array(amplitudes), np.array(lengthscales))


def mixed_covariance(
    term: "GPTerm", parts: list[TermCovariance], shares: np.ndarray
) -> TermCovariance:
    """Add up the covariances of several fits. A fit without a focus is flat in its coordinate."""
    count = len(term.lengthscale_units())
    amplitudes, lengthscales = [], []
    for part, share in zip(parts, shares, strict=True):
        for amplitude, learnt in zip(part.amplitudes, part.lengthscales, strict=True):
            amplitudes.append(share**0.5 * amplitude)
            lengthscales.append([*learnt, *[FLAT_LENGTHSCALE] * count][:count])
    return TermCovariance(np.array(amplitudes), np.array(lengthscales))
