"""Decide what each column of text holds, and convert it."""

import re
import sys

import numpy as np
import pandas as pd

from bqr._data.expressions import quote
from bqr._data.files.column import TextColumn
from bqr._data.files.dates import parse_dates, parse_iso_dates
from bqr._data.files.formats import Cells
from bqr._data.files.options import Options
from bqr._data.files.spellings import (
    ABOVE,
    AMOUNT,
    ANY_NUMBER,
    BELOW,
    CLOCK,
    DATE,
    DURATION,
    FLAG,
    LIMIT,
    MEASUREMENT,
    NUMBER,
    SIGN,
    UNSTATED_LIMIT,
)
from bqr._data.tables import numpy_integers, with_numpy_integers
from bqr._errors import listing, warn

_MOST_LABELS_COMPARED = 10_000


def interpret(cells: Cells, options: Options) -> pd.DataFrame:
    """Give every column its type."""
    table = cells.table.reset_index(drop=True)
    codes = missing_codes(options.missing)
    numbers: list[tuple[TextColumn, set[str]]] = []
    sides: dict[str, pd.Series] = {}
    for name in map(str, table):
        stored = table[name]
        if name in options.text:
            table[name] = as_labels(stored)
        elif stored.dtype == object or isinstance(
            stored.dtype,
            pd.StringDtype | pd.CategoricalDtype if name in options.censored else pd.StringDtype,
        ):
            if not options.missing and (dates := parse_iso_dates(stored)) is not None:
                table[name] = dates
                continue
            column = TextColumn(stored, options)
            if name in options.censored:
                sides[name] = _split_limits(column)
            if marks := _possible_marks(column, options.decimal):
                numbers.append((column, marks))
            else:
                table[name] = _parse_other(column, options.dayfirst)
        elif stored.dtype.kind in "iuf" and len(codes):
            table[name] = stored.mask(stored.isin(codes))

    shown = cells.marks.union(*(marks for _, marks in numbers if len(marks) == 1))
    for column, marks in numbers:
        mark = min(marks) if len(marks) == 1 else _settle_mark(column, shown, cells.sep)
        digits = column.values.str.replace(r"[ '’,]" if mark == "." else r"[ '’.]", "", regex=True)
        parsed = _parse_numbers(column, digits.str.replace(mark, "."))
        table[column.name] = parsed.mask(parsed.isin(codes))
    table = with_numpy_integers(table)
    for name, status in options.statuses.items():
        if table[name].dtype.kind not in "iuf":
            raise ValueError(f"Column {name!r} does not hold numbers. Leave it out of censored=.")
        if status in table:
            raise ValueError(
                f"censored= adds a column {status!r}, and the file has one. Rename it."
            )
        side = pd.Series(sides.get(name, "none"), table.index).where(table[name].notna())
        table.insert(list(table).index(name) + 1, status, _strings(side))
    _warn_about_date_numbers(table)
    return table


def missing_codes(spellings: list[str]) -> pd.Series:
    """Pick the numbers from the spellings of a missing value."""
    return pd.to_numeric(pd.Series(spellings, dtype=object), errors="coerce").dropna()


def as_labels(cells: pd.Series) -> pd.Series:
    """Turn a column of any type into text."""
    # As objects, since map would hand over nullable integers as floats.
    return _strings(cells.astype(object).map(_label, na_action="ignore"))


def _parse_numbers(column: TextColumn, written: pd.Series) -> pd.Series:
    """Parse a column's distinct numbers. Integers that a float would round stay exact."""
    if (
        written.str.len().max() <= sys.float_info.dig
        or not written.str.fullmatch(r"[-+]?\d+").all()
    ):
        return column.spread(pd.to_numeric(written.astype(object)))
    integers = pd.Series(list(map(int, written)), written.index, dtype=object)
    # A last gap keeps the type nullable, for the codes of missing= that are yet to be masked.
    return column.spread(numpy_integers(integers.reindex([*integers.index, -1])))


def _split_limits(column: TextColumn) -> pd.Series:
    """Take the < and > off a column's limits, and return the side on which each row is censored."""
    below, above = (column.matches(side + ANY_NUMBER) for side in (BELOW, ABOVE))
    bare = column.values.str.replace(f"^(?:{BELOW}|{ABOVE})", "", regex=True)
    column.values = bare.where(below | above, column.values)
    sides = np.select([below, above], ["left", "right"], "none")
    return column.spread(pd.Series(sides, column.values.index))


def _limits_remedy(name: str) -> str:
    return (
        f"Pass censored={[name]} to read limits as a value and a status, and fit the response "
        f"censored({quote(name)}, {quote(name + '_status')})."
    )


