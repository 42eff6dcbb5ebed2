"""Stage 1, the distribution model: y = g(x) + s(x)·e, where e has the law of `noise` at skew k(x).

g, log s and k each have the formula's terms. The dense weights are those of the three curves and
then the law's γ. A group's block has its weights in each of the curves. Units are standardised.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bqr._likelihoods.noise import CENTRES, MOST_LOG_SCALE, MOST_SKEW
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian
from bqr._maths.joint_features import JointFeatures
from bqr._maths.precision import flatten
from bqr._terms import hyperpriors
from bqr._terms.components import Scaled
from bqr._terms.design import Design, WeightMap
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kernels import Geometry
from bqr._terms.prior import Hyperparameter, Place, Prior

LOCATION, LOG_SCALE, SKEW = range(3)
"""The places of the curves."""
_HELD_SD = 1e-3
_MOST_SKEW_WEIGHTS = 50
"""A term with more levels than this has too few rows in each to show a skew."""


class Curve(NamedTuple):
    """g, log s or k, on a `design` of its own. `lift` turns its weights into the whole design's.

    Its weights lie at `columns` of the dense ones and at `slots` of each block, and its
    hyperparameters at `entries` of θ.
    """

    name: str
    design: Design
    lift: WeightMap | None
    hyperpriors: Hyperpriors
    prior: Prior
    columns: slice
    slots: slice
    entries: slice


@dataclass(frozen=True)
class DistributionModel:
    """The curves and their prior, on one design."""

    design: Design
    location_hyperpriors: Hyperpriors

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        """g, log s and k. The last two are smoother than g, so they have smaller bases."""
        design, main = self.design, self.location_hyperpriors
        scale, skew = (hyperpriors.with_lengthscales_of(main, h) for h in hyperpriors.SHAPE)
        most = np.inf, _MOST_SKEW_WEIGHTS
        if main.only_location:
            most, scale, skew = (0, 0), *[replace(scale, intercept_sd=_HELD_SD)] * 2
        parts = [
            ("", design, None, replace(main, student_groups=True)),
            ("log-scale ", *design.coarsened(LOG_SCALE, scale_basis_size, most[0]), scale),
            ("skew ", *design.coarsened(SKEW, _skew_basis_size, most[1]), skew),
        ]
        curves, column, slot, entry = [], 0, 0, 0
        for name, own, lift, defaults in parts:
            prior = own.prior(defaults)
            columns = slice(column, column := column + own.dense_size)
            slots = slice(slot, slot := slot + own.shape[2])
            entries = slice(entry, entry := entry + len(prior.hyperparameters))
            curves.append(Curve(name, own, lift, defaults, prior, columns, slots, entries))
        return tuple(curves)

    @cached_property
    def gamma(self) -> slice:
        """The place of γ among the weights."""
        start = self.curves[-1].columns.stop
        return slice(start, start + len(CENTRES))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The number of dense weights, of groups, and of weights in a group's block."""
        return self.gamma.stop, self.design.shape[1], self.curves[-1].slots.stop

    @cached_property
    def prior(self) -> Prior:
        """The prior of all the weights."""
        return Prior.side_by_side([*(curve.prior for curve in self.curves), self._noise_prior])

    @cached_property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The entries of θ, each named after its curve."""
        named = [
            h._replace(kind=c.name + h.kind) for c in self.curves for h in c.prior.hyperparameters
        ]
        return named + self._noise_prior.hyperparameters

    @cached_property
    def amplitude_limits(self) -> dict[str, float]:
        """The most that the user allows each term's amplitude to be, where there is a limit."""
        return self.location_hyperpriors.amplitude_limits(self.curves[LOCATION].prior)

    @property
    def _noise_prior(self) -> Prior:
        if self.location_hyperpriors.only_location:
            return Prior(_HELD_SD**2 * np.eye(len(CENTRES)))
        return _gamma_prior()

    def joint_features(self, features: Features) -> JointFeatures:
        """Return every curve's features, from those of the design."""
        groups = slice(0, 0)
        if features.group_count:
            groups = slice(int(features.groups.min()), int(features.groups.max()) + 1)
            count = groups.stop - groups.start
            features = replace(features, groups=features.groups - groups.start, group_count=count)
        own = [
            features.transformed(c.lift.dense, c.lift.blocks[groups])
            if c.lift
            else features.multiplied_out()
            for c in self.curves
        ]
        columns, slots = [c.columns for c in self.curves], [c.slots for c in self.curves]
        return JointFeatures(own, columns, slots, groups)

    def lifted(self, weights: np.ndarray) -> np.ndarray:
        """Return each curve's weights in the whole design, for each column of `weights`."""
        in_groups, found = weights[self.shape[0] :].reshape(*self.shape[1:], weights.shape[1]), []
        for curve in self.curves:
            dense, own = weights[curve.columns], in_groups[:, curve.slots]
            dense, own = curve.lift.apply(dense, own) if curve.lift else (dense, own)
            found.append(np.vstack([dense, flatten(own)]))
        return np.array(found)

    def lifted_means(self, q: Gaussian) -> np.ndarray:
        """Return the means of the curves' weights in the whole design, with a column for each."""
        return self.lifted(q.mean[:, None])[..., 0].T

    def add_lifted_gradient(
        self, lifted: np.ndarray, dense: np.ndarray, groups: np.ndarray
    ) -> None:
        """Add slopes in the `lifted_means` to those in the dense weights and in the groups'."""
        p, count, block = self.design.shape
        for curve, own in zip(self.curves, lifted.T, strict=True):
            lift, in_groups = curve.lift, own[p:].reshape(count, 1, block)
            dense[curve.columns] += lift.dense.T @ own[:p] if lift else own[:p]
            groups[:, curve.slots] += (in_groups @ lift.blocks if lift else in_groups)[:, 0]

    def curve_posteriors(self, q: Gaussian) -> list[Gaussian]:
        """Return the posterior of each curve's weights in the whole design, in the normals of q."""
        found = []
        for curve, mean in zip(self.curves, self.lifted_means(q).T, strict=True):
            root, cross, own = q.root[curve.columns], q.cross[:, curve.slots], q.own[:, curve.slots]
            if lift := curve.lift:
                root, cross, own = lift.dense @ root, lift.blocks @ cross, lift.blocks @ own
            found.append(Gaussian(mean, root, cross, own))
        return found


