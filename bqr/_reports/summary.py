"""The summary table, and the cards that stand for a `Model` and a `Fit`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bqr._engines.registry import ENGINES
from bqr._maths.pinball import pinball
from bqr._posterior.digest import total_rows
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports import parameters, wording
from bqr._reports.calibration import ObservedRows
from bqr._reports.convergence import Mixing, failures
from bqr._reports.display import Card, NotedTable
from bqr._terms.design import Design
from bqr._terms.dot import describe_search


def summary(posterior: Posterior, record: Record) -> pd.DataFrame:
    """Tabulate how each quantile's fit went."""
    columns: dict[str, Any] = {
        "model": "calibrated" if posterior.calibrated else "paper",
        "method": record.method,
    }
    sigmas = parameters.sigma(posterior, record)["mean"].to_numpy()
    if record.rows:
        columns |= _scores(ObservedRows.training(posterior, record.rows), sigmas)
    columns["sigma"] = sigmas
    if ENGINES[record.method].chains:
        mixing = Mixing.of(record.estimates)
        columns |= {"r_hat": mixing.r_hat, "ess_bulk": np.nan_to_num(mixing.ess_bulk).astype(int)}
        if "diverging" in record.estimates[0].stats:
            columns["divergences"] = [int(e.stats["diverging"].sum()) for e in record.estimates]
    elif ENGINES[record.method].variational:
        traces = parameters.bounds(posterior, record)
        columns["bound"] = [trace[-1] for trace in traces]
        columns["iterations"] = [len(trace) - 1 for trace in traces]
    columns["converged"] = [bool(e.converged and record.pilot_converged) for e in record.estimates]
    table = NotedTable(columns, index=pd.Index(posterior.taus, name="tau"))
    name, engine = wording.model_name(posterior.calibrated), ENGINES[record.method].description
    table.attrs = {
        "title": f"{posterior.design.formula.text}: {name}, by {engine}",
        "notes": _notes(posterior, record),
    }
    return table


def model_card(
    design: Design,
    taus: np.ndarray,
    rows: float,
    calibrated: bool,
    noncrossing: bool,
    sampling: Mapping[str, str],
) -> Card:
    """Describe a model."""
    levels = [f"{tau:g}" for tau in taus]
    if len(levels) > 12:
        levels = [*levels[:3], "…", f"{levels[-1]} ({len(levels)} levels)"]
    order = "" if len(taus) == 1 else "; never crossing" if noncrossing else "; free to cross"
    facts = {
        "model": f"{wording.model_name(calibrated)} (calibrate={calibrated})",
        "quantiles": ", ".join(levels) + order,
        "rows": f"{rows:,.10g}",
    }
    if sampling:
        facts["sampling"] = ", ".join(f"{key}={name!r}" for key, name in sampling.items())
    return Card(f"bqr.Model: {design.formula.text}", facts)


def fit_card(posterior: Posterior, record: Record) -> Card:
    """Describe a fit, without going through its rows."""
    design = posterior.design
    rows = total_rows(design, record)
    facts = model_card(
        design, posterior.taus, rows, posterior.calibrated, posterior.noncrossing, record.sampling
    ).facts
    state = "did not converge" if failures(posterior.taus, record) else "converged"
    engine = ENGINES[record.method].description
    facts["method"] = f"{engine} ({record.method!r}); {state}; {record.seconds:.2g} s"
    if record.hyperparameters:
        facts["hyperparameters"] = record.treatment
    bases = [f"{t.name}: {t.basis_description}" for t in design.terms if t.basis_description]
    if bases:
        facts["bases"] = "; ".join(bases[:6]) + (f"; {len(bases) - 6} more" if bases[6:] else "")
    if record.user_priors:
        facts["priors"] = "; ".join(f"{k} ~ {prior}" for k, prior in record.user_priors.items())
    return Card(f"bqr.Fit: {design.formula.text}", facts, None, _notes(posterior, record))


def _scores(rows: ObservedRows, sigmas: np.ndarray) -> dict[str, np.ndarray]:
    """Score the curves. A censored row's loss is that of the nearest y that it may have."""
    curves, tau = rows.curves(), rows.posterior.taus[:, None]
    shares = rows.counts / rows.counts.sum()
    indicators, censored = rows.indicators(curves, None), rows.ends[0] < rows.ends[1]
    below = indicators.below @ shares
    if rows.posterior.law is None and censored.any():
        # The asymmetric Laplace has exponential tails, of mass τ below the curve and 1 − τ above.
        ends = (rows.ends[:, None, censored] - curves[:, censored]) / sigmas[:, None]
        under, over = np.array([tau, 1 - tau]) * -np.expm1(-pinball(ends, tau))
        chances = under / np.maximum(under + over, 1e-300)
        below += (indicators.tied[:, censored] * chances) @ shares[censored]
    loss = pinball(np.clip(curves, *rows.ends) - curves, tau) @ shares
    return {"share_below": below, "pinball_loss": loss}


def _notes(posterior: Posterior, record: Record) -> list[str]:
    notes = failures(posterior.taus, record) + wording.caveats(posterior.calibrated, record)
    name = posterior.design.response.factor.name
    notes = describe_search(designs_of(posterior)) + notes
    return [posterior.domain.describe(name), *notes] if posterior.calibrated else notes


def designs_of(posterior: Posterior) -> list[Design]:
    """Return the design of the curves, and that of each mass."""
    return [own.design for own in (posterior, *posterior.masses) if own]
