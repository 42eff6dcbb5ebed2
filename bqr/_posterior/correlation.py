"""The correlation of the noise within a cluster or a series, as a Gaussian copula.

The normal scores of two rows of one cluster, a time d apart, have a covariance in proportion to

    [same row] + Σ a·f(x)·f(x′) + Σ b·exp(−λd)·cos(ωd),

where f is 1 or a smooth function of the inputs. The bands need only sums of such covariances, but a
forecast needs the short lags precisely. So it is learnt by its likelihood, in runs of rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtr

from bqr._data.sampling import Sampling

RUN, MOST_RUNS = 64, 96
_MOST_SCORE = 6.0
_MOST_WAVES, _LEAST_GAIN = 3, 7.0
"""A damped wave is taken in if it adds this much to the log likelihood."""
_FREQUENCIES, _WAVE_RATE = np.pi * np.arange(1, 29) / 28, 0.15
_LOG_WEIGHTS, _PRIOR_SD = (-12.0, 9.0), 4.0


class NoiseCorrelation(NamedTuple):
    """`factors` has the dense weights of each √a·f in a column, and `waves` rows of (b, λ, ω).

    It was learnt from so many `units`: rows of a series, or else clusters.
    """

    factors: np.ndarray
    waves: np.ndarray
    units: float

    def matrix(self, factors: np.ndarray, sampling: Sampling) -> np.ndarray:
        """Return the correlation of some rows, given the values of the `factors` there."""
        cluster, time = _cluster_and_time(sampling, len(factors))
        covariance, gaps = factors @ factors.T, np.abs(time[:, None] - time)
        for weight, rate, frequency in self.waves:
            covariance += weight * np.exp(-rate * gaps) * np.cos(frequency * gaps)
        covariance = covariance * (cluster[:, None] == cluster) + np.eye(len(time))
        sd = np.sqrt(covariance.diagonal())
        return covariance / sd / sd[:, None]

    def draw(
        self, factors: np.ndarray, sampling: Sampling, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw normal scores, with shape (rows, count)."""
        cluster, time = _cluster_and_time(sampling, len(factors))
        labels, codes = np.unique(cluster, return_inverse=True)
        scores, order = rng.standard_normal((len(time), count)), np.lexsort((time, codes))
        for factor in factors.T:
            scores += factor[:, None] * rng.standard_normal((len(labels), count))[codes]
        follows = np.diff(codes[order], prepend=-1) == 0
        gaps = np.diff(time[order], prepend=0) * follows
        for weight, rate, frequency in self.waves:
            # A damped wave is the real part of a complex autoregression.
            memory = np.exp(-(rate + 1j * frequency if frequency else rate) * gaps) * follows
            state = rng.standard_normal(scores.shape)
            state = state + 1j * rng.standard_normal(scores.shape) if frequency else state
            state *= np.sqrt(np.maximum(1 - np.abs(memory) ** 2, 0))[:, None]
            for i in np.flatnonzero(follows):
                state[i] += memory[i] * state[i - 1]
            scores[order] += weight**0.5 * state.real
        return scores / np.sqrt(1 + (factors**2).sum(axis=1) + self.waves[:, 0].sum())[:, None]


