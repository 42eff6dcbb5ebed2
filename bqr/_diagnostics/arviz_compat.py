"""The one module that knows how ArviZ 0.23 and ArviZ 1 differ. It imports ArviZ only when called."""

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
