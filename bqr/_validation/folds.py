"""Which rows each fold trains on and scores."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from bqr._data.rows import Rows
from bqr._data.variables import column
from bqr._errors import listing, warn

_STRATA = 4


class Fold(NamedTuple):
    """Positions among the rows that are used."""

    train: np.ndarray
    test: np.ndarray


def group_codes(groups: Any, rows: Rows) -> np.ndarray:
    """Number each used row's group."""
    table = rows.table
    if isinstance(groups, str):
        if groups not in [*table.columns, *table.index.names]:
            raise ValueError(
                f"A Model keeps only its formula's columns, and {groups!r} is not one. "
                f"Pass the values, as groups=data[{groups!r}]."
            )
        labels = column(table, groups)
    elif np.shape(groups) != rows.kept.shape:
        raise ValueError(
            f"groups needs a label for each of the data's {len(rows.kept)} rows; got shape "
            f"{np.shape(groups)}."
        )
    else:
        labels = pd.Series(groups)[rows.kept]
        if isinstance(groups, pd.Series) and not labels.index.equals(table.index):
            raise ValueError(
                "The groups' index differs from the data's. Align them, or pass groups.to_numpy()."
            )
    codes, found = pd.factorize(labels, sort=True)
    if codes.min() < 0 or len(found) < 2:
        raise ValueError("groups must label every row, with at least two different labels.")
    return codes


def split(cv: Any, rows: Rows, groups: np.ndarray | None, seed: int) -> list[Fold]:
    """Make the folds. A splitter counts the rows as they were given, dropped ones included."""
    if isinstance(cv, Integral):
        units = len(rows.y) if groups is None else groups.max() + 1
        if not 2 <= int(cv) <= units:
            what = "rows" if groups is None else "groups"
            raise ValueError(f"cv must be from 2 to the number of {what}, {units}; got {cv}.")
        splitter = (KFold if groups is None else GroupKFold)(cv, shuffle=True, random_state=seed)
        return [Fold(*pair) for pair in splitter.split(rows.y, groups=groups)]
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise TypeError(
            f"cv must be a number of folds, a scikit-learn splitter, or pairs of training and test "
            f"positions; got {cv!r}."
        )
    used = np.cumsum(rows.kept) - 1
    if hasattr(cv, "split"):
        # A dropped row stands in for its neighbour, so that it makes no group of its own.
        nearest = np.maximum(used, 0)
        strata = (np.argsort(np.argsort(rows.y, kind="stable")) * _STRATA // len(rows.y))[nearest]
        # Under time order the groups serve only the standard errors.
        labels = None if groups is None or isinstance(cv, TimeSeriesSplit) else groups[nearest]
        cv = cv.split(np.arange(len(used))[:, None], strata, labels)
    folds = []
    for number, (train, test) in enumerate(cv):
        try:
            fold = Fold(*(used[part][rows.kept[part]] for part in map(np.asarray, (train, test))))
        except IndexError:
            raise ValueError(
                f"Fold {number} must hold positions among the data's {len(used)} rows."
            ) from None
        if np.isin(fold.test, fold.train).any():
            raise ValueError(f"Fold {number} tests on rows that it trains on. Keep them apart.")
        folds.append(fold)
    return folds


def without_new_levels(folds: list[Fold], levels: dict[str, np.ndarray]) -> dict[int, Fold]:
    """Drop the test rows whose level the fold has not seen, and then the folds left with none."""
    scorable, lost, causes = {}, 0, set()
    for number, (train, test) in enumerate(folds):
        known = np.ones(len(test), dtype=bool)
        for name, codes in levels.items():
            seen = np.isin(codes[test], codes[train])
            known &= seen
            if not seen.all():
                causes.add(name)
        lost += len(test) - known.sum()
        if known.any():
            scorable[number] = Fold(train, test[known])
    cause = (
        f"their level of {listing(sorted(causes))} is not in their fold's training rows. Merge "
        f"rare levels, or fit a term such as (1 | g), which allows new ones."
    )
    if not scorable:
        raise ValueError(f"No rows can be scored: {cause}" if lost else "cv gave no test rows.")
    if lost:
        warn(f"Left {lost} held-out rows out of every model's score, since {cause}")
    return scorable
