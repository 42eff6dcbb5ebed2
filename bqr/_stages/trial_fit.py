"""A quick fit on a sample, by which a bound is tested and a link is chosen.

It is stage 1 with fewer parts: u = g(x) + s·e, where e is Student's t and log s is a line in g.
"""

from functools import cached_property

import numpy as np
from scipy.special import ndtr

from bqr._data.link import Link
from bqr._data.rows import Rows
from bqr._engines.evidence import improve
from bqr._maths.gaussian import update
from bqr._stages.start import flexible_theta
from bqr._terms.design import Design
from bqr._terms.hyperpriors import main_hyperpriors

_DEGREES_OF_FREEDOM = 5
_STEPS = 4
_POWERS = np.array([0.0, 0.5, 1.0])
_PRIOR_SD = 0.5
"""Of the power, about 1. Where the rows cannot tell, y is left nearly as it is."""


class TrialFit:
    """Fits a design to some rows. Each y may lie anywhere in a cell of this `width`."""

    def __init__(self, design: Design, rows: Rows, width: float = 0.0) -> None:
        self._design, self._rows, self._width = design, rows, width
        self._y, self._counts = rows.y + width / 2, rows.counts
        self._prior = design.prior(main_hyperpriors(rows.scale, {}, True))
        self._theta = flexible_theta(self._prior)
        features = design.features(rows.frame, len(rows.y), training=True)
        self._features = features.multiplied_out()

    def expected_beyond(self, bound: float) -> float:
        """Return how many rows a normal fit with one variance would put past a bound."""
        curve, sd = self._normal_fit
        side = np.sign(self._rows.centre - bound)
        return float(self._counts @ ndtr(side * (bound - curve) / sd))

    def best_power(self, low: float, high: float) -> Link:
        """Return the Box–Cox link from one finite end that has the highest ELBO.

        The ELBO is nearly a parabola in the power, so it is found at 0, ½ and 1.
        """
        values = [self.elbo(Link(low, high, power)) for power in _POWERS]
        parabola = np.polyfit(_POWERS, values - 0.5 * ((_POWERS - 1) / _PRIOR_SD) ** 2, 2)
        powers = np.linspace(0, 1, 101).round(2)
        power = float(powers[np.polyval(parabola, powers).argmax()])
        return Link() if power == 1 else Link(low, high, power)

    def elbo(self, link: Link) -> float:
        """Return a lower bound on the log density of y, if the model holds on a link's scale.

        With Student's t as a scale mixture of normals, a row adds log t(√(r² + v)/s) − log s,
        for its residual r and the posterior variance v. The link adds its Jacobian.
        """
        features, counts, prior, nu = self._features, self._counts, self._prior, _DEGREES_OF_FREEDOM
        u, log_slopes = link(self._y), link.log_derivative(self._y)
        centre = np.average(u, weights=counts)
        unit = np.average((u - centre) ** 2, weights=counts) ** 0.5
        u, log_slopes = (u - centre) / unit, log_slopes - np.log(unit)
        rounding = (self._width * np.exp(log_slopes)) ** 2 / 12 + 1e-8
        theta, precision = self._theta, 4 * counts
        for _ in range(_STEPS):
            sites = features.sites(precision, precision * u)
            theta, fitted, _ = improve(prior, theta, update(prior.root(theta), sites), sites, 0.3)
            g = features.dot(fitted.posterior.mean)
            squares = (u - g) ** 2 + features.variance(fitted.posterior) + rounding
            variances = _variances(g, squares, counts)
            precision = counts * (nu + 1) / (nu * variances + squares)
        rows = log_slopes - (np.log(variances) + (nu + 1) * np.log1p(squares / variances / nu)) / 2
        return float(counts @ rows - fitted.divergence() + prior.log_hyperprior(theta))

    @cached_property
    def _normal_fit(self) -> tuple[np.ndarray, float]:
        """The curve at the rows, and the noise's sd. Far outliers are first pulled in."""
        rows, counts, variance = self._rows, self._counts, 0.05
        y = (np.clip(rows.y, *rows.fences) - rows.centre) / rows.scale
        sites, root = self._features.sites(counts, counts * y), self._prior.root(self._theta)
        for _ in range(2):
            scaled = sites._replace(
                precision=sites.precision.scaled(1 / variance), shift=sites.shift / variance
            )
            fitted = update(root, scaled)
            curve = self._features.dot(fitted.posterior.mean)
            spare = max(rows.total - fitted.degrees_of_freedom(), 1)
            variance = counts @ (y - curve) ** 2 / spare + 1e-8
        return rows.centre + rows.scale * curve, rows.scale * variance**0.5


def _variances(g: np.ndarray, squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Fit log s² = a + b·g to squared residuals by Fisher scoring, under Student's t."""
    nu, shares = _DEGREES_OF_FREEDOM, counts / counts.sum()
    x = g - shares @ g
    # The floor keeps a flat curve from giving its wiggles a slope.
    information, logs = shares @ x**2 + 0.05, np.full(len(g), np.log(shares @ squares))
    for _ in range(8):
        scores = ((nu + 1) * squares / (nu * np.exp(logs) + squares) - 1) * (nu + 3) / nu
        logs += np.clip(shares @ scores + x * (shares @ (scores * x)) / information, -2, 2)
    return np.exp(logs)
