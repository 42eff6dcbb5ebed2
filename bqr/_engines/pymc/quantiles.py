"""The quantile model as a PyMC graph. At each τ,

θ ~ its priors,    z ~ Normal(0, 1),    f = features·(prior mean + L(θ)·z),
y ~ AsymmetricLaplace(f, σ, τ),    or    w ~ Exponential(1) and y ~ Normal given w.
"""  # noqa: D400

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import optimize

from bqr._engines import guided
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import laplace
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.graph import Graph
from bqr._engines.pymc.linalg import join_last, split_last, times
from bqr._engines.pymc.prior import prior_root
from bqr._engines.pymc.variables import add_hyperparameters, add_positive, family_of
from bqr._engines.pymc.whitening import StandIn, add_weights
from bqr._maths.distributions import Known, LogDensity
from bqr._maths.gaussian import Gaussian, update
from bqr._terms.prior import Hyperparameter

if TYPE_CHECKING:
    from bqr._stages.join import Join

_OPEN = 1e50
"""`CensoredRows` holds an open end as a number beyond this."""


@dataclass(frozen=True)
class QuantileModel:
    """Writes the problems' posterior, with y in the units centre + scale·(the problems' y).

    `labels` name the entries of θ. `joins` and `y` are those of a calibrated model: its f carries
    stage 1's error, and its problems' y are shifted from the rows' own. With `mean_field`, w is
    standardised at the default fit's residuals, so ADVI takes it to be independent of f.
    """

    problems: list[Problem]
    guides: list[Estimate]
    labels: list[Hyperparameter]
    arrays: Arrays
    centre: float = 0.0
    scale: float = 1.0
    joins: "list[Join] | None" = None
    y: np.ndarray | None = None
    mean_field: bool = False

    def graph(self, latent: bool, obs: Any = None) -> Graph:
        """Return the scale mixture if `latent`, and else the asymmetric Laplace."""
        first, dims = self.problems[0], self.arrays.dims
        coords = {
            "tau": [problem.tau for problem in self.problems],
            "obs": range(len(first.rows.y)) if obs is None else obs,
            "weight": range(first.prior.size),
        }
        with pm.Model(coords=coords, model=None) as model:
            outputs = self.add_weights()
            weights = outputs["u"] + self.arrays.each([p.rows.prior_mean for p in self.problems])
            if self.joins is None:
                outputs["weights"] = weights
                location = pm.Deterministic("f", self.curves(weights), dims=dims("obs"))
            else:
                outputs["weights"] = weights + self._add_joins(outputs["u"], self.joins)
                pm.Deterministic("f", self.curves(outputs["weights"]), dims=dims("obs"))
                location = self.curves(weights)
            self._add_rows(location, self._add_sigma(), latent)
        units = {"sigma": self.scale, "w": 1.0}
        outputs |= {rv.name: rv / units[rv.name] for rv in model.free_RVs if rv.name in units}
        return Graph(model, outputs, self.arrays)

    def add_weights(self) -> dict[str, Any]:
        """Add the hyperparameters and z. Return u = L(θ)z, and θ if any of it is learnt."""
        priors = [problem.prior for problem in self.problems]
        starts = np.array(list(map(guided.guide_theta, self.problems, self.guides)))
        spreads = list(map(guided.theta_root, self.problems, self.guides))
        theta = add_hyperparameters(self.labels, priors, starts, spreads, self.arrays)
        root, all_sites = (
            prior_root(priors, theta, self.arrays),
            map(guided.guide_sites, self.guides),
        )
        stand_ins = [
            StandIn.of(sites, update(prior.root(start), sites).posterior, root)
            for prior, start, sites in zip(priors, starts, all_sites, strict=True)
        ]
        outputs = {"u": add_weights(root, stand_ins, self.arrays, "weight")}
        if any(prior.free.size for prior in priors):
            outputs["theta"] = pt.stack(theta, axis=-1)
        return outputs

    def curves(self, weights: Any) -> Any:
        """Return the curves at the rows."""
        features = self.problems[0].rows.features
        dense, in_groups = weights[..., : features.dense_size], weights[..., features.dense_size :]
        return self.centre + self.scale * self.arrays.curve(features, dense, in_groups)

    def _add_sigma(self) -> Any:
        """Return the scale, in a shape that broadcasts to the rows."""
        prior, arrays = self.problems[0].sigma, self.arrays
        if isinstance(prior, Known):
            sigmas = [np.exp(g.sigma.mean_log) for g in self.guides]  # type: ignore[union-attr]
            scales = np.array([problem.rows.row_scale for problem in self.problems])
            return arrays.rows("sigma", self.scale * np.array(sigmas)[:, None] * scales)
        density = guided.log_sigma_density(prior)
        centre, spread = np.transpose(
            [_log_sigma(p, g, density) for p, g in zip(self.problems, self.guides, strict=True)]
        )
        law = family_of([density.times(self.scale)] * len(centre), arrays)
        moments = arrays.each(centre + np.log(self.scale)), arrays.each(spread)
        return add_positive("sigma", *law, *moments, arrays.dims())[..., None]

    def _add_rows(self, location: Any, sigma: Any, latent: bool) -> None:
        """Add y, and w if `latent`."""
        arrays, rows = self.arrays, [problem.rows for problem in self.problems]
        seen = self.centre + self.scale * np.array([own.y for own in rows])
        y = seen if self.y is None else np.broadcast_to(self.y, seen.shape)
        if self.joins is not None:
            location += arrays.rows("offset", y - seen)
        tau, dims = arrays.each([[own.tau] for own in rows]), arrays.dims("obs")
        observed, ends, counts = arrays.rows("y_data", y), [], None
        if any(own.censored for own in rows):
            bounds = np.array([y, y])
            for k, own in enumerate(rows):
                if some := own.censored:
                    gaps = np.array([some.low, some.high]) - own.y[some.rows]
                    gaps[np.abs(gaps) > _OPEN] *= np.inf
                    bounds[:, k, some.rows] += self.scale * gaps
            ends = [arrays.rows("y_low", bounds[0]), arrays.rows("y_high", bounds[1])]
        if ends or any((own.counts != 1).any() for own in rows):
            counts = arrays.rows("count", np.array([own.counts for own in rows]))
        w = None
        if latent:
            residual = (observed - location) / sigma * (1 if counts is None else counts)
            if self.mean_field:
                residual = arrays.each(list(map(_residual, self.problems, self.guides)))
            w = laplace.add_w("w", residual, tau, dims, ends[0] < ends[1] if ends else None)
        if counts is None:
            laplace.add_observed("y", location, sigma, tau, observed, w, dims)
        else:
            laplace.add_weighted(location, sigma, tau, observed, w, counts, ends, dims)

    def _add_joins(self, u: Any, joins: "list[Join]") -> Any:
        """Return what `Join` adds to u: its map about the default fit, and stage 1's error.

        The error comes from normals that all τ share, and that y never sees.
        """
        each, error = self.arrays.each, joins[0].error
        (p, rank), (groups, block, own_rank) = error.root.shape, error.own.shape
        pm.modelcontext(None).add_coord("pilot_weight", range(rank + groups * own_rank))
        z = pm.Normal("z_pilot", shape=rank + groups * own_rank, dims="pilot_weight")
        deviation, dense = u - each([j.guide.mean for j in joins]), np.eye(p, len(error.mean))
        total = times(each([j.map(dense).T for j in joins]), deviation[..., :p])
        total += times(each([j.error.shared_root() for j in joins]), z[:rank])
        if error.own.size:
            maps = each([j.bracket.own @ np.linalg.inv(j.guide.own) for j in joins])
            own = times(maps, split_last(deviation[..., p:], groups, block))
            own += times(each([j.error.own for j in joins]), z[rank:].reshape((groups, own_rank)))
            total = pt.inc_subtensor(total[..., p:], join_last(own))
        return total - deviation


