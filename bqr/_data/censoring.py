"""A response that is known only to lie in an interval: `Surv()`, `censored()` and `between()`."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from bqr._data.expressions import Expression
from bqr._data.tables import column
from bqr._data.variables import Variable, gaps, numbers
from bqr._errors import listing

SPELLINGS = {
    "Surv": "Surv(time, event)",
    "censored": "censored(value, status)",
    "between": "between(low, high)",
}
_SIDES = {"left": -1, "none": 0, "right": 1}


class Censoring(NamedTuple):
    """The function that wraps the response, and its second argument."""

    kind: str
    second: Expression

    def read(self, first: Variable, table: pd.DataFrame) -> np.ndarray:
        """Return each row's (low, high], with shape (2, rows). Equal ends are an exact value.

        An open end is infinite, and a row with a missing value is NaN.
        """
        if self.kind == "between":
            return _interval(first.factor.expression, self.second, table)
        value = first.read(table)
        side = (
            _event_sides(self.second, table)
            if self.kind == "Surv"
            else _status_sides(self.second, table)
        )
        bounds = np.where([side < 0, side > 0], [[-np.inf], [np.inf]], value)
        return np.where(np.isnan(side + value), np.nan, bounds)

    def to_json(self) -> dict[str, Any]:
        """Describe it for a saved fit."""
        return {"kind": self.kind, "second": self.second.to_json()}

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "Censoring":
        """Undo `to_json`."""
        return cls(node["kind"], Expression.from_json(node["second"]))


def stand_in(bounds: np.ndarray) -> np.ndarray:
    """Return one value for each interval: its middle, or its only finite end."""
    ends = np.where(np.isinf(bounds), bounds[::-1], bounds)
    with np.errstate(invalid="ignore"):
        return ends[0] / 2 + ends[1] / 2


def _event_sides(event: Expression, table: pd.DataFrame) -> np.ndarray:
    advice = "An event is true or 1 where the time was seen, and false or 0 where it was not."
    try:
        values = event.evaluate(lambda name: numbers(column(table, name), name))
    except TypeError:
        raise TypeError(
            f"The event {event.text!r} in Surv() holds text or dates. {advice} Make such a column, "
            f"as with data[{event.text!r}] == 'dead'."
        ) from None
    found = np.unique(values[~np.isnan(values)]).tolist()
    if not set(found) <= {0, 1}:
        recode = (
            f"If 2 marks an event, as in R, write Surv(..., {event.text} - 1)."
            if set(found) <= {1, 2}
            else "Recode it."
        )
        raise ValueError(
            f"The event {event.text!r} in Surv() holds {listing(f'{v:g}' for v in found)}. "
            f"{advice} {recode}"
        )
    return 1 - values


def _status_sides(status: Expression, table: pd.DataFrame) -> np.ndarray:
    if status.operation:
        raise ValueError(f"The status in censored() is the name of a column; got {status.text}.")
    values = column(table, status.text)
    codes, found = pd.factorize(values.mask(gaps(values)))
    words = [str(word).strip().lower() for word in found]
    if strays := [word for word in words if word not in _SIDES]:
        flags = types.is_numeric_dtype(values) or types.is_bool_dtype(values)
        raise ValueError(
            f"The status {status.text!r} in censored() holds {listing(strays)}. Use 'left' where y "
            f"is at most the value, 'right' where it is above it, and 'none' where it was seen."
            + " For a flag that marks the times that were seen, write Surv(time, event)."
            * flags
        )
    return np.array([_SIDES[word] for word in words] + [np.nan])[codes]


def _interval(low: Expression, high: Expression, table: pd.DataFrame) -> np.ndarray:
    bounds = np.array([_end(low, table, -np.inf), _end(high, table, np.inf)])
    missing = np.isnan(bounds)
    bounds = np.where(missing & ~missing[::-1], [[-np.inf], [np.inf]], bounds)
    if (wrong := (bounds[0] > bounds[1]) | (bounds[0] == np.inf) | (bounds[1] == -np.inf)).any():
        raise ValueError(
            f"In between(), {low.text} is above {high.text} in {wrong.sum()} rows, the first with "
            f"index {table.index[wrong].tolist()[0]!r}. Give the lower end first, and leave an "
            f"open end missing."
        )
    return bounds


def _end(end: Expression, table: pd.DataFrame, open_end: float) -> np.ndarray:
    """Evaluate one end. It may be infinite, as the logarithm of a lower end of zero is."""
    inputs = {name: numbers(column(table, name), name, finite=False) for name in end.columns()}
    values, given = end.evaluate(inputs.__getitem__), np.array(list(inputs.values()))
    values = np.where(np.isnan(values) & np.isinf(given).any(axis=0), open_end, values)
    if (undefined := np.isnan(values) & ~np.isnan(given).any(axis=0)).any():
        raise ValueError(
            f"{end.text} is undefined in {undefined.sum()} rows, the first with index "
            f"{table.index[undefined].tolist()[0]!r}. Drop them, or change the transform."
        )
    return values
