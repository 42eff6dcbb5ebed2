"""Collapsed VB: w is integrated out, and q(f) q(σ) is fitted by the optimiser of `elbo`.

A censored row has q(y | f), the truncated asymmetric Laplace at the rate ⟨1/σ⟩. As that follows f,
the row adds ⟨log P⟩ and no more information than its interval holds.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bqr._engines.elbo import (
    Approximation,
    Start,
    Stopping,
    gain_left,
    maximise_together,
)
from bqr._engines.evidence import improve
from bqr._engines.problem import Estimate, LevelRows, Problem, Problems, conjugate_sigma
from bqr._likelihoods.expected import Expected, Query
from bqr._likelihoods.expected_loss import Reach, Sums, Totals, expected_sums, first_sigma
from bqr._maths.distributions import InverseGamma, Known
from bqr._maths.gaussian import Gaussian

_SHARE_FOR_A_STEP = 0.25
"""Of the tolerance. The sites, σ and θ move each other, so one step promises less than is left."""
_SHARE_FOR_EACH_WEIGHT = 0.01
"""Of the tolerance. By default a weight may be left about 0.02 sds from the maximum."""


class _Scale(NamedTuple):
    """q(σ), and the change in log⟨1/σ⟩ that a full step would make."""

    sigma: InverseGamma | Known
    rate_step: float = 0.0


def fit(
    problems: Problems,
    tick: Callable[..., None],
    *,
    max_iterations: int = 500,
    tolerance: float = 0.02,
) -> list[Estimate]:
    """Fit every τ, until about `tolerance` is left to gain. One pass serves all."""
    each = problems.on_sample
    priors, reaches = (
        [conjugate_sigma(p, "collapsed_vb") for p in each],
        [Reach(p.rows) for p in each],
    )
    going = set(range(len(each)))

    def likelihoods(queries: dict[int, Query]) -> list[Expected]:
        tick("quantiles", len(going) - len(queries))
        going.intersection_update(queries)
        sigmas = {k: _moved_sigma(each[k], priors[k], query) for k, query in queries.items()}
        asked = {k: (q, sigmas[k].mean_inverse, reaches[k](q)) for k, (q, _, _) in queries.items()}
        sums = problems.blocks.total(partial(_sums, asked))
        return [_expected(priors[k], sigmas[k], own) for k, own in zip(queries, sums, strict=True)]

    starts = [Start(p.prior, p.theta, p.sites) for p in each]
    stopping = Stopping(
        _SHARE_FOR_A_STEP * tolerance, max_iterations, _SHARE_FOR_EACH_WEIGHT * tolerance
    )
    found = maximise_together(likelihoods, starts, stopping)
    tick("quantiles", len(going))
    return [_estimate(problem, q, stopping) for problem, q in zip(each, found, strict=True)]


def _estimate(problem: Problem, q: Approximation, stopping: Stopping) -> Estimate:
    """Report a fit. A bound that has stopped rising counts only if little was left to gain."""
    converged = q.converged
    is_flat = converged and (np.diff(q.trace[-2:]) < stopping.tolerance).any()
    is_stuck = not converged and len(q.trace) <= stopping.max_iterations and np.isfinite(q.elbo)
    if is_flat or is_stuck:
        left = gain_left(q) - stopping.tolerance_per_weight * q.update.degrees_of_freedom()
        by_theta = improve(q.prior, q.theta, q.update, q.sites, stopping.tolerance).promised
        converged = problem.is_solved(
            q.posterior, max(left, by_theta), stopping.tolerance / _SHARE_FOR_A_STEP
        )
    sigma = q.expected.factor.sigma
    return Estimate(q.posterior, q.theta, sigma, converged, None, np.array(q.trace), q.sites)


def _sums(asked: dict[int, tuple[Gaussian, float, float]], rows: LevelRows) -> list[Sums]:
    return [expected_sums(rows(k), *question) for k, question in asked.items()]


def _moved_sigma(
    problem: Problem, prior: InverseGamma | Known, query: Query
) -> InverseGamma | Known:
    """Return q(σ) after the query's share of its step."""
    if query.last is None:
        return first_sigma(problem.rows, prior, query.q)
    sigma, rate_step = query.last.factor
    return (
        sigma._replace(scale=sigma.scale * np.exp(-query.step * rate_step)) if rate_step else sigma
    )


def _expected(prior: InverseGamma | Known, sigma: InverseGamma | Known, sums: Sums) -> Expected:
    """Return n log c − n⟨log σ⟩ − ⟨1/σ⟩Σk⟨ρ⟩ − KL(q(σ)), with what censored rows add.

    If no row is censored, q(σ) moves at once to its optimum, InverseGamma(a₀ + n, b₀ + Σk⟨ρ⟩).
    """
    totals, of_intervals, rate_step = sums.totals, 0.0, 0.0
    n = totals.exact + totals.censored
    if totals.censored:
        of_intervals = totals.log_probability - totals.censored * np.log(sigma.mean_inverse)
        rate_step = _rate_step(prior, sigma.mean_inverse, totals)
    elif isinstance(prior, InverseGamma):
        sigma = InverseGamma(prior.shape + n, prior.scale + totals.loss)
    beta = sigma.mean_inverse
    value = totals.constant + of_intervals - n * sigma.mean_log - beta * totals.loss
    value -= sigma.divergence(prior)  # type: ignore[arg-type]
    promised = 0.5 * (totals.exact + totals.rate_information) * rate_step**2
    return Expected(
        value, beta * sums.gradient, sums.precision.scaled(beta), _Scale(sigma, rate_step), promised
    )


def _rate_step(prior: InverseGamma | Known, beta: float, totals: Totals) -> float:
    """Return Newton's step in log β for (a₀ + n) log β − (b₀ + loss)β + Σ⟨log P⟩, n exact rows.

    The update of q(σ) given q(y | f) has the same fixed point, but is slow if most are censored.
    """
    if isinstance(prior, Known):
        return 0.0
    shape = prior.shape + totals.exact
    score = shape - beta * (prior.scale + totals.loss) + totals.rate_score
    return score / (shape + totals.rate_information + abs(score))
