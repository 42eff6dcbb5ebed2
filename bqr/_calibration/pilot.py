"""The pilot fit y = g(x) + s(x)·ε, with the formula's terms for both g and log s."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bqr._gp.evidence import improve
from bqr._gp.prior import Prior
from bqr._maths.features import Features
from bqr._maths.gaussian import Sites, Update, update

T = eval(os.environ.get("T", "{}"))
_DEGREES = T.get("nu", 6.0)
_LEAST_SCALE = 1e-5
_MOST_SWEEPS = 100


class Curve(NamedTuple):
    """A GP fitted by scoring, and its values at the rows."""

    prior: Prior
    theta: np.ndarray
    sites: Sites
    update: Update
    values: np.ndarray


@dataclass(frozen=True)
class Pilot:
    location: Curve
    log_scale: Curve
    scale: np.ndarray
    variance: np.ndarray
    information: float
    converged: bool
    sweeps: int


class Guess(NamedTuple):
    location_theta: np.ndarray
    scale_theta: np.ndarray
    location: np.ndarray
    scale: np.ndarray
    variance: np.ndarray


def first_guess(features, y, counts, location: Prior, scale: Prior, theta) -> Guess:
    gram, shift = features.sites(counts, counts * y)
    root, noise, total = location.root(theta), 0.1, counts.sum()
    for _ in range(2):
        fitted = update(root, Sites(gram.scaled(1 / noise), shift / noise)).posterior
        g, variance = features.dot(fitted.mean), features.variance(fitted)
        noise = counts @ ((y - g) ** 2 + variance) / total + _LEAST_SCALE**2
    return Guess(theta, scale.start, g, np.full(len(y), 0.85 * noise**0.5), variance)


def _step(features, prior, theta, root, sites) -> tuple[Curve, float]:
    theta, fitted, promised = improve(prior, theta, update(root, sites), sites, 0.01)
    return Curve(prior, theta, sites, fitted, features.dot(fitted.posterior.mean)), promised


def fit_pilot(features: Features, y, counts, location: Prior, scale: Prior, guess: Guess, floor) -> Pilot:
    nu, total = _DEGREES, counts.sum()
    share = counts / total
    theta_g, theta_s, g, s, variance = guess
    root_g, root_s = location.root(theta_g), scale.root(theta_s)
    log_s = np.log(s)
    gram = features.gram(counts)
    for sweep in range(_MOST_SWEEPS):
        squared = (y - g) ** 2 + variance + (_LEAST_SCALE**2 + floor)
        e2 = squared / s**2
        w = (nu + 1) / (nu + e2)
        score = w * e2 - 1
        slope = 2 * nu / (nu + 1) * (share @ (w * w * e2))
        information_s = np.clip(slope**2 / (share @ score**2), 0.5, 3.0)
        working = log_s + score / max(slope, 0.7)
        sites = Sites(gram.scaled(information_s), features.collect(information_s * counts * working))
        spread, promised_s = _step(features, scale, theta_s, root_s, sites)
        moved = information_s * (counts @ (spread.values - log_s) ** 2)
        theta_s, root_s, log_s = spread.theta, spread.update.prior, spread.values
        s = np.exp(log_s)

        e2 = squared / s**2
        w = (nu + 1) / (nu + e2)
        power = share @ (w * w * e2)
        slope = share @ w - 2 / (nu + 1) * power
        information = slope**2 / power
        precision = information * counts / s**2
        sites = features.sites(precision, precision * (g + w * (y - g) / max(slope, 0.6)))
        centre, promised_g = _step(features, location, theta_g, root_g, sites)
        moved += precision @ (centre.values - g) ** 2
        theta_g, root_g, g = centre.theta, centre.update.prior, centre.values
        variance = features.variance(centre.update.posterior)
        converged = moved < T.get("tol", 0.05) and max(promised_g, promised_s) < T.get("tol", 0.05)
        if converged:
            break
    return Pilot(centre, spread, s, variance, information, converged, sweep + 1)
