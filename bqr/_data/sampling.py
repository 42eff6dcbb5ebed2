"""How the rows were sampled: how often each was seen, with what chance, in what clusters, when."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from bqr._data.expressions import Expression, Factor
from bqr._data.tables import as_column, column
from bqr._data.variables import Variable, is_missing, refuse_rounded_labels
from bqr._maths.pinball import check_weights

FEWEST_CLUSTERS = 3


@dataclass(frozen=True)
class Sampling:
    """Each row's sampling weight, cluster code and time, where the model declares them.

    `names` gives the column behind each argument. A row's count includes its `weights`.
    """

    weights: np.ndarray | None = None
    cluster: np.ndarray | None = None
    time: np.ndarray | None = None
    names: dict[str, str] = field(default_factory=dict)

    @property
    def is_dependent(self) -> bool:
        """Whether rows may be correlated."""
        return self.cluster is not None or self.time is not None

    @property
    def is_simple(self) -> bool:
        """Whether the rows are independent, and were sampled with equal chances."""
        return self.weights is None and not self.is_dependent

    def take(self, rows: np.ndarray | slice) -> "Sampling":
        """Select rows."""
        parts = self.weights, self.cluster, self.time
        weights, cluster, time = (None if part is None else part[rows] for part in parts)
        return Sampling(weights, cluster, time, self.names)

    def renumbered(self) -> "Sampling":
        """Number the clusters that occur from zero."""
        if self.cluster is None:
            return self
        return replace(self, cluster=np.unique(self.cluster, return_inverse=True)[1])

    def gaps(self) -> dict[str, np.ndarray]:
        """Find the rows with no cluster or no time, by column."""
        parts = {"cluster": self.cluster, "serial": self.time}
        return {
            self.names[key]: is_missing(part) for key, part in parts.items() if part is not None
        }

    def frequencies(self, counts: np.ndarray) -> np.ndarray:
        """Return how often each row was seen."""
        return counts if self.weights is None else counts / self.weights

    def settled(self, frequencies: np.ndarray) -> tuple[np.ndarray, "Sampling"]:
        """Check the rows that are kept, and return their counts.

        Sampling weights are scaled to add up to Kish's effective number of rows, (Σw)²/Σw².
        """
        settled = self
        if self.cluster is not None:
            found, codes = np.unique(self.cluster, return_inverse=True)
            settled = replace(self, cluster=codes if len(found) > 1 else None)
            if self.time is None:
                check_clusters(len(found), self.names["cluster"])
        if self.time is not None and np.ptp(self.time) == 0:
            raise ValueError(
                f"serial= needs different times, and {self.names['serial']!r} has only one. Give "
                f"the column that orders the rows."
            )
        if (
            self.cluster is not None
            and len(found) >= frequencies.sum()
            and len(found) == len(codes)
        ):
            settled = replace(settled, cluster=None, time=None)
        if self.weights is None:
            return frequencies, settled
        if np.ptp(self.weights) == 0:
            return frequencies, replace(settled, weights=None)
        weights = self.weights / self.weights.max()
        weights *= (frequencies @ weights) / (frequencies @ weights**2)
        return frequencies * weights, replace(settled, weights=weights)

    def check_groups(self, groups: dict[str, np.ndarray], labels: list[np.ndarray]) -> None:
        """Refuse clusters made of whole `groups`, unless they are among the formula's `labels`.

        The groups' effects would take in their cluster's, and leave no dependence to be seen.
        """
        if not groups or (cluster := self.renumbered().cluster) is None:
            return
        if any(_is_nested(cluster, codes) and _is_nested(codes, cluster) for codes in labels):
            return
        for name, codes in groups.items():
            if _is_nested(codes, cluster):
                outer = self.names["cluster"]
                raise ValueError(
                    f"Each cluster of {outer!r} is made of whole groups of {name!r}. Their "
                    f"effects would absorb what a cluster's rows share, so the bands would be too "
                    f"narrow. Write (1 | {outer}/{name}) in place of cluster=, or leave out the "
                    f"term of {name!r}."
                )

    def arguments(self, counts: np.ndarray) -> dict[str, Any]:
        """Return the keywords of `Model` that declare this again."""
        return {
            "weights": self.frequencies(counts),
            "sampling_weights": self.weights,
            "cluster": self.cluster,
            "serial": self.time,
        }


def check_clusters(count: int, name: str) -> None:
    """Refuse too few clusters."""
    if count < FEWEST_CLUSTERS:
        raise ValueError(
            f"cluster= needs at least {FEWEST_CLUSTERS} clusters to learn how they differ, and "
            f"{name!r} has {count}. Make it a term of the formula, or use serial= for one series."
        )


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Say whether rows that share an `inner` code always share the `outer` one."""
    owner = np.zeros(inner.max() + 1, outer.dtype)
    owner[inner] = outer
    return bool((owner[inner] == outer).all())


