"""Priors for the ``priors=`` argument of `bqr.Model`. Parameters are in the data's units."""

from bqr.priors._families import Gamma, HalfNormal, InverseGamma, LogNormal

__all__ = ["Gamma", "HalfNormal", "InverseGamma", "LogNormal"]
