"""Tables to print: a column for each τ."""

from typing import Any

import numpy as np
import pandas as pd

from bqr._errors import warn
from bqr._reports.prediction import INTERVAL

_EXAMPLE = "{mean:.2f} ({lower:.2f}, {upper:.2f})"


def as_wide(table: pd.DataFrame, wide: Any) -> pd.DataFrame:
    """Read ``wide=`` and, if it is set, turn a table's block for each τ into a column.

    The columns' labels are text, since pandas would print the level 0.1 as 0.100000.
    """
    if not isinstance(wide, bool | np.bool_ | str):
        raise TypeError(f"wide must be True, False or a format such as {_EXAMPLE!r}; got {wide!r}.")
    if not wide:
        return table
    taus = table["tau"].unique()
    first = table.iloc[: len(table) // max(len(taus), 1)]
    keys = [name for name in table if name not in ("tau", *INTERVAL, "extrapolated")]
    cells = _formatted(table, wide) if isinstance(wide, str) else table["mean"].to_numpy()
    if "extrapolated" in table and (count := table["extrapolated"].sum()):
        warn(
            f"{count} of the table's {len(table)} cells are extrapolated, which a wide table does "
            f"not show. Leave wide= out to see which."
        )
    names = ["least squares" if np.isnan(tau) else f"{tau:.10g}" for tau in taus]
    index = (first.set_index(keys) if keys else first).index
    return pd.DataFrame(cells.reshape(len(taus), len(first)).T, index, pd.Index(names, name="tau"))


def _formatted(table: pd.DataFrame, form: str) -> np.ndarray:
    remedy = f"It may name mean, sd, lower and upper, as in {_EXAMPLE!r}."
    rows = table[list(INTERVAL)].to_dict("records")
    try:
        cells = ["" if np.isnan(row["mean"]) else form.format_map(row) for row in rows]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"wide={form!r} is not a format for a cell ({error}). {remedy}") from None
    if form in cells:
        raise ValueError(f"wide={form!r} has no field in braces. {remedy}")
    return np.array(cells, dtype=object)
