"""Stage 1, the distribution model: y = g(x) + s(x)·e, where e has the law of `noise` at skew k(x).

g, log s and k each have the formula's terms. Its weights are, in order: the dense ones of the three
curves, the law's γ, and any pooled ones of the three. Units are standardised.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from bqr._data.partitions import add
from bqr._maths.blocks import Blocks, Layout, Pooled, as_blocks, times, variances
from bqr._maths.features import Features
from bqr._maths.gaussian import Gaussian, Gram
from bqr._maths.linalg import chunks
from bqr._models import hyperpriors
from bqr._models.hyperpriors import LOG_SCALE, SKEW
from bqr._models.noise import CENTRES, SKEWS, Noise, log_density, log_probability
from bqr._models.observations import Block, Observations, Part
from bqr._terms.design import Design
from bqr._terms.kernels import Geometry
from bqr._terms.prior import Hyperparameter, Prior, Scaled
from bqr._terms.terms import Hyperpriors

LEAST_SCALE = 1e-4
"""Noise below this share of the spread of y is not resolved."""
_TWO_POINTS = np.array([[-1.0], [1.0]])
_FOUR_POINTS, _SIX_POINTS = (
    np.arange(1.0 - n, n, 2)[:, None] * (3 / (n * n - 1)) ** 0.5 for n in (4, 6)
)
_MANY_POOLED = 400
"""So many groups could line their rows up with a ripple in the law, and make it grow. The mean over
g damps a ripple only if its points are evenly spaced, and closer than the law's knots."""
_MOST_LOG_SCALE, _MOST_SKEW = 30, 5
"""A trial step may go anywhere. These keep its arithmetic finite."""
_HAIR = 1e-4
"""An exact row has the scores of an interval of this half-width, in units of s."""
_EXPECTED_SHARE = 0.3
"""An exact row keeps this share of its expected information, which steadies the squares."""
_MOST_SKEW_WEIGHTS = 50
"""A term with more levels than this has too few rows in each to show a skew."""


class Curve(NamedTuple):
    """g, log s or k. `lift` turns its dense weights into those of g's design.

    `pooled_lift` does so for its pooled weights, which are at `pooled`.
    """

    name: str
    design: Design
    lift: np.ndarray
    pooled_lift: Blocks
    prior: Prior
    columns: slice
    pooled: slice | None
    entries: slice

    @property
    def positions(self) -> np.ndarray | slice:
        """The places of all its weights."""
        return np.r_[self.columns, self.pooled] if self.pooled else self.columns


