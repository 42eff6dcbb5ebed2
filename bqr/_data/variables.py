"""Reading a formula's inputs from a table, the same way in fitting and in predicting."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from bqr._data.expressions import Expression, Factor, quote
from bqr._data.tables import column
from bqr._errors import listing

Frame = dict[Factor, np.ndarray]
"""Each factor's values: floats, or for a category the integer codes of its levels.

Where gaps are kept they hold a stand-in, and a mask under the factor's `gap_key` marks them. A
frame with no such mask has no gaps.
"""

GAP_LEVEL = "(missing)"
_MISSING, _UNSEEN = -1, -2

_DAY = pd.Timedelta(days=1)
_DESCRIPTIONS = {
    "number": "numbers",
    "datetime": "dates without a time zone",
    "zoned": "dates with a time zone",
    "duration": "durations",
    "category": "text or categories",
}
_INFERRED_KINDS = {
    "integer": "number",
    "floating": "number",
    "mixed-integer-float": "number",
    "decimal": "number",
    "empty": "number",
    "date": "datetime",
    "datetime": "datetime",
    "datetime64": "datetime",
    "period": "datetime",
    "timedelta": "duration",
    "timedelta64": "duration",
}


def gaps(values: pd.Series) -> np.ndarray:
    """Find a column's missing values. A nullable float can hold NaN as well as NA."""
    if values.dtype.kind == "f":
        return np.isnan(values.to_numpy(dtype=float, na_value=np.nan))
    return np.asarray(pd.isna(values.array))


@lru_cache(maxsize=4096)
def gap_key(factor: Factor) -> Factor:
    """Return the key, in a frame, of the mask of a factor's gaps."""
    expression = Expression(f"missing({factor.name})", "missing", (factor.expression,))
    return Factor(expression, factor.categorical)


