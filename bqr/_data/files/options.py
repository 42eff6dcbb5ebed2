"""The options of `read_table`, checked and in one form."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from bqr._errors import listing, unknown

WHITE_SPACE = " "
_SEPARATOR_NAMES = {r"\t": "\t", r"\s+": WHITE_SPACE}


class Options:
    """How to read one file. `optional` names columns that the file need not have."""

    def __init__(
        self,
        *,
        sep: str | None = None,
        decimal: str | None = None,
        dayfirst: bool | None = None,
        encoding: str = "utf-8-sig",
        sheet: str | int | None = None,
        skip_rows: int | None = None,
        missing: Any = None,
        text: Any = None,
        columns: Any = None,
        names: Any = None,
        flags: Any = None,
        censored: Any = None,
        optional: Iterable[str] = (),
    ) -> None:
        sep = _SEPARATOR_NAMES.get(sep, sep) if isinstance(sep, str) else sep
        if sep is not None and not (isinstance(sep, str) and re.fullmatch(r"[\t !#-~]", sep)):
            raise ValueError(f"sep must be one character, such as ';' or '\\t'; got {sep!r}.")
        if decimal not in (None, ".", ","):
            raise unknown("decimal mark", decimal, ".,")
        if dayfirst not in (None, True, False):
            raise TypeError(f"dayfirst must be True or False; got {dayfirst!r}.")
        if skip_rows is not None and not (
            isinstance(skip_rows, int | np.integer) and skip_rows >= 0
        ):
            raise ValueError(f"skip_rows must be a count of lines, 0 or more; got {skip_rows!r}.")
        self.sep, self.decimal, self.dayfirst = sep, decimal, dayfirst
        self.encoding, self.sheet, self.skip_rows = encoding, sheet, skip_rows
        self.missing, self.text, self.flags, self.censored, self.optional = map(
            _as_list, (missing, text, flags, censored, optional)
        )
        self.names = None if names is None else _as_list(names)
        self.statuses = {name: f"{name}_status" for name in self.censored}
        self.columns = None
        if columns is not None:
            stored = [name for name in _as_list(columns) if name not in self.statuses.values()]
            self.columns = list(dict.fromkeys(stored + self.censored))

        if both := [name for name in self.censored if name in self.text]:
            raise ValueError(f"{listing(both)} is in both text= and censored=. Choose one.")
        if wrong := [flag for flag in self.flags if re.search(r"[\d<>≤≥]|^[\s.,−–-]*$", flag)]:
            raise ValueError(
                f"flags= takes marks that leave a number as it is, such as '*'; got "
                f"{listing(wrong)}. For limits such as <0.5, name the column in censored=."
            )

    def wants(self, name: str) -> bool:
        """Tell whether a column is to be returned."""
        return self.columns is None or name in self.columns


def _as_list(items: Any) -> list[str]:
    several = isinstance(items, Iterable) and not isinstance(items, str)
    return [str(item) for item in (items if several else [items]) if item is not None]
