"""The sds and the correlations of the groups' effects, in the user's units."""

import pandas as pd

from bqr._likelihoods.distribution import LOCATION, LOG_SCALE
from bqr._posterior.posterior import Posterior
from bqr._terms.group_variances import describe_population


def variance_components(posterior: Posterior) -> pd.DataFrame:
    """Tabulate the groups' sds and correlations, in the median and in log s.

    The paper's model has neither curve, and gives those of each quantile.
    """
    if not any(term.takes_new_levels for term in posterior.design.terms):
        raise ValueError("The formula has no group term, such as (1 | g) or (x | g). Add one.")
    if law := posterior.law:
        curves = [
            ("median", law.covariances[LOCATION], posterior.scale),
            ("log scale", law.covariances[LOG_SCALE], 1.0),
        ]
    else:
        pairs = zip(posterior.taus, posterior.covariances, strict=True)
        curves = [(f"quantile {tau:g}", own, posterior.scale) for tau, own in pairs]
    rows = [
        (name, *entry)
        for name, covariances, unit in curves
        for term, covariance in zip(posterior.design.terms, covariances, strict=True)
        for entry in describe_population(term, covariance, unit)
    ]
    return pd.DataFrame(rows, columns=["curve", "grouping", "statistic", "effect", "estimate"])
