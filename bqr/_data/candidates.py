"""Columns that could be a ``cluster=`` or a ``serial=``, kept to check the residuals against.

They may lie outside the formula. The work is bounded, however long or wide the table is.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bqr._data.tables import plain, plain_index, raw

_ID = re.compile(r"(\b|_)(?i:id)(\b|_)|[a-z](Id|ID)\b")
_UNIT = re.compile(
    r"(\b|_)(subj(ect)?|patient|participant|person|household|family|school|site|station|firm|"
    r"cluster|psu|batch)([\W_]?(code|key|name|no|num(ber)?))?$",
    re.IGNORECASE,
)
"""A name that ends in a sampling unit. In ``family_size``, another word says what it holds."""
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_SCREENED, _MOST_KEPT, _ROWS_SCREENED = 40, 6, 2000
FEWEST_LEVELS, _FEWEST_IF_NAMED = 13, 5
"""A column with fewer levels, such as the month, is a covariate that was left out."""
_MOST_MISSING = 1 / 6
"""Declaring a column drops the rows that lack it. Losing more than this share adds over a fifth to
a variance, which is more than the least dependence that is reported."""
_STRIDE, _WINDOW = 100, 200
"""Of a long table, rows are kept if they lie among so many values of every hundredth row."""


class Candidate(NamedTuple):
    """A column at some `rows`, as `codes` that follow the order of its values.

    `kind` is "time", "label", or "integer" for numbers that may be labels or measurements.
    """

    name: str
    kind: str
    rows: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, name: str, kind: str, values: np.ndarray) -> "Candidate":
        """Summarise numbers, with NaN for a gap. Rows that share a value stay together."""
        wanted = values == values
        if len(values) > _STRIDE * _WINDOW and (some := values[wanted][::_STRIDE]).size:
            some = np.unique(some)
            window = some[max(len(some) - _WINDOW, 0) // 2 :][:_WINDOW]
            wanted = (values >= window[0]) & (values <= window[-1])
        (rows,) = wanted.nonzero()
        rows = rows[:: 1 + len(rows) // (2 * _STRIDE * _WINDOW)].copy()
        order, codes = (values := values[rows]).argsort(), np.zeros(len(rows), np.intp)
        codes[order[1:]] = (values[order[1:]] != values[order[:-1]]).cumsum()
        return cls(name, kind, rows, codes)


def find_candidates(
    table: pd.DataFrame, kept: np.ndarray, used: Collection[str]
) -> list[Candidate]:
    """Find dates and identifiers in the index, and in the columns that the model has not `used`."""
    found: list[Candidate] = []
    some: np.ndarray | None = None
    if (rows := len(table)) > 2 * _ROWS_SCREENED:
        # A run of rows shows clusters that are stored together, and a sample shows the others.
        rest = np.random.default_rng(0).choice(rows - _ROWS_SCREENED, _ROWS_SCREENED, replace=False)
        some = np.r_[:_ROWS_SCREENED, _ROWS_SCREENED + rest]
    for name, values in _likeliest_first(table, used):
        # A named identifier may repeat too seldom for a sample to show it.
        if some is None or _is_named(name) or _read(name, values[some], slice(None)):
            found += filter(None, [_read(name, values, kept)])
        if len(found) == _MOST_KEPT:
            break
    return found


def _is_named(name: str) -> bool:
    """Say whether a column is named as an identifier is."""
    return bool(_ID.search(name) or _UNIT.search(name))


def _likeliest_first(table: pd.DataFrame, used: Collection[str]) -> Iterator[tuple[str, Any]]:
    if not isinstance(table.index, pd.RangeIndex):
        for level, name in enumerate(table.index.names):
            if name not in used:
                yield (
                    str(name or "index"),
                    raw(plain_index(table.index.get_level_values(level))),
                )
    names, ranked = table.columns.tolist(), []
    if any(name not in used for name in names):
        for position, (name, dtype) in enumerate(zip(names, table.dtypes.array, strict=True)):
            is_likely = dtype.kind == "M" or _is_named(str(name))
            if name not in used and (is_likely or dtype.kind in "iuOU"):
                ranked.append((not is_likely, position, name))
    for _, position, name in sorted(ranked)[:_MOST_SCREENED]:
        values = table[name] if table.columns.is_unique else table.iloc[:, position]
        yield str(name), raw(plain(values))


def _read(name: str, values: Any, rows: np.ndarray | slice) -> Candidate | None:
    """Summarise a column, if it holds dates, or enough levels of which some repeat."""
    kind = "label"
    if isinstance(values, np.ndarray):
        numbers, kind = values, "integer"
    elif isinstance(values, pd.arrays.DatetimeArray | pd.arrays.PeriodArray):
        numbers, kind = np.where(values.isna(), np.nan, values.view("i8")), "time"
    else:
        try:
            codes, levels = values.factorize()
        except (TypeError, NotImplementedError):  # Lists and other containers are no labels.
            return None
        if len(levels) < _FEWEST_IF_NAMED:
            return None
        if _ISO_DATE.match(str(levels[0])):
            codes, kind = (
                np.where(codes < 0, -1, levels.astype(str).argsort().argsort()[codes]),
                "time",
            )
        elif values.dtype.kind in "iu" or getattr(values.dtype, "ordered", False):
            codes, kind = np.where(codes < 0, -1, levels.argsort().argsort()[codes]), "integer"
        numbers = np.where(codes < 0, np.nan, codes)
    if pd.isna(numbers := numbers[rows]).mean() > _MOST_MISSING:
        return None
    # Numbers under a name such as "school" may as well be years of it.
    found = Candidate.of(name, "label" if _ID.search(name) and kind != "time" else kind, numbers)
    count = found.codes.max(initial=-1) + 1
    enough = count >= (_FEWEST_IF_NAMED if _is_named(name) else FEWEST_LEVELS)
    return found if enough and (kind == "time" or count < len(found.rows)) else None