@dataclass(frozen=True)
class DistributionModel:
    """The log posterior, on one design."""

    design: Design
    location_hyperpriors: Hyperpriors

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        """g, log s and k. The last two are smoother than g, so they have smaller bases."""
        design, curves, column, entry = self.design, [], 0, 0
        main, adopt = self.location_hyperpriors, hyperpriors.with_lengthscales_of
        parts = [
            ("", design, np.eye(design.dense_size), Blocks.diagonal(1, design.layout), main),
            (
                "log-scale ",
                *design.coarsened(self.scale_basis_size, np.inf),
                adopt(main, LOG_SCALE),
            ),
            ("skew ", *design.coarsened(_skew_basis_size, _MOST_SKEW_WEIGHTS), adopt(main, SKEW)),
        ]
        group = sum(part[1].dense_size for part in parts) + len(CENTRES)
        for name, own, lift, pooled_lift, defaults in parts:
            prior, groups = own.prior(defaults), own.size - own.dense_size
            columns = slice(column, column := column + own.dense_size)
            pooled = slice(group, group := group + groups) if groups else None
            entries = slice(entry, entry := entry + len(prior.hyperparameters))
            curves.append(Curve(name, own, lift, pooled_lift, prior, columns, pooled, entries))
        return tuple(curves)

    @cached_property
    def gamma(self) -> slice:
        """The place of γ among the weights."""
        start = self.curves[-1].columns.stop
        return slice(start, start + len(CENTRES))

    @cached_property
    def prior(self) -> Prior:
        """The prior of all the weights."""
        priors = [curve.prior for curve in self.curves]
        return Prior.side_by_side([*priors, _gamma_prior()], self.design.layout.size)

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The entries of θ, each named after its curve."""
        named = [
            h._replace(kind=c.name + h.kind) for c in self.curves for h in c.prior.hyperparameters
        ]
        return named + _gamma_prior().hyperparameters

    @staticmethod
    def scale_basis_size(size: int, inputs: int) -> int:
        """Return the size of a GP's basis in log s, from its size in g."""
        return max(12, int(0.6 * size if inputs == 1 else 4 * size**0.5))

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.gamma.stop + self.layout.size

    @cached_property
    def layout(self) -> Layout:
        """The blocks of the pooled weights. Each has those of the three curves in turn."""
        return Layout.joined([curve.pooled_lift.columns for curve in self.curves])

    def lifted(self, weights: np.ndarray) -> np.ndarray:
        """Return the three curves' weights in g's design. `weights` may have a second axis."""
        p, lifted = self.design.dense_size, np.zeros((3, self.design.size, *weights.shape[1:]))
        for own, curve in zip(lifted, self.curves, strict=True):
            own[:p] = curve.lift @ weights[curve.columns]
            if curve.pooled:
                own[p:] = times(curve.pooled_lift, weights[curve.pooled])
        return lifted

    def location(self, posterior: Gaussian) -> Gaussian:
        """Return the posterior of g's weights."""
        return self.curve_posterior(posterior, 0)

    def curve_posterior(self, posterior: Gaussian, j: int) -> Gaussian:
        """Return the posterior of one curve's weights, in g's design."""
        curve, (mean, root, own) = self.curves[j], posterior
        if own.size:
            own = self.pooled_roots(own)[j]
            own = own if self.design.eliminates else np.sqrt(variances(own))
        if j:
            return Gaussian(self.lifted(mean)[j], self.lifted(root)[j], own)
        return Gaussian(mean[curve.positions], root[curve.positions], own)

    def pooled_roots(self, own: Pooled) -> list[Blocks]:
        """Split a root of the pooled weights' blocks into those of the curves, in g's design."""
        own = own if isinstance(own, Blocks) else Blocks.diagonal(own, self.layout)
        lifts = [curve.pooled_lift for curve in self.curves]
        ends = np.cumsum([lift.columns.width for lift in lifts])[:-1]
        return [
            Blocks(lift.values @ part, lift.rows, own.columns)
            for lift, part in zip(lifts, np.split(own.values, ends, axis=1), strict=True)
        ]

    def at(self, weights: np.ndarray, features: Features) -> tuple[np.ndarray, ...]:
        """Return g, s and k at some rows."""
        g, log_s, k = features.dot(self.lifted(weights).T).T
        s = np.exp(np.minimum(np.maximum(log_s, -_MOST_LOG_SCALE), _MOST_LOG_SCALE))
        return g, s, np.minimum(np.maximum(k, -_MOST_SKEW), _MOST_SKEW)

    def normal_scores(self, weights: np.ndarray, block: Block, rounding: float = 0.0) -> np.ndarray:
        """Return each row's z = Φ⁻¹(F(y)) and z², as means over its interval and its `rounding`."""
        noise, scores = Noise(weights[self.gamma]), np.empty((2, len(block.y)))
        for rows, part in _pieces(block):
            g, s, k = self.at(weights, part.features)
            g = g - part.blur() * rounding**0.5 if rounding else g[None]
            seen = part.y if part.bounds is None else part.bounds[:, None]
            z = noise.normal_scores((seen - g) / s, k)
            moments = (z, z * z) if part.bounds is None else _normal_moments(z)
            scores[:, rows] = [moment.sum(axis=0) / len(g) for moment in moments]
        return scores

    def log_likelihood(
        self, weights: np.ndarray, data: Observations, variance: np.ndarray, *, slopes: bool = True
    ) -> tuple[float, np.ndarray]:
        """Return Σ count·⟨log p(y)⟩ and its gradient, which is zero without `slopes`.

        The mean is over the rounding of y, and over g's `variance` at the sampled rows.
        """
        sums, near = (
            partial(self._sums, weights, data.rounding, data.is_blurred, slopes),
            data.expanded,
        )
        parts = [sums(near, np.sqrt(variance + data.rounding + LEAST_SCALE**2))]
        if data.abridged is not data:
            # The sample shows what the mean over g changes, and all the rows give the rest.
            parts.append(sums(near._replace(counts=-near.counts)))
            parts.append(
                data.table.parts.total(partial(_of_part, sums)) if data.table else sums(data.whole)
            )
        total, by_lifted, by_gamma = reduce(add, parts)
        gradient = self.collected(by_lifted)
        gradient[self.gamma] = by_gamma
        return float(total), gradient

    def collected(self, by_lifted: np.ndarray) -> np.ndarray:
        """Turn slopes in the `lifted` weights into slopes in the weights, with zeros for γ."""
        gradient, p = np.zeros(self.size), self.design.dense_size
        for lifted, curve in zip(by_lifted, self.curves, strict=True):
            gradient[curve.columns] = lifted[:p] @ curve.lift
            if curve.pooled:
                gradient[curve.pooled] = times(curve.pooled_lift.T, lifted[p:])
        return gradient

    def _sums(
        self,
        weights: np.ndarray,
        rounding: float,
        is_blurred: bool,
        slopes: bool,
        block: Block,
        sd: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log likelihood, and its slopes in the lifted weights and in γ.

        Each y is averaged over an error of this `sd`, or else over its rounding.
        """
        noise, total = Noise(weights[self.gamma]), 0.0
        by_lifted, of_gamma = np.zeros((3, self.design.size)), np.zeros(len(CENTRES))
        for piece, part in _pieces(block):
            features, y, counts, bounds = part
            g, s, k = self.at(weights, features)
            if sd is None:
                g = g - part.blur() * rounding**0.5 if rounding else g[None]
            elif self.layout.size >= _MANY_POOLED and not rounding:
                g = g - (_SIX_POINTS if is_blurred else _FOUR_POINTS) * sd[piece]
            else:
                g = g - (part.blur() if is_blurred else _TWO_POINTS) * sd[piece]
            by_rows, masses = np.empty((3, len(y))), counts / len(g)
            for rows, censored in _kinds(bounds):
                own = g[:, rows], s[rows], k[rows]
                seen = bounds[:, None, rows] if bounds is not None and censored else y[rows]
                if slopes:
                    scorer = noise.interval_scores if censored else noise.scores
                    values, scores, by_gamma = scorer(
                        (seen - own[0]) / own[1], own[2], masses[rows]
                    )
                    by_rows[:, rows] = scores.sum(axis=1)
                    of_gamma += by_gamma
                elif censored:
                    values = log_probability(seen, *own, noise.gamma)
                else:
                    values = log_density((seen - own[0]) / own[1], own[2], noise.gamma)
                total += (values @ masses[rows]).sum()
                total -= 0 if censored else np.log(own[1]) @ counts[rows]
            if slopes:
                by_rows[0] /= s
                by_lifted += features.collect(by_rows * masses)
        return total, by_lifted, of_gamma

    def row_information(
        self,
        weights: np.ndarray,
        block: Block,
        tilt: Callable[[np.ndarray], np.ndarray] | None = None,
        variance: np.ndarray | None = None,
    ) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """Return each row's information about g, log s and k, and then the sums that involve γ.

        Those are for each curve's lifted weights, and for γ itself. `tilt` is as in
        `Noise.information`.

        How an exact row might have been censored is unknown. So where there is censoring the rows'
        own scores are squared, in place of taking a mean under the law. g's `variance` blurs each
        row, which limits what a sharp law can tell.
        """
        features, _, counts, bounds = block
        g, s, k = self.at(weights, features)
        noise = Noise(weights[self.gamma])
        if bounds is not None:
            exact = bounds[0] == bounds[1]
            scores = noise.row_scores((bounds - g) / s + _HAIR * np.outer([-1, 1], exact), k)
            own = counts * (1 - _EXPECTED_SHARE * exact)
            counts = counts - own
        table = noise.information(tilt)
        position = np.interp(k, SKEWS, np.arange(len(SKEWS)))
        used = np.arange(int(position.min()), int(np.ceil(position.max())) + 1)
        if variance is not None:
            # A hard edge places g from m rows only to within spread/m, however sharp it is.
            sharpness = np.interp(k, SKEWS, table.curves[:, 0, 0]) * noise.spread()
            counts = counts / np.maximum(sharpness * np.sqrt(variance) / s, 1)
        # Each row's count is shared between the two nearest skews of the table.
        shares = np.maximum(1 - np.abs(position - used[:, None]), 0) * counts
        per_row = (table.curves[used].reshape(-1, 9).T @ shares).reshape(3, 3, -1)
        sums = [features.collect(shares / s), *[features.collect(shares)] * 2]
        crosses = [sums[i].T @ table.cross[used, i] for i in range(3)]
        of_gamma = counts.sum() * table.gamma
        if bounds is not None:
            weighted = scores[3:] * own
            per_row += scores[:3, None] * scores[:3] * own
            for cross, score in zip(crosses, [scores[0] / s, *scores[1:3]], strict=True):
                cross += features.collect(weighted * score).T
            of_gamma += weighted @ scores[3:].T
        per_row[0] /= s
        per_row[:, 0] /= s
        return per_row, crosses, of_gamma

    def information(
        self,
        weights: np.ndarray,
        block: Block,
        tilt: Callable[[np.ndarray], np.ndarray] | None = None,
        variance: np.ndarray | None = None,
    ) -> Gram:
        """Return the Fisher information about the weights, by summing `row_information`."""
        per_row, crosses, of_gamma = self.row_information(weights, block, tilt, variance)
        features, p = block.features, self.design.dense_size
        columns, stacks = np.empty((self.size, self.gamma.stop)), {}
        pairs = list(combinations_with_replacement(range(3), 2))
        grams = features.grams(np.array([per_row[pair] for pair in pairs]))
        for (i, j), (gram, own) in zip(pairs, grams, strict=True):
            a, b = self.curves[i], self.curves[j]
            right = gram @ b.lift if j else gram
            columns[a.columns, b.columns] = dense = a.lift.T @ right[:p] if i else right[:p]
            columns[b.columns, a.columns] = dense.T
            if a.pooled:
                columns[a.pooled, b.columns] = times(a.pooled_lift.T, right[p:])
            if b.pooled and i != j:
                columns[b.pooled, a.columns] = times(b.pooled_lift.T, gram[p:] @ a.lift)
            if own.size:
                stacks[i, j] = (a.pooled_lift.T @ as_blocks(own) @ b.pooled_lift).values
                stacks[j, i] = stacks[i, j].mT
        for cross, curve in zip(crosses, self.curves, strict=True):
            columns[curve.columns, self.gamma] = dense = curve.lift.T @ cross[:p]
            columns[self.gamma, curve.columns] = dense.T
            if curve.pooled:
                columns[curve.pooled, self.gamma] = times(curve.pooled_lift.T, cross[p:])
        columns[self.gamma, self.gamma] = of_gamma
        if self.size == self.gamma.stop:
            return Gram(columns, np.empty(0))
        stack = np.block([[stacks[i, j] for j in range(3)] for i in range(3)])
        return Gram(columns, Blocks(stack, self.layout, self.layout))


def _of_part(sums: Callable[[Block], tuple], part: Part) -> tuple:
    return sums(part.block)


def _pieces(block: Block) -> Iterator[tuple[slice, Block]]:
    parts = list(chunks(len(block.y), 16))
    return ((rows, block.take(rows) if parts[1:] else block) for rows in parts)


def _kinds(bounds: np.ndarray | None) -> list[tuple[np.ndarray | slice, bool]]:
    """Select the exact rows, and the censored ones."""
    if bounds is None:
        return [(slice(None), False)]
    censored = bounds[0] < bounds[1]
    return [(np.flatnonzero(censored == kind), kind) for kind in (False, True)]


def _normal_moments(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ⟨z⟩ and ⟨z²⟩ of a standard normal between two ends, which may be equal."""
    ends = np.clip(ends, -7, 7)
    middle, density = ends.mean(axis=0), np.exp(-0.5 * ends**2) / (2 * np.pi) ** 0.5
    mass = np.abs(np.diff(ndtr(-np.copysign(1, middle) * ends), axis=0)[0]) + 1e-300
    first, second = -np.diff([density, ends * density], axis=1)[:, 0] / mass
    is_wide = ends[1] - ends[0] > 1e-3
    return np.where(is_wide, first, middle), np.where(is_wide, 1 + second, middle**2)


def _skew_basis_size(size: int, inputs: int) -> int:
    return 3 + 2 * inputs


@cache
def _gamma_prior() -> Prior:
    """γ is a GP in t′ with a learnt amplitude, plus a ramp into each tail for its weight."""
    t = CENTRES[:, None]
    ramps = np.clip((np.hstack([-t, t]) - 0.5) / 1.5, 0, 1)
    both = ramps.sum(axis=1)
    prior = Prior(0.5**2 * np.outer(both, both) + 0.3**2 * ramps @ ramps.T)
    density = hyperpriors.NOISE_AMPLITUDE
    first = prior.declare(
        Hyperparameter("noise", "amplitude", "", 1, density, density.mode(), True)
    )
    shape = Geometry("matern32").correlation(t, t, np.array([0.8]))
    prior.components.append(Scaled(slice(0, len(t)), first, shape))
    return prior