@dataclass(frozen=True)
class Variable:
    """A factor with what the training data showed of it: its kind, levels and time zone.

    Dates are read as days since 1970 (in UTC, if they have a zone), and durations as days.

    If gaps are kept, `fill` is the value or the code that stands in for one. A category that
    `has_gaps` in the training rows has a level for them. A level that is not among the `levels` is
    read as missing if it is among the `unfitted`, which only dropped rows had, or if the variable
    `takes_unseen` levels.
    """

    factor: Factor
    kind: str
    levels: tuple[str, ...] = ()
    zone: str | None = None
    fill: float | None = None
    has_gaps: bool = False
    unfitted: tuple[str, ...] = ()
    takes_unseen: bool = False

    @classmethod
    def learn(
        cls, factor: Factor, table: pd.DataFrame, *, numeric: bool, lenient: bool = False
    ) -> "Variable":
        """Find the kind of a factor. `numeric` says that its term cannot take a category.

        A `lenient` variable takes unseen levels, and reads year-month-day text as dates.
        """
        if factor.expression.operation:
            return cls(factor, "number")
        values = column(table, factor.name)
        kind = "category" if factor.categorical else _kind(values, numeric=numeric)
        is_text = kind == "category" and not isinstance(values.dtype, pd.CategoricalDtype)
        if lenient and is_text and not factor.categorical and is_iso(values.drop_duplicates()):
            values = _dates(values)
            kind = _kind(values, numeric=True)
        if kind == "zoned":
            return cls(factor, kind, zone=zone_name(_dates(values).dt.tz))
        if kind != "category":
            return cls(factor, kind)
        refuse_rounded_labels(values)
        present = _levels(values)
        declared = factor.categorical or isinstance(values.dtype, pd.CategoricalDtype)
        if numeric or not declared:
            _refuse_text(factor.name, present, numeric=numeric)
        return cls(
            factor, kind, tuple(dict.fromkeys(map(level_label, present))), takes_unseen=lenient
        )

    def keeping_gaps(self, table: pd.DataFrame) -> "Variable":
        """Choose a stand-in for gaps: the median, the commonest level, or a level of their own."""
        values = self.read(table)
        seen = values[~is_missing(values)]
        if not seen.size:
            raise ValueError(f"{self.factor.name!r} is missing in every row. Leave it out.")
        has_gaps = len(seen) < len(values)
        if not self.levels:
            median = np.quantile(seen, 0.5, method="inverted_cdf")
            return replace(self, fill=float(median), has_gaps=has_gaps)
        levels = tuple(dict.fromkeys([*self.levels, *[GAP_LEVEL] * has_gaps]))
        fill = levels.index(GAP_LEVEL) if has_gaps else int(np.bincount(seen).argmax())
        return replace(self, levels=levels, fill=fill, has_gaps=has_gaps)

    def with_unfitted(self, dropped: pd.DataFrame) -> "Variable":
        """Note the levels that only some dropped rows have."""
        if not self.levels or self.takes_unseen:
            return self
        known, labels = (
            set(self.levels),
            map(level_label, _levels(column(dropped, self.factor.name))),
        )
        return replace(self, unfitted=tuple(label for label in labels if label not in known))

    def entries(
        self, table: pd.DataFrame, *, new_levels: bool = False, training: bool = False
    ) -> Frame:
        """Return its part of a frame. Training rows have a mask only for a number with gaps."""
        if self.fill is None:
            return {self.factor: self.read(table, new_levels=new_levels)}
        if self.levels:
            values = self._codes(column(table, self.factor.name), new_levels)
        else:
            values = self.read(table)
        gaps, fill = is_missing(values), self.fill
        marked = values == _UNSEEN if self.levels and self.has_gaps else gaps
        if new_levels and not self.has_gaps:
            fill, marked = max(len(self.levels), values.max(initial=0) + 1), np.zeros_like(gaps)
        frame = {
            self.factor: np.where(gaps, fill, values).astype(values.dtype) if gaps.any() else values
        }
        if training and (self.levels or not self.has_gaps):
            return frame
        return frame | {gap_key(self.factor): marked}

    def read(self, table: pd.DataFrame, *, new_levels: bool = False) -> np.ndarray:
        """Return the values. A gap is NaN or a negative code; new levels follow the known ones."""
        if self.kind == "category":
            codes = self._codes(column(table, self.factor.name), new_levels)
            if self.has_gaps:
                codes[codes < 0] = self.fill
            return codes
        expression = self.factor.expression
        if not expression.operation:
            return numbers(column(table, expression.text), expression.text, self.kind)
        inputs = {name: numbers(column(table, name), name) for name in expression.columns()}
        values = expression.evaluate(inputs.__getitem__)
        missing = np.isnan(list(inputs.values())).any(axis=0)
        undefined = ~np.isfinite(values) & ~missing
        if undefined.any():
            first = table.index[undefined].tolist()[0]
            raise ValueError(
                f"{expression.text} is infinite or undefined in {undefined.sum()} rows, the first "
                f"with index {first!r}. Drop them, or change the transform."
            )
        return np.where(missing, np.nan, values)

    def restore(self, values: np.ndarray) -> Any:
        """Turn values back into what a user's column holds: the inverse of `read`."""
        if self.kind == "category":
            return np.array(self.levels, dtype=object)[values]
        if self.kind == "number":
            return values
        span = pd.to_timedelta(np.round(values * 86_400e6), unit="us")
        if self.kind == "duration":
            return span
        dates = pd.Timestamp(0).as_unit("us") + span
        return dates if self.kind == "datetime" else dates.tz_localize("UTC").tz_convert(self.zone)

    def to_json(self) -> dict[str, Any]:
        """Describe it for a saved fit."""
        return {
            "expression": self.factor.expression.to_json(),
            "as_labels": self.factor.categorical,
            "kind": self.kind,
            "levels": self.levels,
            "zone": self.zone,
            "gaps": [self.fill, self.has_gaps, self.unfitted, self.takes_unseen],
        }

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "Variable":
        """Undo `to_json`."""
        factor = Factor(Expression.from_json(node["expression"]), node["as_labels"])
        zone = node["zone"] and zone_name(node["zone"])
        fill, has_gaps, unfitted, takes_unseen = node.get("gaps", (None, False, (), False))
        levels = tuple(node["levels"])
        return cls(
            factor, node["kind"], levels, zone, fill, has_gaps, tuple(unfitted), takes_unseen
        )

    def _codes(self, values: pd.Series, new_levels: bool) -> np.ndarray:
        refuse_rounded_labels(values)
        codes, found = pd.factorize(values)
        position = {level: code for code, level in enumerate(self.levels)}
        unfitted, recode = set(self.unfitted), []
        for label in map(level_label, found):
            is_gap = not new_levels and (self.takes_unseen or label in unfitted)
            code = (
                position.get(label, _UNSEEN)
                if is_gap
                else position.setdefault(label, len(position))
            )
            recode.append(code)
        if len(position) > len(self.levels) and not new_levels:
            raise ValueError(
                f"{self.factor.name!r} has levels that the fit has not seen: "
                f"{listing(list(position)[len(self.levels) :])}. Use one of "
                f"{listing(self.levels)}, or fit (1 | {self.factor.name}), which takes new groups."
            )
        return np.array([*recode, _MISSING], dtype=np.int32)[codes]


