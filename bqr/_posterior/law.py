"""Stage 1 as a fit keeps it: the law of y = g(x) + s(x)·e, in the weights of the fit's design."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bqr._maths.gaussian import Gaussian
from bqr._models.noise import Noise
from bqr._stages.first import FirstStage
from bqr._terms.bases import TermCovariance
from bqr._terms.prior import GROUP_DEGREES_OF_FREEDOM

LOCATION, LOG_SCALE, SKEW = range(3)
"""The places of the curves."""
FAR_TAIL = 0.05
"""A level with less than this beyond it has a `Bend`."""
_SCORES = np.linspace(-6, 6, 97)


class Bend(NamedTuple):
    """What the linear error of a far quantile leaves out.

    The quantile is g + A, where A = s·e grows as an exponential of the error in the tail's weight.
    At a typical row, let w = direction·z be the standardised linear error of A. The weights then
    gain `shape`·φ(w), where `shape` is the curve A, and φ = (A(w) − A − A′w)/A is in `table`.
    """

    direction: np.ndarray
    shape: np.ndarray
    table: np.ndarray

    def at(self, scores: np.ndarray) -> np.ndarray:
        """Return φ."""
        return np.interp(scores, _SCORES, self.table)

    def end(self, z: np.ndarray, sd: np.ndarray, rho: np.ndarray, height: np.ndarray) -> np.ndarray:
        """Return the quantile of sd·v + height·φ(w) at the normal score z, in each row.

        v is a standard normal whose correlation with w is `rho`. To first order that quantile is
        the extreme value on the circle of radius |z| (Hasofer and Lind's reliability index).
        """
        angles = np.arccos(np.clip(rho, -1, 1)) * np.linspace(0, 2, 17)[:, None]
        values = sd * z * np.cos(angles - angles[8]) + height * self.at(z * np.cos(angles))
        return np.where(z > 0, values.max(axis=0), values.min(axis=0))


@dataclass(frozen=True)
class Law:
    """The posterior of g, log s and k, and of γ. Units are standardised.

    Every root here multiplies the same normals z as does each quantile's inherited error.
    `covariances` is indexed by curve, then by term. `typical` is the mean of the rows' features.
    """

    curves: list[Gaussian]
    gamma: Gaussian
    covariances: list[list[TermCovariance]]
    typical: np.ndarray

    @classmethod
    def of(cls, first: FirstStage) -> "Law":
        """Keep what prediction needs of a fitted distribution model."""
        model, core = first.model, first.core[0] if first.core else first
        (mean, root, _), rows = core.posterior, core.data.expanded
        design, theta = model.design, first.summit.point.theta
        curves = [model.curve_posterior(first.posterior, j) for j in (LOCATION, LOG_SCALE, SKEW)]
        if core is not first:
            roots = core.model.lifted(root)
            curves = [curve._replace(root=own) for curve, own in zip(curves, roots, strict=True)]
        curves = [curve.to_dense() for curve in curves] if design.eliminates else curves
        covariances = [design.covariances([(c.prior, theta[c.entries], 1.0)]) for c in model.curves]
        if (inflation := first.summit.prior.inflation) is not None:
            # The groups' effects are Student t. This is their mean square, over their scale's.
            nu, own = GROUP_DEGREES_OF_FREEDOM, inflation[model.curves[LOCATION].positions]
            covariances[LOCATION] = [
                c._replace(amplitudes=c.amplitudes * np.sqrt((nu + 1) * own[columns].mean() - nu))
                for c, columns in zip(covariances[LOCATION], design.columns, strict=True)
            ]
        more = curves[LOCATION].root.shape[1] - root.shape[1]
        gamma = Gaussian(
            mean[model.gamma], np.pad(root[model.gamma], [(0, 0), (0, more)]), np.empty(0)
        )
        return cls(
            curves, gamma, covariances, rows.features.collect(rows.counts / rows.counts.sum())
        )

    def noises(self, normals: np.ndarray) -> Noise:
        """Return the law of e for each row of normals z."""
        return Noise(self.gamma.mean[:, None] + self.gamma.root @ normals.T)

    def bend(self, tau: float, weights: np.ndarray) -> Bend | None:
        """Return the bend of the quantile with these mean weights, if its level is far out."""
        if min(tau, 1 - tau) > FAR_TAIL - 1e-9:
            return None
        by_log_s, by_k = (self.typical @ self.curves[j].root for j in (LOG_SCALE, SKEW))
        k = self.typical @ self.curves[SKEW].mean[: len(self.typical)]
        q, by_gamma = Noise(self.gamma.mean).quantile(tau, np.array([k]))
        slopes = q.value * by_log_s + q.by_skew * by_k - q.by_logit * (by_gamma @ self.gamma.root)
        sd = np.linalg.norm(slopes)
        normals = np.outer(_SCORES, slopes / sd)
        noises = self.noises(normals)
        e = noises.unwarp(noises.invert(logit(tau)), k + normals @ by_k)
        table = (np.exp(normals @ by_log_s) * e - sd * _SCORES) / q.value - 1
        return Bend(slopes / sd, weights - self.curves[LOCATION].mean, table)
