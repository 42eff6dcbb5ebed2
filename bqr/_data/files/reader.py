"""`read_table`: unpack the file, pick its format and put its name on every error."""

import csv
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bqr._data.files import formats
from bqr._data.files.compression import unpack
from bqr._data.files.options import Options
from bqr._data.files.values import interpret
from bqr._errors import MissingFileError, unknown, warn

_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\W*", re.IGNORECASE)


def read_table(
    path: str | os.PathLike[str],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | int | None = None,
    skip_rows: int | None = None,
    missing: str | float | Iterable[str | float] = (),
    text: str | Iterable[str] = (),
    columns: str | Iterable[str] | None = None,
    names: str | Iterable[str] | None = None,
    flags: str | Iterable[str] = (),
    censored: str | Iterable[str] = (),
) -> pd.DataFrame:
    """Read a CSV, TSV, white-space, Excel, Parquet or Feather file.

    The separator, header, decimal mark and date order are worked out from the file. Where it
    can be read in two ways, the error names the option that settles it.

    Parameters
    ----------
    path : path
        A local file. Its ending marks a workbook, Parquet or Feather; any other file is text.
        It may be compressed as ``.gz``, ``.bz2``, ``.xz``, ``.zst`` or ``.zip``.
    sep : str, optional
        The character between columns. A space stands for any run of white space.
    decimal : {".", ","}, optional
        The decimal mark. The other mark may then separate thousands.
    dayfirst : bool, optional
        Whether 01/02/2024 is the first of February.
    encoding : str, default "utf-8-sig"
        The encoding of a text file. The default is UTF-8, with or without a byte-order mark.
    sheet : str or int, optional
        A workbook's sheet, by name or by position from 0. The default is the one with data.
    skip_rows : int, optional
        The number of lines above the column names.
    missing : str, float or a list of them, optional
        Further spellings of a missing value, such as ``["refused", -999]``.
    text : str or list of str, optional
        Columns to keep as labels, whatever they look like.
    columns : str or list of str, optional
        The columns to return, in this order. The others may hold anything.
    names : str or list of str, optional
        A name for every column, in place of any that the file has.
    flags : str or list of str, optional
        Marks to drop from beside a number, such as ``"*"`` for the estimate ``129.8*``.
    censored : str or list of str, optional
        Columns with limits such as ``<0.5`` and ``>2400``. The column ``lead`` then holds the
        numbers, and a new ``lead_status`` holds "left", "none" or "right", for the response
        ``censored(lead, lead_status)``.

    Returns
    -------
    pandas.DataFrame
        Columns of numbers, dates, durations, booleans and labels, with rows numbered from 0.

    Raises
    ------
    ValueError
        If the file is missing, unreadable or ambiguous, or has a word among numbers or dates.
    """
    options = Options(
        sep=sep,
        decimal=decimal,
        dayfirst=dayfirst,
        encoding=encoding,
        sheet=sheet,
        skip_rows=skip_rows,
        missing=missing,
        text=text,
        columns=columns,
        names=names,
        flags=flags,
        censored=censored,
    )
    if options.columns == []:
        raise ValueError("columns= is empty. Name some columns, or leave it out to read all.")
    return read_file(path, options)


def read_file(path: str | os.PathLike[str], options: Options) -> pd.DataFrame:
    """Do the work of `read_table`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of a file; got {type(path).__name__}.")
    file = Path(path).expanduser()
    try:
        cells = _read_cells(file, options)
        for option in ("text", "censored", "columns"):
            for name in getattr(options, option) or ():
                if name not in cells.table and name not in options.optional:
                    raise unknown(f"column in {option}=:", name, cells.table.columns)
        if not len(cells.table):
            raise ValueError(
                "The file has no rows of data below its column names. If that line is data, give "
                "names=."
            )
        table = _without_total(cells.table, options.text)
        if options.columns is not None:
            table = table[[name for name in options.columns if name in table]]
        return interpret(replace(cells, table=table), options)
    except FileNotFoundError as error:
        raise MissingFileError(
            f"There is no file {str(file)!r}. Check the name and the folder."
        ) from error
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {file}. {error}") from error


def _read_cells(file: Path, options: Options) -> formats.Cells:
    source, ending = unpack(file)
    for name, applies in [
        ("sep", ending not in {*_WORKBOOKS, *formats.COLUMNAR}),
        ("sheet", ending in _WORKBOOKS),
        ("skip_rows", ending not in formats.COLUMNAR),
        ("names", ending not in formats.COLUMNAR),
    ]:
        if getattr(options, name) is not None and not applies:
            raise ValueError(f"{name}= does not apply to a {ending or 'text'} file. Leave it out.")
    if ending in formats.COLUMNAR:
        return formats.read_columnar(source, options, formats.COLUMNAR[ending])
    return (formats.read_workbook if ending in _WORKBOOKS else formats.read_text)(source, options)


def _without_total(table: pd.DataFrame, text: list[str]) -> pd.DataFrame:
    """Drop a last row that sums up the others, which would pass for a huge observation."""
    for name, cell in table.iloc[-1].dropna().head(1).items():
        summary = name not in text and len(table) > 2 and _TOTAL.fullmatch(str(cell).strip())
        if summary and (table[name] == cell).sum() == 1:
            warn(f"The last row, {cell!r}, is left out as a summary. text={[name]} keeps it.")
            return table.iloc[:-1]
    return table