def normal_sites(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn intervals of a standard normal into measurements of it, and their error variances.

    If the interval gives the mean m and the variance v, so does a measurement m/(1 − v) whose error
    has the variance v/(1 − v).
    """
    low, high = np.clip(ends, -_MOST_SCORE, _MOST_SCORE)
    sign, is_exact = np.where(low + high > 0, -1, 1), high - low < 1e-3
    a, b = np.sort(sign * np.array([low, high]), axis=0)
    at_a, at_b = np.exp(-0.5 * np.array([a, b]) ** 2) / np.sqrt(2 * np.pi)
    mass = np.where(is_exact, 1, ndtr(b) - ndtr(a))
    mean = np.where(is_exact, (a + b) / 2, (at_a - at_b) / mass)
    variance = np.clip(1 + (a * at_a - b * at_b) / mass - mean**2, 0, 1 - 1e-6) * ~is_exact
    return sign * mean / (1 - variance), variance / (1 - variance)


def runs_of(sampling: Sampling, rows: int) -> np.ndarray:
    """Choose the rows to learn from: runs of neighbours, evenly spread over a long table."""
    cluster, time = _cluster_and_time(sampling, rows)
    order = np.lexsort((time, cluster))
    follows = np.diff(cluster[order]) == 0
    # A row that is alone in its cluster shows no correlation.
    order = order[np.append(follows, False) | np.append(False, follows)]
    if len(order) <= RUN * MOST_RUNS:
        return order
    starts = np.linspace(0, len(order) - RUN, MOST_RUNS).astype(int)
    return order[(starts[:, None] + np.arange(RUN)).ravel()]


def learn_correlation(
    ends: np.ndarray,
    errors: np.ndarray,
    values: np.ndarray,
    factors: np.ndarray,
    sampling: Sampling,
) -> NoiseCorrelation:
    """Learn it from the intervals of the normal scores of rows in the order of `runs_of`.

    `errors` is a root of what the error of the fit does to those scores. As in REML it is added
    back. `values` are those of the `factors` at the rows.
    """
    runs, count = _Runs(ends, errors, values, sampling), values.shape[1]
    # A height, slopes that are probably small, and a fast and a slow decay.
    start = np.where(np.arange(count) == 0, -1.0, -3.0)
    if sampling.time is not None:
        start = np.append(start, [0.0, np.log(0.5), 0.0, -1.0, np.log(0.05), 0.0])
    best, value = runs.fit(start, start)
    for _ in range(_MOST_WAVES * (sampling.time is not None)):
        wave = [-1.0, np.log(_WAVE_RATE), runs.likeliest_frequency(best)]
        trial, own = runs.fit(np.append(best, wave), np.append(start, wave))
        if value - own < _LEAST_GAIN:
            break
        best, value, start = trial, own, np.append(start, wave)
    weights, rates, frequencies = best[count:].reshape(-1, 3).T
    waves = np.column_stack([np.exp(weights), np.exp(rates) / runs.step, frequencies / runs.step])
    units = len(values) if sampling.time is not None else len(np.unique(runs.cluster))
    return NoiseCorrelation(factors * np.exp(best[:count] / 2), waves, float(units))


class _Runs:
    """The likelihood of runs of rows, which are taken as independent of each other.

    Its parameters are log a for each factor, then (log b, log λ, ω) for each wave, with time in
    units of the typical `step`.
    """

    def __init__(
        self, ends: np.ndarray, errors: np.ndarray, values: np.ndarray, sampling: Sampling
    ) -> None:
        (scores, extra), (cluster, time) = (
            normal_sites(ends),
            _cluster_and_time(sampling, len(values)),
        )
        root, self.cluster = np.column_stack([scores, errors]), cluster
        root /= np.sqrt(np.mean((root**2).sum(axis=1) / (1 + extra))) + 1e-100
        steps = np.diff(time)[(np.diff(cluster) == 0) & (np.diff(time) > 0)]
        self.step = float(np.median(steps)) if steps.size else 1.0
        self._slowest = -np.log(max(np.ptp(time) / self.step, 2.0))

        def in_runs(part: np.ndarray) -> np.ndarray:
            padding = [(0, -len(part) % RUN)] + [(0, 0)] * (part.ndim - 1)
            return np.pad(part, padding).reshape(-(-len(part) // RUN), RUN, *part.shape[1:])

        self._root, self._extra, self._values = map(in_runs, (root, extra, values))
        codes, time = in_runs(1 + np.unique(cluster, return_inverse=True)[1]), in_runs(time)
        self._same = (codes[..., None] == codes[:, None]) & (codes[..., None] > 0)
        # Rounding the gaps leaves few distinct ones, at which alone the waves are computed.
        digits, powers = np.frexp(np.abs(time[..., None] - time[:, None]) / self.step * self._same)
        self._gaps, index = np.unique(
            np.ldexp(np.round(digits * 4096) / 4096, powers), return_inverse=True
        )
        self._index = index.reshape(self._same.shape)

    def fit(self, start: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, float]:
        """Minimise the negative log likelihood, with a weak normal prior about the `centre`."""
        count, bounds = self._values.shape[2], [_LOG_WEIGHTS] * self._values.shape[2]
        for _, _, frequency in centre[count:].reshape(-1, 3):
            bounds += [_LOG_WEIGHTS, (self._slowest, 3.0), (0.0, np.pi if frequency else 0.0)]

        def penalised(point: np.ndarray) -> tuple[float, np.ndarray]:
            (value, gradient, _), gaps = self._loss(point), (point - centre) / _PRIOR_SD
            return value + gaps @ gaps / 2, gradient + gaps / _PRIOR_SD

        options = {"maxiter": 60, "ftol": 0.003 / self._extra.size}
        start = np.clip(start, *np.array(bounds).T)
        found = minimize(
            penalised, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return found.x, found.fun

    def likeliest_frequency(self, point: np.ndarray) -> float:
        """Find where the periodogram is highest against the fitted spectrum."""
        shapes = np.exp(-_WAVE_RATE * self._gaps) * np.cos(_FREQUENCIES[:, None] * self._gaps)
        slopes, sizes = (shapes @ self._by_gap(part) for part in self._loss(point)[2])
        return float(_FREQUENCIES[np.argmin(slopes / sizes)])

    def _by_gap(self, matrices: np.ndarray) -> np.ndarray:
        return np.bincount(self._index.ravel(), (matrices * self._same).ravel(), len(self._gaps))

    def _loss(self, point: np.ndarray) -> tuple[float, np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Return ½(log|A| + tr A⁻¹S) and its gradient, and its slope in A beside A⁻¹."""
        count, gaps, eye = self._values.shape[2], self._gaps, np.eye(RUN)
        log_weights, log_rates, frequencies = point[count:].reshape(-1, 3).T[..., None]
        decays, values = np.exp(log_weights - np.exp(log_rates) * gaps), self._values
        waves, values = decays * np.cos(frequencies * gaps), values * np.exp(point[:count] / 2)
        covariance = (values @ values.mT + waves.sum(axis=0)[self._index]) * self._same + eye
        variances = covariance.diagonal(0, 1, 2)
        scales = 1 / np.sqrt(variances[..., None] * variances[:, None])
        correlation = covariance * scales
        total = correlation + self._extra[..., None] * eye
        inverse = np.linalg.inv(total)
        solved = inverse @ self._root
        value = (np.linalg.slogdet(total)[1].sum() + np.vdot(solved, self._root)) / 2
        by_total = (inverse - solved @ solved.mT) / 2
        by_variance = (by_total * correlation).sum(axis=2) / variances
        slope = (by_total * scales - by_variance[..., None] * eye) * self._same
        by_wave = [
            waves,
            -np.exp(log_rates) * gaps * waves,
            -gaps * decays * np.sin(frequencies * gaps),
        ]
        gradient = np.append(
            (slope @ values * values).sum(axis=(0, 1)), (np.array(by_wave) @ self._by_gap(slope)).T
        )
        return value, gradient, (by_total, inverse)


def _cluster_and_time(sampling: Sampling, rows: int) -> tuple[np.ndarray, np.ndarray]:
    cluster = np.zeros(rows, dtype=int) if sampling.cluster is None else sampling.cluster
    return cluster, np.zeros(rows) if sampling.time is None else sampling.time
