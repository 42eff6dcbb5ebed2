"""Turn each kind of file into named columns, whose text is yet to be interpreted."""

import io
import re
import unicodedata
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException
from python_calamine import CalamineError

from bqr._data.files import layout
from bqr._data.files.spellings import decimal_marks, is_value
from bqr._errors import listing, unknown

_SKIP_HINT = "If titles stand above the column names, count their lines in skip_rows=."


@dataclass(frozen=True)
class Cells:
    """A table as stored, with the separator and the decimal marks that reading it showed."""

    table: pd.DataFrame
    sep: str | None = None
    marks: frozenset[str] = frozenset()


def read_text(
    path: Path,
    *,
    sep: str | None,
    decimal: str | None,
    encoding: str,
    skip_rows: int | None,
    text: list[str],
) -> Cells:
    """Read delimited or white-space columns."""
    lines = _decode(path, encoding).split("\n", (skip_rows or 0) + layout.HEAD_ROWS)[skip_rows:]
    head, rest = layout.uncomment_header(lines[: layout.HEAD_ROWS]), lines[layout.HEAD_ROWS :]
    if not "".join(head).strip():
        raise ValueError("The file is empty." if not skip_rows else "skip_rows= leaves no rows.")
    sep = sep or layout.find_separator(head)
    rows = layout.split(head, sep)
    at = _header_position(rows, skip_rows)
    header, body = rows[at], [row for row in rows[at + 1 :] if any(row)]
    if all(line.startswith('"') for line in head[at:] if line) and all(
        len(row) == len(header) + 1 for row in body
    ):
        header = ["", *header]  # R's write.table gives its row labels no cell in the header.
    width = max(map(len, [header, *body])) + 1  # One spare, for a separator that ends a row.
    names = _names(header, width)

    shown = [decimal_marks(cell) for row in body for cell in row]
    marks = frozenset(mark for found in shown if len(found) == 1 for mark in found)
    if decimal is None and (len(marks) == 1 or (sep == "," and not marks)):
        decimal = min(marks, default=".")
    # pandas converts numbers fastest, but only once the decimal mark is beyond doubt.
    verbatim = [j for j, name in enumerate(names) if name in text or decimal is None]

    spaced = sep == layout.WHITE_SPACE
    gaps = {j: [""] if spaced or name in text else ["", "NA"] for j, name in enumerate(names)}
    # Empty cells and lines stand in for the header and titles, so errors give true line numbers.
    top = sep.join(['""'] * width) + "\n" * ((skip_rows or 0) + at + 1)
    table = _parse(
        "\n".join([top + "\n".join(head[at + 1 :]), *rest]),
        sep,
        names=range(width),
        dtype=dict.fromkeys(verbatim, object),
        decimal=decimal or ".",
        na_values=gaps,
    )
    if spaced and (short := table[len(header) - 1].isna()).any():
        raise ValueError(
            f"Data row {short.argmax() + 1} has fewer values than the header has names. Write NA "
            f"for each gap and quote names that hold spaces, or give sep=. {_SKIP_HINT}"
        )
    return Cells(_label(table, names), sep, marks)


def read_workbook(path: Path, *, sheet: str | int | None, skip_rows: int | None) -> Cells:
    """Read one sheet of an Excel or OpenDocument workbook."""
    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            grids = {
                name: pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
                for name in _sheets(book.sheet_names, sheet)
            }
    except CalamineError as error:
        raise ValueError(
            f"This is not a readable workbook ({error}). Save it again, or end its name in .csv "
            "if it is text."
        ) from error
    heads = {
        name: [
            [str(cell).strip() for cell in row]
            for row in grid.iloc[skip_rows:].head(layout.HEAD_ROWS).to_numpy()
        ]
        for name, grid in grids.items()
    }
    filled = [name for name, rows in heads.items() if any(map(any, rows))]
    tables = [n for n in filled if sum(any(map(is_value, row)) for row in heads[n]) > 1] or filled
    if len(tables) > 1:
        raise ValueError(f"Several sheets hold data: {listing(tables)}. Choose one with sheet=.")
    if not tables:
        raise ValueError("The sheet is empty.")
    rows, grid = heads[tables[0]], grids[tables[0]]
    at = _header_position(rows, skip_rows)
    body = grid.iloc[(skip_rows or 0) + at + 1 :]
    body = body.mask(body.map(lambda cell: isinstance(cell, str) and not cell.strip()))
    return Cells(_label(body.dropna(how="all"), _names(rows[at], grid.shape[1])).infer_objects())


