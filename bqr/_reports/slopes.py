"""The curves' derivatives, and the test that coefficients are the same at every level."""

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from bqr._data.variables import Frame, Variable, as_table
from bqr._errors import warn
from bqr._maths.gaussian import Gaussian
from bqr._posterior import levels
from bqr._posterior.posterior import Posterior
from bqr._posterior.support import Support
from bqr._posterior.weights import GaussianWeights
from bqr._reports import prediction
from bqr._reports.prediction import Curves
from bqr._terms.effects import LinearMap, coefficient_map
from bqr._terms.slopes import differentiated

_MOST_COMPARED = 3000


class Slopes(NamedTuple):
    """The slopes of some `curves` in the input `x`. `own` has them before any sorting across τ."""

    curves: Posterior
    own: Posterior
    x: str
    unit: str

    @classmethod
    def of(cls, posterior: Posterior, variable: Variable | None, per: Any) -> "Slopes":
        """Differentiate, for a step of `per` in an input."""
        if variable is None:
            raise ValueError("The formula has no input, so the curves have no slope. Add one.")
        name, is_time, step = variable.factor.name, variable.kind != "number", per
        design = differentiated(posterior.design, name)
        if is_time and not isinstance(per, Real):
            try:
                step = pd.Timedelta(per) / pd.Timedelta(days=1)
            except ValueError:
                step = None
        if not isinstance(step, Real) or not 0 < float(step) < np.inf:
            raise ValueError(
                f"per= must be a positive number or, for a time, a span such as '365.25D'; "
                f"got {per!r}."
            )
        scale, unit = posterior.scale * float(step), "day" if is_time else "unit"
        own = replace(
            posterior,
            design=design,
            centre=0.0,
            scale=scale,
            noncrossing=False,
            law=None,
            support=Support(),
        )
        return cls(posterior, own, name, unit if step == 1 else f"{float(step):g} {unit}s")

    def at(self, frame: Frame, rows: int, ci_prob: float, simultaneous: bool) -> Curves:
        """Give each level the slope of the curve that sorting puts there, and its flags."""
        found, taus = prediction.curves(self.own, frame, rows, ci_prob, simultaneous), self.own.taus
        means = levels.means(replace(self.curves, noncrossing=False), frame, rows, taus)
        if self.curves.noncrossing:
            order = np.argsort(means, axis=0, kind="stable")
            means, *fields = (np.take_along_axis(a, order, 0) for a in (means, *found[1:]))
            found = Curves(taus, *fields)
        beyond = self.curves.support.excludes(taus, means)
        return found._replace(extrapolated=found.extrapolated | beyond, beyond=beyond)


def derivative(slopes: Slopes, new: Any, ci_prob: float, simultaneous: bool) -> pd.DataFrame:
    """Tabulate the slopes."""
    table = as_table(new)
    for factor in slopes.own.design.groupings:
        if not prediction.has_column(table, factor.name):
            raise ValueError(
                f"A derivative needs the column {factor.name!r}. Give it a new label for a new "
                f"group's slope, or fit with cluster={factor.name!r} for the population's."
            )
    frame, complete = slopes.own.design.read(table)
    found = slopes.at(frame, int(complete.sum()), ci_prob, simultaneous)
    result = prediction.tabulate(slopes.own, table, found.restored(complete))
    result.attrs["per"] = slopes.unit
    return result


def equal_slopes(posterior: Posterior, means: np.ndarray) -> pd.DataFrame:
    """Test, by Wald's statistic dᵀV⁻¹d, that the differences d between levels are zero."""
    (_, *names), to_raw = coefficient_map(posterior.design, means)
    count = len(posterior.taus)
    if count < 2 or not names:
        raise ValueError(
            "equal_slopes needs at least two quantiles, and a linear or categorical term. For a "
            "gp(), compare the levels in fit.derivative, or see fit.spread."
        )
    if count * len(names) > _MOST_COMPARED:
        raise ValueError(
            f"equal_slopes would compare {count * len(names):,} coefficients, and the limit is "
            f"{_MOST_COMPARED:,}. Fit fewer quantiles."
        )
    if not posterior.calibrated:
        warn(
            "The paper's model does not have calibrated bands, so these p-values are not to be "
            "trusted. Fit with calibrate=True."
        )
    gaps = np.diff(to_raw(posterior.weights.means.T)[1:].T, axis=0)
    covariance = _covariance(posterior, lambda u: to_raw(u)[1:])
    covariance = np.diff(np.diff(covariance, axis=0), axis=2)
    tests = [_wald(gaps[:, j], covariance[:, j, :, j]) for j in range(len(names))]
    tests.append(_wald(gaps.ravel(), covariance.reshape(gaps.size, gaps.size)))
    index = pd.Index([*names, "all"], name="term")
    return pd.DataFrame(tests, index, ["statistic", "df", "p_value"])


def _covariance(posterior: Posterior, linear: LinearMap) -> np.ndarray:
    """Return that of some coefficients, with shape (τ, coefficient, τ, coefficient).

    A sampler draws each level on its own, so its moments are coupled as those of VB are.
    """
    weights, shared = posterior.weights, None
    is_bridged = not posterior.calibrated or posterior.design.is_linear
    if isinstance(weights, GaussianWeights):
        roots = [linear(q.root) for q in (weights.marginals if is_bridged else weights.own)]
        if weights.inherited and not is_bridged:
            shared = [q._replace(root=linear(q.root)) for q in weights.inherited]
    else:
        draws = (weights.draws - weights.means).reshape(-1, *weights.means.shape)
        roots = [linear(each) / len(draws) ** 0.5 for each in draws.transpose(1, 2, 0)]
        if not is_bridged:
            # These draws share stage 1's error, which is most of it.
            return np.tensordot(roots, roots, (2, 2))
    own = [Gaussian(np.zeros(len(root)), _square(root), np.empty(0)) for root in roots]
    return GaussianWeights(posterior.taus, own, shared).covariance()


def _square(root: np.ndarray) -> np.ndarray:
    """Return a square root of root·rootᵀ that can be inverted, even if coefficients are aliased."""
    ridge = np.diag(1e-6 * np.linalg.norm(root, axis=1))
    return np.transpose(np.linalg.qr(np.hstack([root, ridge]).T, mode="r"))


def _wald(gaps: np.ndarray, covariance: np.ndarray) -> tuple[float, int, float]:
    sd = np.sqrt(covariance.diagonal())
    values, axes = np.linalg.eigh(covariance / np.outer(sd, sd))
    kept = values > 1e-9 * values[-1]
    statistic, df = float(((gaps / sd @ axes)[kept] ** 2 / values[kept]).sum()), int(kept.sum())
    return statistic, df, float(chdtrc(df, statistic))
