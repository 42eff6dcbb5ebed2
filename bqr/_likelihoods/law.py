"""The fitted distribution model, in the weights of one design."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bqr._likelihoods.distribution import limited
from bqr._likelihoods.noise import Noise
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian
from bqr._terms.kriging import TermCovariance


@dataclass(frozen=True)
class Law:
    """The posterior of g, log s and k, and of γ. Units are standardised.

    All of them are written in the same normals, as is the error that each quantile inherits.
    `covariances` is indexed by curve, then by term. `typical` is the mean of the rows' features.
    """

    curves: list[Gaussian]
    gamma: Gaussian
    covariances: list[list[TermCovariance]]
    typical: np.ndarray

    @cached_property
    def means(self) -> np.ndarray:
        """The means of the weights, with a column for each curve."""
        return np.array([curve.mean for curve in self.curves]).T

    @cached_property
    def noise(self) -> Noise:
        """The law of e at the mean of γ."""
        return Noise(self.gamma.mean)

    def at(self, features: Features) -> np.ndarray:
        """Return the means of the curves at some rows, with shape (curves, rows)."""
        return limited(features.dot(self.means).T.copy())

    def noises(self, normals: np.ndarray) -> Noise:
        """Return the law of e for each row of shared normals."""
        return Noise(self.gamma.mean[:, None] + self.gamma.root @ normals.T)
