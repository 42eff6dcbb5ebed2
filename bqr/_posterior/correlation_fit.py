"""Learning a `NoiseCorrelation` by its likelihood, in runs of neighbouring rows.

The bands need only sums of covariances, but a forecast needs the short lags precisely.
"""

import numpy as np
from scipy.optimize import minimize

from bqr._data.sampling import Sampling
from bqr._posterior.correlation import NoiseCorrelation, cluster_and_time, normal_sites
from bqr._posterior.quantile_table import QuantileTable

RUN, MOST_RUNS = 64, 96
_MOST_WAVES, _LEAST_GAIN = 3, 7.0
"""A damped wave is taken in if it adds this much to the log likelihood."""
_FREQUENCIES, _WAVE_RATE = np.pi * np.arange(1, 29) / 28, 0.15
_LOG_WEIGHTS, _PRIOR_SD, _LOADING_SD = (-12.0, 9.0), 4.0, 0.5


def runs_of(sampling: Sampling, rows: int) -> np.ndarray:
    """Choose the rows to learn from: runs of neighbours, evenly spread over a long table."""
    cluster, time = cluster_and_time(sampling, rows)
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
    table: QuantileTable | None,
) -> NoiseCorrelation:
    """Learn it from the intervals of the normal scores of rows in the order of `runs_of`.

    `errors` is a root of what the error of the fit does to those scores. As in REML it is added
    back. `values` are those of the `factors` at the rows. With the `table` of the rows' fitted
    distributions, the scale on which the noise adds up is learnt too.
    """
    runs = _Runs(errors, values, sampling)
    runs.observe(*normal_sites(ends))
    # A height, slopes that are probably small, and a fast and a slow decay.
    start = np.zeros(runs.first_wave)
    start[: runs.factors] = np.where(np.arange(runs.factors) == 0, -1.0, -3.0)
    if sampling.time is not None:
        start = np.append(start, [0.0, np.log(0.5), 0.0, -1.0, np.log(0.05), 0.0])
    best, value = runs.fit(start, start)
    for _ in range(_MOST_WAVES * (sampling.time is not None)):
        wave = [-1.0, np.log(_WAVE_RATE), runs.likeliest_frequency(best)]
        trial, own = runs.fit(np.append(best, wave), np.append(start, wave))
        if value - own < _LEAST_GAIN:
            break
        best, value, start = trial, own, np.append(start, wave)
    scale = (0.0, 1.0)
    if table is not None:
        best, scale = _learn_scale(runs, table, ends[0], best, start)

    # The signs of the factors and the order of the waves are fixed, since draws depend on them.
    loadings = runs.loadings(best)
    loadings *= np.where(values[0] @ loadings < 0, -1, 1)
    weights, rates, frequencies = best[runs.first_wave :].reshape(-1, 3).T
    waves = np.column_stack([np.exp(weights), np.exp(rates) / runs.step, frequencies / runs.step])
    units = len(values) if sampling.time is not None else len(np.unique(runs.cluster))
    return NoiseCorrelation(
        factors @ loadings, waves[np.lexsort((-rates, frequencies))], float(units), *scale
    )


def _learn_scale(
    runs: "_Runs", table: QuantileTable, z: np.ndarray, point: np.ndarray, centre: np.ndarray
) -> tuple[np.ndarray, tuple[float, float]]:
    """Return the parameters again, with the likeliest `additivity` and its `score_sd`.

    The working scores w have the Jacobian dw/dz = (slope of the quantiles at z/spread)^additivity.
    Only forecasts from given rows use them, so the likelihood is that given one row of each
    cluster. It is maximised at three values, and then at the top of the parabola through them.
    """
    z = np.clip(z, table.scores[0], table.scores[-1])[None]
    _, codes, sizes = np.unique(runs.cluster, return_inverse=True, return_counts=True)
    u, log_slopes = table.at(z), np.log(table.slopes_at(z)[0] / table.spread)
    shares = 1 - 1 / sizes[codes]

    def fit_at(additivity: float) -> tuple[float, np.ndarray, float]:
        sd = runs.observe(table.straightened(additivity).scores_of(u)[0], np.zeros(z.size))
        best, loss = runs.fit(point, centre)
        return loss + shares @ (np.log(sd) - additivity * log_slopes), best, sd

    low, middle, high = (fit_at(additivity)[0] for additivity in (0.0, 0.5, 1.0))
    curvature = max(low - 2 * middle + high, 1e-9)
    additivity = float(np.clip(0.5 + (low - high) / (4 * curvature), 0, 1))
    _, best, sd = fit_at(additivity)
    return best, (additivity, sd)


