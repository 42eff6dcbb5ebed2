"""A folder of Parquet files as one Dask DataFrame."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import ArrowException, parquet

from bqr._data.files.formats import COLUMNAR
from bqr._data.files.options import Options
from bqr._data.files.values import as_labels, missing_codes
from bqr._errors import listing, unknown

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
FOLDER_OPTIONS = {"missing", "text"}
"""The others say how to read text, which is settled from a whole column and not from a part."""


def read_folder(folder: Path, options: Options) -> Any:
    """Read `options.columns` lazily, with their stored types. ``site=a/`` gives a column too."""
    try:
        import dask.dataframe as dd
    except ImportError as error:
        raise ValueError(
            f"{folder} is a folder, which is read by Dask ({error}). Install bqr with its extra, "
            f"as bqr[dask], or name one file."
        ) from error
    try:
        stored = _stored_columns(folder)
        hive = {"partitioning": {"flavor": "hive", "schema": _folder_columns(stored)}}
        table = dd.read_parquet(folder, index=False, parquet_file_extension=None, dataset=hive)
        names = []
        for name in dict.fromkeys([*(options.columns or ()), *options.text]):
            # A column that no file stores comes from the names of the folders.
            lacking = [file for file, own in stored.items() if name not in own]
            if 0 < len(lacking) < len(stored):
                raise ValueError(
                    f"The column {name!r} is in some files, and not in "
                    f"{listing(map(str, lacking))}. Give "
                    f"all the files the same columns."
                )
            if name in table.columns:
                names.append(name)
            elif name not in options.optional:
                raise unknown("column", name, table.columns)
    except (OSError, ValueError, ArrowException) as error:
        raise ValueError(f"Cannot read {folder}. {error}") from error
    table = table[names]
    if options.missing or options.text:
        table = table.map_partitions(_recoded, options.missing, options.text)
    return table


def _stored_columns(folder: Path) -> dict[Path, set[str]]:
    """Check every file now, since Dask looks at the first and meets the others mid-fit."""
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    # Arrow passes over these, such as Spark's _SUCCESS and its hidden checksums.
    files = [file for file in found if not any(part[0] in "._" for part in file.parts)]
    if others := [str(file) for file in files if COLUMNAR.get(file.suffix.lower()) != "Parquet"]:
        raise ValueError(
            f"A folder must hold only files named *.parquet, and this one has {listing(others)}. "
            f"Move them out, or name one file."
        )
    if not files:
        raise ValueError("The folder has no Parquet files. Check its name.")
    stored = {}
    for file in files:
        try:
            stored[file] = set(parquet.read_schema(folder / file).names)
        except ArrowException as error:
            raise ValueError(f"{file} is not readable Parquet ({error}). Save it again.") from error
    return stored


def _folder_columns(files: Iterable[Path]) -> pa.Schema:
    """Type the columns in folders' names. Left to itself, Dask turns the label 007 into a gap."""
    values: dict[str, set[str]] = {}
    for part in (part for file in files for part in file.parent.parts if "=" in part):
        name, _, value = part.partition("=")
        values.setdefault(name, set()).update({value} - {"__HIVE_DEFAULT_PARTITION__"})
    return pa.schema(
        (name, pa.float64() if all(map(_NUMBER.fullmatch, own)) else pa.string())
        for name, own in values.items()
    )


def _recoded(part: pd.DataFrame, missing: list[str], text: list[str]) -> pd.DataFrame:
    part, codes = part.copy(), missing_codes(missing)
    for name, cells in part.items():
        if name in text:
            part[name] = as_labels(cells)
        elif cells.dtype.kind in "iufO":
            part[name] = cells.mask(cells.isin(missing if cells.dtype.kind == "O" else codes))
    return part
