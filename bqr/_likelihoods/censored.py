"""The asymmetric Laplace's probability P of a censored row's interval, as a function of the curve.

In units of the row's scale, let t be the point of the interval (a, b] nearest to the curve f. Then

    log P = −ρ(t − f) + log(L + U),   L = τ(1 − e^−(1−τ)(t−a)),   U = (1−τ)(1 − e^−τ(b−t)).

Nothing in this cancels, in the far tails or for a narrow interval. It is concave in f, and straight
outside the interval.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammainc, ndtr, roots_hermitenorm, roots_legendre

from bqr._maths.linalg import chunks
from bqr._maths.pinball import pinball

_OPEN_END = 1e100
"""Stands for infinity, so that a distance times its vanishing exponential is zero."""
_FAR_SDS = 5.0
_HERMITE, _LEGENDRE = roots_hermitenorm(3), roots_legendre(16)
_WIDEST_PANEL = 16.0
"""In a row's scales. log P curves within one scale of an end, and a wider panel would miss that."""
_CUTS_FROM_ENDS = np.array([[0.0], [8.0], [64.0], [512.0], [4096.0]])
_BISECTIONS = 40


class CensoredTerms(NamedTuple):
    """Means of ℓ = count·log P under q(f), at β = 1/σ.

    `gradient` is ∂ℓ/∂f and `curvature` is −∂²ℓ/∂f², for each row. The others are sums over the
    rows: ℓ itself, β·∂ℓ/∂β and −β²·∂²ℓ/∂β².
    """

    gradient: np.ndarray
    curvature: np.ndarray
    log_probability: float
    rate_score: float
    rate_information: float


def log_probability(
    low: np.ndarray, high: np.ndarray, f: np.ndarray, rate: Any, tau: float
) -> np.ndarray:
    """Return log P(low < y ≤ high), where `rate` is one over the scale."""
    t = np.minimum(np.maximum(f, low), high)
    below, above = _masses(tau, rate * (t - low), rate * (high - t))
    return np.log(below + above) - rate * pinball(t - f, tau)