def is_category(factor: Factor, table: pd.DataFrame, *, numeric: bool) -> bool:
    """Say whether `Variable.learn` would look for levels."""
    if factor.expression.operation:
        return False
    return factor.categorical or _kind(column(table, factor.name), numeric=numeric) == "category"


def is_missing(values: np.ndarray) -> np.ndarray:
    """Find the missing entries of what `Variable.read` returned."""
    return np.isnan(values) if values.dtype.kind == "f" else values < 0


def level_label(value: Any) -> str:
    """Name a level. 3 and 3.0 are one level, since a missing value turns integers into floats."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)


def refuse_rounded_labels(values: pd.Series) -> None:
    """Refuse labels in floats so large that neighbouring integers have become one value."""
    labels = values.cat.categories if isinstance(values.dtype, pd.CategoricalDtype) else values
    if labels.dtype.kind != "f":
        return
    floats = labels.dropna().to_numpy()
    if np.spacing(largest := np.abs(floats[np.isfinite(floats)]).max(initial=0)) > 1:
        raise ValueError(
            f"Column {values.name!r} holds labels as floats as large as {largest:.3g}, which have "
            f"lost their last digits, so different labels may have merged. A gap does this to "
            f"integers. Read the column again as text, or with dtype_backend='numpy_nullable'."
        )


def zone_name(zone: Any) -> str:
    """Name a time zone so that pandas can find it again. One with no such name is shown as UTC."""
    try:
        name = pa.timestamp("s", zone).tz
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError):
        return "UTC"
    return name


def _levels(values: pd.Series) -> pd.Index:
    """List the levels that occur: in a categorical's own order, or else sorted."""
    try:
        return pd.Categorical(values).remove_unused_categories().categories
    except (TypeError, NotImplementedError):
        raise TypeError(
            f"Column {values.name!r} holds lists or other containers. Give each cell one value."
        ) from None


def _kind(values: pd.Series, *, numeric: bool) -> str:
    if values.dtype.kind in "iuf":
        return "number"
    if isinstance(values.dtype, pd.CategoricalDtype):
        labels = values.cat.categories.to_series(name=values.name)
        return _kind(labels, numeric=True) if numeric else "category"
    # Without the gaps, since NaT among numbers or NaN among dates would read as a mixture.
    inferred = types.infer_dtype(values.dropna() if values.dtype == object else values)
    if inferred == "complex":
        raise TypeError(f"Column {values.name!r} holds complex numbers. Take their real part.")
    if inferred == "boolean" and numeric:
        return "number"
    kind = _INFERRED_KINDS.get(inferred, "category")
    return "zoned" if kind == "datetime" and _dates(values).dt.tz is not None else kind


