"""Whether some fits can be compared, and how their models differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bqr._engines.registry import ENGINES
from bqr._errors import listing, unknown, warn
from bqr._fit import Fit


def named(fits: Any) -> dict[str, Fit]:
    """Return the fits by name. Those in a list are named by their methods."""
    given = list(fits.values()) if isinstance(fits, Mapping) else fits
    if not isinstance(given, list | tuple) or not all(isinstance(fit, Fit) for fit in given):
        raise TypeError(
            "fits must be a dict or a list of results of Model.fit, such as "
            "{'vb': model.fit(), 'gibbs': model.fit('gibbs')}."
        )
    names = list(map(str, fits)) if isinstance(fits, Mapping) else [fit.method for fit in given]
    if len(given) < 2 or len(set(names)) < len(names):
        raise ValueError(
            f"A comparison needs at least two fits, with different names; got {names}. "
            f"Pass them as a dict."
        )
    return dict(zip(names, given, strict=True))


def reference_name(fits: dict[str, Fit], reference: Any) -> str:
    """Find the reference: by default the first fit by Markov chains, or else the first fit."""
    if reference is None:
        return max(fits, key=lambda name: ENGINES[fits[name].method].chains)
    for name, fit in fits.items():
        if fit is reference or name == str(reference):
            return name
    raise unknown("reference", "<a Fit>" if isinstance(reference, Fit) else reference, fits)


def check_comparable(fits: dict[str, Fit], reference: str) -> list[str]:
    """Refuse fits of other data or quantiles. Warn of other models, and return all the caveats."""
    base, notes = fits[reference], []
    for name, fit in fits.items():
        if len(fit.quantiles) != len(base.quantiles) or not np.allclose(
            fit.quantiles, base.quantiles, rtol=0, atol=1e-12
        ):
            raise ValueError(
                f"{name!r} has the quantiles {fit.quantiles}, and {reference!r} has "
                f"{base.quantiles}. Compare fits of the same quantiles."
            )
        if not _same_data(fit, base):
            raise ValueError(
                f"{name!r} and {reference!r} were fitted to different data. Compare fits of the "
                f"same rows, response and weights."
            )
        if differences := _model_differences(fit, base):
            notes.append(
                f"{name!r} and {reference!r} are different models: they differ in "
                f"{' and '.join(differences)}. The figures show that difference as well as the "
                f"methods'. To compare methods alone, fit one Model by each."
            )
            warn(notes[-1])
    if failed := [name for name, fit in fits.items() if not fit.converged]:
        notes.append(
            f"These fits did not converge, so their figures mean little: {listing(failed)}. Their "
            f"diagnose() says what to change."
        )
        warn(notes[-1])
    if others := [name for name, fit in fits.items() if not _same_hyperparameters(fit, base)]:
        notes.append(
            f"The hyperparameters of {listing(others)} and of {reference!r} were not found in the "
            f"same way, which adds to the gap between the fits. To compare the methods at the "
            f"same hyperparameters, fit each with hyperparameters='hold'."
        )
    return notes + _first_stages(fits)


def _first_stages(fits: dict[str, Fit]) -> list[str]:
    """Say which calibrated fits sampled the distribution of y, and which took the default's."""
    calibrated = [name for name, fit in fits.items() if fit.calibrate]
    sampled = [n for n in calibrated if "first_r_hat" in fits[n]._record.estimates[0].stats]
    if not (shared := [name for name in calibrated if name not in sampled]):
        return []
    if not sampled:
        return [
            "All these fits take the distribution of y from the default fit, so only the fit of "
            "the quantile curves is checked. method='nuts' samples both."
        ]
    return [
        f"The distribution of y was sampled in {listing(sampled)}, and is the default fit's in "
        f"{listing(shared)}. The gaps between those fits come from that distribution as well as "
        f"from the quantile curves."
    ]


def _same_data(a: Fit, b: Fit) -> bool:
    """Compare the rows or, for a fit saved without them, the centre and scale of y."""
    first, second = a._record.rows, b._record.rows
    if first is None or second is None:
        return bool(np.isclose(a._posterior.scale, b._posterior.scale, rtol=1e-9, atol=0)) and (
            abs(a._posterior.centre - b._posterior.centre) <= 1e-9 * b._posterior.scale
        )
    shared = [name for name in first.table.columns if name in second.table.columns]
    return (
        np.array_equal(first.y, second.y)
        and np.array_equal(first.counts, second.counts)
        and all(np.array_equal(first.table[name], second.table[name]) for name in shared)
    )


def _model_differences(a: Fit, b: Fit) -> list[str]:
    same = {
        "the formula": "".join(a.formula.split()) == "".join(b.formula.split()),
        "calibrate=": a.calibrate == b.calibrate,
        "priors=": a._record.user_priors == b._record.user_priors,
    }
    return [name for name, equal in same.items() if not equal]


def _same_hyperparameters(a: Fit, b: Fit) -> bool:
    """Say whether both fits integrate over θ, or both hold it at the same value."""
    pairs = zip(a._record.estimates, b._record.estimates, strict=True)
    return all(
        min(x.theta.ndim, y.theta.ndim) > 1 or np.array_equal(x.theta, y.theta) for x, y in pairs
    )