@dataclass(frozen=True)
class CensoredRows:
    """The `rows` whose y lies in (low, high]. Methods take the curve f there, and β = 1/σ."""

    tau: float
    rows: np.ndarray
    low: np.ndarray
    high: np.ndarray
    counts: np.ndarray
    row_scale: np.ndarray

    @classmethod
    def of(
        cls,
        tau: float,
        rows: np.ndarray,
        ends: np.ndarray,
        counts: np.ndarray,
        row_scale: np.ndarray,
    ) -> "CensoredRows | None":
        """Pick some rows, if there are any, given their `ends` and every row's count and scale."""
        if not rows.size:
            return None
        low, high = np.maximum(ends[0], -_OPEN_END), np.minimum(ends[1], _OPEN_END)
        return cls(tau, rows, low, high, counts[rows], row_scale[rows])

    def nearest(self, f: np.ndarray) -> np.ndarray:
        """Return the point of each interval that is nearest to the curve."""
        return np.minimum(np.maximum(f, self.low), self.high)

    def log_likelihood(self, f: np.ndarray, beta: float | np.ndarray) -> np.ndarray:
        """Return Σ count·log P, over the last axis."""
        return (
            log_probability(self.low, self.high, f, beta / self.row_scale, self.tau) @ self.counts
        )

    def expected(self, f: np.ndarray, sd: np.ndarray, beta: float) -> CensoredTerms:
        """Average over normal curves: in closed form outside an interval, by quadrature inside."""
        tau, rate = self.tau, beta / self.row_scale
        # Positive inside the interval.
        depth, reach = np.minimum(f - self.low, self.high - f), _FAR_SDS * sd
        outside, inside = depth <= -reach, depth > reach
        across = ~(outside | inside)
        wide = rate * np.minimum(2 * reach, self.high - self.low) > _WIDEST_PANEL
        means = np.empty((5, len(f)))
        for rule, chosen, nodes in (
            (_outside, outside, 1),
            (_inside, inside, 3),
            (_across, across & ~wide, 16),
            (_across_in_panels, across & wide, 200),
        ):
            found = np.flatnonzero(chosen)
            for part in chunks(len(found), nodes, 2**14):
                rows = found[part]
                row = _Row(self.low[rows], self.high[rows], f[rows], sd[rows], rate[rows])
                means[:, rows] = rule(tau, row)
        k = self.counts * rate
        return CensoredTerms(k * means[0], k * rate * means[1], *(means[2:] @ self.counts))

    def mean_distance(self, f: np.ndarray, beta: float) -> np.ndarray:
        """Return the mean of |y − f| in each interval, at the rate count·β ÷ scale."""
        tau, t, rate = self.tau, self.nearest(f), self.counts * beta / self.row_scale
        to_low, to_high = rate * (t - self.low), rate * (self.high - t)
        below = tau / (1 - tau) * gammainc(2, (1 - tau) * to_low)
        above = (1 - tau) / tau * gammainc(2, tau * to_high)
        return np.abs(t - f) + (below + above) / np.add(*_masses(tau, to_low, to_high)) / rate

    def draw_residuals(
        self, f: np.ndarray, beta: float | np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw one unseen y − f for each row, given which the row is like any other.

        With a count of 1 this is the truncated asymmetric Laplace. For any count n, Pⁿ is still a
        mixture over y in the interval of exp(−nρ(y − f)), because that is the Green's function of
        (nτ − ∂)(n(1−τ) + ∂), which maps Pⁿ to a positive function. Given f, y is below t with the
        chance L/(L + U), and then further than d with the chance e^−n(1−τ)d·(L + U)ⁿ⁻¹·L at t − d,
        divided by the same at t. Above t is the mirror image.
        """
        t, rate = self.nearest(f), beta / self.row_scale
        to_low, to_high = rate * (t - self.low), rate * (self.high - t)
        below, above = _masses(self.tau, to_low, to_high)
        down = rng.random(f.shape) * (below + above) < below
        tau, share = np.where(down, self.tau, 1 - self.tau), rng.random(f.shape)
        d = -np.log1p(-share * np.where(down, below, above) / tau) / (1 - tau)
        if (weighted := self.counts != 1).any():
            ahead, behind = np.where(down, to_low, to_high), np.where(down, to_high, to_low)
            parts = (part[..., weighted] for part in (tau, ahead, behind, np.log1p(-share)))
            d[..., weighted] = _distance(self.counts[weighted], *parts)
        return t - f + np.where(down, -d, d) / rate


def _masses(
    tau: float | np.ndarray, to_low: np.ndarray, to_high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return L and U."""
    return -tau * np.expm1((tau - 1) * to_low), (tau - 1) * np.expm1(-tau * to_high)


def _distance(
    n: np.ndarray, tau: np.ndarray, ahead: np.ndarray, behind: np.ndarray, log_chance: np.ndarray
) -> np.ndarray:
    """Find by bisection the distance down from t that is passed with a given chance."""

    def log_tail(d: np.ndarray) -> np.ndarray:
        below, above = _masses(tau, ahead - d, behind + d)
        return (n - 1) * np.log(below + above) + np.log(below) - decay * d

    decay, d = n * (1 - tau), np.zeros(tau.shape)
    level = log_tail(d) + log_chance
    # (L + U)ⁿ⁻¹·L is at most 1, which bounds the distance.
    step = np.minimum(ahead, -level / decay)
    for _ in range(_BISECTIONS):
        step /= 2
        d += step * (log_tail(d + step) > level)
    return d


class _Row(NamedTuple):
    """Rows' intervals, the mean and sd of their curve, and β ÷ their scale."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    rate: np.ndarray


def _at(tau: float, to_low: np.ndarray, to_high: np.ndarray) -> np.ndarray:
    """Return the `CensoredTerms` of a curve in the interval, in units of the row's scale.

    With P = 1 − A − B, the tails A and B decay as e^−α and e^−γ, where α and γ are linear in f, and
    proportional to β.
    """
    below, above = _masses(tau, to_low, to_high)
    p, alpha, gamma = below + above, (1 - tau) * to_low, tau * to_high
    a, b = (tau - below) / p, (1 - tau - above) / p
    slope = tau - below / p
    curvature = (1 - tau) ** 2 * a + tau**2 * b + slope**2
    a *= alpha
    b *= gamma
    return np.array([slope, curvature, np.log(p), a + b, alpha * a + gamma * b + (a + b) ** 2])


def _beyond(
    tau: float, row: _Row, end: np.ndarray, mass: float | np.ndarray, loss: np.ndarray
) -> np.ndarray:
    """Return the share of the curves beyond one end, whose distance from it has this mean loss."""
    fields = mass * _at(tau, row.rate * (end - row.low), row.rate * (row.high - end))
    fields[1] = 0
    fields[2:4] -= row.rate * loss
    return fields


def _outside(tau: float, row: _Row) -> np.ndarray:
    """Do as `_beyond` does for curves that all lie on one side, where only L or U is left."""
    is_below = row.mean <= row.low
    slope = tau - ~is_below
    x = np.minimum(np.abs(slope) * row.rate * (row.high - row.low), 100)
    loss = row.rate * slope * (np.where(is_below, row.low, row.high) - row.mean)
    mass = -np.expm1(-x)
    ratio = x * (1 - mass) / mass
    log_p = np.log((1 - np.abs(slope)) * mass) - loss
    return np.array([slope, 0 * slope, log_p, ratio - loss, ratio * (x + ratio)])


def _inside(tau: float, row: _Row) -> np.ndarray:
    f = row.mean + row.sd * _HERMITE[0][:, None]
    fields = _at(tau, row.rate * (f - row.low), row.rate * (row.high - f))
    return _HERMITE[1] / _HERMITE[1].sum() @ fields


def _across(tau: float, row: _Row, cuts: np.ndarray | None = None) -> np.ndarray:
    """Add the curves beyond each end to those between the ends, in panels parted at `cuts`."""
    low, high, mean, sd, rate = row
    first, last = np.maximum(low, mean - _FAR_SDS * sd), np.minimum(high, mean + _FAR_SDS * sd)
    edges = np.array([first, last]) if cuts is None else np.sort(cuts.clip(first, last), axis=0)
    half = (edges[1:, None] - edges[:-1, None]) / 2
    # Measured from the first edge, the nodes keep their digits in a narrow interval.
    t = (edges[:-1, None] - first + half * (1 + _LEGENDRE[0][:, None])).reshape(-1, len(mean))
    mass = (half * _LEGENDRE[1][:, None]).reshape(t.shape) * _normal((first - mean + t) / sd) / sd
    fields = _at(tau, rate * (first - low + t), rate * (high - first - t))
    fields, total = np.einsum("fjr,jr->fr", fields, mass), mass.sum(axis=0)
    for end, gap, slope in ((low, low - mean, tau), (high, mean - high, 1 - tau)):
        if (gap > -2 * _FAR_SDS * sd).any():
            share = ndtr(gap / sd)
            fields += _beyond(tau, row, end, share, slope * (gap * share + sd * _normal(gap / sd)))
            total += share
    return fields / total


def _across_in_panels(tau: float, row: _Row) -> np.ndarray:
    steps, middle = _CUTS_FROM_ENDS / row.rate, row.mean[None]
    return _across(tau, row, np.concatenate([row.low + steps, middle, row.high - steps]))


def _normal(z: np.ndarray) -> np.ndarray:
    return np.exp(np.maximum(-0.5 * z * z, -700)) * (2 * np.pi) ** -0.5