def _dates(values: pd.Series) -> pd.Series:
    if isinstance(values.dtype, pd.CategoricalDtype) or values.dtype == object:
        values = values.astype(object).infer_objects()
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.dt.to_timestamp()
    if types.is_datetime64_any_dtype(values):
        return values
    # Dates that each carry an offset, such as summer and winter time, share no zone but UTC.
    zoned = {pd.Timestamp(value).tz is not None for value in values.dropna().unique()}
    if len(zoned) > 1:
        raise TypeError(
            f"Column {values.name!r} mixes dates with and without a time zone. Give all a zone."
        )
    return pd.to_datetime(values, utc=True in zoned, format="ISO8601")


def numbers(
    values: pd.Series, name: str, expected: str = "number", *, finite: bool = True
) -> np.ndarray:
    """Read a column of the `expected` kind as floats."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    kind = _kind(values, numeric=True)
    if kind == "category" and expected in ("datetime", "zoned") and is_iso(values):
        values = _dates(values)
        kind = _kind(values, numeric=True)
    if kind != expected:
        if values.isna().all():
            return np.full(len(values), np.nan)
        raise TypeError(
            f"Column {name!r} holds {_DESCRIPTIONS[kind]}, where {_DESCRIPTIONS[expected]} are "
            f"needed. Convert it first, as with pd.to_numeric, pd.to_datetime or .dt.tz_localize."
        )
    if kind == "duration":
        values = pd.to_timedelta(values) / _DAY
    elif kind != "number":
        epoch = pd.Timestamp(0, tz="UTC" if kind == "zoned" else None).as_unit("s")
        values = (_dates(values) - epoch) / _DAY.as_unit("s")
    elif values.dtype == object:
        values = values.where(values.notna(), np.nan)
    floats = values.to_numpy(dtype=float, na_value=np.nan)
    if finite and np.isinf(floats).any():
        raise ValueError(
            f"Column {name!r} has {np.isinf(floats).sum()} infinite values. "
            f"Drop those rows, or mark the values as missing with NaN."
        )
    return floats


def is_iso(values: pd.Series) -> bool:
    """Say whether text is all year-month-day, the one spelling of a date that is never in doubt."""
    return bool(values.dropna().astype(str).str.match(r"\d{4}-\d\d-\d\d").all())


def text_kinds(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Mark the text that spells a number, and that which spells a date."""
    is_number = text.str.fullmatch(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
    return is_number, text.str.fullmatch(r"\s*(\d{4}[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d).*")


def _refuse_text(name: str, levels: pd.Index, *, numeric: bool) -> None:
    """Stop text where numbers are needed, and numbers or dates stored as text anywhere."""
    text = pd.Series(levels.astype(str))
    is_number, is_date = text_kinds(text)
    as_labels = "" if numeric else f" If they are labels, write C({quote(name)})."
    if is_number.mean() > 0.5:
        strays = text[~is_number]
        cause = f", among them {listing(strays)}" if len(strays) else ""
        remedy = "Convert it with pd.to_numeric."
        raise TypeError(f"Column {name!r} holds numbers as text{cause}. {remedy}{as_labels}")
    if is_date.mean() > 0.5:
        raise TypeError(
            f"Column {name!r} holds dates as text. Convert it with pd.to_datetime.{as_labels}"
        )
    if numeric:
        raise TypeError(
            f"Column {name!r} holds text or categories ({listing(text[:3])}), where numbers or "
            f"dates are needed. A category can be a term of its own, or the by= of a gp()."
        )


def take(frame: Frame, rows: np.ndarray | slice) -> Frame:
    """Select rows of a frame."""
    return {factor: values[rows] for factor, values in frame.items()}
