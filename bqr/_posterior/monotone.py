"""The posterior under ``monotone=``: each draw of each quantile is projected on such curves.

Means, quantiles of draws, and sorting across τ all keep curves monotone.
"""

from dataclasses import replace

import numpy as np

from bqr._errors import listing
from bqr._likelihoods.distribution import SKEW
from bqr._likelihoods.law import Law
from bqr._posterior.draws import check_drawn_values
from bqr._posterior.posterior import DEFAULT_DRAWS, Posterior
from bqr._posterior.weights import DrawnWeights, GaussianWeights
from bqr._terms.design import Design
from bqr._terms.monotone import mode, projected

_DRAWS = 4 * DEFAULT_DRAWS
_AMPLE_VALUES = 2**25
_CONTRADICTED = 12.0
"""A squared distance in sds from the monotone curves. A flat truth seldom gives half of it."""


def constrained(posterior: Posterior, rng: np.random.Generator) -> Posterior:
    """Project a posterior's draws, if its design has monotone terms."""
    design, taus = posterior.design, posterior.taus
    if not design.is_monotone:
        return posterior
    count, is_gaussian = None, isinstance(posterior.weights, GaussianWeights)
    if is_gaussian:
        count = min(max(_AMPLE_VALUES // (len(taus) * design.size), DEFAULT_DRAWS), _DRAWS)
        check_drawn_values(count * len(taus) * design.size)
    drawn = posterior.draw_weights(rng, count)
    weights, draws = (
        drawn.with_groups(np.arange(design.shape[1])),
        np.empty((*drawn.shape, len(taus), design.size)),
    )
    against: dict[str, list[float]] = {}
    for k, tau in enumerate(taus.round(9).tolist()):
        own = weights[:, k]
        if is_gaussian:
            # The mean is known, so it need not have the error of the draws.
            own = own - own.mean(axis=0) + posterior.weights.means[k]
        own, distances = monotone_draws(design, own)
        draws[:, :, k] = own.reshape(*drawn.shape, -1)
        for name, distance in distances.items():
            if distance > _CONTRADICTED:
                against.setdefault(name, []).append(tau)
    return replace(
        posterior,
        weights=DrawnWeights(draws, drawn.normals, getattr(posterior.weights, "moments", None)),
        law=with_even_skew(posterior.law, design)
        if posterior.law and taus[1:].size
        else posterior.law,
        drawn_jointly=is_gaussian,
        contradictions=[
            f"The data clearly go against monotone= in {name}, at τ = {listing(levels)}. Those "
            f"curves are still forced to be monotone, so they and their bands miss the data. "
            f"Check its direction, or leave it out."
            for name, levels in against.items()
        ],
    )


def monotone_draws(design: Design, draws: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """Project one level's draws. Also returns each term's squared distance from its constraint."""
    # Projection makes noisy draws steeper on average, so take out that bias at the mode.
    likeliest, distances = mode(design, draws)
    return projected(design, draws + likeliest - projected(design, draws).mean(axis=0)), distances


def with_even_skew(law: Law, design: Design) -> Law:
    """Hold k at its mean along each monotone term.

    A level between two fitted ones is then a fixed blend of their curves, and so is monotone.
    """
    skew = law.curves[SKEW]
    mean, root = skew.mean.copy(), skew.shared_root()
    for term, columns in zip(design.terms, design.columns, strict=True):
        if term.direction:
            shares = law.typical[columns] / law.typical[columns].sum()
            mean[columns], root[columns] = shares @ mean[columns], shares @ root[columns]
    return replace(
        law, curves=[*law.curves[:SKEW], replace(skew, mean=mean).with_shared_root(root)]
    )