def in_turn(
    problems: list[Problem], guides: list[Estimate], latent: bool, mean_field: bool = False
) -> Graph:
    """Return a graph of one τ at a time, which `Graph.show` chooses."""
    arrays = Arrays(pytensor.shared(np.array(0), "level"), as_data=False)
    labels = problems[0].prior.hyperparameters
    return QuantileModel(problems, guides, labels, arrays, mean_field=mean_field).graph(latent)


def add_new_rows(
    graph: Graph, features: np.ndarray, remainder_sd: np.ndarray, centre: float, scale: float
) -> None:
    """Add `f_new`. `features` has shape (τ, rows, weights), and leaves out `remainder_sd`."""
    with graph.model as model:
        model.add_coord("obs_new", range(features.shape[1]))
        matrix = graph.arrays.data("features_new", features, "tau", "obs_new", "weight")
        curves = times(matrix, graph.outputs["weights"])
        if remainder_sd.any():
            curves += remainder_sd * pm.Normal("z_new", shape=features.shape[1], dims="obs_new")
        pm.Deterministic("f_new", centre + scale * curves, dims=("tau", "obs_new"))


def _residual(problem: Problem, guide: Estimate) -> np.ndarray:
    """Return each row's RMS residual under the guide, in units of its scale."""
    assert isinstance(guide.weights, Gaussian) and not isinstance(guide.sigma, np.ndarray)
    rows = problem.rows
    squares = rows.residuals(rows.curve(guide.weights.mean)) ** 2
    squares += rows.features.variance(guide.weights)
    return np.sqrt(squares) * rows.rates / np.exp(guide.sigma.mean_log)


def _log_sigma(problem: Problem, guide: Estimate, prior: LogDensity) -> tuple[float, float]:
    """Fit a normal to log σ under its own prior, which the guide may not have honoured."""
    assert not isinstance(guide.sigma, np.ndarray)
    mode = guess = guide.sigma.mean_log
    n = problem.rows.exact_counts.sum() + 1
    if isinstance(problem.sigma, LogDensity):
        mode = optimize.minimize_scalar(
            lambda t: n * (t - guess + np.exp(guess - t)) - prior.kernel(t),
            (guess - 0.1, guess + 0.1),
        ).x
    curvature = n * np.exp(guess - mode) + prior.slope_and_curvature(np.array(mode))[1]
    return mode, float(curvature) ** -0.5