def read_sampling(
    table: pd.DataFrame,
    weights: Any,
    sampling_weights: Any,
    cluster: Any,
    serial: Any,
    *,
    is_part: bool = False,
) -> tuple[np.ndarray, Sampling]:
    """Return the frequency weights, which are zero where a sampling weight is, and the rest.

    If the table `is_part` of a larger one, a cluster's code is a hash of its label.
    """
    given = {"sampling_weights": sampling_weights, "cluster": cluster, "serial": serial}
    names = {
        key: value if isinstance(value, str) else key
        for key, value in given.items()
        if value is not None
    }
    counts, chances, codes, times = np.ones(len(table)), None, None, None
    if weights is not None:
        counts = check_weights(_values(table, weights, "weights"), len(table), is_part=is_part)
    if sampling_weights is not None:
        try:
            chances = check_weights(
                _values(table, sampling_weights, "sampling_weights"), len(table), is_part=is_part
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"In sampling_weights=: {error}") from None
        counts = counts * (chances > 0)
    if cluster is not None:
        codes = (
            _hashed(column(table, cluster))
            if is_part
            else _read(table, cluster, "cluster", names["cluster"])
        )
    if serial is not None:
        times = _read(table, serial, "serial", names["serial"])
    return counts, Sampling(chances, codes, times, names)


def _values(table: pd.DataFrame, given: Any, argument: str) -> Any:
    if isinstance(given, str):
        return column(table, given).array
    if isinstance(given, pd.Series) and not given.index.equals(table.index):
        raise ValueError(
            f"The index of {argument}= differs from the data's. Align them, or pass "
            f"{argument}.to_numpy()."
        )
    return as_column(given)


def _hashed(labels: pd.Series) -> np.ndarray:
    """Hash each label alone, so that its code does not depend on the type of its partition."""
    refuse_rounded_labels(labels)
    codes, levels = pd.factorize(labels)
    values = np.asarray(levels)
    if values.dtype.kind in "iuf":
        is_whole = np.isfinite(values) & (values == np.round(values))
        integers = values[is_whole].astype(np.int64)
    else:
        values = np.asarray(levels.astype(object))
        is_whole = np.array([_is_whole(value) for value in values], dtype=bool)
        integers = np.array([int(value) % 2**64 for value in values[is_whole]], dtype=np.uint64)
    hashed = np.empty(len(values), np.uint64)
    # Integers are hashed as they are, since spelling out very many would take longer than the fit.
    hashed[is_whole] = pd.util.hash_array(integers)
    text = values[~is_whole].astype(str).astype(object)
    hashed[~is_whole] = pd.util.hash_array(text, categorize=False)
    return np.append((hashed >> np.uint64(1)).astype(np.int64), -1)[codes]


def _is_whole(label: Any) -> bool:
    is_number = isinstance(label, int | float | np.number | Decimal) and not isinstance(label, bool)
    return is_number and -(2**63) <= label < 2**64 and label == int(label)


def _read(table: pd.DataFrame, given: Any, argument: str, name: str) -> np.ndarray:
    """Read labels as codes, or times as numbers."""
    values = _values(table, given, argument)
    if np.shape(values) != (len(table),):
        raise ValueError(
            f"{argument}= takes the name of one column, or a value for each of the {len(table)} "
            f"rows; got shape {np.shape(values)}."
        )
    own, labels = pd.DataFrame({name: values}), argument == "cluster"
    if labels and own[name].dtype.kind in "iu":
        # Naming each of very many levels would take longer than the fit.
        return pd.factorize(column(own, name), sort=True)[0]
    return Variable.learn(Factor(Expression(name), labels), own, numeric=not labels).read(own)
