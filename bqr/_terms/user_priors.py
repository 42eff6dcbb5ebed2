"""The ``priors=`` argument of `Model`."""

from collections.abc import Mapping
from typing import Any

from bqr._errors import unknown
from bqr._maths.distributions import InverseGamma, LogDensity
from bqr._terms.prior import Hyperparameter
from bqr.priors import _families

VAGUE_SIGMA = InverseGamma(1e-6, 1e-6)
"""The default prior on the σ of the paper's model."""


def checked_priors(
    priors: Any, entries: list[Hyperparameter], calibrate: bool
) -> dict[str, _families.Family]:
    """Check that each prior is one of bqr's, and names something that the model learns."""
    if not isinstance(priors, Mapping):
        raise TypeError(f"priors must be a dict of priors by name; got {priors!r}.")
    keys = [k for h in entries if h.free for k in (h.kind, f"{h.term} {h.kind}", h.label)]
    for key, prior in priors.items():
        if key == "sigma" and calibrate:
            raise ValueError(
                "The calibrated model sets sigma itself, so it cannot honour a prior on it. "
                "Pass calibrate=False, or leave that prior out."
            )
        if key not in ["sigma", *keys]:
            raise unknown("learnt parameter in priors:", key, dict.fromkeys(["sigma", *keys]))
        if not isinstance(prior, _families.Family):
            raise TypeError(
                f"The prior for {key!r} must come from bqr.priors, such as "
                f"bqr.priors.LogNormal(1, 0.5); got {type(prior).__name__}."
            )
    return dict(priors)


def sigma_prior(prior: _families.Family | None, scale: float) -> InverseGamma | LogDensity:
    """Return the prior on σ in standardised units."""
    if prior is None:
        return VAGUE_SIGMA
    if isinstance(prior, _families.InverseGamma):
        return InverseGamma(prior.shape, prior.scale / scale)
    return prior._log_density().times(1 / scale)
