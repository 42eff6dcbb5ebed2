"""Stage 1 for rows that are dependent or have sampling weights.

The likelihood treats the rows as independent, and so overstates what they say. It is raised to the
power 1/(design effect), which is held during a fit, so that the hyperparameters do not take runs
of noise for detail. The covariance is then replaced by the sandwich of that estimator. Copies of a
row are treated so too, since a curve through every distinct row would leave them no noise at all.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from bqr._data.plausibility import hashes
from bqr._data.sampler import row_hashes
from bqr._data.source import RowSource
from bqr._dependence.measurement import correlation_fitter, covariances_by_kind, measure
from bqr._dependence.variance import Dependence, score_covariance
from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._likelihoods.noise import Noise
from bqr._likelihoods.residuals import quantile_residuals, row_scores
from bqr._maths.gaussian import Gaussian, quadratic_form
from bqr._maths.linalg import with_eigenvalues
from bqr._stages.candidate import STOPPING, Candidate, CandidateFitter, Proposal

_MOST_ROUNDS = 4
_SMALL_CHANGE = 0.15
"""In the logarithm of a design effect."""
_LEAST_EFFECT = 0.5
"""A contrast within clusters can be more precise than in independent rows, up to this."""
_MOST_SHARE_FITTED = 0.3
_LEAST_VARIANCE = 0.05
_PROBES = 24


def tempered(
    fitter: CandidateFitter, proposal: Proposal, earlier: Candidate | None
) -> tuple[CandidateFitter, Candidate, Dependence]:
    """Measure the dependence and fit in turns. Returns the last turn's fitter, fit and dependence.

    The first measurement is about a flexible start, since a stiff curve leaves waves that pass for
    dependence. If log s has the larger design effect, it is fitted at its own power, and then held
    while g is fitted at a higher one.
    """
    candidate = replace(fitter, stopping=STOPPING._replace(max_iterations=0)).fit(proposal, earlier)
    pairs = correlation_fitter(candidate.model, candidate.likelihood.data)
    dependence = measure(pairs, candidate.law(candidate.joint.posterior), is_start=earlier is None)
    effects = _design_effects(candidate, dependence)
    for _ in range(_MOST_ROUNDS):
        fitter = replace(fitter, power=1 / effects.max())
        candidate = fitter.refit(candidate)
        dependence = measure(pairs, candidate.law(sandwich(candidate, dependence)))
        effects = _design_effects(candidate, dependence)
        if abs(np.log(effects.max() * fitter.power)) < _SMALL_CHANGE:
            break
    ratio = 1 / (fitter.power * effects[LOCATION])
    if np.log(ratio) > 2 * _SMALL_CHANGE:
        # A prior that is tighter by the ratio of the powers leaves a curve's mean where it was.
        entries = candidate.model.hyperparameters[candidate.model.curves[LOCATION].entries.stop :]
        held = {h.label: candidate.theta[h.label] - np.log(ratio) / 2 * h.is_sd for h in entries}
        fitter = replace(fitter, power=1 / effects[LOCATION], held=held)
        candidate = fitter.refit(candidate)
    return fitter, candidate, dependence


def effect_of_copies(source: RowSource) -> float:
    """Return the design effect 1 + ρ(m − 1) of rows that have the same inputs and the same y.

    m is the mean number of a row's copies. ρ is the share of the pairs with the same inputs that
    also have the same y: 1 if the table was copied, and near 0 if it only counts rounded values.
    """
    rows, ordered = source.rows, source.rows.y_quantiles.values
    counts = rows.sampling.frequencies(rows.counts)
    if not source.at_hand.is_whole or (counts.max() <= 1 + 1e-9 and np.diff(ordered).all()):
        return 1.0
    inputs = hashes(list(rows.frame.values()), slice(None), len(rows.y))
    cells, copies = (
        np.bincount(pd.factorize(keys)[0], counts) for keys in (inputs, row_hashes(rows))
    )
    pairs, alike = (sizes @ np.maximum(sizes - 1, 0) for sizes in (cells, copies))
    effect = 1 + alike**2 / (pairs * counts.sum()) if alike >= 1 else 1.0
    # Where other inputs have the same y too, it is rounding that makes rows alike.
    return 1 + (effect - 1) * len(pd.unique(rows.y)) / len(copies)


def adjust_for_sampling(
    candidate: Candidate, known: Dependence | None = None
) -> tuple[Gaussian, Dependence | None]:
    """Return the posterior with a sandwich covariance, and the dependence that it allows for.

    The measurement allows for the fit's own error, which needs a first one unless that is `known`.
    """
    sampling, dependence = candidate.likelihood.sample.sampling, None
    if sampling.is_simple and candidate.power == 1:
        return candidate.joint.posterior, None
    if sampling.is_dependent:
        pairs = correlation_fitter(candidate.model, candidate.likelihood.data)
        law = candidate.law(candidate.joint.posterior)
        if known is None:
            known = measure(pairs, law)
        elif known.fitter.data is not pairs.data:
            known = Dependence.of(pairs, known.correlations, law.means[:, LOG_SCALE])
        dependence = measure(pairs, candidate.law(sandwich(candidate, known)))
    return sandwich(candidate, dependence and dependence.widened()), dependence


def sandwich(candidate: Candidate, dependence: Dependence | None) -> Gaussian:
    """Return the posterior with the covariance Σ(ρ²J + K⁻¹)Σ, for the likelihood's power ρ.

    Σ⁻¹ = ρH + K⁻¹, so in the normals of Σ that is I + ρ²J − ρH. J is the variance of the score. For
    independent rows it is H, but for sampling weights, which enter it squared.
    """
    q, power, model = candidate.joint.posterior, candidate.power, candidate.model
    features, _, counts, sampling = candidate.likelihood.sample
    information = candidate.fitted.sites.precision
    curvature, curves = quadratic_form(q, information, q), model.curve_posteriors(q)
    directions = [(curve.shared_root(), j == LOCATION) for j, curve in enumerate(curves)]
    scores, z, scales = _scores(candidate)
    variance, own_effect = curvature / power, np.ones(len(q.own))
    if sampling.weights is not None:
        squared = counts * sampling.weights
        at_rows = [
            features.dot(slopes) / scales[:, None] ** is_scaled for slopes, is_scaled in directions
        ]
        covariance, ones = scores.T * (squared / squared.sum()) @ scores, np.ones((len(z), 1))
        variance = score_covariance(
            at_rows, ones, covariance, q.root[model.gamma], lambda v: v.T * squared @ v
        )
        if q.own.size:
            sums = [np.bincount(features.groups, own, len(q.own)) for own in (squared, counts)]
            own_effect = sums[0] / np.maximum(sums[1], 1e-300)
    if dependence:
        kinds = covariances_by_kind(scores, z, counts)
        variance = variance + dependence.excess(directions, kinds, q.root[model.gamma])
        if q.own.size:
            own_effect *= dependence.effect_along(
                within_groups(curves[LOCATION]), True, kinds[:, 0, 0]
            )
    within = q.own.mT @ information.blocks @ q.own * (power * own_effect - 1)[:, None, None]
    return q.mixed(
        _root_of_identity_plus(power**2 * variance - curvature), _root_of_identity_plus(within)
    )


def within_groups(curve: Gaussian) -> np.ndarray:
    """Return some random directions in which each group's weights move on their own."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, *curve.own.shape[::2]))
    return (curve.at(np.zeros((_PROBES, curve.root.shape[1])), signs) - curve.mean).T


