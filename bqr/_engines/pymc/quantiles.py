"""The quantile model as a PyMC graph, with all its quantiles side by side."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize

from bqr._engines import guided
from bqr._engines.naming import variable_names
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import likelihood
from bqr._engines.pymc.arrays import Arrays
from bqr._engines.pymc.density import Graph
from bqr._engines.pymc.linalg import times
from bqr._engines.pymc.variables import add_positive
from bqr._engines.pymc.weights import Block, StandIn, add_weights, prior_root
from bqr._maths.distributions import Known, LogDensity
from bqr._maths.gaussian import Gaussian, update
from bqr._terms.prior import Hyperparameter

if TYPE_CHECKING:
    from bqr._stages.join import Join

ROWS = ("tau", "obs")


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
    arrays: Arrays = field(default_factory=Arrays)
    centre: float = 0.0
    scale: float = 1.0
    joins: "list[Join] | None" = None
    y: np.ndarray | None = None
    mean_field: bool = False

    def graph(self, latent: bool, obs: Any = None) -> Graph:
        """Return the scale mixture if `latent`, and else the asymmetric Laplace."""
        first = self.problems[0]
        coords = {
            "tau": [problem.tau for problem in self.problems],
            "obs": range(len(first.y)) if obs is None else obs,
            "weight": range(len(first.prior_mean)),
        }
        with pm.Model(coords=coords, model=None) as model:
            outputs = self.add_weights("tau", ("tau", "weight"))
            weights = outputs["u"] + self._constant("prior_mean", lambda p: p.prior_mean)
            if self.joins is None:
                outputs["weights"] = weights
                location = pm.Deterministic("f", self.curves(weights), dims=ROWS)
            else:
                outputs["weights"] = weights + self._joined(outputs["u"], model)
                pm.Deterministic("f", self.curves(outputs["weights"]), dims=ROWS)
                location = self.curves(weights)
            self._add_rows(location, latent)
        outputs |= {rv.name: rv for rv in model.free_RVs if rv.name in ("sigma", "w")}
        root = guided.theta_root(first, self.guides[0])
        return Graph(model, outputs, self.arrays, root @ root.T)

    def curves(self, weights: Any) -> Any:
        """Return the curves at the rows, with shape (τ, rows)."""
        return self.centre + self.scale * self.arrays.curves(self.problems[0].features, weights)

    def add_weights(self, tau_dim: str | None, dims: Any) -> dict[str, Any]:
        """Add the hyperparameters and z. Return u = L(θ)z, and θ if any of it is learnt."""
        priors, prior = [problem.prior for problem in self.problems], self.problems[0].prior
        starts = np.array(list(map(guided.guide_theta, self.problems, self.guides)))
        stand_ins, whitened, lowers = [], [], []
        for own, guide, start in zip(priors, self.guides, starts, strict=True):
            root, sites = own.root(start), guided.guide_sites(guide)
            mean = update(root, sites).posterior.mean
            stand_ins.append(StandIn.about(mean, sites.gram, root.lower, root.pooled_sd))
            whitened.append(root.whiten(mean))
            lowers.append(root.lower)

        each = slice(None) if priors[1:] else 0
        theta, outputs = self._add_theta(starts, tau_dim), {}
        if any(own.free.size for own in priors):
            outputs["theta"] = theta
            fixed = self.arrays.constant("fixed", np.stack([own.fixed for own in priors])[each])
            lower = prior_root(fixed, prior.components, theta[each])
        else:
            lower = self.arrays.constant("lower", np.stack(lowers)[each])
        pooled_sd = None
        if prior.pooled is not None:
            groups = len(whitened[0]) - len(prior.fixed)
            pooled_sd = pt.exp(theta[:, np.broadcast_to(prior.pooled, groups)])[each]
        stacked = StandIn(*(np.stack(part)[each] for part in zip(*stand_ins, strict=True)))
        block = Block.of("sites", lower, pooled_sd, stacked, self.arrays)
        return outputs | {"u": add_weights([block], self.arrays.constant("start", whitened), dims)}

    def _add_theta(self, starts: np.ndarray, dims: str | None) -> Any:
        """Return θ with shape (τ, entries). An entry may be held at some τ and learnt at others."""
        held, sds = self.arrays.constant("theta", starts), np.ones(starts.shape)
        columns = [held[:, j] for j in range(starts.shape[1])]
        for sd, problem, guide in zip(sds, self.problems, self.guides, strict=True):
            sd[problem.prior.free] = np.linalg.norm(guided.theta_root(problem, guide), axis=1)
        for j, name in variable_names(self.labels).items():
            entries = [problem.prior.hyperparameters[j] for problem in self.problems]
            density = LogDensity.stack([entry.prior.times(entry.unit) for entry in entries])
            log_unit, free = np.log(entries[0].unit), np.array([entry.free for entry in entries])
            x = add_positive(name, density, starts[:, j] + log_unit, sds[:, j], self.arrays, dims)
            learnt = pt.log(x) - log_unit
            columns[j] = learnt if free.all() else pt.switch(free, learnt, columns[j])
        return pt.stack(columns, axis=1) if columns else held

    def _joined(self, u: Any, model: pm.Model) -> Any:
        """Return what `Join` adds to u: its map about the default fit, and stage 1's error.

        The error comes from normals that all τ share, and that y never sees.
        """
        assert self.joins is not None
        errors, means = [join.error for join in self.joins], [_mean(g) for g in self.guides]
        p, rank = self.joins[0].dense.shape[1], errors[0].root.shape[1]
        model.add_coord("pilot_weight", range(rank + len(errors[0].pooled_sd)))
        z = pm.Normal("z_pilot", shape=rank + len(errors[0].pooled_sd), dims="pilot_weight")
        deviation = u - np.stack(means)
        total = times(pt.constant(np.stack([j.dense for j in self.joins])), deviation[:, :p])
        total += times(pt.constant(np.stack([error.root for error in errors])), z[None, :rank])
        if errors[0].pooled_sd.size:
            own = np.stack([join.pooled for join in self.joins]) * deviation[:, p:]
            own += np.stack([error.pooled_sd for error in errors]) * z[rank:]
            total = pt.inc_subtensor(total[:, p:], own)
        return total - deviation

    def _add_rows(self, location: Any, latent: bool) -> None:
        data = self.arrays.data
        seen = y = self.centre + self.scale * np.stack([problem.y for problem in self.problems])
        if self.y is not None:
            y = np.broadcast_to(self.y, y.shape)
        offset = y - seen
        if self.joins is not None:
            location += data("offset", offset, ROWS)
        tau, sigma = self._constant("level", lambda p: [p.tau]), self._add_sigma()
        observed, held = data("y_data", y, ROWS), None
        if latent and self.mean_field:
            held = self.arrays.constant(
                "residual", list(map(_residual, self.problems, self.guides))
            )
        counts = np.stack([problem.counts for problem in self.problems])
        is_censored = any(problem.censored is not None for problem in self.problems)
        if not is_censored and (counts == 1).all():
            likelihood.add_likelihood(
                "y", location, sigma, tau, observed, "w" if latent else None, ROWS, held
            )
            return
        ends = None
        if is_censored:
            bounds = np.stack([seen, seen])
            for k, problem in enumerate(self.problems):
                if problem.censored is not None:
                    rows, *own = problem.censored
                    bounds[:, k, rows] = self.centre + self.scale * np.array(own)
            ends = data("y_low", bounds[0] + offset, ROWS), data("y_high", bounds[1] + offset, ROWS)
        counts = data("count", counts, ROWS)
        likelihood.add_general_likelihood(
            location, sigma, tau, observed, counts, ends, latent, ROWS, held
        )

    def _add_sigma(self) -> Any:
        """Return the scale of each row, in a shape that broadcasts to (τ, rows)."""
        prior = self.problems[0].sigma
        if isinstance(prior, Known):
            sigmas = [p.sigma.value * p.row_scale for p in self.problems]  # type: ignore[union-attr]
            return self.arrays.data("sigma", self.scale * np.stack(sigmas), ROWS)
        density = guided.log_sigma_density(prior)
        centre, spread = np.transpose(
            [_log_sigma(p, g, density) for p, g in zip(self.problems, self.guides, strict=True)]
        )
        stack = LogDensity.stack([density.times(self.scale)] * len(centre))
        centre += np.log(self.scale)
        return add_positive("sigma", stack, centre, spread, self.arrays, "tau")[:, None]

    def _constant(self, name: str, read: Any) -> Any:
        return self.arrays.constant(name, [read(problem) for problem in self.problems])


def in_turn(
    problems: list[Problem], guides: list[Estimate], latent: bool, mean_field: bool = False
) -> list[Graph]:
    """Return a graph for each τ. They differ only in arrays that can be swapped."""
    return [
        QuantileModel(
            [p], [guide], p.prior.hyperparameters, Arrays(swappable=True), mean_field=mean_field
        ).graph(latent)
        for p, guide in zip(problems, guides, strict=True)
    ]


def add_new_rows(
    graph: Graph, features: np.ndarray, remainder_sd: np.ndarray, centre: float, scale: float
) -> None:
    """Add `f_new`. `features` has shape (τ, rows, weights), and leaves out `remainder_sd`."""
    with graph.model as model:
        model.add_coord("obs_new", range(features.shape[1]))
        matrix = graph.arrays.data("features_new", features, ("tau", "obs_new", "weight"))
        curves = times(matrix, graph.outputs["weights"])
        if remainder_sd.any():
            curves += remainder_sd * pm.Normal("z_new", shape=features.shape[1], dims="obs_new")
        pm.Deterministic("f_new", centre + scale * curves, dims=("tau", "obs_new"))


def _mean(guide: Estimate) -> np.ndarray:
    assert isinstance(guide.weights, Gaussian)
    return guide.weights.mean


def _residual(problem: Problem, guide: Estimate) -> np.ndarray:
    """Return each row's RMS residual under the guide, in units of its scale."""
    assert isinstance(guide.weights, Gaussian) and not isinstance(guide.sigma, np.ndarray)
    squares = (problem.target() - problem.features.dot(guide.weights.mean)) ** 2
    squares += problem.features.variance(guide.weights)
    return np.sqrt(squares) * problem.rates() / np.exp(guide.sigma.mean_log)


def _log_sigma(problem: Problem, guide: Estimate, prior: LogDensity) -> tuple[float, float]:
    """Fit a normal to log σ under its own prior, which the guide may not have honoured."""
    assert not isinstance(guide.sigma, np.ndarray)
    guess, n = guide.sigma.mean_log, problem.exact_counts().sum() + 1
    mode = guess
    if isinstance(problem.sigma, LogDensity):
        mode = optimize.minimize_scalar(
            lambda t: n * (t - guess + np.exp(guess - t)) - prior.kernel(t),
            (guess - 0.1, guess + 0.1),
        ).x
    return mode, float(
        n * np.exp(guess - mode) + prior.slope_and_curvature(np.array(mode))[1]
    ) ** -0.5
