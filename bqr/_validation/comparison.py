"""`compare_posteriors`: whether the fast fit can be trusted."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from bqr._data.tables import as_table
from bqr._errors import unknown
from bqr._fit import Fit
from bqr._maths.distributions import InverseGamma
from bqr._posterior.weights import GaussianWeights
from bqr._reports.arguments import check_probability
from bqr._reports.prediction import predict, predict_draws
from bqr._validation import comparison_checks as checks
from bqr._validation.comparison_measures import Marginals, k_hat, measures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_ROWS = 200
MOST_ROWS = 2000


class PosteriorComparison(pd.DataFrame):
    """The table from `compare_posteriors`: a DataFrame that can also draw the fits.

    Attributes
    ----------
    reference : str
        The name of the fit that the others are measured against.
    notes : list of str
        What else, besides the method, differs between the fits.
    """

    _metadata: ClassVar = ["reference", "notes", "_fits", "_ci_prob"]

    def __repr__(self) -> str:
        return "\n".join([self.round(3).to_string(), *self._footer()])

    def _repr_html_(self) -> str:
        lines = (f"<p>{html.escape(line)}</p>" for line in self._footer())
        return (self.round(3)._repr_html_() or "") + "".join(lines)

    def plot(
        self,
        kind: str = "bands",
        *,
        tau: float | None = None,
        x: str | None = None,
        at: Any = None,
        ax: "Axes | None" = None,
    ) -> Any:
        """Draw the fits against each other, at one quantile.

        Parameters
        ----------
        kind : {"bands", "sd_ratio", "forest", "density"}, default "bands"
            The overlaid bands, or each sd ÷ the reference's, along an input. Or ArviZ's forest or
            density plot, of σ and of the curve at three values of that input.
        tau : float, optional
            A fitted level. By default, the nearest to the median.
        x, at : optional
            The input to plot along, and values for the others, as in `Fit.plot`.
        ax : matplotlib.axes.Axes, optional
            For the first two kinds. ArviZ makes its own figure.

        Returns
        -------
        matplotlib.axes.Axes, or an array of them from ArviZ
        """
        from bqr._validation.comparison_pictures import ComparisonPlots

        pictures = ComparisonPlots(self._fits, self.reference, self._ci_prob, tau, x, at)
        if kind in ("bands", "sd_ratio"):
            return getattr(pictures, kind)(ax)
        if kind not in ("forest", "density"):
            raise unknown("kind of plot", kind, ["bands", "sd_ratio", "forest", "density"])
        if ax is not None:
            raise ValueError(f"ArviZ draws the {kind} plot in a figure of its own. Leave out ax=.")
        return getattr(pictures, kind)()

    def _footer(self) -> list[str]:
        return [
            f"Shifts and distances are in sds of the reference, {self.reference!r}.",
            *self.notes,
        ]


def compare_posteriors(
    fits: Mapping[str, Fit] | Sequence[Fit],
    reference: str | Fit | None = None,
    *,
    at: Any = None,
    ci_prob: float = 0.95,
) -> PosteriorComparison:
    """Measure how far some fits of one model are from a reference fit.

    Curves are compared as each method gave them, before any sorting across τ.

    Parameters
    ----------
    fits : dict or list of Fit
        Fits of the same data and quantiles. Those in a list are named by their methods.
    reference : str or Fit, optional
        One of the fits. By default, the first by Gibbs or NUTS, or else the first.
    at : DataFrame or dict, optional
        Up to 2,000 rows at which to compare the curves. By default, up to 200 training rows.
    ci_prob : float, default 0.95
        The probability of the intervals whose overlap is measured.

    Returns
    -------
    PosteriorComparison
        A DataFrame with a ``plot`` method. It has a row for each ``method``, ``tau`` and
        ``quantity``, which is ``"f"`` or ``"sigma"``, and these columns:

        - ``shift``: the RMS difference of the means, in sds of the reference;
        - ``sd_ratio``: the median of sd ÷ the reference's sd;
        - ``overlap``: the mean length that the two intervals share ÷ the length that they span;
        - ``distance``: the mean Wasserstein-1 distance, in sds of the reference;
        - ``..._mcse``: the Monte Carlo error of each. For the shift and the distance, it is the
          size that they would have by chance alone;
        - ``k_hat``: the PSIS k̂ of an approximation, for all its unknowns together;
        - ``seconds``: the time of the whole fit.

    Warns
    -----
    bqr.BqrWarning
        If the fits differ in their model, or one did not converge.

    Examples
    --------
    >>> import bqr
    >>> model = bqr.Model("foodexp ~ income", bqr.datasets.load("engel"), calibrate=False)
    >>> table = bqr.compare_posteriors([model.fit("collapsed_vb"), model.fit("vb")])
    >>> bool(table.loc[("vb", 0.5, "f"), "sd_ratio"] < 0.8)
    True
    """
    probability, by_name = check_probability(ci_prob), checks.named(fits)
    base = checks.reference_name(by_name, reference)
    notes = checks.check_comparable(by_name, base)
    table = _rows(list(by_name.values()), at)
    summaries = {name: _summarise(fit, table, probability) for name, fit in by_name.items()}

    rows = {}
    for name, fit in by_name.items():
        record, rng = fit._record, np.random.default_rng(fit._posterior.seed)
        for k, tau in enumerate(fit.quantiles):
            pareto = k_hat(
                record.problems.whole[k] if record.problems else None, record.estimates[k], rng
            )
            for quantity, own in summaries[name][k].items():
                if quantity in summaries[base][k]:
                    figures = measures(own, summaries[base][k][quantity])
                    if name == base:
                        figures |= {key: 0.0 for key in figures if key.endswith("_mcse")}
                    rows[name, tau, quantity] = figures | {"k_hat": pareto, "seconds": fit.seconds}
    # Levels in their order of appearance keep the fits in the user's order, and the index sorted.
    codes, levels = zip(*(pd.factorize(pd.Index(v)) for v in zip(*rows, strict=True)), strict=True)
    index = pd.MultiIndex(levels, codes, names=["method", "tau", "quantity"])
    result = PosteriorComparison(list(rows.values()), index=index)
    result.reference, result.notes = base, notes
    result._fits, result._ci_prob = by_name, probability
    return result


def _rows(fits: list[Fit], at: Any) -> pd.DataFrame:
    """Read ``at=``, or else pick evenly spaced training rows."""
    if at is None:
        held = [fit._rows_or_sample for fit in fits]
        tables = [rows.table for rows in held if rows]
        if not tables:
            raise ValueError("These fits do not hold their training rows. Pass the rows as at=.")
        # Different formulas may read different columns of the same rows.
        picked = np.unique(np.linspace(0, len(tables[0]) - 1, _DEFAULT_ROWS).astype(int))
        return pd.DataFrame({name: t[name].array[picked] for t in tables for name in t.columns})
    table = as_table(at)
    if not 0 < len(table) <= MOST_ROWS:
        raise ValueError(f"at= needs from 1 to {MOST_ROWS:,} rows; got {len(table):,}.")
    if not all(fit._posterior.design.read(table)[1].all() for fit in fits):
        raise ValueError("at= has rows with a missing input. Fill them in, or drop them.")
    return table


def _summarise(fit: Fit, table: pd.DataFrame, probability: float) -> list[dict[str, Marginals]]:
    """Summarise, for each τ, the curve and any learnt σ, in the user's units."""
    posterior = replace(fit._posterior, noncrossing=False)
    if isinstance(posterior.weights, GaussianWeights):
        bands = predict(posterior, table, probability, False)
        mean, sd = (bands[name].to_numpy().reshape(-1, len(table)) for name in ("mean", "sd"))
        f = [Marginals.of_normal(m, s, probability) for m, s in zip(mean, sd, strict=True)]
    else:
        draws = predict_draws(posterior, table, None, posterior.seed).to_numpy()
        f = [Marginals.of_draws(draws[:, :, k], probability) for k in range(draws.shape[2])]
    summaries = [{"f": curve} for curve in f]
    for summary, estimate in zip(summaries, fit._record.estimates, strict=True):
        sigma = estimate.sigma
        if isinstance(sigma, InverseGamma):
            rescaled = sigma._replace(scale=sigma.scale * posterior.scale)
            summary["sigma"] = Marginals.of_inverse_gamma(rescaled, probability)
        elif isinstance(sigma, np.ndarray):
            summary["sigma"] = Marginals.of_draws(posterior.scale * sigma[..., None], probability)
    return summaries
