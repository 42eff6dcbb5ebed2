"""Stage 1, the distribution model, as a PyMC graph."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.evidence import slope
from bqr._engines.naming import variable_names
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.density import Graph
from bqr._engines.pymc.variables import add_positive
from bqr._engines.pymc.weights import Block, StandIn, add_weights, prior_root
from bqr._maths.distributions import LogDensity
from bqr._maths.gaussian import Gram
from bqr._models import noise
from bqr._models.distribution import LEAST_SCALE
from bqr._terms.prior import GROUP_DEGREES_OF_FREEDOM

if TYPE_CHECKING:
    from bqr._stages.first import FirstStage

_UNSEEN_ROUNDING = 0.05
"""Rounding whose sd is below this share of every row's s is not worth six times the work."""


@dataclass(frozen=True)
class DistributionGraph:
    """Writes stage 1's posterior, with y in the units centre + scale·(its own y)."""

    first: "FirstStage"
    learn: bool = True
    arrays: Arrays = field(default_factory=Arrays)
    centre: float = 0.0
    scale: float = 1.0

    def graph(self, obs: Any = None) -> Graph:
        """Return the model. Its outputs are θ and the weights."""
        stage, block = self.first.model, self.first.data.whole
        coords = {
            "obs": range(len(block.y)) if obs is None else obs,
            "weight": range(stage.design.size),
            "distribution_weight": range(stage.size),
            "knot": noise.CENTRES,
        }
        with pm.Model(coords=coords, model=None) as model:
            theta = self._add_theta()
            weights = self._add_weights(theta, model)
            self._add_rows(weights)
        outputs = {"weights": weights} | ({"theta": theta} if self.learn else {})
        covariance = self._theta_covariance if self.learn else np.empty((0, 0))
        return Graph(model, outputs, self.arrays, covariance)

    @cached_property
    def _theta_covariance(self) -> np.ndarray:
        summit = self.first.summit
        return np.linalg.inv(slope(summit.prior, summit.point.theta, summit.update).curvature)

    def _add_theta(self) -> Any:
        entries, start = self.first.model.hyperparameters, self.first.summit.point.theta
        theta = [pt.constant(value, dtype="float64") for value in start]
        names = variable_names(entries) if self.learn else {}
        for sd, (j, name) in zip(
            self._theta_covariance.diagonal() ** 0.5, names.items(), strict=False
        ):
            entry, log_unit = entries[j], np.log(entries[j].unit)
            density = entry.prior.times(entry.unit)
            x = add_positive(name, density, start[j] + log_unit, sd, self.arrays, None)
            theta[j] = pt.log(x) - log_unit
        theta[-1] = pt.minimum(theta[-1], np.log(self.first.data.most_noise_amplitude))
        return pt.stack(theta)

    def _add_inflation(self, model: pm.Model) -> Any:
        """Return the factor on each weight's prior sd that makes groups Student t, if any are."""
        stage, nu = self.first.model, GROUP_DEGREES_OF_FREEDOM
        if (inflation := self.first.summit.prior.inflation) is None:
            return None
        places = np.concatenate([np.r_[columns] for columns, _ in stage.prior.groups])
        start, ones = np.log(inflation[places]), np.ones(len(places))
        density = LogDensity(np.log(nu / 2), power=-nu / 2, rate=1.0, exponent=-1.0)
        model.add_coord("group", range(len(places)))
        x = add_positive(
            "group_inflation", density, start, (2 / nu) ** 0.5 * ones, self.arrays, "group"
        )
        return pt.set_subtensor(pt.ones(stage.size)[places], pt.sqrt(x))

    def _add_weights(self, theta: Any, model: pm.Model) -> Any:
        """Add z in three blocks: for g, for log s, and for k with γ."""
        stage, summit = self.first.model, self.first.summit
        prior, p, (g, log_s, k) = stage.prior, stage.gamma.stop, stage.curves
        root, fitted = summit.prior.root(summit.point.theta), summit.update.posterior
        gram, sds = summit.sites.gram, np.broadcast_to(root.pooled_sd, stage.size - p)
        factors, blocks, roots = self._add_inflation(model), [], []
        last = slice(k.columns.start, p)
        for own, pooled in [(g.columns, g.pooled), (log_s.columns, log_s.pooled), (last, None)]:
            groups = np.r_[pooled or slice(0)]
            parts = [c for c in prior.components if own.start <= c.columns.start < own.stop]
            lower = prior_root(pt.constant(prior.fixed[own, own]), parts, theta, own.start)
            pooled_sd = pt.exp(theta[prior.pooled[groups - p]]) if pooled else None  # type: ignore[index]
            if factors is not None and own is g.columns:
                lower *= factors[own, None]
                pooled_sd = pooled_sd * factors[pooled] if pooled else None
            places, at = np.r_[own, groups], root.lower[own, own]
            curvature = Gram(gram.columns[places, own], gram.pooled[groups - p])
            sites = StandIn.about(fitted.mean[places], curvature, at, sds[groups - p])
            blocks.append(Block.of(f"sites {own.start}", lower, pooled_sd, sites, self.arrays))
            # Each block is whitened given the others, and a constant map couples them again.
            factor = np.linalg.cholesky(np.eye(len(at)) + (at.T @ sites.gram @ at)[::-1, ::-1])
            roots.append(factor.T @ np.linalg.solve(at, fitted.root[own])[::-1])
        mixing = np.transpose(np.linalg.qr(np.vstack(roots).T, mode="r"))
        start = pt.constant(root.whiten(fitted.mean))
        return add_weights(blocks, start, "distribution_weight", mixing)

    def _curves(self, weights: Any) -> list[Any]:
        """Return g, s and k at the rows, and γ."""
        stage, lifted = self.first.model, []
        for curve in stage.curves:
            own = pt.dot(curve.lift, weights[curve.columns])
            if groups := stage.design.size - stage.design.dense_size:
                pooled = weights[curve.pooled] if curve.pooled else np.zeros(groups)
                own = pt.concatenate([own, pooled])
            lifted.append(own)
        curves = self.arrays.curves(self.first.data.whole.features, pt.stack(lifted))
        g, s = self.centre + self.scale * curves[0], self.scale * pt.exp(curves[1])
        return [g, s, curves[2], weights[stage.gamma]]

    def _adjusted(self, weights: Any) -> Any:
        """Return where the likelihood of rows that are no simple sample is read.

        After Chandler and Bate it is L(w₀ + C(w − w₀)), tilted to have the adjusted gradient at w₀.
        """
        stage, data, summit = self.first.model, self.first.data, self.first.summit
        assert summit.adjustment is not None
        mode, matrix = summit.point.weights, summit.adjustment.matrix
        plain = stage.log_likelihood(mode, data, summit.point.variance)[1]
        tilt = summit.adjustment.gradient - np.dot(plain, matrix)
        pm.Potential("tilt", pt.dot(tilt, weights - mode))
        return mode + pt.dot(matrix, weights - mode)

    def _add_rows(self, weights: Any) -> None:
        block, data = self.first.data.whole, self.arrays.data
        named = zip(
            ["g", "s", "k", "gamma"], self._curves(weights), ["obs"] * 3 + ["knot"], strict=True
        )
        given = [pm.Deterministic(name, values, dims=dims) for name, values, dims in named]
        if self.first.summit.adjustment is not None:
            given = self._curves(self._adjusted(weights))
        pm.CustomDist(
            "y",
            *given,
            data("count", block.counts, "obs"),
            logp=self._log_likelihood,
            random=_draw,
            signature="(),(),(),(m),()->()",
            class_name="Noise",
            observed=data("y_data", self.centre + self.scale * block.y, "obs"),
            dims="obs",
        )

    def _log_likelihood(self, y: Any, g: Any, s: Any, k: Any, gamma: Any, counts: Any) -> Any:
        """Return count·log p(y), or a censored row's log P, averaged over the rounding of y."""
        data, gamma = self.first.data, gamma.ravel()
        sd = (data.rounding + LEAST_SCALE**2) ** 0.5
        scales = self.first.model.at(self.first.summit.point.weights, data.whole.features)[1]
        if is_rounded := sd > _UNSEEN_ROUNDING * scales.min():
            g = g + self.scale * sd * data.whole.blur()
        terms = noise.log_density((y - g) / s, k, gamma, pt) - pt.log(s)
        if data.whole.bounds is not None:
            bounds = self.centre + self.scale * data.whole.bounds
            exact = bounds[0] == bounds[1]
            bounds = np.where(exact, [[-np.inf], [np.inf]], bounds)
            chance = noise.log_probability(
                bounds[:, None] if is_rounded else bounds, g, s, k, gamma, pt
            )
            terms = pt.switch(exact, terms, chance)
        return counts * (terms.mean(axis=0) if is_rounded else terms)


def _draw(g: Any, s: Any, k: Any, gamma: Any, *_: Any, rng: Any, size: Any) -> np.ndarray:
    return g + s * noise.Noise(np.ravel(gamma)).draw(rng, np.broadcast_to(k, size or np.shape(k)))
