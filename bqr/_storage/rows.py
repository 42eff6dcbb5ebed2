"""The schema of the training rows: plain arrays as they were fitted, and the user's own table."""

import io
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from bqr._data.rows import Rows
from bqr._data.sampling import Sampling
from bqr._data.tables import plain
from bqr._data.variables import gap_key, level_label, zone_name
from bqr._storage.container import Node
from bqr._terms.design import Design


def write(design: Design, rows: Rows | None, scales: Sequence[np.ndarray] | None) -> Node | None:
    """Describe some rows, and each τ's row scales."""
    if rows is None:
        return None
    return {
        "y": rows.y,
        "counts": rows.counts,
        "kept": rows.kept,
        "ends": rows.ends,
        "sampling": asdict(rows.sampling),
        "values": [rows.frame[factor] for factor in design.variables],
        "gaps": [rows.frame.get(gap_key(factor)) for factor in design.variables],
        "scales": None if scales is None else np.stack(scales),
        "table": _to_arrow(rows.table),
    }


def read(node: Node | None, design: Design) -> tuple[Rows | None, list[np.ndarray] | None]:
    """Rebuild the rows and each τ's row scales."""
    if node is None:
        return None, None
    gaps = zip(map(gap_key, design.variables), node.get("gaps", ()), strict=False)
    masks = {key: mask for key, mask in gaps if mask is not None}
    rows = Rows(
        table=pd.read_feather(io.BytesIO(node["table"].data)),
        kept=node["kept"],
        response=design.response,
        variables=design.variables,
        frame=dict(zip(design.variables, node["values"], strict=True)) | masks,
        y=node["y"],
        counts=node["counts"],
        ends=node["ends"],
        sampling=Sampling(**node["sampling"]),
    )
    return rows, None if node["scales"] is None else list(node["scales"])


def _to_arrow(table: pd.DataFrame) -> np.ndarray:
    """Return the bytes of an Arrow file, which keeps time zones, categories and the index."""
    levels = [table.index.get_level_values(j).to_series() for j in range(table.index.nlevels)]
    arrays = [_storable(level).array for level in levels]
    index = pd.MultiIndex.from_arrays(arrays) if len(arrays) > 1 else pd.Index(arrays[0])
    index = table.index if isinstance(table.index, pd.RangeIndex) else index
    index = index.set_names([None if name is None else str(name) for name in table.index.names])
    columns = {name: _storable(values).array for name, values in table.items()}
    arrow, sink = pa.Table.from_pandas(pd.DataFrame(columns, index)), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, arrow.schema) as file:
        file.write_table(arrow)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _storable(values: pd.Series) -> pd.Series:
    """Return a column, as its labels if Arrow has no type for it (as for a mixture)."""
    values = plain(values)
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return values.dt.tz_convert(zone_name(values.dt.tz))
    if values.dtype != object and not isinstance(values.dtype, pd.CategoricalDtype):
        return values
    # Arrow writes categories that are intervals or periods, but cannot read them back.
    levels = getattr(values.dtype, "categories", None)
    if isinstance(levels, pd.IntervalIndex | pd.PeriodIndex):
        values = values.astype(object)
    values = values.infer_objects()
    if isinstance(values.dtype, pd.IntervalDtype):
        return values
    try:
        if not pa.types.is_nested(pa.array(values).type):
            return values
    except (pa.ArrowException, OverflowError):
        pass
    if pd.api.types.infer_dtype(values) == "integer":
        # Past 64 bits, only a decimal keeps both a number's kind and all its digits.
        return values.map(Decimal, na_action="ignore")
    return values.astype(object).map(level_label, na_action="ignore")
