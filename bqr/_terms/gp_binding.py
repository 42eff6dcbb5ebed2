"""Binding a ``gp()`` to the rows: reading its options, and choosing its first basis."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._maths.quantiles import SampleQuantiles
from bqr._terms.bases import (
    choose_basis,
    distinct_rows,
)
from bqr._terms.factors import Number, check_levels_are_groups
from bqr._terms.formula import GPSpec
from bqr._terms.gp_term import SPAN_IN_SDS, GPTerm, first_anchor, standardise
from bqr._terms.kernels import Geometry

MOST_EXACT_POINTS = 2000
MOST_LENGTHSCALES = 20
MOST_CURVES = 50


def bind_gp(
    spec: GPSpec,
    name: str,
    variables: Mapping[Factor, Variable],
    frame: Frame,
    counts: np.ndarray,
    has_margin: bool,
) -> Iterator[GPTerm]:
    """Bind a ``gp()``: one term, or one for each level of its ``by=``.

    `has_margin` says that beside ``z:gp(x)`` the formula has ``gp(x)``. Only then is z centred.
    """
    if len(spec.inputs) > MOST_LENGTHSCALES and not spec.shared:
        raise ValueError(
            f"gp() has {len(spec.inputs)} inputs, and the limit is {MOST_LENGTHSCALES} with a "
            f"lengthscale each. Add shared=True for one lengthscale, or use a sum of smaller terms."
        )
    numbers = tuple(_bulk_number(factor, frame[factor], counts) for factor in spec.inputs)
    kinds = [variables[factor].kind for factor in spec.inputs]
    multipliers = tuple(Number.learn(factor, frame[factor], counts) for factor in spec.multipliers)
    if not has_margin:
        multipliers = tuple(
            n._replace(centre=0.0, spread=math.hypot(n.centre, n.spread)) for n in multipliers
        )
    period = None if spec.period is None else positive_option("period", spec.period, kinds[0])
    amplitude = None if spec.amplitude is None else positive_option("amplitude", spec.amplitude)
    lengthscale = _fixed_lengthscale(spec, numbers, kinds, period)
    geometry = Geometry(
        spec.kernel, None if period is None else 1.0, spec.shared and len(numbers) > 1
    )
    anchor = lengthscale
    if anchor is None:
        anchor = first_anchor(len(numbers), 1 if spec.shared else len(numbers))

    x = standardise(numbers, period, frame)
    levels: tuple[str, ...] = ("",)
    if spec.by:
        levels = variables[spec.by].levels
        check_levels_are_groups(spec.by.name, levels, counts, MOST_CURVES)
    for level, label in enumerate(levels):
        rows = np.flatnonzero(frame[spec.by] == level) if spec.by else slice(None)
        distinct = distinct_rows(x[rows])
        if spec.monotone and len(distinct) < 2:
            raise ValueError(
                f"{name} is monotone, but its input has one value in the level {label!r}, so "
                f"that level has no curve. Leave out that level's rows."
            )
        size = _first_size(spec, name, len(distinct), counts[rows].sum())
        ranges = tuple(
            n._replace(low=frame[n.factor][rows].min(), high=frame[n.factor][rows].max())
            for n in numbers
        )
        yield GPTerm(
            name=f"{name}[{label}]" if spec.by else name,
            family=name,
            numbers=ranges,
            basis=choose_basis(geometry, distinct, size, anchor, spec.monotone),
            automatic=spec.basis == "auto",
            period=period,
            amplitude=amplitude,
            lengthscale=lengthscale,
            by=spec.by,
            level=level,
            multipliers=multipliers,
            monotone=spec.monotone,
            adaptive=spec.can_adapt and spec.adaptive is not False,
        )


def _bulk_number(factor: Factor, values: np.ndarray, counts: np.ndarray) -> Number:
    """Measure an input by its bulk, so that a few far values do not set the lengthscale's prior."""
    number = Number.learn(factor, values, counts)
    if number.high - number.low < 5 * number.spread:
        return number
    low, median, high = SampleQuantiles(values, counts)(np.array([0.1, 0.5, 0.9])).tolist()
    if 0 < high - low < number.spread:
        return number._replace(centre=median, spread=high - low)
    return number


def first_spline_size(rows: float) -> int:
    """Return a spline's starting size, which grows as rows^(1/5).

    A small table gets more points than that rate would give, since they cost it little.
    """
    return int(min(4 + 6 * rows**0.2, max(40, 2.55 * rows**0.2), 100))


def _first_size(spec: GPSpec, name: str, distinct: int, rows: float) -> int:
    """Return the size of the starting basis, for so many distinct inputs and rows."""
    if spec.basis == "auto":
        return 100 if len(spec.inputs) > 1 else first_spline_size(rows)
    size = distinct if isinstance(spec.basis, str) else min(spec.basis, distinct)
    if size > MOST_EXACT_POINTS:
        raise ValueError(
            f"{name} with basis={spec.basis!r} needs {size:,} distinct inputs, and the limit is "
            f"{MOST_EXACT_POINTS:,}. Leave out basis=, and a smaller one is chosen and checked."
        )
    return size


def _fixed_lengthscale(
    spec: GPSpec, numbers: tuple[Number, ...], kinds: list[str], period: float | None
) -> np.ndarray | None:
    """Read ``lengthscale=``, in standardised units."""
    given = spec.lengthscale
    if given is None:
        return None
    if spec.shared:
        raise ValueError(
            "shared=True learns one lengthscale, and lengthscale= fixes them. Use one."
        )
    values = given if isinstance(given, tuple) else (given,) * len(numbers)
    if len(values) != len(numbers):
        raise ValueError(
            f"lengthscale= needs one value, or one for each of the {len(numbers)} inputs; "
            f"got {len(values)}."
        )
    units = [period or number.spread * SPAN_IN_SDS for number in numbers]
    lengths = [positive_option("lengthscale", *pair) for pair in zip(values, kinds, strict=True)]
    return np.array(lengths) / units


def positive_option(option: str, value: Any, kind: str = "number") -> float:
    """Read an option: a positive number or, for an input that is a time, a span such as "7D"."""
    if isinstance(value, str) and kind != "number":
        try:
            value = pd.Timedelta(value) / pd.Timedelta(days=1)
        except ValueError:
            raise ValueError(
                f"Cannot read {option}={value!r}. Give a number of days, or a span such as '12h'."
            ) from None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise ValueError(
            f"{option}= must be a positive number, in the data's units; got {value!r}."
        )
    return float(value)
