"""The quantile model as a PyMC graph, with all its quantiles side by side."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize

from bqr._engines import guided
from bqr._engines.problem import Estimate, Problem
from bqr._engines.pymc import likelihood
from bqr._engines.pymc.arrays import Arrays, InTurn
from bqr._engines.pymc.graph import Graph
from bqr._engines.pymc.variables import add_hyperparameters, add_positive
from bqr._engines.pymc.weights import add_weights
from bqr._engines.pymc.whitening import StandIn, Whitening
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
            "tau": [problem.tau for problem in self.problems[: self._rows.type.shape[0]]],
            "obs": range(len(first.y)) if obs is None else obs,
            "weight": range(len(first.prior_mean)),
        }
        with pm.Model(coords=coords, model=None) as model:
            outputs = self.add_weights("tau", ("tau", "weight"))
            weights = outputs["u"] + self.arrays.each([p.prior_mean for p in self.problems])
            if self.joins is None:
                outputs["weights"] = weights
                location = pm.Deterministic("f", self.curves(weights), dims=ROWS)
            else:
                outputs["weights"] = weights + self._joined(outputs["u"], model)
                pm.Deterministic("f", self.curves(outputs["weights"]), dims=ROWS)
                location = self.curves(weights)
            self._add_rows(location, latent)
        units = {"sigma": self.scale, "w": 1.0}
        outputs |= {rv.name: rv / units[rv.name] for rv in model.free_RVs if rv.name in units}
        return Graph(model, outputs, self.arrays)

    def curves(self, weights: Any) -> Any:
        """Return the curves at the rows, with shape (τ, rows)."""
        return self.centre + self.scale * self.arrays.curves(self.problems[0].features, weights)

    def add_weights(self, tau_dim: str | None, dims: Any) -> dict[str, Any]:
        """Add the hyperparameters and z. Return u = L(θ)z, and θ if any of it is learnt."""
        priors = [problem.prior for problem in self.problems]
        starts = np.array(list(map(guided.guide_theta, self.problems, self.guides)))
        # An entry that is held at some τ and learnt at others keeps its prior at the former.
        covariances = np.tile(np.eye(starts.shape[1]), (len(priors), 1, 1))
        for covariance, problem, guide in zip(covariances, self.problems, self.guides, strict=True):
            root = guided.theta_root(problem, guide)
            covariance[np.ix_(problem.prior.free, problem.prior.free)] = root @ root.T
        each = self.arrays.each
        learnt = add_hyperparameters(self.labels, priors, starts, covariances, each, tau_dim)

        stand_ins = [
            StandIn.of(update(prior.root(start), sites), sites.gram)
            for prior, sites, start in zip(
                priors, map(guided.guide_sites, self.guides), starts, strict=True
            )
        ]
        maps = Whitening.of(priors, stand_ins, starts, list(learnt))
        shape = (*self._rows.type.shape, len(self.problems[0].prior_mean))
        # PyMC would push a new axis into each entry for y but not for a potential, and the two
        # copies of all that follows could then not be merged.
        table = (len(learnt), shape[0])
        logs = [pt.concatenate(list(learnt.values())).reshape(table).T] if learnt else []
        outputs = {"u": add_weights(maps, self._rows, logs, shape, dims)}
        if learnt:
            columns = pt.stack([learnt.get(j, each(own)) for j, own in enumerate(starts.T)], axis=1)
            is_free = [[entry.free for entry in prior.hyperparameters] for prior in priors]
            outputs["theta"] = pt.switch(each(is_free), columns, each(starts))
        return outputs

    @cached_property
    def _rows(self) -> Any:
        """The places of the quantiles that the graph shows."""
        return self.arrays.each(np.arange(len(self.problems)))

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
        total = _times(np.stack([join.dense for join in self.joins]), deviation[:, :p])
        total += _times(np.stack([error.root for error in errors]), z[None, :rank])
        if errors[0].pooled_sd.size:
            own = np.stack([join.pooled for join in self.joins]) * deviation[:, p:]
            own += np.stack([error.pooled_sd for error in errors]) * z[rank:]
            total = pt.inc_subtensor(total[:, p:], own)
        return total - deviation

    def _add_rows(self, location: Any, latent: bool) -> None:
        each = self.arrays.each
        seen = y = self.centre + self.scale * np.stack([problem.y for problem in self.problems])
        if self.y is not None:
            y = np.broadcast_to(self.y, y.shape)
        offset = y - seen
        if self.joins is not None:
            location += each(offset, "offset", ROWS)
        tau, sigma = each([[p.tau] for p in self.problems]), self._add_sigma()
        observed, held = each(y, "y_data", ROWS), None
        if latent and self.mean_field:
            held = each(list(map(_residual, self.problems, self.guides)))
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
            ends = each(bounds[0] + offset, "y_low", ROWS), each(bounds[1] + offset, "y_high", ROWS)
        counts = each(counts, "count", ROWS)
        likelihood.add_general_likelihood(
            location, sigma, tau, observed, counts, ends, latent, ROWS, held
        )

    def _add_sigma(self) -> Any:
        """Return the scale of each row, in a shape that broadcasts to (τ, rows)."""
        prior = self.problems[0].sigma
        if isinstance(prior, Known):
            sigmas = [p.sigma.value * p.row_scale for p in self.problems]  # type: ignore[union-attr]
            return self.arrays.each(self.scale * np.stack(sigmas), "sigma", ROWS)
        density = guided.log_sigma_density(prior)
        centre, spread = np.transpose(
            [_log_sigma(p, g, density) for p, g in zip(self.problems, self.guides, strict=True)]
        )
        stack = LogDensity.stack([density.times(self.scale)] * len(centre))
        each = self.arrays.each
        moments = each(centre + np.log(self.scale)), each(spread)
        return add_positive("sigma", stack, *moments, each, "tau")[:, None]


def in_turn(
    problems: list[Problem], guides: list[Estimate], latent: bool, mean_field: bool = False
) -> tuple[Graph, Any]:
    """Return the graph of one τ, and the shared variable that says which."""
    arrays, labels = InTurn(), problems[0].prior.hyperparameters
    writer = QuantileModel(problems, guides, labels, arrays, mean_field=mean_field)
    return writer.graph(latent), arrays.turn


def add_new_rows(
    graph: Graph, features: np.ndarray, remainder_sd: np.ndarray, centre: float, scale: float
) -> None:
    """Add `f_new`. `features` has shape (τ, rows, weights), and leaves out `remainder_sd`."""
    with graph.model as model:
        model.add_coord("obs_new", range(features.shape[1]))
        matrix = graph.arrays.data("features_new", features, ("tau", "obs_new", "weight"))
        curves = _times(matrix, graph.outputs["weights"])
        if remainder_sd.any():
            curves += remainder_sd * pm.Normal("z_new", shape=features.shape[1], dims="obs_new")
        pm.Deterministic("f_new", centre + scale * curves, dims=("tau", "obs_new"))


def _times(matrices: Any, vectors: Any) -> Any:
    """Multiply each τ's matrix and vector."""
    return pt.matmul(matrices, vectors[..., None])[..., 0]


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