def read_parquet(path: Path) -> Cells:
    """Read a Parquet file, whose named index levels become columns."""
    try:
        table = pd.read_parquet(path)
    except ArrowException as error:
        raise ValueError(f"This is not readable Parquet ({error}). Save it again.") from error
    levels = [name for name in table.index.names if name is not None and name not in table]
    return Cells((table.reset_index(levels) if levels else table).rename(columns=str))


def _parse(content: str, sep: str, **options: Any) -> pd.DataFrame:
    parse = partial(
        pd.read_csv,
        sep=r"\s+" if sep == layout.WHITE_SPACE else sep,
        header=0,
        skipinitialspace=True,
        keep_default_na=False,
        low_memory=False,
        **options,
    )
    try:
        table = parse(io.BytesIO(content.encode()))
        if table.isna().all(axis="columns").any():
            # A row of bare separators is blank. A row of NA, or a lone "", holds missing values.
            blank = rf'\n(?:"")?(?:[ \t{re.escape(sep)}](?:"")?)+(?=\n|\Z)'
            table = parse(io.BytesIO(re.sub(blank, "\n", content).encode()))
    except pd.errors.ParserError as error:
        raise ValueError(
            f"The rows do not split into equal columns ({str(error).split('error: ')[-1].strip()})."
            " Look for a stray separator or an unclosed quote, or name the separator with sep=."
        ) from error
    return table


def _decode(path: Path, encoding: str) -> str:
    try:
        content = path.read_text(encoding=encoding)
    except LookupError as error:
        raise ValueError(f"Unknown encoding {encoding!r}. Try 'cp1252' or 'utf-16'.") from error
    except UnicodeError as error:
        raise ValueError(
            f"This is not {encoding} text ({error}). Save it as UTF-8, or name its encoding with "
            "encoding=, such as 'cp1252' or 'utf-16'."
        ) from error
    if "\0" in content:  # pandas would silently cut cells short there.
        raise ValueError(
            "The file holds NUL characters. Remove them, or name its encoding with encoding=, "
            "such as 'utf-16-le'."
        )
    return content


def _sheets(names: list[str], sheet: str | int | None) -> list[str]:
    if sheet is None:
        return names
    if isinstance(sheet, int) and 0 <= sheet < len(names):
        return [names[sheet]]
    if sheet not in names:
        raise unknown("sheet", sheet, names)
    return [str(sheet)]


def _header_position(rows: layout.Rows, skip_rows: int | None) -> int:
    first = next((i for i, row in enumerate(rows) if any(row)), None)
    if first is None:
        raise ValueError("The file is empty, apart from separators.")
    if skip_rows is not None:
        return first
    at = layout.find_header(rows)
    if all(is_value(cell) for cell in rows[at] if cell):
        raise ValueError(
            f"Found no column names: line {at + 1} holds {listing(rows[at])}. Add a row of names, "
            f"or pass skip_rows={at} if these are the names."
        )
    return at


def _names(header: list[str], width: int) -> list[str]:
    names = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in header]
    repeated = [name for name in dict.fromkeys(names) if name and names.count(name) > 1]
    if repeated:
        raise ValueError(
            f"Several columns are named {listing(repeated)}. Rename them. {_SKIP_HINT}"
        )
    return names + [""] * (width - len(names))


def _label(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name the columns, and drop those with neither a name nor a value."""
    columns: dict[str, pd.Series] = {}
    for j, name in enumerate(names):
        filled = table[j].notna()
        if not name and filled.any() and columns:
            row = filled.argmax()
            raise ValueError(
                f"Column {j + 1} has no name, but data row {row + 1} has the value "
                f"{table[j].iloc[row]} there. Name the column, quote values that hold the "
                f"separator, or give sep=. {_SKIP_HINT}"
            )
        if name or filled.any():
            columns[name or "Unnamed: 0"] = table[j]
    return pd.DataFrame(columns, copy=False)
