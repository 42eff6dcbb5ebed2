"""Checks of a fit: the quick ones that every fit gets, and the full diagnosis."""

import numpy as np

from bqr._data.rows import Rows
from bqr._data.variables import take
from bqr._errors import ConvergenceWarning, listing, warn
from bqr._maths.linalg import thin
from bqr._posterior import levels
from bqr._posterior.digest import total_rows
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports import convergence, response_checks
from bqr._reports.findings import Findings, at_levels
from bqr._reports.inputs import describe_value
from bqr._reports.lack_of_fit import misses
from bqr._reports.wording import MEAN_FIELD, is_mean_field
from bqr._terms.collinearity import collinear_terms
from bqr._terms.design import Design

_CLEARLY_NEGATIVE = 0.02
"""How far below zero a curve must be, in sds of y. It must also be below by its own sd."""


def warn_if_bad(posterior: Posterior, record: Record) -> None:
    """Warn of what makes a fit untrustworthy. Every fit runs this, so it must stay cheap."""
    if failures := convergence.failures(posterior.taus, record):
        warn(" ".join(failures), ConvergenceWarning)
    for text in _quick_findings(posterior, record):
        warn(text)


def diagnose(posterior: Posterior, record: Record) -> Findings:
    """Run every check."""
    found = convergence.failures(posterior.taus, record)
    checked = [] if found else [convergence.success(record.method, record.estimates)]
    found += _quick_findings(posterior, record)
    found += response_checks.thin_tails(posterior.taus, total_rows(posterior.design, record))
    if record.rows:
        found += collinear_terms(posterior.design, record.rows.frame, len(record.rows.y))
        found += misses(posterior, record.rows)
    elif record.sample:
        found += misses(posterior, record.sample)
        checked.append(f"The fit was checked against a sample of {len(record.sample.y):,} rows.")
    else:
        checked.append("The fit was saved without its rows, so it was not checked against them.")
    found += _hidden_quantiles(posterior, record)
    if record.short_bases:
        found.append(
            f"The basis of {listing(record.short_bases)} is too coarse, so fine detail is lost "
            f"and the bands are too narrow. Raise basis= in that gp(), or split a gp() of many "
            f"inputs into a sum."
        )
    if is_mean_field(record):
        found.append(MEAN_FIELD)
    return Findings(found, checked + _flexible_places(posterior.design))


def _quick_findings(posterior: Posterior, record: Record) -> list[str]:
    """Run the checks that are cheap enough for every fit, but for that of convergence."""
    return [
        *_response_problems(posterior, record),
        *_residual_patterns(record),
        *_undeclared_dependence(posterior, record),
        *posterior.contradictions,
    ]


def _flexible_places(design: Design) -> list[str]:
    """Say where each curve has been given a shorter lengthscale."""
    notes = []
    for term in design.terms:
        if term.foci:
            variable = design.variables[term.smooth_inputs[0]]
            spans = [
                " to ".join(describe_value(variable, end) for end in ends) for ends in term.foci
            ]
            where = f"{variable.factor.name} from {' and from '.join(spans)}"
            notes.append(f"{term.name} adapts to the data, and is most flexible for {where}.")
    return notes


def _hidden_quantiles(posterior: Posterior, record: Record) -> list[str]:
    """Find the levels at which censoring hides the quantile in some rows."""
    rows, taus = record.rows or record.sample, posterior.taus
    if rows is None or rows.ends is None:
        return []
    curves = _curves(posterior, rows, record, list(range(len(taus))))
    hidden = posterior.support._replace(least_tail=0.0).excludes(taus, curves)
    if not hidden.any():
        return []
    return [
        f"At {at_levels(taus[hidden.any(axis=1)])} the quantile lies above every time that was "
        f"followed up, or below every detection limit, in up to {hidden.mean(axis=1).max():.0%} "
        f"of the rows, so the data cannot check it there. Report only the rows that predict() "
        f"does not flag as extrapolated."
    ]


def _residual_patterns(record: Record) -> list[str]:
    """Report the inputs along which the fit found a pattern that it could not follow."""
    if not record.patterned:
        return []
    return [
        f"The residuals hold a pattern along {listing(record.patterned)}, so the curves miss "
        f"detail and the bands are too narrow. If the pattern is a cycle, add gp(x, period=...). "
        f"If the rows are a series, pass serial=. Otherwise raise basis= in that gp(), and leave "
        f"out any fixed amplitude= or lengthscale=."
    ]


def _undeclared_dependence(posterior: Posterior, record: Record) -> list[str]:
    """Report the columns along which the noise is correlated, though the model does not say so."""
    needs = "" if posterior.calibrated else ", with calibrate=True"
    wording = {
        "cluster": "Rows that share a value of {0} have correlated noise, so the bands are too "
        "narrow. If it labels subjects, sites or other groups, pass cluster={1}{2}, or give it a "
        "term in the formula.",
        "serial": "The noise is correlated along {0}, so the bands are too narrow, and a curve may "
        "follow runs of noise. If the rows are a series, pass serial={1}{2}.",
    }
    return [
        wording[argument].format(repr(name), "data.index" if name == "index" else repr(name), needs)
        for name, argument in record.undeclared.items()
    ]


def _response_problems(posterior: Posterior, record: Record) -> list[str]:
    """Check the paper's model, which reads every y as continuous and unbounded."""
    rows = record.rows or record.sample
    if rows is None or posterior.calibrated:
        return []
    found = response_checks.heavy_ties(rows) + _negative_quantiles(posterior, rows, record)
    # An outlier weighs most at one of the two outer quantiles.
    outer = sorted({0, len(posterior.taus) - 1})
    for tau, curve in zip(
        posterior.taus[outer], _curves(posterior, rows, record, outer), strict=True
    ):
        nearest = rows.y if rows.ends is None else np.clip(curve, *rows.ends)
        if outliers := response_checks.gross_outliers(nearest - curve, tau, rows):
            return found + outliers
    return found


def _curves(posterior: Posterior, rows: Rows, record: Record, chosen: list[int]) -> np.ndarray:
    """Return some curves at the training rows, from the fit's own features if it has them."""
    if (
        posterior.domain.is_plain
        and record.problems
        and len(features := record.problems.on_sample[0].rows.features) == len(rows.y)
    ):
        means = posterior.weights.means
        return posterior.centre + posterior.scale * features.dot(means[chosen].T).T
    return levels.means(posterior, rows.frame, len(rows.y), posterior.taus[chosen])


def _negative_quantiles(posterior: Posterior, rows: Rows, record: Record) -> list[str]:
    """Find a curve that is clearly below zero, for a y that never is."""
    response = rows.response.factor
    if response.expression.operation or (rows.y if rows.ends is None else rows.ends).min() < 0:
        return []
    (curve,) = _curves(posterior, rows, record, [0])
    negative = np.flatnonzero(curve < -_CLEARLY_NEGATIVE * posterior.scale)
    if not negative.size:
        return []
    some = thin(negative[np.argsort(curve[negative])], 100)
    bands = posterior.bands(take(rows.frame, some), len(some), 0.5, False)
    if (bands.mean + bands.sd).min() >= 0:
        return []
    return [
        f"{response.name!r} is never negative, but its {posterior.taus[0]:g} quantile falls to "
        f"{curve.min():.3g}. The paper's model (calibrate=False) has no bounds. Fit with "
        f"calibrate=True."
    ]
