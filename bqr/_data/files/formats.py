"""Turn each kind of file into named columns, whose text is yet to be interpreted."""

import io
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException, feather, parquet
from python_calamine import CalamineError, CalamineSheet, SheetTypeEnum, load_workbook

from bqr._data.files.layout import HEAD_ROWS, SAMPLE_ROWS, Layout, find_separator, split
from bqr._data.files.options import WHITE_SPACE, Options
from bqr._data.files.spellings import COMMENT, decimal_marks, is_entry, is_gap, is_value
from bqr._data.tables import from_arrow
from bqr._errors import listing, unknown, warn

Source = Path | io.BytesIO

COLUMNAR = {".parquet": "Parquet", ".pq": "Parquet", ".feather": "Feather", ".arrow": "Feather"}
_SKIP_HINT = "If titles stand above the column names, count their lines in skip_rows=."


@dataclass(frozen=True)
class Cells:
    """A table as stored, with the separator and the decimal marks that reading it showed."""

    table: pd.DataFrame
    sep: str | None = None
    marks: frozenset[str] = frozenset()


def read_text(source: Source, options: Options) -> Cells:
    """Read delimited or white-space columns."""
    content, skipped = _decode(source, options.encoding), options.skip_rows or 0
    content = "".join(content.split("\n", skipped)[skipped:])
    # However many comments open the file, only the last few can hold the names.
    opening = re.match(rf"(?:(?:{COMMENT}.*)?\n)*+", content)
    passed = max(0, content.count("\n", 0, opening.end() if opening else 0) - SAMPLE_ROWS)
    lines, skipped = content.split("\n", passed + HEAD_ROWS)[passed:], skipped + passed
    head = lines[:HEAD_ROWS]
    if not "".join(head).strip():
        raise ValueError("skip_rows= leaves no rows." if skipped else "The file is empty.")
    sep = options.sep or find_separator(head)
    rows, spaced = split(head, sep), sep == WHITE_SPACE
    layout = Layout(rows, skipped, options, spaced=spaced)
    header, start = layout.names, layout.start
    body = [row for row in rows[start : start + 2 * SAMPLE_ROWS] if any(row)]
    if all(line.startswith('"') for line in head[start - 1 :] if line) and all(
        len(row) == len(header) + 1 for row in body
    ):
        header = ["", *header]  # R's write.table gives its row labels no cell in the header.
    width = max(map(len, [header, *body])) + 1  # One spare, for a separator that ends a row.
    names = _names(header, width, options)

    shown = [decimal_marks(cell) for row in body for cell in row]
    marks = frozenset(mark for found in shown if len(found) == 1 for mark in found)
    decimal = options.decimal
    if decimal is None and (len(marks) == 1 or (sep == "," and not marks)):
        decimal = min(marks, default=".")
    # pandas converts numbers fastest, but only once the decimal mark is beyond doubt.
    labels = [j for j, name in enumerate(names) if name in options.text]
    # Empty cells and lines stand in for the header and titles, so errors give true line numbers.
    top = sep.join(['""'] * width) + "\n" * max(1, skipped + start)
    table = _parse(
        top + _without_notes("\n".join(lines[start:]), sep, layout),
        sep,
        names=range(width),
        usecols=range(width) if spaced else None,  # A remark may run to any number of words.
        dtype=dict.fromkeys(labels if decimal else range(width), object),
        decimal=decimal or ".",
        na_values={j: [""] if spaced or j in labels else ["", "NA"] for j in range(width)},
    )
    if spaced and (short := table[len(header) - 1].isna()).any():
        raise ValueError(
            f"Data row {short.argmax() + 1} has fewer values than the header has names. Write NA "
            f"for each gap and quote names that hold spaces, or give names= or sep=. {_SKIP_HINT}"
        )
    if spaced:
        _clear_remarks(table, len(header))
    return Cells(_label(table, names, options), sep, marks)


