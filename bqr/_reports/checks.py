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


def warn_if_bad(posterior: Posterior, record: Record) -> None:
    """Warn of what makes a fit untrustworthy. Every fit runs this, so it must stay cheap."""
    if failures := convergence.failures(posterior.taus, record):
        warn(" ".join(failures), ConvergenceWarning)
    for text in _response_problems(posterior, record) + _patterns(record):
        warn(text)


def diagnose(posterior: Posterior, record: Record) -> Findings:
    """Run every check."""
    found = convergence.failures(posterior.taus, record)
    checked = [] if found else [convergence.success(record.method, record.estimates)]
    found += _response_problems(posterior, record) + _patterns(record)
    found += response.thin_tails(posterior.taus, total_rows(posterior.design, record))
    if record.rows:
        found += misses(posterior, record.rows)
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


def _patterns(record: Record) -> list[str]:
    if not record.patterned:
        return []
    return [
        f"The residuals hold a pattern along {listing(record.patterned)}, so the curves miss "
        f"detail and the bands are too narrow. The basis is too small for the data, a fixed "
        f"amplitude or lengthscale holds it back, or neighbouring rows are not independent. Give "
        f"a cycle its own gp(x, period=...), raise basis=, or fit a shorter range."
    ]


def _response_problems(posterior: Posterior, record: Record) -> list[str]:
    rows = record.rows
    if rows is None:
        return []
    found = response.heavy_ties(rows)
    if posterior.calibrated:
        return found
    # An outlier weighs most at one of the two outer quantiles.
    outer = sorted({0, len(posterior.taus) - 1})
    if record.problems:
        means, features = posterior.weights.means, record.problems[0].features
        fitted = posterior.centre + posterior.scale * features.dot(means[outer].T).T
    else:
        blocks = posterior.means(rows.frame, len(rows.y))
        fitted = np.hstack([values[outer] for _, values in blocks])
    for tau, curve in zip(posterior.taus[outer], fitted, strict=True):
        if outliers := response.gross_outliers(rows.y - curve, tau, rows):
            return found + outliers
    return found
