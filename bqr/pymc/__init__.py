"""Building blocks for your own PyMC models. Call them inside ``with pm.Model():``."""

from bqr.pymc._blocks import asymmetric_laplace, curve

__all__ = ["asymmetric_laplace", "curve"]