class _Runs:
    """The likelihood of runs of rows, which are taken as independent of each other.

    Its parameters are log a for each of the `factors`, then the loading of each but the first on
    the first, and from `first_wave` (log b, log λ, ω) for each wave. Time is in units of the
    typical `step`.
    """

    def __init__(self, errors: np.ndarray, values: np.ndarray, sampling: Sampling) -> None:
        cluster, time = cluster_and_time(sampling, len(values))
        self.cluster, self.factors, self._errors = cluster, values.shape[1], errors
        self.first_wave = max(2 * self.factors - 1, 0)
        steps = np.diff(time)[(np.diff(cluster) == 0) & (np.diff(time) > 0)]
        self.step = float(np.median(steps)) if steps.size else 1.0
        self._slowest = -np.log(max(np.ptp(time) / self.step, 2.0))
        codes = _in_runs(1 + np.unique(cluster, return_inverse=True)[1])
        self._values, time = _in_runs(values), _in_runs(time)
        self._same = (codes[..., None] == codes[:, None]) & (codes[..., None] > 0)
        # Rounding the gaps leaves few distinct ones, at which alone the waves are computed.
        digits, powers = np.frexp(np.abs(time[..., None] - time[:, None]) / self.step * self._same)
        self._gaps, index = np.unique(
            np.ldexp(np.round(digits * 4096) / 4096, powers), return_inverse=True
        )
        self._index = index.reshape(self._same.shape)

    def observe(self, scores: np.ndarray, extra: np.ndarray) -> float:
        """Take the rows' `normal_sites`, and standardise them. Returns the sd that they had."""
        root = np.column_stack([scores, self._errors])
        sd = float(np.sqrt(np.mean((root**2).sum(axis=1) / (1 + extra))) + 1e-100)
        self._root, self._extra = _in_runs(root / sd), _in_runs(extra)
        return sd

    def loadings(self, point: np.ndarray) -> np.ndarray:
        """Return the matrix that mixes the factors. A slope may go with the height."""
        loadings = np.diag(np.exp(point[: self.factors] / 2))
        if self.factors:
            loadings[1:, 0] = loadings[0, 0] * point[self.factors : self.first_wave]
        return loadings

    def fit(self, start: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, float]:
        """Minimise the negative log likelihood, with a weak normal prior about the `centre`."""
        bounds = [_LOG_WEIGHTS] * self.factors + [(-np.inf, np.inf)] * (self.factors - 1)
        for _, _, frequency in centre[self.first_wave :].reshape(-1, 3):
            bounds += [_LOG_WEIGHTS, (self._slowest, 3.0), (0.0, np.pi if frequency else 0.0)]
        sds = np.full(len(centre), _PRIOR_SD)
        sds[self.factors : self.first_wave] = _LOADING_SD

        def penalised(point: np.ndarray) -> tuple[float, np.ndarray]:
            (value, gradient, _), gaps = self._loss(point), (point - centre) / sds
            return value + gaps @ gaps / 2, gradient + gaps / sds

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
        gaps, eye, loadings = self._gaps, np.eye(RUN), self.loadings(point)
        log_weights, log_rates, frequencies = point[self.first_wave :].reshape(-1, 3).T[..., None]
        decays = np.exp(log_weights - np.exp(log_rates) * gaps)
        waves, values = decays * np.cos(frequencies * gaps), self._values @ loadings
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
        by_loadings = 2 * np.tensordot(self._values, slope @ values, ((0, 1), (0, 1)))
        gradient = [
            (by_loadings * loadings).sum(axis=0) / 2,
            (by_loadings[1:, :1] * loadings[:1, :1]).ravel(),
            (np.array(by_wave) @ self._by_gap(slope)).T.ravel(),
        ]
        return value, np.concatenate(gradient), (by_total, inverse)


def _in_runs(values: np.ndarray) -> np.ndarray:
    """Cut the rows into runs, and fill up the last with zeros."""
    padding = [(0, -len(values) % RUN)] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding).reshape(-(-len(values) // RUN), RUN, *values.shape[1:])
