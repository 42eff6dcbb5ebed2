"""Checks of a fit: the quick ones that every fit gets, and the full diagnosis."""

import numpy as np

from bqr._errors import ConvergenceWarning, listing, warn
from bqr._posterior.digest import total_rows
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports import convergence, response
from bqr._reports.findings import Findings
from bqr._reports.tallies import misses
from bqr._reports.wording import MEAN_FIELD, is_mean_field


def convergence_failures(curves: Posterior, record: Record) -> list[str]:
    """Say what did not converge."""
    return convergence.failures(
        record.method, curves.taus, record.estimates, record.pilot_converged
    )


def warn_if_bad(curves: Posterior, record: Record) -> None:
    """Warn of what makes a fit untrustworthy. Every fit runs this, so it must stay cheap."""
    if failures := convergence_failures(curves, record):
        warn(" ".join(failures), ConvergenceWarning)
    for text in _response_problems(curves, record):
        warn(text)


def diagnose(curves: Posterior, record: Record) -> Findings:
    """Run every check."""
    found = convergence_failures(curves, record)
    checked = [] if found else [convergence.success(record.method, record.estimates)]
    found += _response_problems(curves, record)
    found += response.thin_tails(curves.taus, total_rows(curves.design, record))
    if record.sample:
        found += misses(curves, record.sample)
    else:
        checked.append("The fit was saved without its rows, so it was not checked against them.")
    if record.short_bases:
        found.append(
            f"The basis of {listing(record.short_bases)} is too coarse, so fine detail is lost and "
            f"the bands are too narrow. Raise basis=, or split a gp() of many inputs into a sum."
        )
    if is_mean_field(record):
        found.append(MEAN_FIELD)
    return Findings(found, checked)


def _response_problems(curves: Posterior, record: Record) -> list[str]:
    sample = record.sample
    if sample is None:
        return []
    found = response.heavy_ties(sample)
    if curves.calibrated:
        return found
    # An outlier weighs most at one of the two outer quantiles.
    outer = sorted({0, len(curves.taus) - 1})
    if record.problems:
        means, features = curves.weights.means, record.problems[0].features
        fitted = curves.centre + curves.scale * features.dot(means[outer].T).T
    else:
        blocks = curves.means(sample.frame, len(sample.y))
        fitted = np.hstack([values[outer] for _, values in blocks])
    for tau, curve in zip(curves.taus[outer], fitted, strict=True):
        if outliers := response.gross_outliers(sample.y - curve, tau, sample):
            return found + outliers
    return found
