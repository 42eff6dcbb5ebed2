"""Turning any kind of table or column into pandas' own types, with no value changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from bqr._errors import listing, unknown
from bqr._lazy import refuse_lazy

_EXACT_IN_A_FLOAT = 2**53
_NULLABLE_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def as_table(data: Any) -> pd.DataFrame:
    """Return a pandas DataFrame, from pandas, Polars, Arrow, or a dict of columns or of one row."""
    if isinstance(data, pd.DataFrame):
        return data
    refuse_lazy("This", data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return with_numpy_integers(from_arrow(data))
    if _is_polars(data) and hasattr(data, "to_pandas") and hasattr(data, "columns"):
        data = data.to_dict()
    elif hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if isinstance(data, Mapping):
        refuse_lazy("A dict of columns", *data.values(), remedy="Pass the Dask DataFrame itself.")
        one_row = not any(types.is_list_like(column) for column in data.values())
        columns = {name: as_column(values) for name, values in data.items()}
        try:
            return pd.DataFrame([data] if one_row else columns)
        except ValueError as error:
            raise ValueError(
                f"Cannot make a table of the columns {listing(data)}: {error}. Give each as a "
                f"flat list, all of one length."
            ) from None
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"Expected a pandas or Polars DataFrame, or a dict of columns; got "
            f"{type(data).__name__}. To read a file, use bqr.read_table(path)."
        )
    return data


def as_column(values: Any) -> Any:
    """Convert a Polars or Arrow column, or a list of integers, in a way that keeps every digit."""
    is_polars = _is_polars(values) and hasattr(values, "dtype")
    if is_polars and str(values.dtype).endswith("Int128"):  # Arrow has no such type.
        values = values.to_list()
    elif is_polars or isinstance(values, pa.Array | pa.ChunkedArray):
        values = from_arrow(values)
        return raw(numpy_integers(values) if _is_nullable_integer(values.dtype) else values)
    if isinstance(values, list | tuple):
        cells = pd.Series(values, dtype=object)
        if types.infer_dtype(cells) in ("integer", "integer-na"):
            return raw(numpy_integers(cells.where(cells.notna(), None)))
    return values


def from_arrow(data: Any, **options: Any) -> Any:
    """Convert from Arrow or Polars, which by default turn integers with a gap into floats."""
    return data.to_pandas(types_mapper=_NULLABLE_INTEGERS.get, **options)


def numpy_integers(values: pd.Series) -> pd.Series:
    """Give integers their usual NumPy type, which with gaps is float, unless that would round."""
    known = values.dropna()
    low, high = (int(known.min()), int(known.max())) if len(known) else (0, 0)
    has_gaps = len(known) < len(values)
    if has_gaps and max(-low, high) < _EXACT_IN_A_FLOAT:
        return values.astype("Float64").astype(float)
    for nullable in _NULLABLE_INTEGERS.values():
        limits = np.iinfo(nullable.numpy_dtype)
        if limits.min <= low and high <= limits.max:
            return values.astype(nullable if has_gaps else nullable.numpy_dtype)
    return values


def with_numpy_integers(table: pd.DataFrame) -> pd.DataFrame:
    """Apply `numpy_integers` to each column of 64-bit nullable integers, in place."""
    for position, dtype in enumerate(table.dtypes):
        if _is_nullable_integer(dtype):
            table.isetitem(position, raw(numpy_integers(table.iloc[:, position])))
    return table


def column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return a column, or a level of the index, by name and as `plain` gives it."""
    # Listing the labels is slow, and is needed only for those that are not strings.
    labels = {name: name} if name in table.columns else {str(c): c for c in table.columns}
    if name in labels:
        values = table[labels[name]]
        if isinstance(values, pd.DataFrame):
            raise ValueError(f"The data has several columns named {name!r}. Rename or drop some.")
        return plain(values)
    if name in table.index.names:
        return plain(table.index.get_level_values(name).to_series())
    raise ValueError(
        f"{unknown('column', name, labels)} If the name is right, add that column to the table."
    )


def plain(values: pd.Series) -> pd.Series:
    """Return a column in a type on which all of pandas works, and which Arrow can save."""
    dtype = values.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return from_arrow(pa.array(values.array)).set_axis(values.index).rename(values.name)
    if isinstance(dtype, pd.SparseDtype):
        return values.sparse.to_dense()
    if isinstance(dtype, np.dtype) and dtype.type in (np.float16, np.longdouble):
        return values.astype(float)
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return values.astype(dtype.newbyteorder("="))
    return values


def plain_index(index: pd.Index) -> pd.Index:
    """Do as `plain` does, for an index."""
    if isinstance(index, pd.RangeIndex | pd.MultiIndex):
        return index
    values = pd.Series(index)
    return index if (converted := plain(values)) is values else pd.Index(converted)


def stacked(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Put one table's rows after another's. Categoricals stay so, even if their levels differ."""
    declared = [name for name, kind in a.dtypes.items() if isinstance(kind, pd.CategoricalDtype)]
    joined = pd.concat([a, b])
    return joined.astype(dict.fromkeys(declared, "category")) if declared else joined


def raw(values: pd.Series) -> Any:
    """Return a column's array without its index. pandas builds tables faster from NumPy's own."""
    is_numpy = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
    return values.to_numpy() if is_numpy else values.array


def _is_nullable_integer(dtype: Any) -> bool:
    return isinstance(dtype, pd.Int64Dtype | pd.UInt64Dtype)


def _is_polars(data: Any) -> bool:
    return type(data).__module__.partition(".")[0] == "polars"
