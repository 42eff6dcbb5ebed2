"""Stage 2: each quantile is stage 1's, projected on the formula's terms, plus a departure.

With c = τ(1−τ) and p the density of y at its quantile, the posterior variance under an asymmetric
Laplace goes as σ/(np), and the real variance of the estimate as c/(np²). So σ = c/p, in each row.
A straight line is the exception: under a σ that varies, a line through a curve would not be the
line of least pinball loss. A formula that has one gets a single σ, and a sandwich variance.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bqr._data.partitions import Partitions
from bqr._engines.problem import Estimate, Problem, Start
from bqr._maths.blocks import Blocks, Pooled, as_blocks, diagonal, variances
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Gaussian, Gram, PriorRoot, Sites, apply_covariance, update
from bqr._maths.linalg import cholesky, generalised_inverse, regauged
from bqr._models.hyperpriors import departure_hyperpriors
from bqr._models.noise import Noise, Quantile
from bqr._stages.first import FirstStage
from bqr._stages.join import Join
from bqr._stages.posing import CalibratedPose, DistributionLocator, Located
from bqr._terms.kernels import JITTER
from bqr._terms.prior import Prior

PROJECTION_STRENGTH = 100.0
"""The projection treats each row's value as this many times as precise as the row itself."""
_LEAST_SEEN = 0.02
_ROWS_FOR_A_DEPARTURE, _POWER = 10, 1.5
_SKEW_SPACING = 0.5
_EVEN_DENSITY = 1.02


