"""What the optimiser asks of a likelihood, and what it is told."""

from typing import Any, NamedTuple

import numpy as np

from bqr._maths.gaussian import Gaussian
from bqr._maths.precision import Precision


class Expected(NamedTuple):
    """The mean of a log likelihood under q, with its gradient and curvature.

    A likelihood may have a variational `factor` of its own, such as q(σ). `promised` is then what a
    full step in that factor would gain. A gain below `unresolved` is within the likelihood's own
    numerical limits, and is not worth a step. If a sample of rows gives part of the `value`, that
    has a `standard_error`.
    """

    value: float
    gradient: np.ndarray
    precision: Precision
    factor: Any = None
    promised: float = 0.0
    unresolved: float = 0.0
    standard_error: float = 0.0


class Query(NamedTuple):
    """A q at which the likelihood is wanted, which lies a `step` on from the `last` one."""

    q: Gaussian
    last: Expected | None = None
    step: float = 0.0
