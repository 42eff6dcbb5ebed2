"""What an engine is given for each quantile, and what it gives back. Units are standardised."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bqr._data.partitions import Partitions
from bqr._likelihoods.quantile_rows import QuantileRows
from bqr._maths.distributions import HalfGIG, InverseGamma, Known, LogDensity
from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.linalg import thin
from bqr._terms.prior import Prior

_UNSEEN_GAIN = 1e-4
"""Rounding and quadrature can hide this gain. It would move the curve by about 0.01 of its sd."""
_UNSEEN_MOVE = 1e-4
"""In sds of y. With next to no noise, rounding stops the bound while the curve has this to go."""
_PROBES = 200

LevelRows = Callable[[int], QuantileRows]
"""Gives some rows as the likelihood of each τ reads them, by the position of τ."""


@dataclass(frozen=True)
class Problem:
    """One quantile's posterior: u ~ N(0, K(θ)), with the likelihood of the `rows`.

    Engines report u, and begin at `theta` and at Gaussian `sites` that stand in for the rows. The
    paper's model has a zero prior mean, a row scale of 1 and a prior on σ. The calibrated model has
    a `Known` σ.
    """

    rows: QuantileRows
    prior: Prior
    sigma: InverseGamma | Known | LogDensity
    theta: np.ndarray
    sites: Sites

    @property
    def tau(self) -> float:
        """The quantile's level."""
        return self.rows.tau

    def is_solved(self, q: Gaussian, promised: float, tolerance: float) -> bool:
        """Say whether a bound that has stopped rising is at its maximum, or its steps have failed.

        The gain that a full step `promised` would move q by up to √(2·gain) sds.
        """
        if promised < max(tolerance, _UNSEEN_GAIN):
            return True
        probes = self.rows.features.take(thin(np.arange(len(self.rows.y)), _PROBES))
        return bool(2 * promised * probes.variance(q).mean() < _UNSEEN_MOVE**2)


@dataclass(frozen=True)
class Problems:
    """A problem for each τ, stated `on_sample`, and all the rows of the table in `blocks`.

    `gather` makes one block of all the rows, which engines other than the default need.
    """

    on_sample: list[Problem]
    blocks: Partitions[LevelRows]
    gather: Callable[[], LevelRows]

    @cached_property
    def whole(self) -> list[Problem]:
        """The problems on all the rows."""
        rows = self.gather()
        return [replace(problem, rows=rows(k)) for k, problem in enumerate(self.on_sample)]

    def held(self, thetas: list[np.ndarray]) -> "Problems":
        """Fix each problem's θ."""
        pairs = zip(self.on_sample, thetas, strict=True)
        return replace(
            self, on_sample=[replace(p, prior=p.prior.held(t), theta=t) for p, t in pairs]
        )


@dataclass(frozen=True)
class Estimate:
    """One quantile's result.

    A variational engine gives distributions, one θ and `sites`. An engine that draws gives arrays
    whose leading axes are (chain, draw), and θ too has these axes unless it was held. `w` is the
    mixture's latent for each row, `stats` are sampler statistics with axes (chain, draw), and
    `trace` is the lower bound by iteration.
    """

    weights: Gaussian | np.ndarray
    theta: np.ndarray
    sigma: InverseGamma | Known | np.ndarray
    converged: bool = True
    w: HalfGIG | np.ndarray | None = None
    trace: np.ndarray | None = None
    sites: Sites | None = None
    stats: dict[str, Any] = field(default_factory=dict)


def conjugate_sigma(problem: Problem, method: str) -> InverseGamma | Known:
    """Return the prior on σ, for an engine whose updates need it to be inverse gamma."""
    if isinstance(problem.sigma, LogDensity):
        raise ValueError(
            f"method={method!r} cannot honour this prior on sigma: its updates need an "
            f"InverseGamma. Use bqr.priors.InverseGamma, or method='nuts' or 'advi'."
        )
    return problem.sigma
