"""Read a column of dates, never guessing which number is the day."""

import pandas as pd
import pyarrow as pa

from bqr._data.files.column import TextColumn
from bqr._data.files.spellings import CLOCK, DATE, MONTH_NAMED, MONTH_YEAR, YEAR_LAST, ZONE


def parse_iso_dates(cells: pd.Series) -> pd.Series | None:
    """Convert a column of nothing but ISO dates, many times faster than `parse_dates`."""
    try:
        written = pa.array(cells, pa.large_string())
        written[:100].cast(pa.timestamp("us"))  # Arrow tries every row before it reports a failure.
        dates = written.cast(pa.timestamp("us")).to_pandas()
    except pa.ArrowException:
        return None
    return dates if dates.notna().any() else None


def parse_dates(column: TextColumn, dayfirst: bool | None) -> pd.Series:
    """Return a timestamp for each value, in UTC if the values have time zones."""
    column.refuse(~column.matches(f"{DATE}(?:{CLOCK}(?:{ZONE})?)?"), "a date")
    zoned = column.matches(f"{DATE}{CLOCK}{ZONE}")
    if zoned.any() and not zoned.all():
        raise ValueError(
            f"{column.locate(~zoned)}, with no time zone, while other rows have one. "
            "Give a zone to all or to none."
        )
    utc = bool(zoned.any())
    dates = _year_first(column, dayfirst).str.upper()
    # The lenient parser would swap an impossible month with the day, so it sees none.
    possible = ~dates.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)")
    column.refuse(~possible, "a date in the same order as the others")
    worded = column.matches(rf"(?:{MONTH_NAMED}).*|.*(?:[ap]m|utc|gmt|,).*")
    parsed = pd.concat(
        pd.to_datetime(part, format=style, errors="coerce", utc=utc, cache=False).dt.as_unit("us")
        for part, style in [(dates[~worded], "ISO8601"), (dates[worded], "mixed")]
    ).sort_index()
    column.refuse(parsed.isna(), "a date")
    return parsed


def _year_first(column: TextColumn, dayfirst: bool | None) -> pd.Series:
    """Rewrite dates such as 31/01/2024 as 2024-01-31."""
    dates = column.values
    if column.matches(MONTH_YEAR).any():
        dates = dates.str.replace(f"^{MONTH_YEAR}$", r"\2-\1-01", regex=True)
    year_last = column.matches(rf"{YEAR_LAST}(?:\D.*)?")
    if not year_last.any():
        return dates
    first, second = (
        dates[year_last].str.replace(f"^{YEAR_LAST}.*", group, regex=True).astype(int)
        for group in (r"\1", r"\2")
    )
    if dayfirst is None:
        # 24-01-31 may also start with its year.
        short = column.matches(r"\d\d-\d\d-\d\d(?:\D.*)?")
        doubtful = (first != second) & (max(first.max(), second.max()) <= 12)
        if short.any() or doubtful.any():
            raise ValueError(
                f"{column.locate(short if short.any() else doubtful)}, and the order of day and "
                "month is ambiguous. Pass dayfirst=True for day, month, year or dayfirst=False "
                "for month, day, year, or write dates as 2024-01-31."
            )
        dayfirst = (first > 12).sum() >= (second > 12).sum()
    order = r"\3-\2-\1" if dayfirst else r"\3-\1-\2"
    turned = dates[year_last].str.replace(f"^{YEAR_LAST}", order, regex=True)
    # Two-digit years run from 1969 to 2068, as in POSIX.
    turned = turned.str.replace(r"^(69|[7-9]\d)-", r"19\1-", regex=True)
    return dates.mask(year_last, turned.str.replace(r"^(\d\d)-", r"20\1-", regex=True))