def _refuse_qualified(column: TextColumn) -> None:
    """Raise at limits and marked estimates, which are data and must not be called missing."""
    labels = f"If the column holds labels, pass text={[column.name]}."
    if (limits := column.matches(f"{LIMIT}(?: ?(?:{FLAG}))?") & ~column.matches(ANY_NUMBER)).any():
        remedy = (
            _limits_remedy(column.name)
            if column.matches(LIMIT).any()
            else "Drop its mark with flags=."
        )
        raise ValueError(f"{column.locate(limits)}, which is a limit. {remedy} {labels}")
    if (unstated := column.matches(UNSTATED_LIMIT)).any():
        raise ValueError(
            f"{column.locate(unstated)}, which gives no limit. Leaving such rows out would bias "
            f"the quantiles, so write the limit, as in <0.5. {_limits_remedy(column.name)} {labels}"
        )
    if (flagged := column.matches(f"{ANY_NUMBER} ?(?:{FLAG})|(?:{FLAG}) ?{ANY_NUMBER}")).any():
        written = column.written[flagged.index[flagged]]
        flags = sorted({re.sub(r"[-+−]?[\d.,' ]*\d\.?", "", cell).strip() for cell in written})
        raise ValueError(
            f"{column.locate(flagged)}, a number with a mark. Pass flags={flags} to keep such "
            f"numbers without their marks, and list any words for a gap in missing=. {labels}"
        )


def _possible_marks(column: TextColumn, decimal: str | None) -> set[str]:
    """Return the decimal marks that make every value a number; none if it is another kind."""
    fits = {mark: column.matches(pattern) for mark, pattern in NUMBER.items()}
    numeric = fits["."] | fits[","]
    if not numeric.all():
        signed = column.matches(f"{ANY_NUMBER} ?{SIGN}")
        # With no plain number beside them, <50 and >50 may be the labels of two groups.
        limits = column.matches(f"{LIMIT}|{UNSTATED_LIMIT}") & bool(numeric.any())
        if not column.mostly(numeric | signed | limits):
            return set()
        _refuse_qualified(column)
    elif numeric.empty:
        return set()
    column.refuse(~numeric, "a number")
    marks = {mark for mark in decimal or NUMBER if fits[mark].all()}
    if not marks:
        mark = decimal or max(fits, key=lambda mark: fits[mark].sum())
        raise ValueError(
            f"{column.locate(~fits[mark])}, which is not a number with the decimal mark {mark!r}. "
            "Use one mark in the whole column, and name it with decimal=."
        )
    return marks


def _settle_mark(column: TextColumn, shown: frozenset[str], sep: str | None) -> str:
    """Choose between 1.234 and 1,234 from the rest of the file, or ask."""
    marked = column.matches(".*[.,].*")
    if not marked.any():
        return "."
    points = column.matches(r".*\..*").any()
    # Between commas, a quoted "1,2" may be a list, which says nothing about 1.234 elsewhere.
    if len(shown) == 1 and not (sep == "," and points and "," in shown):
        return min(shown)
    # Semicolons, or 950 beside 1.234, suggest points between thousands. Otherwise they are decimal.
    if points and "," not in shown and sep != ";" and marked.all():
        return "."
    raise ValueError(
        f"{column.locate(marked)}, which is ambiguous: the mark may be decimal or separate "
        "thousands. Name the file's decimal mark with decimal='.' or decimal=','."
    )


def _parse_other(column: TextColumn, dayfirst: bool | None) -> pd.Series:
    if column.labels.empty:
        return column.spread(pd.Series(dtype=float))
    if column.rows and column.values.isin(["true", "false"]).all():
        flags = column.spread((column.values == "true").astype("boolean"))
        return flags if flags.hasnans else flags.astype(bool)
    if column.mostly(column.matches(f"{DATE}(?:{CLOCK}.*)?")):
        return column.spread(parse_dates(column, dayfirst))
    if column.mostly(column.matches(DURATION)):
        column.refuse(~column.matches(DURATION), "a duration")
        return column.spread(pd.to_timedelta(column.values))
    if column.mostly(column.matches(AMOUNT)):
        column.refuse(~column.matches(ANY_NUMBER), "a plain number")
    _warn_about_labels(column)
    return column.spread(_strings(column.written[column.labels.index]))


def _warn_about_labels(column: TextColumn) -> None:
    remedy = f"Correct the file, or pass text={[column.name]} if that is meant."
    numeric, measured = column.matches(ANY_NUMBER), column.matches(MEASUREMENT)
    if numeric.any() or column.mostly(measured):
        place = column.locate(numeric if numeric.any() else measured)
        limits = f" {_limits_remedy(column.name)}" * bool(column.matches(LIMIT).any())
        warn(
            f"{place}, but is read as labels because not all of it is plain numbers. "
            f"{remedy}{limits}"
        )
    if len(column.labels) <= _MOST_LABELS_COMPARED:
        written = column.written[column.labels.index].drop_duplicates()
        alike = written[column.labels[written.index].str.rstrip(".").duplicated(keep=False)]
        if len(alike):
            warn(
                f"Column {column.name!r} has labels that are spelled almost alike and count as "
                f"different: {listing(alike)}. {remedy}"
            )


def _warn_about_date_numbers(table: pd.DataFrame) -> None:
    """Point out spreadsheet day counts, and 20240131, whose months would be unevenly spaced."""
    for name, cells in table.filter(regex=r"(?i)(?:^|[\W_])date$").select_dtypes("number").items():
        known = cells.dropna()
        if len(known) and (known.between(1e4, 8e4).all() or known.between(1e7, 3e7).all()):
            warn(
                f"Column {name!r} holds numbers such as {known.iloc[0]} and is read as numbers. "
                "Write them as 2024-01-31 to have dates."
            )


def _label(cell: object) -> str:
    """Write a whole number with no point, as a gap in its column would otherwise add one."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _strings(labels: pd.Series) -> pd.Series:
    """Use the type that the installed pandas gives to text."""
    return labels.astype(str).mask(labels.isna())
