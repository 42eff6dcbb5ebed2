"""Keeping Dask's collections from code that would gather them on one machine."""

from typing import Any

_REMEDY = "Pass a part that fits in memory, as with .sample(frac=0.01).compute()."


def is_lazy(data: Any) -> bool:
    """Say whether this is a Dask DataFrame, Series or array, without importing Dask."""
    return type(data).__module__.partition(".")[0] == "dask"


def refuse_lazy(what: str, *data: Any, remedy: str = _REMEDY) -> None:
    """Refuse Dask's collections, which NumPy and scikit-learn would compute without a word."""
    for item in filter(is_lazy, data):
        raise TypeError(
            f"{what} needs all its rows in one place, and got a Dask {type(item).__name__}. "
            f"{remedy}"
        )
