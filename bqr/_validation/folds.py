"""Which rows each fold trains on and scores."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.utils.metadata_routing import get_routing_for_object

from bqr._data.rows import Rows
from bqr._data.sampling import Sampling
from bqr._data.tables import column
from bqr._errors import listing, warn

_STRATA = 4
_FEWEST_SERIES = 5
"""A panel of fewer series than this is split by time, and not by series."""


class Fold(NamedTuple):
    """Positions among the rows that are used."""

    train: np.ndarray
    test: np.ndarray


class Dependence(NamedTuple):
    """The `groups` that are taken as independent, and each row's `time` in a series.

    `source` is the argument that the groups came from: "groups", "cluster" or "serial".
    """

    groups: np.ndarray | None = None
    time: np.ndarray | None = None
    source: str = "groups"


def dependence(groups: Any, rows: Rows, samplings: dict[str, Sampling], cv: Any) -> Dependence:
    """Take the user's groups, or else the clusters or blocks of time that the models declare."""
    time = _agreed("serial", {name: each.time for name, each in samplings.items()})
    if groups is not None:
        return Dependence(_group_codes(groups, rows), time)
    cluster = _agreed("cluster", {name: each.cluster for name, each in samplings.items()})
    fewest = max(int(cv) if isinstance(cv, Integral) else 0, _FEWEST_SERIES)
    if cluster is not None and (time is None or cluster.max() + 1 >= fewest):
        return Dependence(cluster, time, "cluster")
    if time is None:
        return Dependence()
    # Batch means: √n blocks of √n times each.
    return Dependence(time // int((time.max() + 1) ** 0.5), time, "serial")


def _agreed(argument: str, by_model: dict[str, np.ndarray | None]) -> np.ndarray | None:
    """Number the clusters, or rank the times, and check that the models agree on them."""
    codes = {
        name: pd.factorize(values, sort=argument == "serial")[0]
        for name, values in by_model.items()
        if values is not None
    }
    first = next(iter(codes.values()), None)
    if any(not np.array_equal(first, other) for other in codes.values()):  # type: ignore[arg-type]
        remedy = (
            ", or pass groups= to say which rows stay together" if argument == "cluster" else ""
        )
        raise ValueError(
            f"{listing(codes)} differ in {argument}=, and all models need the same folds. Give "
            f"them the same{remedy}."
        )
    return first


def _group_codes(groups: Any, rows: Rows) -> np.ndarray:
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


def split(cv: Any, rows: Rows, dependence: Dependence, seed: int) -> list[Fold]:
    """Make the folds. A splitter counts the rows as they were given, dropped ones included."""
    groups, time, source = dependence
    if isinstance(cv, Integral):
        if source == "serial" and time is not None:
            return _forward(int(cv), time)
        units = len(rows.y) if groups is None else groups.max() + 1
        if not 2 <= int(cv) <= units:
            what = "rows" if groups is None else "groups" if source == "groups" else "clusters"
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
        positions = np.arange(len(used))[:, None]
        if isinstance(cv, TimeSeriesSplit):
            # Here the groups serve only the standard errors.
            order = positions[:, 0] if time is None else np.argsort(time[nearest], kind="stable")
            cv = [(order[train], order[test]) for train, test in cv.split(positions)]
        else:
            wanted = source == "groups" or get_routing_for_object(cv).consumes("split", ["groups"])
            cv = cv.split(
                positions, strata, groups[nearest] if groups is not None and wanted else None
            )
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
    if source != "groups" and any(_leaks(fold, dependence) for fold in folds):
        warn(
            f"These folds train on rows that depend on those they test, according to the model's "
            f"{source}=, so the scores flatter flexible models. Pass a number of folds, such as "
            f"cv=5, and dependent rows are kept together."
        )
    return folds


def _leaks(fold: Fold, dependence: Dependence) -> bool:
    """Say whether most test rows share a group with training rows, other than by following them."""
    (train, test), (groups, time, _) = fold, dependence
    assert groups is not None
    if time is not None and time[train].max(initial=0) <= time[test].min(initial=time.max()):
        return False
    return bool(np.isin(groups[test], groups[train]).sum() > len(test) / 2)


def _forward(count: int, time: np.ndarray) -> list[Fold]:
    """Cut the times into count + 1 stretches. Each fold tests one, and trains on all earlier."""
    times = time.max() + 1
    if not 2 <= count < times:
        raise ValueError(
            f"With serial=, cv must be at least 2 and less than the number of different times, "
            f"{times}; got {count}."
        )
    stretch = time * (count + 1) // times
    return [
        Fold(np.flatnonzero(stretch < k), np.flatnonzero(stretch == k)) for k in range(1, count + 1)
    ]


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