def limited(curves: np.ndarray) -> np.ndarray:
    """Keep log s and k within their limits, in place. The curves run along the first axis."""
    for j, most in ((LOG_SCALE, MOST_LOG_SCALE), (SKEW, MOST_SKEW)):
        np.minimum(np.maximum(curves[j], -most), most, out=curves[j])
    return curves


def scale_basis_size(size: int, inputs: int) -> int:
    """Return the size of a GP's basis in log s, from its size in g."""
    return max(12, int(0.6 * size if inputs == 1 else 4 * size**0.5))


def _skew_basis_size(size: int, inputs: int) -> int:
    return 3 + 2 * inputs


@cache
def _gamma_prior() -> Prior:
    """γ is a GP in t′, plus a ramp into each tail for its weight.

    The GP's amplitude is learnt on each side, so that a hard edge on one does not free the other.
    """
    t = CENTRES[:, None]
    ramps = np.clip((np.hstack([-t, t]) - 0.5) / 1.5, 0, 1)
    both = ramps.sum(axis=1)
    prior = Prior(0.5**2 * np.outer(both, both) + 0.3**2 * ramps @ ramps.T)
    density = hyperpriors.NOISE_AMPLITUDE
    shape = Geometry("matern32").correlation(t, t, np.array([0.8]))
    for side, sign in (("below", -1), ("above", 1)):
        sds = np.sqrt(np.clip(0.5 + sign * CENTRES, 0, 1))
        amplitude = Hyperparameter("noise", "amplitude", side, 1, density, density.mode(), True)
        own = Scaled(shape * np.outer(sds, sds))
        prior.add(Place(slice(0, len(t))), prior.declare(amplitude), own)
    return prior