class SecondStage:
    """Poses each τ's problem from stage 1, and joins its solution to stage 1's error.

    `atoms` are the values of y that many rows share. If the groups are only a sample, with their
    rows counted accordingly, each stands for its `multiples`.
    """

    def __init__(
        self, first: FirstStage, atoms: np.ndarray, multiples: np.ndarray | None = None
    ) -> None:
        self.model, self.data, self.summit, posterior, *_ = first
        model, whole, (features, _, counts, _) = self.model, self.data.whole, self.data.expanded
        self.total, self.design = whole.counts.sum(), model.design
        self.noise = Noise(posterior.mean[model.gamma])
        self.location = model.lifted(posterior.mean)[0]
        self.locate = DistributionLocator(
            self.design,
            self.design,
            model.location(self.summit.update.posterior),
            model,
            posterior.mean,
            self.noise.information().curves[:, 0, 0],
            atoms,
        )
        self.rows = self.locate(whole)
        self.sample = Located(self.data.expanded, *(a[self.data.sampled] for a in self.rows[1:]))
        self.limits = model.location_hyperpriors.amplitude_limits(model.curves[0].prior)

        s, k = self.sample.s, self.sample.k
        self.weight = PROJECTION_STRENGTH * counts / s
        sites = Sites(features.gram(self.weight / s), np.zeros(self.design.size))
        prior = self.projection_prior = self._projection_prior(counts @ s / counts.sum())
        if multiples is not None:
            prior = prior._replace(pooled_sd=prior.pooled_sd / np.sqrt(multiples))
        self.projection = update(prior, sites).posterior
        # An error in log s or in k moves a quantile by s times a function of k. Between a few
        # skews that function is taken as straight, so that all τ share these products.
        low, high = k.min() - 1e-6, k.max() + 1e-6
        self.skews = np.linspace(low, high, 2 + int((high - low) / _SKEW_SPACING))
        spacing = self.skews[1] - self.skews[0]
        shares = self.weight * np.maximum(1 - np.abs(k - self.skews[:, None]) / spacing, 0)
        grams, (self.location_root, *roots) = (
            features.grams(shares),
            model.lifted(posterior.root),
        )
        self.responses = np.array(
            [[self._project(gram.dot(root)) for gram in grams] for root in roots]
        )
        doubt = features.variance(model.curve_posterior(posterior, 1))
        # The mean of s is exp(mean + variance/2) of its logarithm.
        self.growth = np.exp(np.minimum(doubt, 1) / 2)
        self.gamma_root = posterior.root[model.gamma]
        self.own_roots: list[Blocks] = []
        if posterior.pooled_sd.size:
            # The same for each group's own part, in the order of `problem`'s factors.
            (g_own, *others), own = (
                model.pooled_roots(posterior.pooled_sd),
                self.projection.pooled_sd,
            )
            smoothers = [as_blocks(own) @ as_blocks(own).T @ as_blocks(g.pooled) for g in grams]
            self.own_roots = [g_own, *(part @ root for root in others for part in smoothers)]

    def problem(self, tau: float) -> tuple[Problem, CalibratedPose, Gaussian]:
        """Pose one τ's problem. Also returns how to pose it on other rows, and its mean's error."""
        ((features, _, counts, _), _, _, s, k), c = self.sample, tau * (1 - tau)
        q, by_gamma = self.noise.quantile(tau, np.concatenate([self.skews, k]))
        nodes, q = (Quantile(*part) for part in np.split(np.array(q), [len(self.skews)], axis=1))
        spread, by_logit = self._project(
            features.collect(self.weight * [self.growth * q.value, q.by_logit]).T
        ).T
        root = self.location_root + np.tensordot([nodes.value, nodes.by_skew], self.responses, 2)
        root -= np.outer(by_logit, by_gamma @ self.gamma_root)
        pooled_sd = self._pooled_error([1, *nodes.value, *nodes.by_skew])

        density = q.density / s
        row_error = c**0.5 * counts @ (1 / density) / counts.sum()
        pose = self._pose(tau, density)
        share, sigma, row_scale = pose.share, pose.sigma, pose.row_scale(self.rows)
        censored, unseen = pose.censored(self.rows, row_scale)
        seen: np.ndarray | float = 1.0
        if censored is not None:
            seen = seen_shares(self.data.whole.counts, censored.rows, unseen)[self.data.sampled]
        gram = features.gram(
            share * counts * seen * density / (sigma * row_scale[self.data.sampled])
        )
        # Past the last few rows the loss knows nothing, and a wide prior would only hide stage 1.
        beyond = share * self.total * min(tau, 1 - tau)
        reach = min(beyond / _ROWS_FOR_A_DEPARTURE, 1.0) ** _POWER
        prior = self._prior(reach * row_error, gram, reach * by_logit / c**0.5)
        # A departure is most often too small to see, so start at the least that the rows can show.
        theta = prior.start.copy()
        theta[prior.free] = np.minimum(
            theta[prior.free], np.log(row_error / (share * self.total) ** 0.5)
        )
        zeros, whole = np.zeros(self.design.size), self.rows.block
        problem = Problem(
            tau=tau,
            features=whole.features,
            y=whole.y,
            counts=whole.counts if share == 1 else share * whole.counts,
            row_scale=row_scale,
            prior_mean=self.location + spread,
            prior=prior,
            sigma=Known(sigma),
            start=Start(theta, Sites(gram, zeros), self.rows.row_sd),
            censored=censored,
        )
        return problem, pose, Gaussian(zeros, root, pooled_sd)

    def joins(
        self,
        posed: list[tuple[Problem, CalibratedPose, Gaussian]],
        guides: list[Estimate],
        parts: Partitions[Located] | None,
    ) -> list[Join]:
        """Join each problem's default fit to the error of its prior mean."""
        fits = [guide.weights for guide in guides if isinstance(guide.weights, Gaussian)]
        grams = [[problem.start.sites.gram] * 2 for problem, _, _ in posed]
        if self.design.has_line and posed[0][0].censored is None:
            size = self.design.to_dense().dense_size
            sandwiches = [
                partial(pose.sandwich, problem.prior_mean + fit.mean, self.total, size)
                for (problem, pose, _), fit in zip(posed, fits, strict=True)
            ]
            each = partial(_each, sandwiches)
            # Too few of a sample's rows would be near the line.
            rows = self.sample if self.data.abridged is self.data else self.rows
            grams = parts.total(each) if parts else each(rows)
        joins = []
        for (problem, _, error), guide, fit, (curvature, variance) in zip(
            posed, guides, fits, grams, strict=True
        ):
            if self.summit.dependence is not None:
                variance = self._dependent(problem, variance)
            prior, may_cut = problem.prior.root(guide.theta), problem.censored is None
            expected = problem.start.sites.gram if self.design.pooled_heights else None
            joins.append(
                Join.of(fit, prior, curvature, variance, error, may_cut=may_cut, expected=expected)
            )
        return joins

    def factors(self, tau: float) -> list[float]:
        """Return how far a unit of g, of log s and of k moves the quantile of a typical row."""
        s, k = self.sample.s, self.sample.k
        q, scale = (
            self.noise.quantile(
                tau, np.average(k, weights=self.data.expanded.counts, keepdims=True)
            )[0],
            np.average(s, weights=self.data.expanded.counts),
        )
        return [1.0, scale * abs(q.value[0]), scale * abs(q.by_skew[0])]

    def _project(self, collected: np.ndarray) -> np.ndarray:
        return apply_covariance(self.projection, collected)

    def _projection_prior(self, scale: float) -> PriorRoot:
        """Give s·q the shapes that log s and k can take, and a little of g's."""
        theta = self.summit.point.theta
        g, log_s, k = (
            c.lift @ c.prior.covariance(theta[c.entries]) @ c.lift.T for c in self.model.curves
        )
        shape = log_s + k + 0.01 * g
        lower = scale * cholesky(shape + JITTER * np.diag(shape.diagonal()))
        pooled_sd: float | Pooled = 1.0
        if self.design.eliminates:
            blocks = [
                share * c.pooled_lift @ c.prior.block_covariance(theta[c.entries]) @ c.pooled_lift.T
                for share, c in zip((0.01, 1, 1), self.model.curves, strict=True)
                if c.pooled
            ]
            stack, layout = sum(part.values for part in blocks), self.design.layout
            stack += np.eye(layout.width) * (JITTER * stack + layout.padding[:, None])
            pooled_sd = blocks[0].holding(scale * np.linalg.cholesky(stack))
        elif (curve := self.model.curves[1]).pooled:
            pooled_sd = scale * float(np.exp(theta[curve.entries][curve.prior.pooled]))
        for term, columns in zip(self.design.terms, self.design.columns, strict=True):
            limit = self.limits.get(term.name, np.inf) / PROJECTION_STRENGTH**0.5
            if limit == np.inf:
                continue
            if columns.start < len(lower):
                lower[columns] *= min(limit / np.linalg.norm(lower[columns], axis=1).max(), 1)
            elif isinstance(pooled_sd, Blocks):
                rows = pooled_sd.values.reshape(-1, layout.width)
                own = layout.cells[columns.start - len(lower) : columns.stop - len(lower)]
                rows[own] *= min(limit / np.linalg.norm(rows[own], axis=1).max(), 1)
            else:
                pooled_sd = min(pooled_sd, limit)
        return PriorRoot(lower, pooled_sd, (slice(None),))

    def _pooled_error(self, factors: list[float]) -> Pooled:
        """Return a root of each group's own part of the error in g + s·q."""
        if not self.own_roots:
            return np.empty(0)
        root = self.own_roots[0].holding(
            np.tensordot(factors, [part.values for part in self.own_roots], 1)
        )
        return root if self.design.eliminates else np.sqrt(variances(root))

    def _pose(self, tau: float, density: np.ndarray) -> CalibratedPose:
        """Set σ = c/p. Across the skews it is taken to be even if it nearly is."""
        c, counts = tau * (1 - tau), self.data.expanded.counts
        pose = partial(CalibratedPose, tau, self.noise, 1 / self._design_effect(tau))
        if self.design.has_line:
            return pose(c * counts.sum() / (counts @ density), False)
        skews = np.linspace(self.skews[0], self.skews[-1], 4 * len(self.skews))
        sigmas = c / self.noise.quantile(tau, skews)[0].density
        if sigmas.max() < _EVEN_DENSITY * sigmas.min():
            return pose(sigmas.mean(), True)
        return pose(sigmas.mean(), True, skews, sigmas / sigmas.mean())

    def _prior(self, row_error: float, gram: Gram, level: np.ndarray) -> Prior:
        """Return the departure's prior. `level` is one row's error along the curve."""
        if self.design.is_linear:
            # Stage 1 counts for one row, so the fit is that of the pinball loss.
            prior = Prior(self.total * generalised_inverse(gram.columns[: self.design.dense_size]))
            if isinstance(own := gram.pooled, Blocks):
                prior.layout = own.rows
                prior.pooled_fixed = self.total * diagonal(
                    own.holding(generalised_inverse(own.values))
                )
            return prior
        prior = self.design.prior(departure_hyperpriors(row_error, self.model.location_hyperpriors))
        prior.include(level * (np.arange(len(level)) < self.design.unblocked_size))
        # Given enough rows, a learnt amplitude would outgrow any limit that the user has set.
        for j, entry in enumerate(prior.hyperparameters):
            if (
                entry.kind == "amplitude"
                and (limit := self.limits.get(entry.term, np.inf)) < row_error
            ):
                start = min(entry.start, np.log(limit))
                prior.hyperparameters[j] = entry._replace(start=start, free=False)
        return prior

    def _design_effect(self, tau: float) -> float:
        """Return by how much the pinball loss overstates what the rows say of a level shift."""
        dependence = self.summit.dependence
        if dependence is None:
            return 1.0
        return dependence.pinball_effect(tau) + dependence.weight_effect(tau) - 1

    def _dependent(self, problem: Problem, variance: Gram) -> Gram:
        """Return J, from what it is for independent rows with the problem's counts."""
        dependence, tau = self.summit.dependence, problem.tau
        assert dependence is not None and isinstance(problem.sigma, Known)
        if variance.pooled.size:
            return variance
        share, own = 1 / self._design_effect(tau), variance.columns
        if (weights := self.data.sampling.weights) is not None:
            # J has each row's weight squared, where H has its weight.
            features, _, counts, _ = self.data.expanded
            counts = counts / problem.row_scale[self.data.sampled] ** 2
            ratio = weights[self.data.sampled] * dependence.weight_effect(tau)
            own = regauged(
                own, features.gram(counts).columns, features.gram(counts * ratio).columns
            )
        own = share * own
        if dependence.excess is not None:
            scaled = not self.design.has_line
            rate = (
                share
                * np.mean((self.rows.s if scaled else 1) / problem.row_scale)
                / problem.sigma.value
            )
            own = own + rate**2 * dependence.pinball_excess(tau, scaled=scaled)
        return Gram(own, variance.pooled)


def seen_shares(counts: np.ndarray, censored: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Return the share of each row's information that censoring leaves."""
    seen = np.ones(len(counts))
    seen[censored] -= unseen
    # One row's share can be negative, so only their mean is kept exactly.
    mean, seen = np.average(seen, weights=counts), np.maximum(seen, _LEAST_SEEN)
    return seen * max(mean, _LEAST_SEEN) / np.average(seen, weights=counts)


def _each(summaries: Sequence[Callable[[Located], list[Gram]]], rows: Located) -> list[list[Gram]]:
    return [summarise(rows) for summarise in summaries]
