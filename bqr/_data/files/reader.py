"""`read_table`: check the options, pick the format and put the file's name on every error."""

import csv
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bqr._data.files import formats
from bqr._data.files.layout import WHITE_SPACE
from bqr._data.files.values import interpret
from bqr._errors import MissingFileError, unknown, warn

_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_PARQUET = {".parquet", ".pq"}
_SEPARATOR_NAMES = {r"\t": "\t", r"\s+": WHITE_SPACE}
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
) -> pd.DataFrame:
    """Read a CSV, TSV, white-space, Excel or Parquet file.

    The separator, header, decimal mark and date order are worked out from the file. Where it
    can be read in two ways, the error names the option that settles it.

    Parameters
    ----------
    path : path
        A local file. Its ending marks a workbook or Parquet; any other file is text.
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

    Returns
    -------
    pandas.DataFrame
        Columns of numbers, dates, durations, booleans and labels, with rows numbered from 0.

    Raises
    ------
    ValueError
        If the file is missing, unreadable or ambiguous, or has a word among numbers or dates.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of a file; got {type(path).__name__}.")
    file = Path(path).expanduser()
    ending = file.suffix.lower()
    sep = _SEPARATOR_NAMES.get(sep, sep) if isinstance(sep, str) else sep
    _check_options(ending, sep, decimal, dayfirst, sheet, skip_rows)
    labels = _as_list(text)
    try:
        if ending in _WORKBOOKS:
            cells = formats.read_workbook(file, sheet=sheet, skip_rows=skip_rows)
        elif ending in _PARQUET:
            cells = formats.read_parquet(file)
        else:
            cells = formats.read_text(
                file, sep=sep, decimal=decimal, encoding=encoding, skip_rows=skip_rows, text=labels
            )
        for name in labels:
            if name not in cells.table:
                raise unknown("column in text=:", name, cells.table.columns)
        if cells.table.empty:
            raise ValueError("The file has no rows of data below its column names.")
        cells = replace(cells, table=_without_total(cells.table, labels))
        return interpret(
            cells, decimal=decimal, dayfirst=dayfirst, missing=_as_list(missing), text=labels
        )
    except FileNotFoundError as error:
        raise MissingFileError(
            f"There is no file {str(file)!r}. Check the name and the folder."
        ) from error
    except (OSError, ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {file}. {error}") from error


def _check_options(
    ending: str, sep: object, decimal: object, dayfirst: object, sheet: object, skip_rows: object
) -> None:
    if sep is not None and not (isinstance(sep, str) and re.fullmatch(r"[\t !#-~]", sep)):
        raise ValueError(f"sep must be one character, such as ';' or '\\t'; got {sep!r}.")
    if decimal not in (None, ".", ","):
        raise unknown("decimal mark", decimal, ".,")
    if dayfirst not in (None, True, False):
        raise TypeError(f"dayfirst must be True or False; got {dayfirst!r}.")
    if skip_rows is not None and not (isinstance(skip_rows, int | np.integer) and skip_rows >= 0):
        raise ValueError(f"skip_rows must be a count of lines, 0 or more; got {skip_rows!r}.")
    for name, value, applies in [
        ("sep", sep, ending not in _WORKBOOKS | _PARQUET),
        ("sheet", sheet, ending in _WORKBOOKS),
        ("skip_rows", skip_rows, ending not in _PARQUET),
    ]:
        if value is not None and not applies:
            raise ValueError(f"{name}= does not apply to a {ending or 'text'} file. Leave it out.")


def _as_list(items: object) -> list[str]:
    several = isinstance(items, Iterable) and not isinstance(items, str)
    return [str(item) for item in (items if several else [items]) if item is not None]  # type: ignore


def _without_total(table: pd.DataFrame, text: list[str]) -> pd.DataFrame:
    """Drop a last row that sums up the others, which would pass for a huge observation."""
    for name, cell in table.iloc[-1].dropna().head(1).items():
        summary = name not in text and len(table) > 2 and _TOTAL.fullmatch(str(cell).strip())
        if summary and (table[name] == cell).sum() == 1:
            warn(f"The last row, {cell!r}, is left out as a summary. text={[name]} keeps it.")
            return table.iloc[:-1]
    return table
