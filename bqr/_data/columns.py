"""Which of a table's columns the ``.`` of a formula stands for, and which it leaves out."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from bqr._data.expressions import Expression, Factor
from bqr._data.tables import column
from bqr._data.variables import gaps, is_category, is_iso, text_kinds
from bqr._errors import listing

MOST_COLUMNS = 1000
_LABEL = re.compile(
    r"(\b|_)(?i:id|uuid)(\b|_)|[a-z](Id|ID)\b|^[A-Z]ID$|^(?i:index|row_?(names?|n(o|um|umber))?)$"
    r"|^Unnamed: \d+$"
)
_TIME = re.compile(r"(?i)(\b|_)(t|age|time|trend|period|year|quarter|month|week|day|hour)s?(\b|_)")
_FEWEST_LABELS, _MOST_CODES = 10, 30
_CONSTANT, _ROW_LABELS, _TEXT = "constant", "row labels", "free text or row labels"


class Columns(NamedTuple):
    """The `factors` to use, with the number of levels of each, and a `note` on those left out."""

    factors: dict[Factor, int]
    note: str


def check_column_count(count: int) -> None:
    """Refuse more columns than a search can take."""
    if count > MOST_COLUMNS:
        raise ValueError(
            f"The '.' stands for {count:,} columns, and the limit is {MOST_COLUMNS:,}. Pass fewer, "
            f"such as their leading principal components."
        )


def choose_columns(table: pd.DataFrame, used: Collection[str], keeps_gaps: bool) -> Columns:
    """Sort the columns that are not `used`. The table has only the rows that will be fitted."""
    names = [name for name in dict.fromkeys(map(str, table.columns)) if name not in used]
    factors, left_out, groupings = {}, dict[str, list[str]](), dict[bytes, str]()
    for name in names:
        found = _classify(name, column(table, name), keeps_gaps, is_alone=len(names) == 1)
        if not isinstance(found, str) and found[1] >= _FEWEST_LABELS:
            # A name and its code split the rows alike, and so are numbered alike.
            first = groupings.setdefault(pd.factorize(column(table, name))[0].tobytes(), name)
            found = found if first == name else f"other labels for {first!r}"
        if isinstance(found, str):
            left_out.setdefault(found, []).append(name)
        else:
            factors[found[0]] = found[1]
    parts = [f"{listing(own)} ({reason})" for reason, own in left_out.items()]
    note = (
        f"The '.' leaves out {'; '.join(parts)}. Subtract a column, as in '. - id', or give it a "
    )
    return Columns(factors, f"{note}term, to settle that yourself." * bool(parts))


def _classify(
    name: str, values: pd.Series, keeps_gaps: bool, *, is_alone: bool
) -> tuple[Factor, int] | str:
    """Return a column's factor and its number of levels, or the reason to leave it out."""
    plain, as_labels = Factor(Expression(name)), Factor(Expression(name), True)
    seen = values[~empty] if (empty := gaps(values)).any() else values
    # Most columns of a long table are settled here, with no count of their values.
    is_measured = seen.dtype.kind == "f" and not _LABEL.search(name) and not seen.empty
    if is_measured and not _is_constant(np.array([seen.min(), seen.max()], dtype=float)):
        return plain, 0
    try:
        distinct = pd.Series(seen.unique())
    except (TypeError, NotImplementedError):
        return "lists or other containers"
    count, is_numeric = len(distinct), seen.dtype.kind in "iuf"
    if count < 2 or (is_numeric and _is_constant(distinct.to_numpy(float))):
        # Whether it is missing may still say something.
        return (
            (as_labels, 2) if count == 1 and keeps_gaps and len(seen) < len(values) else _CONSTANT
        )
    is_mostly_distinct = count >= max(0.75 * len(seen), min(_FEWEST_LABELS, len(seen)))
    if is_numeric:
        numbers = distinct.to_numpy(float)
        if _LABEL.search(name) and (numbers == np.round(numbers)).all():
            return _ROW_LABELS if is_mostly_distinct else (as_labels, count)
        counts_rows = count == len(values) and numbers.min() in (0, 1) and seen.dtype.kind != "f"
        counts_rows = counts_rows and np.ptp(numbers) == count - 1 and count >= _FEWEST_LABELS
        return _ROW_LABELS if counts_rows and not (is_alone or _TIME.search(name)) else (plain, 0)
    if not is_category(plain, distinct.to_frame(name), numeric=False):
        return plain, 0
    is_declared = isinstance(values.dtype, pd.CategoricalDtype)
    if not is_declared and is_iso(distinct):
        return plain, 0
    is_number, is_date = (kind.mean() > 0.5 for kind in text_kinds(distinct.astype(str)))
    if (is_number or is_date) and not is_declared:
        if _LABEL.search(name):
            return _ROW_LABELS if is_mostly_distinct else (as_labels, count)
        # With many values it is a measurement, and reading it will say how to convert it.
        return (as_labels, count) if count <= _MOST_CODES and not is_mostly_distinct else (plain, 0)
    return _TEXT if is_mostly_distinct else (plain, count)


def _is_constant(numbers: np.ndarray) -> bool:
    return bool(np.isfinite(numbers).all() and np.ptp(numbers) <= 1e-15 * np.abs(numbers).max())
