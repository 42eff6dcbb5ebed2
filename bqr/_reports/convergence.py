"""Whether an engine converged, in words."""

from typing import NamedTuple

import numpy as np

from bqr._engines.problem import Estimate
from bqr._engines.registry import ENGINES
from bqr._posterior.record import Record
from bqr._reports.findings import at_levels

_MOST_DIVERGENT = 0.005
_STAGE_1_R_HAT, _STAGE_1_ESS, _STAGE_1_DIVERGENT = 1.05, 100, 0.02
"""Milder limits for the draws of stage 1, of which only the mean and the variance are used."""


class Mixing(NamedTuple):
    """For each τ: the worst R-hat, the least bulk ESS, and the share of draws that diverged."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    divergent: np.ndarray

    @classmethod
    def of(cls, estimates: list[Estimate]) -> "Mixing":
        """Gather the statistics of Markov chains."""
        return cls(
            np.array([np.max(e.stats["r_hat"]) for e in estimates]),
            np.array([np.min(e.stats["ess_bulk"]) for e in estimates]),
            np.array([np.mean(e.stats.get("diverging", False)) for e in estimates]),
        )


def failures(taus: np.ndarray, record: Record) -> list[str]:
    """Say what did not converge, and what to do."""
    method, estimates = record.method, record.estimates
    found = _chain_failures(taus, Mixing.of(estimates)) if ENGINES[method].chains else []
    failed = [tau for tau, e in zip(taus, estimates, strict=True) if not e.converged]
    if failed and not found:
        option = "tune= and draws=" if ENGINES[method].chains else "max_iterations="
        found.append(
            f"The fit by {ENGINES[method].description} did not converge at {at_levels(failed)}, "
            f"so its curves and bands may be wrong. Raise {option}, or use another method."
        )
    found += _stage_1_failures(estimates[0].stats)
    if not record.pilot_converged:
        found.append(
            "The fit of the distribution of y did not converge, so the curves and their bands may "
            "be wrong. Use fewer terms, or pass link='log' if y is very skewed and never negative."
        )
    return found


def success(method: str, estimates: list[Estimate]) -> str:
    """Give the evidence that a fit converged. Independent draws have no R-hat."""
    if not ENGINES[method].chains:
        if estimates[0].trace is None and not ENGINES[method].variational:
            return "The draws came from an approximation made in PyMC. Check its loss there."
        return f"The fit by {ENGINES[method].description} converged."
    mixing = Mixing.of(estimates)
    text = (
        f"The chains converged: R-hat is at most {mixing.r_hat.max():.3f}, and the bulk ESS at "
        f"least {mixing.ess_bulk.min():,.0f}."
    )
    if "diverging" in estimates[0].stats:
        most = mixing.divergent.max()
        share = f"At most {100 * most:.2g}%" if most else "None"
        text += f" {share} of the draws diverged."
    if "first_r_hat" in (stats := estimates[0].stats):
        text += f" The distribution of y was sampled too: {_stage_1_figures(stats)}."
    return text


def _stage_1_figures(stats: dict) -> str:
    return (
        f"R-hat reaches {stats['first_r_hat']:.3f}, the bulk ESS falls to "
        f"{stats['first_ess_bulk']:,.0f}, and {stats['first_divergent']:.1%} of the draws diverged"
    )


def _stage_1_failures(stats: dict) -> list[str]:
    if "first_r_hat" not in stats or (
        stats["first_r_hat"] <= _STAGE_1_R_HAT
        and stats["first_ess_bulk"] >= _STAGE_1_ESS
        and stats["first_divergent"] <= _STAGE_1_DIVERGENT
    ):
        return []
    return [
        f"The chains for the distribution of y did not converge: {_stage_1_figures(stats)}. The "
        f"bands may be too wide or too narrow. Raise tune=, draws= and target_accept=, or use "
        f"method='gibbs', which samples only the quantile curves."
    ]


def _chain_failures(taus: np.ndarray, mixing: Mixing) -> list[str]:
    # Imported here because it loads scipy.stats, which a VB fit should not wait for.
    from bqr._engines.mixing import LEAST_ESS, MOST_R_HAT

    found = []
    if (bad := ~(mixing.r_hat <= MOST_R_HAT)).any():
        found.append(
            f"The chains did not converge at {at_levels(taus[bad])}: R-hat reaches "
            f"{mixing.r_hat.max():.3f}, above {MOST_R_HAT}, so the curves and their bands may be "
            f"wrong. Raise tune= and draws=."
        )
    if (bad := ~(mixing.ess_bulk >= LEAST_ESS)).any():
        found.append(
            f"The bulk ESS (effective sample size) falls to "
            f"{np.floor(mixing.ess_bulk.min()):.0f} at {at_levels(taus[bad])}, below {LEAST_ESS}, "
            f"so the bands are noisy. Raise draws=."
        )
    if (bad := mixing.divergent > _MOST_DIVERGENT).any():
        found.append(
            f"Up to {mixing.divergent.max():.1%} of the draws were divergences at "
            f"{at_levels(taus[bad])}, so part of the posterior may be missed. Raise "
            f"target_accept=, or use method='gibbs'."
        )
    return found