def _root_of_identity_plus(excess: np.ndarray) -> np.ndarray:
    values, axes = np.linalg.eigh(excess)
    return with_eigenvalues(axes, np.sqrt(np.maximum(1 + values, _LEAST_VARIANCE)))


def _scores(candidate: Candidate) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sampled rows' scores for the curves and γ, their normal scores, and their s."""
    features, ends, _, _ = candidate.likelihood.sample
    noise, curves = Noise(candidate.gamma), candidate.curves_at(features)
    z = quantile_residuals(noise, ends, curves)
    return row_scores(noise, ends, curves), z, np.exp(curves[LOG_SCALE])


def _design_effects(candidate: Candidate, dependence: Dependence) -> np.ndarray:
    """Return the design effects of g and of log s, in the directions that the prior shrinks.

    Those are the directions in which the hyperparameters are learnt, and they are drawn from the
    shrinkage's own variance, ΣK⁻¹Σ. A contrast within clusters may have no design effect at all.
    """
    fitted, rng = candidate.joint, np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (len(fitted.posterior.mean), _PROBES))
    # To shrink γ only trades it for the level of log s, which changes no row's distribution.
    signs[candidate.model.gamma] = 0
    moves = fitted.posterior.dot(fitted.prior.solve_root(signs))
    scores, z, _ = _scores(candidate)
    kinds = covariances_by_kind(scores, z, candidate.likelihood.sample.counts)
    lifted = candidate.model.lifted(moves)
    effects = [
        dependence.effect_along(lifted[j], j == LOCATION, kinds[:, j, j])
        for j in (LOCATION, LOG_SCALE)
    ]
    # A tempered fit takes its own variance for noise, which makes s² too large by the factor
    # 1/(1 − effect·df/n). Unchecked, that stiffens the curves, and so raises the effect again.
    most = _MOST_SHARE_FITTED * candidate.likelihood.data.total / fitted.degrees_of_freedom()
    return np.clip(effects, _LEAST_EFFECT, max(most, 1.0))
