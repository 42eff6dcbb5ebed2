"""Stage 1, the distribution model, as a PyMC graph."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bqr._engines.evidence import slope
from bqr._engines.pymc import law
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.calls import Call, frozen
from bqr._engines.pymc.graph import Graph
from bqr._engines.pymc.variables import add_hyperparameters, add_positive
from bqr._engines.pymc.weights import add_weights
from bqr._engines.pymc.whitening import StandIn, Whitening
from bqr._maths.distributions import LogDensity
from bqr._maths.linalg import block_diagonal
from bqr._models import noise
from bqr._likelihoods.distribution import LEAST_SCALE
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
            outputs = self._add_weights(model)
            self._add_rows(outputs["weights"])
        return Graph(model, outputs, self.arrays)

    def _add_weights(self, model: pm.Model) -> dict[str, Any]:
        """Add the hyperparameters and z. Return the weights, and θ if it is learnt."""
        stage, summit, outputs = self.first.model, self.first.summit, {}
        start, learnt = summit.point.theta, self._add_theta() if self.learn else {}
        if learnt:
            outputs["theta"] = pt.stack([learnt.get(j, value) for j, value in enumerate(start)])
        logs, inflated = [pt.stack(list(learnt.values()))[None]] if learnt else [], np.empty(0, int)
        if summit.prior.inflation is not None:
            inflated = np.concatenate([np.r_[columns] for columns, _ in stage.prior.groups])
            logs.append(pt.log(_add_inflation(summit.prior.inflation[inflated], model))[None])
        sites = StandIn.of(summit.update, summit.sites.gram)
        whitening = Whitening.of([stage.prior], [sites], start[None], list(learnt), inflated)
        row, shape = pt.constant(np.zeros(1, int)), (stage.size,)
        return outputs | {
            "weights": add_weights(whitening, row, logs, shape, "distribution_weight")
        }

    def _add_theta(self) -> dict[int, Any]:
        stage, (_, start, _), prior = self.first.model, *self.first.summit[:2]
        covariance = np.eye(len(start))
        curvature = slope(prior, start, self.first.summit.update).curvature
        covariance[np.ix_(prior.free, prior.free)] = np.linalg.inv(curvature)
        labels, last = stage.hyperparameters, len(start) - 1
        learnt = add_hyperparameters(
            labels, [stage.prior], start[None], covariance[None], lambda x: _double(x[0]), None
        )
        return learnt | {
            last: pt.minimum(learnt[last], np.log(self.first.data.most_noise_amplitude))
        }

    def _curves(self, weights: Any) -> list[Any]:
        """Return g, s and k at the rows, and γ."""
        stage = self.first.model
        lifts = block_diagonal([curve.lift for curve in stage.curves])
        lifted = pt.dot(lifts, weights[: stage.gamma.start]).reshape((3, stage.design.dense_size))
        if groups := stage.design.size - stage.design.dense_size:
            pooled = [weights[c.pooled] if c.pooled else np.zeros(groups) for c in stage.curves]
            lifted = pt.concatenate([lifted, pt.stack(pooled)], axis=1)
        curves = self.arrays.curves(self.first.data.whole.features, lifted)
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
        data, shape = self.first.data, self.first.data.whole.y.shape
        sd = (data.rounding + LEAST_SCALE**2) ** 0.5
        scales = self.first.model.at(self.first.summit.point.weights, data.whole.features)[1]
        is_seen = sd > _UNSEEN_ROUNDING * scales.min()
        nodes = data.whole.blur() if is_seen else np.zeros((1, *shape))
        bounds = np.zeros((2, *shape)) if data.whole.bounds is None else data.whole.bounds
        seen = law.Seen(frozen(self.centre + self.scale * bounds), frozen(self.scale * sd * nodes))
        curves = pt.stack([pt.specify_shape(x, shape) for x in (y, g, s, k)])
        gamma = pt.specify_shape(gamma.ravel(), noise.CENTRES.shape)
        return counts * Call(law.log_density, law.slopes, seen, [shape])(curves, gamma)


def _add_inflation(start: np.ndarray, model: pm.Model) -> Any:
    """Add the factor on each group's prior variance that makes its effect Student t."""
    nu = GROUP_DEGREES_OF_FREEDOM
    density = LogDensity(np.log(nu / 2), power=-nu / 2, rate=1.0, exponent=-1.0)
    model.add_coord("group", range(len(start)))
    moments = pt.constant(np.log(start)), pt.constant(np.full(len(start), (2 / nu) ** 0.5))
    return add_positive("group_inflation", density, *moments, _double, "group")


def _double(value: Any) -> Any:
    return pt.constant(value, dtype="float64")


def _draw(g: Any, s: Any, k: Any, gamma: Any, *_: Any, rng: Any, size: Any) -> np.ndarray:
    return g + s * noise.Noise(np.ravel(gamma)).draw(rng, np.broadcast_to(k, size or np.shape(k)))
