"""A folder of Parquet files as one Dask DataFrame."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import ArrowException, dataset, parquet

from bqr._data.files.formats import COLUMNAR
from bqr._data.files.options import Options
from bqr._data.files.values import as_labels, missing_codes
from bqr._data.tables import from_arrow
from bqr._errors import listing, unknown

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
FOLDER_OPTIONS = {"missing", "text"}
"""The others say how to read text, which is settled from a whole column and not from a part."""
_TRANSACTION_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "an Apache Hudi"}
_ROWS_A_PARTITION = 2_000_000


def read_folder(folder: Path, options: Options) -> Any:
    """Read `options.columns` lazily, in types that hold every file's values.

    A subfolder such as ``site=a`` gives a column too.
    """
    try:
        import dask
        import dask.dataframe as dd
    except ImportError as error:
        raise ValueError(
            f"{folder} is a folder, which is read by Dask ({error}). Install bqr with its extra, "
            f"as bqr[dask], or name one file."
        ) from error
    try:
        footers = _footers(folder)
        stored = {file: footer.schema.to_arrow_schema() for file, footer in footers.items()}
        empty = {file: _empty_columns(footer) for file, footer in footers.items()}
        in_names = _folder_columns(footers)
        schema = _common_schema(stored, empty, in_names, options)
        fragments = dataset.dataset(
            [str(folder.absolute() / file) for file in footers],
            pa.unify_schemas([schema, in_names]),
            format="parquet",
            partitioning=dataset.partitioning(in_names, flavor="hive"),
            partition_base_dir=str(folder.absolute()),
        ).get_fragments()
        pieces = [
            (fragment.subset(row_group_ids=row_groups), empty[file])
            for file, fragment in zip(footers, fragments, strict=True)
            for row_groups in _runs_of_row_groups(footers[file])
        ]
    except (OSError, ValueError, ArrowException) as error:
        raise ValueError(f"Cannot read {folder}. {error}") from error
    meta = _recoded(schema.empty_table(), options)
    # Dask would otherwise turn every column of objects, such as decimals, into text.
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(
            _read_piece, pieces, args=[schema, options], meta=meta, enforce_metadata=False
        )


def _footers(folder: Path) -> dict[Path, parquet.FileMetaData]:
    """Read every file's own footer. A ``_metadata`` file may be older than some of them."""
    found = [path.relative_to(folder) for path in sorted(folder.rglob("*"))]
    for log, kind in _TRANSACTION_LOGS.items():
        is_within = any((parent / log).is_dir() for parent in folder.resolve().parents)
        if is_within or any(path.name == log for path in found):
            raise ValueError(
                f"It belongs to {kind} table, whose files also hold rows that were deleted or "
                f"replaced. Export the current rows as plain Parquet."
            )
    # Arrow passes over these, such as Spark's _SUCCESS and its hidden checksums.
    shown = (path for path in found if not any(part[0] in "._" for part in path.parts))
    files = [path for path in shown if (folder / path).is_file()]
    if others := [str(file) for file in files if COLUMNAR.get(file.suffix.lower()) != "Parquet"]:
        raise ValueError(
            f"A folder must hold only files named *.parquet, and this one has {listing(others)}. "
            f"Move them out, or name one file."
        )
    if not files:
        raise ValueError("The folder has no Parquet files. Check its name.")
    footers = {}
    for file in files:
        try:
            footers[file] = parquet.read_metadata(folder / file)
        except ArrowException as error:
            raise ValueError(f"{file} is not readable Parquet ({error}). Save it again.") from error
    return footers


def _empty_columns(footer: parquet.FileMetaData) -> set[str]:
    """Name a file's columns that hold only gaps, whose type its writer had to guess."""
    groups = [footer.row_group(k) for k in range(footer.num_row_groups)]

    def is_empty(j: int) -> bool:
        counts = ((group.column(j).statistics, group.num_rows) for group in groups)
        return all(not rows or (found and found.null_count == rows) for found, rows in counts)

    return {footer.schema.column(j).path for j in range(footer.num_columns) if is_empty(j)}


def _common_schema(
    stored: dict[Path, pa.Schema],
    empty: dict[Path, set[str]],
    in_names: pa.Schema,
    options: Options,
) -> pa.Schema:
    fields = []
    for name in dict.fromkeys([*(options.columns or ()), *options.text]):
        lacking = [str(file) for file, own in stored.items() if name not in own.names]
        if name in in_names.names:
            fields.append(in_names.field(name))
        elif not lacking:
            filled = [file for file in stored if name not in empty[file]] or list(stored)[:1]
            fields.append(_promoted(name, {stored[f].field(name).type: f for f in filled}))
        elif len(lacking) < len(stored):
            raise ValueError(
                f"The column {name!r} is in some files, and not in {listing(lacking)}. Give all "
                f"the files the same columns."
            )
        elif name not in options.optional:
            raise unknown("column", name, [*next(iter(stored.values())).names, *in_names.names])
    return pa.schema(fields)


def _promoted(name: str, examples: dict[pa.DataType, Path]) -> pa.Field:
    """Find the type that holds all of a column's types. `examples` has a file for each."""
    kinds = list(examples)
    # Arrow promotes neither across time zones nor from categoricals, though no value would change.
    if len(kinds) > 1 and all(getattr(kind, "tz", None) for kind in kinds):
        kinds = [pa.timestamp(kind.unit, "UTC") for kind in kinds]
    if not all(map(pa.types.is_dictionary, kinds)):
        kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    try:
        schemas = [pa.schema({name: kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(name)
    except ArrowException:
        found = " and ".join(f"{kind} in {file}" for kind, file in examples.items())
        raise ValueError(
            f"The column {name!r} holds {found}. Give it one type in all the files."
        ) from None


def _folder_columns(files: Iterable[Path]) -> pa.Schema:
    """Type the columns in folders' names. Left to itself, Arrow reads the label 007 as 7."""
    values: dict[str, set[str]] = {}
    for part in (part for file in files for part in file.parent.parts if "=" in part):
        name, _, value = part.partition("=")
        values.setdefault(name, set()).update({value} - {"__HIVE_DEFAULT_PARTITION__"})
    return pa.schema(
        (name, pa.float64() if all(map(_NUMBER.fullmatch, own)) else pa.string())
        for name, own in values.items()
    )


def _runs_of_row_groups(footer: parquet.FileMetaData) -> Iterator[list[int]]:
    """Split a file into partitions, so that a large one is never in memory at once."""
    count = footer.num_row_groups
    step = max(count * _ROWS_A_PARTITION // max(footer.num_rows, 1), 1)
    for start in range(0, max(count, 1), step):
        yield list(range(start, min(start + step, count)))


def _read_piece(piece: tuple[Any, set[str]], schema: pa.Schema, options: Options) -> pd.DataFrame:
    fragment, empty = piece
    table = fragment.to_table(schema, columns=[name for name in schema.names if name not in empty])
    for field in schema:
        if field.name in empty:
            table = table.append_column(field, pa.nulls(table.num_rows, field.type))
    return _recoded(table.select(schema.names), options)


def _recoded(table: pa.Table, options: Options) -> pd.DataFrame:
    part, missing = from_arrow(table, date_as_object=False), options.missing
    for name, cells in part.items():
        if name in options.text:
            part[name] = as_labels(cells)
        elif missing and cells.dtype.kind in "iufO":
            codes = missing if cells.dtype.kind == "O" else missing_codes(missing)
            part[name] = cells.mask(cells.isin(codes))
    return part
