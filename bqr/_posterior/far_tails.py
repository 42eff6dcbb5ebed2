"""The part of a far quantile's error that is not linear in the weights, and skews its band."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bqr._likelihoods.distribution import LOCATION, LOG_SCALE, SKEW
from bqr._likelihoods.law import Law
from bqr._likelihoods.noise import unwarp

FAR_TAIL = 0.05
"""A level with less than this beyond it has a `NonlinearError`."""
_SCORES = np.linspace(-6, 6, 97)


class NonlinearError(NamedTuple):
    """What the linear error of a far quantile leaves out.

    The quantile is g + A, where A = s·e grows as an exponential of the error in the tail's weight.
    At a typical row, let w = direction·z be the standardised linear error of A. The weights then
    gain `shape`·φ(w), where `shape` is the curve A, and φ = (A(w) − A − A′w)/A is in `table`.
    """

    direction: np.ndarray
    shape: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, law: Law, tau: float, weights: np.ndarray) -> "NonlinearError | None":
        """Describe the quantile with these mean weights, if its level is far out."""
        if min(tau, 1 - tau) > FAR_TAIL - 1e-9:
            return None
        by_log_s, by_k = (law.curves[j].slopes(law.typical) for j in (LOG_SCALE, SKEW))
        k = law.typical @ law.curves[SKEW].mean
        q = law.noise.quantile(tau, np.array([k]))
        slopes = (
            q.value * by_log_s + q.by_skew * by_k - q.by_logit * (q.logit_by_gamma @ law.gamma.root)
        )
        sd = np.linalg.norm(slopes)
        normals = np.outer(_SCORES, slopes / sd)
        e = unwarp(law.noises(normals).invert(logit(tau)), k + normals @ by_k)
        table = (np.exp(normals @ by_log_s) * e - sd * _SCORES) / q.value - 1
        return cls(slopes / sd, weights - law.curves[LOCATION].mean, table)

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
