"""Bayesian quantile regression with Gaussian processes."""
