"""The asymmetric Laplace's probability of an interval, row by row, in NumPy or PyTensor."""

from typing import Any

import numpy as np

_OPEN_END = 1e100
"""Stands for infinity, which would make a gradient NaN."""


def log_probability(low: Any, high: Any, f: Any, sigma: Any, tau: Any, xp: Any = np) -> Any:
    """Return log P(low < y ≤ high), from the masses below f and above it.

    In units of σ from f, the mass of (a, b] is τ(e^((1−τ)b) − e^((1−τ)a)) below zero, and
    (1−τ)(e^(−τa) − e^(−τb)) above. Each is taken relative to the density at the nearest point.
    """
    a, b = ((xp.clip(end, -_OPEN_END, _OPEN_END) - f) / sigma for end in (low, high))
    below = -tau * xp.expm1((1 - tau) * (xp.minimum(a, 0) - xp.minimum(b, 0)))
    above = (tau - 1) * xp.expm1(tau * (xp.maximum(a, 0) - xp.maximum(b, 0)))
    return xp.log(below + above) + (1 - tau) * xp.minimum(b, 0) - tau * xp.maximum(a, 0)
