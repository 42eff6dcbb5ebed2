"""The unknowns beside the curves, in the user's units: θ, σ, w, and the bound."""

import numpy as np
import pandas as pd
from scipy.special import gammainccinv

from bqr._data.rows import Rows
from bqr._maths.distributions import HalfGIG, InverseGamma, Known
from bqr._posterior.digest import digest_of, total_rows
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record
from bqr._reports.arguments import check_probability
from bqr._reports.prediction import INTERVAL, summarise_draws


def hyperparameters(posterior: Posterior, record: Record) -> pd.DataFrame:
    """Tabulate the hyperparameters of stage 1, which all τ share, and then each τ's own."""
    fixed = tuple(label for term in posterior.design.terms for label in term.fixed_hyperparameters)
    unknown = (np.nan,) * 3
    rows: list[tuple[object, ...]] = [
        (label, np.nan, value, *unknown, "fixed" if label.startswith(fixed) else "pilot")
        for label, value in record.pilot_hyperparameters.items()
    ]
    for j, entry in enumerate(record.hyperparameters):
        for tau, estimate in zip(posterior.taus, record.estimates, strict=True):
            values = entry.unit * np.exp(estimate.theta[..., j]).ravel()
            varies = entry.free and len(values) > 1
            figures = summarise_draws(values, 0.95) if varies else (values[0], *unknown)
            rows.append((entry.label, tau, *figures, record.treatment if entry.free else "fixed"))
    return pd.DataFrame(rows, columns=["parameter", "tau", *INTERVAL, "treatment"])


def sigma(posterior: Posterior, record: Record, ci_prob: float = 0.95) -> pd.DataFrame:
    """Tabulate the likelihood's scale, averaged over the rows where it varies."""
    probability, figures = check_probability(ci_prob), []
    means = digest_of(posterior.design, record).row_scale_means
    for unit, estimate in zip(posterior.scale * means, record.estimates, strict=True):
        q = estimate.sigma
        if isinstance(q, InverseGamma):
            # Mean b/(a − 1), sd mean/√(a − 2), and P(σ ≤ s) = Q(a, b/s).
            a, b = q.shape, q.scale * unit
            ends = b / gammainccinv(a, [0.5 - probability / 2, 0.5 + probability / 2])
            figures.append([b / (a - 1), b / (a - 1) / np.sqrt(a - 2), *ends, a, b])
        elif isinstance(q, Known):
            figures.append([q.value * unit, 0.0, q.value * unit, q.value * unit])
        else:
            figures.append(list(summarise_draws(q.ravel() * unit, probability)))
    names = [*INTERVAL, "shape", "scale"][: len(figures[0])]
    return pd.DataFrame(figures, pd.Index(posterior.taus, name="tau"), names)


def latent(posterior: Posterior, record: Record, rows: Rows) -> pd.DataFrame:
    """Tabulate w for each training row, in a block for each τ."""
    blocks = []
    for tau, estimate in zip(posterior.taus, record.estimates, strict=True):
        w = estimate.w
        if w is None:
            raise ValueError(
                f"This fit by {record.method!r} holds no w, the latent variables. Fit with "
                f"method='vb' for their approximate posterior, or with method='gibbs' for draws "
                f"of them, which it keeps unless the table is large."
            )
        if isinstance(w, HalfGIG):
            # Var w = √(B/A³) + 2/A².
            sd = np.sqrt(np.sqrt(w.b / w.a**3) + 2 / w.a**2)
            block = {"mean": w.mean, "sd": sd, "mean_inverse": w.mean_inverse, "a": w.a, "b": w.b}
        else:
            draws = w.reshape(-1, w.shape[-1])
            block = {"mean": draws.mean(0), "sd": draws.std(0), "mean_inverse": (1 / draws).mean(0)}
        blocks.append(pd.DataFrame({"tau": tau} | block, index=rows.table.index))
    return pd.concat(blocks)


def bounds(posterior: Posterior, record: Record) -> list[np.ndarray]:
    """Return each τ's lower bound by iteration, with the Jacobian of standardising y."""
    traces = [e.trace for e in record.estimates if e.trace is not None]
    if not traces:
        raise ValueError(
            f"A fit by {record.method!r} has no lower bound. Use 'collapsed_vb', 'vb' or 'advi', "
            f"or check the chains with fit.diagnose()."
        )
    rows = total_rows(posterior.design, record)
    return [trace - rows * np.log(posterior.scale) for trace in traces]


def bound_table(posterior: Posterior, record: Record) -> pd.DataFrame:
    """Tabulate the bound by iteration, in a block for each τ."""
    blocks = [
        pd.DataFrame({"tau": tau, "iteration": np.arange(len(trace)), "bound": trace})
        for tau, trace in zip(posterior.taus, bounds(posterior, record), strict=True)
    ]
    return pd.concat(blocks, ignore_index=True)
