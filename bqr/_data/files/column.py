"""One column of text, examined through its distinct cells so that long files stay quick."""

import re
from decimal import Decimal
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bqr._data.files.options import Options
from bqr._data.files.spellings import ANY_NUMBER, MISSING, MISSING_VALUE, decimal_marks, plain


class TextColumn:
    """The distinct cells of a column, and the way back from them to its rows.

    `written` holds each cell as the file has it. `labels` holds the plain spelling of those that
    are not missing, and `values` leaves out also those that mean a gap only among values.
    """

    def __init__(self, cells: pd.Series, options: Options) -> None:
        self.name = str(cells.name)
        if pd.api.types.infer_dtype(cells) != "string":
            cells = cells.map(lambda cell: _spell(cell, options.decimal), na_action="ignore")
        self._codes, distinct = cells.astype("string[pyarrow]").factorize()
        self._counts = np.bincount(self._codes + 1, minlength=1)[1:]
        self.written = pd.Series(distinct).str.strip()
        folded = self.written.str.lower()
        unusual = self.written.str.contains(r"[^ -~]")
        if unusual.any():
            folded[unusual] = self.written[unusual].map(plain)
            self.written[unusual] = self.written[unusual].str.normalize("NFC")
        self.labels = folded[~folded.isin([*MISSING, *map(plain, options.missing)])]
        self.values = self.labels[~self.labels.isin(MISSING_VALUE)]
        if options.flags:
            flag = "|".join(re.escape(plain(flag)) for flag in options.flags)
            bare = self.values.str.replace(f"^(?:(?:{flag}) *)+|(?: *(?:{flag}))+$", "", regex=True)
            self.values = bare.where(bare.str.fullmatch(f"[<>≤≥= ]*{ANY_NUMBER}"), self.values)

    @cached_property
    def rows(self) -> int:
        """The number of rows that hold a value."""
        return int(self._counts[self.values.index].sum())

    def matches(self, pattern: str) -> pd.Series:
        """Mark the values that the pattern matches in full."""
        found = pc.match_substring_regex(pa.array(self.values), f"^(?:{pattern})$")
        return pd.Series(np.array(found, dtype=bool), index=self.values.index)

    def mostly(self, marked: pd.Series) -> bool:
        """Tell whether the marked values fill at least half of the rows that hold one."""
        return bool(marked.any()) and 2 * self._counts[marked.index[marked]].sum() >= self.rows

    def locate(self, marked: pd.Series) -> str:
        """Describe the first marked value for a message."""
        code = marked.idxmax()
        row = np.argmax(self._codes == code) + 1
        return f"Column {self.name!r} has {self.written[code]!r} in data row {row}"

    def refuse(self, marked: pd.Series, kind: str) -> None:
        """Raise if any value is marked as not being of the column's kind."""
        if marked.any():
            raise ValueError(
                f"{self.locate(marked)}, which is not {kind}. Correct it, list it in missing=, "
                f"pass "
                f"text={[self.name]} to read the column as labels, or leave it out of columns=. If "
                "that row holds the column names, count the lines above it in skip_rows=; if it "
                "holds units, give names=."
            )

    def spread(self, parsed: pd.Series) -> pd.Series:
        """Put each parsed value in its rows, with gaps elsewhere."""
        return parsed.reindex(self._codes).reset_index(drop=True)


def _spell(cell: object, decimal: str | None) -> str:
    """Write a typed cell that stands among text, leaving no doubt about its decimal mark."""
    if not isinstance(cell, float | Decimal):
        return str(cell)
    written = str(cell).replace(".", decimal or ".")
    return written + "0" if "." in str(cell) and len(decimal_marks(written)) > 1 else written