def read_workbook(source: Source, options: Options) -> Cells:
    """Read one sheet of an Excel or OpenDocument workbook."""
    try:
        # Given a stream, calamine finds the format from the content and not from the name.
        stream = source.open("rb") if isinstance(source, Path) else source
        with stream, load_workbook(stream) as book:
            sheets = [s.name for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            grids = {
                name: _grid(book.get_sheet_by_name(name, load_merged_cells=False))
                for name in _sheets(sheets, options.sheet)
            }
    except CalamineError as error:
        raise ValueError(
            f"This is not a readable workbook ({error}). Save it again, or end its name in .csv "
            "if it is text."
        ) from error
    skipped = options.skip_rows or 0
    heads = {name: _written(grid.iloc[skipped:].head(HEAD_ROWS)) for name, grid in grids.items()}
    filled = [name for name, rows in heads.items() if any(map(any, rows))]
    tables = [n for n in filled if sum(any(map(is_value, row)) for row in heads[n]) > 1] or filled
    if len(tables) > 1:
        raise ValueError(f"Several sheets hold data: {listing(tables)}. Choose one with sheet=.")
    if not tables:
        raise ValueError("The sheet is empty.")
    layout = Layout(heads[tables[0]], skipped, options)
    body = grids[tables[0]].iloc[skipped + layout.start :]
    body = body.head(len(body) - layout.count_notes(_written(body.tail(SAMPLE_ROWS))))
    body = body.mask(body.map(lambda cell: isinstance(cell, str) and not cell.strip()))
    names = _names(layout.names, body.shape[1], options)
    table = _label(body.dropna(how="all"), names, options).infer_objects()
    # The unit of dates read from text. pandas 2 would choose nanoseconds.
    return Cells(table.astype(dict.fromkeys(table.select_dtypes("datetime"), "datetime64[us]")))


def read_columnar(source: Source, options: Options, kind: str) -> Cells:
    """Read a Parquet or Feather file, whose named index levels become columns."""
    read, stored = parquet.read_pandas if kind == "Parquet" else feather.read_table, None
    if options.columns:
        # If a name is wrong, the whole file is read, so that the error can list the right ones.
        with suppress(ArrowException, KeyError, ValueError):
            stored = read(source, columns=list(dict.fromkeys(options.columns + options.text)))
    try:
        table = from_arrow(read(source) if stored is None else stored)
    except ArrowException as error:
        raise ValueError(f"This is not readable {kind} ({error}). Save it again.") from error
    levels = [name for name in table.index.names if name is not None and name not in table]
    return Cells((table.reset_index(levels) if levels else table).rename(columns=str))


def _grid(sheet: CalamineSheet) -> pd.DataFrame:
    rows = sheet.to_python(skip_empty_area=False)
    return pd.DataFrame([list(map(_cell, row)) for row in rows], dtype=object)


def _cell(value: Any) -> Any:
    """Undo a workbook's storage, which makes every number a float and midnight a bare date."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return datetime(value.year, value.month, value.day) if type(value) is date else value


def _written(grid: pd.DataFrame) -> list[list[str]]:
    return [[str(cell).strip() for cell in row] for row in grid.to_numpy()]


def _without_notes(body: str, sep: str, layout: Layout) -> str:
    """Blank the comments among the rows of data, and cut off the notes below them."""
    if "#" in body and (layout.valued or len(layout.names) > 1):
        # Where the first column holds labels, "# 5,1" may be a row.
        anything = 0 in layout.valued
        comment = f"{COMMENT}.*" if anything else rf"#(?: [^\n{re.escape(sep.strip())}]*)?"
        if re.search(f"(?m)^{comment}$", body):
            body = re.sub(f'(?m)("[^"]*")|^{comment}$', r"\1", body)
    last = body.rsplit("\n", SAMPLE_ROWS)[-SAMPLE_ROWS:]
    # Each line is cut alone, and one with an odd quote may end a cell that began above it.
    notes = layout.count_notes(
        [
            ["0"] * len(layout.names) if line.count('"') % 2 else split([line], sep)[0]
            for line in last
        ]
    )
    return body.rsplit("\n", notes)[0]


def _clear_remarks(table: pd.DataFrame, named: int) -> None:
    """Empty the words, such as Provisional, that follow a row's last number."""
    ends = table.loc[table[named].notna(), [named - 1, named]].astype(str)
    remark = [
        (is_entry(last) or is_gap(last)) and word[0].isalpha() and not is_entry(word)
        for last, word in ends.to_numpy()
    ]
    if remark and all(remark):
        warn(f"Remarks after the last column are left out: {listing(ends[named].unique())}.")
        table[table.columns[named:]] = None


def _parse(content: str, sep: str, **options: Any) -> pd.DataFrame:
    parse = partial(
        pd.read_csv,
        sep=r"\s+" if sep == WHITE_SPACE else sep,
        header=0,
        skipinitialspace=True,
        keep_default_na=False,
        low_memory=False,
        dtype_backend="numpy_nullable",  # Or a gap would round a column of long integers.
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
    floats = [j for j, kind in table.dtypes.items() if kind.kind == "f"]
    flags = [j for j, kind in table.dtypes.items() if kind.kind == "b" and not table[j].hasnans]
    return table.astype(dict.fromkeys(floats, float) | dict.fromkeys(flags, bool))


def _decode(source: Source, encoding: str) -> str:
    try:
        stored = io.BytesIO(source.read_bytes()) if isinstance(source, Path) else source
        with io.TextIOWrapper(stored, encoding) as stream:
            content = stream.read()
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


def _names(header: list[str], width: int, options: Options) -> list[str]:
    names = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in header]
    repeated = [name for name in dict.fromkeys(names) if name and names.count(name) > 1]
    if repeated := list(filter(options.wants, repeated)):
        raise ValueError(
            f"Several columns are named {listing(repeated)}. Rename them with names=, or leave "
            f"them out of "
            f"columns=. {_SKIP_HINT}"
        )
    return names + [""] * (width - len(names))


def _label(table: pd.DataFrame, names: list[str], options: Options) -> pd.DataFrame:
    """Name the columns, and drop those with neither a name nor a value."""
    columns: dict[str, pd.Series] = {}
    for j, name in enumerate(names):
        filled = table[j].notna()
        if not name and columns and not options.wants(name) and any(names[j:]):
            continue
        if not name and filled.any() and columns:
            row = filled.argmax()
            raise ValueError(
                f"Column {j + 1} has no name, but data row {row + 1} has the value "
                f"{table[j].iloc[row]} there. Give names=, quote values that hold the "
                f"separator, or give sep=. {_SKIP_HINT}"
            )
        if name or filled.any():
            columns[name or "Unnamed: 0"] = table[j]
    return pd.DataFrame(columns, copy=False)
