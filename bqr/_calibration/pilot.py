"""The pilot fit y = g(x) + s(x)·ε, with the formula's terms for both g and log s.

Each sweep is a Fisher-scoring step for both curves, with one step for their hyperparameters.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bqr._calibration.adaptive import Skew, adapted_scores
from bqr._calibration.scores import Scores, student_scores
from bqr._engines.evidence import improve
from bqr._maths.features import Features
from bqr._maths.gaussian import Gram, Sites, Update, update
from bqr._terms.prior import Prior

LEAST_SCALE = 1e-5
"""Noise below this share of the spread of y is not resolved."""
_MOST_SWEEPS = 100
_MOST_LEVERAGE, _MOST_SCALE_LEVERAGE = 0.8, 0.1
_NEGLIGIBLE_GAIN, _SMALL_GAIN = 0.1, 0.5


class Data(NamedTuple):
    """The rows, with y standardised. `blur` is the variance that rounding of y leaves unknown."""

    features: Features
    y: np.ndarray
    counts: np.ndarray
    blur: float

    def take(self, rows: np.ndarray | slice) -> "Data":
        """Select rows."""
        return Data(self.features.take(rows), self.y[rows], self.counts[rows], self.blur)


class Curve(NamedTuple):
    """One of the pilot's GPs: its hyperparameters, its last sites and their posterior."""

    prior: Prior
    theta: np.ndarray
    sites: Sites
    update: Update

    def step(self, sites: Sites, steps: int) -> "tuple[Curve, float]":
        """Fit new sites, then `learn`."""
        return Curve(self.prior, self.theta, sites, update(self.update.prior, sites)).learn(steps)

    def learn(self, steps: int) -> "tuple[Curve, float]":
        """Improve θ. Also returns the gain that the last step promised."""
        prior, theta, sites, fitted = self
        for _ in range(steps):
            theta, fitted, promised = improve(prior, theta, fitted, sites, _NEGLIGIBLE_GAIN)
            if promised < _SMALL_GAIN:
                break
        return Curve(prior, theta, sites, fitted), promised

    def under(self, prior: Prior, sites: Sites) -> "Curve":
        """Carry the hyperparameters over to another basis."""
        return Curve(prior, self.theta, sites, update(prior.root(self.theta), sites))


class Pilot(NamedTuple):
    """The two curves, with g, s and Var g at the rows.

    A row's precision about g is `information`·`trust`/s², and `scale_steps` are the rows' last
    scores for log s.
    """

    location: Curve
    log_scale: Curve
    g: np.ndarray
    s: np.ndarray
    variance: np.ndarray
    information: float
    trust: np.ndarray | float = 1.0
    scale_steps: np.ndarray | float = 0.0
    converged: bool = False

    def leverage(self) -> np.ndarray:
        """Return how far each row pulls g towards itself, its precision times Var g."""
        return np.minimum(self.information * self.trust * self.variance / self.s**2, _MOST_LEVERAGE)

    def held_out_inflation(self, total: float) -> np.ndarray:
        """Return how much larger each standardised residual would be had its row been left out.

        g has moved towards the row by its leverage, and so has log s, by the mean of its own.
        """
        scale_leverage = min(
            self.log_scale.update.degrees_of_freedom() / total, _MOST_SCALE_LEVERAGE
        )
        return np.exp(scale_leverage * self.scale_steps) / (1 - self.leverage())

    def misfit(self, counts: np.ndarray) -> float:
        """Return a penalised negative log likelihood, Σ log s plus the effective weights."""
        freedom = (
            self.location.update.degrees_of_freedom() + self.log_scale.update.degrees_of_freedom()
        )
        return float(counts @ np.log(self.s)) + freedom

    def at(self, features: Features, leverage: np.ndarray) -> "Pilot":
        """Evaluate the curves at other rows, whose leverage is known."""
        g = features.dot(self.location.update.posterior.mean)
        s = np.exp(features.dot(self.log_scale.update.posterior.mean))
        return self._replace(g=g, s=s, variance=leverage * s**2 / self.information, trust=1.0)


