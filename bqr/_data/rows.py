"""The training rows: read, checked, and rid of the rows that cannot be used."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bqr._data import plausibility
from bqr._data.candidates import Candidate, find_candidates
from bqr._data.censoring import Censoring, stand_in
from bqr._data.expressions import Expression, Factor
from bqr._data.sampling import Sampling, read_sampling
from bqr._data.variables import Frame, Variable, as_table, column, gaps, raw
from bqr._errors import listing, warn
from bqr._maths.quantiles import SampleQuantiles

FEWEST_ROWS = 5


@dataclass(frozen=True)
class Rows:
    """The complete rows of positive weight.

    `table` holds the user's own columns, and `kept` marks these rows in the table as it was given.
    `y` is in the user's units, and `counts` say how many rows each stands for. If any is censored,
    `bounds` has every row's (low, high], and that row's `y` is only a stand-in. `candidates` are
    the other columns that could be a cluster or a time.
    """

    table: pd.DataFrame
    kept: np.ndarray
    response: Variable
    variables: dict[Factor, Variable]
    frame: Frame
    y: np.ndarray
    counts: np.ndarray
    bounds: np.ndarray | None = None
    sampling: Sampling = field(default_factory=Sampling)
    candidates: Sequence[Candidate] = ()

    @classmethod
    def read(
        cls,
        outcome: Factor,
        censoring: Censoring | None,
        inputs: dict[Factor, bool],
        data: Any,
        arguments: dict[str, Any],
    ) -> "Rows":
        """Read a response and inputs from a table. `inputs` marks those that must be numbers.

        `arguments` are `Model`'s ``weights``, ``sampling_weights``, ``cluster`` and ``serial``.
        """
        given = as_table(data)
        if not len(given):
            raise ValueError("The data is empty. Pass a table with at least a few rows.")
        responses = outcome.expression.columns() + (censoring.second.columns() if censoring else [])
        needed = [name for factor in inputs for name in factor.expression.columns()]
        counts, sampling = read_sampling(given, **arguments)
        # A copy, so that later edits to the user's table cannot change the model.
        columns = {name: raw(column(given, name)).copy() for name in responses + needed}
        table = pd.DataFrame(columns, index=given.index, copy=False)
        is_interval = censoring is not None and censoring.kind == "between"
        empty = {name: gaps(table[name]) for name in ([] if is_interval else responses) + needed}
        if is_interval:
            empty[" and ".join(responses)] = np.all([gaps(table[n]) for n in responses], axis=0)
        kept = _usable_rows(empty | sampling.gaps(), counts)
        if not kept.all():
            table = table[kept]
        response = Variable.learn(outcome, table, numeric=True)
        if response.kind != "number":
            raise TypeError(
                f"The response {outcome.name!r} holds times, and must hold numbers. "
                f"Convert it, as with data[...] / pd.Timedelta(hours=1)."
            )
        bounds = None
        if censoring:
            bounds = censoring.read(response, table)
            # A row that may lie anywhere says nothing.
            kept[kept] = known = np.isfinite(bounds).any(axis=0)
            table, bounds = table[known], _checked_bounds(bounds[:, known], is_interval)
        y = response.read(table) if bounds is None else stand_in(bounds)
        if not kept.all():
            counts, sampling = counts[kept], sampling.take(kept)
        _check_enough(counts)
        counts, sampling = sampling.settled(counts)

        variables = {f: Variable.learn(f, table, numeric=must) for f, must in inputs.items()}
        frame = {factor: variable.read(table) for factor, variable in variables.items()}
        bounds = None if bounds is None or (bounds[0] == bounds[1]).all() else bounds
        used = {*columns, *(name for name in arguments.values() if isinstance(name, str))}
        others = [] if sampling.is_dependent else find_candidates(given, kept, used)
        rows = cls(table, kept, response, variables, frame, y, counts, bounds, sampling, others)
        _warn_if_implausible(rows)
        return rows

    def among(self, kept: np.ndarray) -> "Rows":
        """Keep some of these rows, marked in the table as it was given."""
        own = kept[self.kept]
        return replace(
            self,
            table=self.table[own],
            kept=kept,
            frame={factor: values[own] for factor, values in self.frame.items()},
            y=self.y[own],
            counts=self.counts[own],
            bounds=None if self.bounds is None else self.bounds[:, own],
            sampling=self.sampling.take(own),
            candidates=(),
        )

    @cached_property
    def exact(self) -> "Rows | None":
        """The rows that are not censored, if there are any."""
        if self.bounds is None:
            return self
        kept = self.kept.copy()
        kept[kept] = self.bounds[0] == self.bounds[1]
        return replace(self.among(kept), bounds=None) if kept.any() else None

    @cached_property
    def total(self) -> float:
        """The number of rows, counting each by its weight."""
        return float(self.counts.sum())

    @cached_property
    def y_quantiles(self) -> SampleQuantiles:
        """The quantile function of y."""
        return SampleQuantiles(self.y, self.counts)

    @cached_property
    def units(self) -> tuple[float, float, float, float]:
        """The median of y, its sd once far outliers are pulled in, and the fences that do so."""
        # On a small table the fences skip the last row at each end, which may be the outlier.
        tail = min(max(0.02, 1.5 / self.total), 0.3)
        low, median, high = self.y_quantiles(np.array([tail, 0.5, 1 - tail]))
        inner_low, inner_high = self.y_quantiles(np.array([0.1, 0.9]))
        # A code such as 999999 can fill more than the tail, but lies too far out to be data.
        if high - low > 1000 * (inner_high - inner_low) > 0:
            low, high = inner_low, inner_high
        if low == high:
            low, high = self.y.min(), self.y.max()
        reach = high - low
        if reach <= 1e-15 * abs(median):
            return median, abs(median) or 1.0, low, high
        scaled = (np.clip(self.y, low - reach, high + reach) - median) / reach
        scaled -= scaled @ self.counts / self.total
        sd = reach * np.sqrt(scaled**2 @ self.counts / self.total)
        return median, sd, low - reach, high + reach

    @property
    def centre(self) -> float:
        """What is taken from y to standardise it."""
        return self.units[0]

    @property
    def scale(self) -> float:
        """What y is divided by to standardise it."""
        return self.units[1]

    @property
    def fences(self) -> tuple[float, float]:
        """The values of y past which a row is a far outlier."""
        return self.units[2:]

    @cached_property
    def resolution(self) -> float:
        """The typical gap from a heavily tied y to its nearest other value, or 0 with no ties."""
        if self.exact is not self:
            return self.exact.resolution if self.exact else 0.0
        values, atoms = self.y_quantiles.values, self.atoms[0]
        if not atoms.size or values[0] == values[-1]:
            return 0.0
        padded = np.concatenate([[-np.inf], values, [np.inf]])
        below = padded[np.searchsorted(values, atoms, "left")]
        above = padded[np.searchsorted(values, atoms, "right") + 1]
        return min(float(np.median(np.minimum(atoms - below, above - atoms))), self.scale)

    @cached_property
    def atoms(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of y that hold at least 3 rows and 5% of the data, and their shares."""
        if self.exact is not self:
            return self.exact.atoms if self.exact else (np.empty(0), np.empty(0))
        values, cumulative = self.y_quantiles.values, self.y_quantiles.cumulative
        candidates = np.unique(self.y_quantiles(np.arange(0.01, 1, 0.02)))
        ends = np.array([np.searchsorted(values, candidates, side) for side in ("left", "right")])
        mass = np.diff(np.where(ends > 0, cumulative[ends - 1], 0), axis=0)[0]
        heavy = mass >= max(3, 0.05 * self.total) - 1e-9
        return candidates[heavy], mass[heavy] / self.total


