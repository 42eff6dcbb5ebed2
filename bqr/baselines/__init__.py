"""Frequentist quantile regressions to set beside a Bayesian fit, as scikit-learn estimators."""

from bqr.baselines._linear import LinearQuantileRegressor
from bqr.baselines._network import QuantileMLP

__all__ = ["LinearQuantileRegressor", "QuantileMLP"]