def begin(data: Data, gram: Gram, location: Prior, log_scale: Prior, theta: np.ndarray) -> Pilot:
    """Start from a least-squares fit of g with constant noise. `gram` is Xᵀ·counts·X."""
    features, y, counts, blur = data
    shift, root, noise = features.collect(counts * y), location.root(theta), 0.05
    sites = Sites(gram.scaled(1 / noise), shift / noise)
    centre = Curve(location, theta, sites, update(root, sites))
    g, variance = features.dot(centre.update.posterior.mean), np.zeros(len(y))
    noise = counts @ (y - g) ** 2 / max(counts.sum() - centre.update.degrees_of_freedom(), 1) + blur
    s = np.full(len(y), 0.85 * noise**0.5 + LEAST_SCALE)
    variance += s**2 * centre.update.degrees_of_freedom() / counts.sum()
    spread = Curve(
        log_scale, log_scale.start, sites, update(log_scale.root(log_scale.start), sites)
    )
    return Pilot(centre, spread, g, s, variance, 1.0)


def settle(data: Data, gram: Gram, pilot: Pilot, tick: Callable[[], None]) -> Pilot:
    """Sweep with Student-t scores until neither the curves nor their hyperparameters move."""
    share = data.counts / data.counts.sum()
    for _ in range(_MOST_SWEEPS):
        r = data.y - pilot.g
        # Rounding can hide no more noise than there is.
        blur = pilot.variance + (min(data.blur, share @ r**2) + LEAST_SCALE**2)
        scores = student_scores(r / pilot.s, blur / pilot.s**2, share)
        pilot, moved, promised = _sweep(data, gram, pilot, scores)
        tick()
        # The last move was under the curves' own sds, so what is left is a fraction of that.
        freedom = (
            pilot.location.update.degrees_of_freedom() + pilot.log_scale.update.degrees_of_freedom()
        )
        if moved < freedom and promised < _SMALL_GAIN:
            return pilot._replace(converged=True)
    return pilot._replace(converged=False)


def sharpen(data: Data, gram: Gram, pilot: Pilot) -> tuple[Pilot, Skew]:
    """Sweep once with scores that are adapted to the residuals."""
    scores, skew, trust = _adapt(data, pilot)
    sharper = _sweep(data, gram, pilot, scores, 3, trust)[0]
    return sharper._replace(converged=pilot.converged), skew


def _adapt(data: Data, pilot: Pilot) -> tuple[Scores, Skew, np.ndarray | float]:
    leverage = pilot.leverage()
    shrinkage = np.sqrt(1 - leverage)
    e = (data.y - pilot.g) / pilot.s / shrinkage
    scores, skew = adapted_scores(e, leverage @ data.counts / data.counts.sum(), data.counts)
    np.multiply(scores.location, shrinkage, out=scores.location)
    # A sharp edge is not found until a row lands near it. So where only 1/h rows bear on g, its
    # variance is h/information + (2h)², not the large-sample h/information.
    sharpness = scores.location_information - 1
    return scores, skew, 1 / (1 + 4 * sharpness * leverage) if sharpness > 0 else 1.0


def fit_skew(data: Data, gram: Gram, skew: Skew, prior: Prior) -> Curve:
    """Fit the change of skew with x, by one Newton step from no change."""
    shift = data.features.collect(skew.information * data.counts * skew.scores)
    sites = Sites(gram.scaled(skew.information), shift)
    return Curve(prior, prior.start, sites, update(prior.root(prior.start), sites)).learn(4)[0]


def _sweep(
    data: Data,
    gram: Gram,
    pilot: Pilot,
    scores: Scores,
    steps: int = 1,
    trust: np.ndarray | float = 1.0,
) -> tuple[Pilot, float, float]:
    """Return the new pilot, its squared move in sds, and the gain that θ still promised."""
    features, counts = data.features, data.counts
    shift = features.collect(counts * (np.log(pilot.s) + scores.log_scale))
    sites = Sites(gram.scaled(scores.scale_information), scores.scale_information * shift)
    log_scale, promised_s = pilot.log_scale.step(sites, steps)
    s = np.maximum(np.exp(features.dot(log_scale.update.posterior.mean)), LEAST_SCALE / 10)
    moved = scores.scale_information * (counts @ np.log(s / pilot.s) ** 2)

    precision = scores.location_information * trust * counts / s**2
    sites = features.sites(precision, precision * (pilot.g + pilot.s * scores.location))
    location, promised_g = pilot.location.step(sites, steps)
    g = features.dot(location.update.posterior.mean)
    moved += precision @ (g - pilot.g) ** 2
    variance = features.variance(location.update.posterior)
    pilot = Pilot(
        location, log_scale, g, s, variance, scores.location_information, trust, scores.log_scale
    )
    return pilot, float(moved), max(promised_g, promised_s)