def _usable_rows(empty: dict[str, np.ndarray], counts: np.ndarray) -> np.ndarray:
    empty = {name: gap & (counts > 0) for name, gap in empty.items()}
    missing = np.any(list(empty.values()), axis=0)
    kept = (counts > 0) & ~missing
    if missing.any():
        where = listing(name for name, gap in empty.items() if gap.any())
        if not kept.any():
            raise ValueError(f"Every row has a missing value, in {where}. Fill or leave these out.")
        warn(f"Dropped {missing.sum()} of {len(kept)} rows for missing values in {where}.")
    return kept


def _warn_if_implausible(rows: Rows) -> None:
    ordered, inputs = rows.y_quantiles.values, list(rows.frame.values())
    responses = [rows.response] if rows.bounds is None else []
    numbers = [v.factor for v in (*responses, *rows.variables.values()) if v.kind == "number"]
    # Each column as the user gave it, since a transform would disguise a code.
    for name in dict.fromkeys(name for factor in numbers for name in factor.expression.columns()):
        bare = Variable(Factor(Expression(name)), "number")
        is_y = bare == rows.response
        plausibility.warn_of_far_values(
            name, ordered if is_y else bare.read(rows.table), is_sorted=is_y
        )
    if rows.bounds is not None:
        plausibility.warn_of_far_values(rows.response.factor.name, ordered, is_sorted=True)
    frequencies = rows.sampling.frequencies(rows.counts)
    if plausibility.warn_of_relative_weights([rows.y, *inputs], frequencies):
        return
    if (exact := rows.exact) and exact.sampling.cluster is None:
        inputs, counts = list(exact.frame.values()), exact.sampling.frequencies(exact.counts)
        plausibility.warn_of_repeated_rows(exact.y, exact.y_quantiles.values, inputs, counts)


def _checked_bounds(bounds: np.ndarray, is_interval: bool) -> np.ndarray:
    """Refuse rows that are all open, unless they were inspected once each, at varied limits."""
    finite = np.isfinite(bounds)
    if finite.all(axis=0).any():
        return bounds
    is_current_status = (
        bool(finite.any(axis=1).all()) and len(np.unique(bounds[finite])) >= FEWEST_ROWS
    )
    if not (is_current_status and is_interval):
        raise ValueError(
            "All rows are censored, so the spread of y cannot be learnt. Check the coding of the "
            "event or status: a fit needs some rows that were seen exactly, or between two limits."
            + " If each row was inspected once, write between(low, high)."
            * is_current_status
        )
    return bounds


def _check_enough(counts: np.ndarray) -> None:
    total = counts.sum()
    if len(counts) < FEWEST_ROWS and total < FEWEST_ROWS:
        raise ValueError(
            f"Too few rows: got {len(counts)}, and a fit needs at least {FEWEST_ROWS}. Add data."
        )
    if total < FEWEST_ROWS - 1e-9:
        raise ValueError(
            f"Too few rows: the weights add up to {total:g}, and a fit needs {FEWEST_ROWS}. A "
            f"weight counts how often its row was seen; pass relative weights as sampling_weights=."
        )
