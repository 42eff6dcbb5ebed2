"""The one module that knows how ArviZ 0.23 and ArviZ 1 differ. It imports ArviZ on demand."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr


def _is_legacy() -> bool:
    return version("arviz").startswith("0.")


def container(groups: "dict[str, xr.Dataset]") -> Any:
    """Return an `InferenceData` for ArviZ 0.23, and a `DataTree` for ArviZ 1."""
    if _is_legacy():
        import arviz as az

        return az.InferenceData(**groups)
    import xarray as xr

    return xr.DataTree.from_dict(groups)


def pareto_k(log_ratios: np.ndarray) -> float:
    """Return the PSIS k̂ of the log importance ratios, log p − log q, of independent draws."""
    if _is_legacy():
        import arviz as az

        return float(az.psislw(log_ratios.ravel().copy())[1])
    from arviz_stats.base import array_stats

    # This version takes a log likelihood, and negates it.
    return float(array_stats.psislw(-log_ratios.ravel())[1])


def forest(posteriors: "dict[str, xr.Dataset]", colours: list[str], ci_prob: float) -> np.ndarray:
    """Draw ArviZ's forest plot of several posteriors, with no legend, and return its axes."""
    import arviz as az

    if _is_legacy():
        names = list(next(iter(posteriors.values())))
        drawn = az.plot_forest(
            list(posteriors.values()),
            model_names=list(posteriors),
            var_names=names,
            combined=True,
            hdi_prob=ci_prob,
            colors=colours,
            legend=False,
            figsize=(10, 2 + 0.3 * len(names) * len(posteriors)),
            textsize=10,
        )
        return np.ravel(drawn)
    return _axes(
        az.plot_forest(
            _trees(posteriors),
            combined=True,
            ci_kind="hdi",
            ci_probs=(min(0.5, ci_prob / 2), ci_prob),
            point_estimate="median",
            color=colours,
            backend="matplotlib",
        )
    )


def density(posteriors: "dict[str, xr.Dataset]", colours: list[str]) -> np.ndarray:
    """Draw ArviZ's density plot of several posteriors, a panel for each variable, no legend."""
    import arviz as az

    if _is_legacy():
        drawn = az.plot_density(
            list(posteriors.values()),
            data_labels=list(posteriors),
            hdi_prob=0.999,
            point_estimate=None,
            colors=colours,
            backend_kwargs={"figsize": (10, 3.6), "layout": "constrained"},
            grid=(1, len(next(iter(posteriors.values())))),
            textsize=10,
        ).ravel()
        if legend := drawn[0].get_legend():
            legend.remove()
        return drawn
    hidden = dict.fromkeys(["credible_interval", "point_estimate", "point_estimate_text"], False)
    return _axes(
        az.plot_dist(
            _trees(posteriors),
            kind="kde",
            color=colours,
            visuals=hidden,
            backend="matplotlib",
            figure_kwargs={"figsize": (10, 3.6), "layout": "constrained"},
        )
    )


def _trees(posteriors: "dict[str, xr.Dataset]") -> dict[str, Any]:
    return {name: container({"posterior": draws}) for name, draws in posteriors.items()}


def _axes(collection: Any) -> np.ndarray:
    return np.array(collection.viz["figure"].item().axes)
