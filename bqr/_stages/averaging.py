"""Averaging the candidates' posteriors by their evidence, as one Gaussian on one design."""

from dataclasses import replace

import numpy as np

from bqr._likelihoods.law import Law
from bqr._maths.gaussian import Gaussian
from bqr._terms.design import Design, WeightMap
from bqr._terms.refinement import Refiner


def averaged(
    designs: list[Design], laws: list[Law], log_odds: np.ndarray, refiner: Refiner
) -> tuple[Design, Law]:
    """Return a design that can hold every candidate's curves, and the moments of their mixture.

    The mixture has the mean Σ wₖmₖ, and the covariance Σ wₖ(Σₖ + dₖdₖᵀ), where dₖ is a candidate's
    distance from that mean. So a design enters by degrees as its evidence grows, and while it is in
    doubt the bands hold both answers.
    """
    if len(laws) == 1:
        return designs[0], laws[0]
    shares = np.exp(log_odds - log_odds.max())
    shares /= shares.sum()
    design = refiner.holding(designs)
    maps = [design.interpolation(own) for own in designs]
    curves = [
        _mixture([_mapped(law.curves[j], own) for law, own in zip(laws, maps, strict=True)], shares)
        for j in range(len(laws[0].curves))
    ]
    covariances = [
        [
            term.mixed_covariance([law.covariances[j][k] for law in laws], shares)
            for k, term in enumerate(design.terms)
        ]
        for j in range(len(curves))
    ]
    rows = refiner.rows
    typical = design.features(rows.frame, len(rows.y), training=True).collect(
        rows.counts / rows.total
    )
    return design, Law(curves, _mixture([law.gamma for law in laws], shares), covariances, typical)


def _mapped(q: Gaussian, to_design: WeightMap) -> Gaussian:
    mean = to_design.vector(q.mean[: len(q.root)], q.group_means)
    return Gaussian(
        mean, to_design.dense @ q.root, to_design.blocks @ q.cross, to_design.blocks @ q.own
    )


def _mixture(parts: list[Gaussian], shares: np.ndarray) -> Gaussian:
    """Give each part normals of its own, and one more for its distance from the mean."""
    mean = shares @ np.array([part.mean for part in parts])
    roots = [
        share**0.5 * np.column_stack([part.shared_root(), part.mean - mean])
        for part, share in zip(parts, shares, strict=True)
    ]
    own = np.dstack([share**0.5 * part.own for part, share in zip(parts, shares, strict=True)])
    return replace(parts[0], mean=mean, own=own).with_shared_root(np.hstack(roots))
