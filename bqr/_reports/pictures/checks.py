"""Plots that check a fit: its calibration, its worm plot, and its lower bound by iteration."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtr, ndtri

from bqr import plots
from bqr._likelihoods.noise import normal_score
from bqr._posterior.response_forecast import logits_between
from bqr._reports.arguments import check_probability, require_law
from bqr._reports.binomial_tests import Indicators
from bqr._reports.calibration import BinnedRows, describe_bins
from bqr._reports.forecasts import of_y, part_way
from bqr.plots._distribution import Worm, worm
from bqr.plots._style import COLOURS

_SCORES = np.linspace(-3.5, 3.5, 29)


def draw_calibration(
    table: pd.DataFrame, ci_prob: float, title: str, panels: bool, ax: Any
) -> Axes:
    """Draw the table of `Fit.calibration`."""
    xlabel = table.attrs["x"]
    return plots.calibration(
        table, ci_prob=ci_prob, xlabel=xlabel, title=title, panels=panels, ax=ax
    )


def draw_bounds(taus: np.ndarray, bounds: list[np.ndarray], title: str, ax: Any) -> Axes:
    """Draw each level's lower bound by iteration, less its final value."""
    traces = {
        f"τ = {tau:g} (ends at {bound[-1]:.6g})": bound - bound[-1]
        for tau, bound in zip(taus, bounds, strict=True)
    }
    return plots.trace(traces, ylabel="lower bound − final value", title=title, ax=ax)


def draw_worms(binned: BinnedRows, ci_prob: float, title: str, ax: Any) -> Axes:
    """Draw, for each bin, the quantiles of the z-scores less those of a standard normal.

    A worm goes as far out as two of its rows are expected to lie beyond.
    """
    (posterior, frame, bounds, counts, sampling), variable, codes, ends = binned
    require_law(posterior, "A worm plot")
    half_width = ndtri(0.5 + check_probability(ci_prob) / 2)
    if len(ends) > len(COLOURS):
        raise ValueError(
            f"The worm plot would have {len(ends)} bins, and the limit is {len(COLOURS)}. Lower "
            f"bins=, or choose an x= with fewer levels."
        )
    # A censored row gets a random level within its interval, as in Dunn and Smyth's residuals.
    shares = np.random.default_rng([posterior.seed, 3]).uniform(1e-12, 1, len(counts))
    z = normal_score(part_way(logits_between(of_y(posterior, frame), frame, bounds), shares))
    p, below = ndtr(_SCORES), z < _SCORES[:, None]
    tally = Indicators(p, below, np.zeros_like(below), counts, sampling).tally(codes)
    density = np.exp(-0.5 * _SCORES**2) / np.sqrt(2 * np.pi)
    worms: dict[str, Worm] = {}
    for code, (rows, trials) in enumerate(zip(tally.rows, tally.trials.T, strict=True)):
        in_bin = codes == code
        shown = np.minimum(p, 1 - p) >= min(2 / rows, 0.3)
        quantiles = np.quantile(z[in_bin], p, weights=counts[in_bin], method="inverted_cdf")
        limits = half_width * np.sqrt(p * (1 - p) / trials) / density
        name = describe_bins(variable, ends[[code]]) if variable else "all rows"
        if name in worms:
            name += f" (bin {code})"
        worms[name] = Worm(_SCORES[shown], (quantiles - _SCORES)[shown], limits[shown])
    return worm(worms, ci_prob, title, ax)
