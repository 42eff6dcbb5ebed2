"""Averages of contrasts and of slopes over the rows of a table, which is taken as given."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from bqr._data.rows import Rows
from bqr._data.sampling import read_sampling
from bqr._errors import warn
from bqr._reports.prediction import INTERVAL, has_column, summarise_draws

_MOST_DRAWN_ROWS = 1000


class Averaging(NamedTuple):
    """Where the weights of an average come from: the `training` rows, or a column of the table.

    `sampling` names the model's columns of sampling weights, clusters and times.
    """

    training: Rows | None
    sampling: Mapping[str, str]

    def weights(self, table: pd.DataFrame) -> np.ndarray:
        """Give the training rows their own weights, and others those in the model's column."""
        if (own := self._training_weights(table)) is not None:
            return own
        if (name := self.sampling.get("sampling_weights")) is None:
            return np.ones(len(table))
        if has_column(table, name):
            counts, sampling = read_sampling(table, None, name, None, None)
            return np.nan_to_num(counts * (1 if sampling.weights is None else sampling.weights))
        warn(
            f"These rows have no column {name!r}, which holds the model's sampling weights, so "
            f"their average is not weighted. Add that column to the table."
        )
        return np.ones(len(table))

    def _training_weights(self, table: pd.DataFrame) -> np.ndarray | None:
        """Return the fit's weights if this is the training table, and otherwise None.

        The table is recognised by its response, since a contrast changes its inputs.
        """
        rows = self.training
        if rows is None or len(table) not in (len(rows.y), len(rows.kept)):
            return None
        kept = rows.kept if len(table) == len(rows.kept) else np.ones(len(table), dtype=bool)
        names = rows.response.factor.expression.columns()
        for name in names:
            if name not in table or not np.array_equal(
                table[name][kept].astype(float), rows.table[name].astype(float), equal_nan=True
            ):
                return None
        weights = np.zeros(len(table))
        weights[kept] = rows.counts
        return weights


def shares_of(weights: np.ndarray) -> np.ndarray:
    """Scale weights to add up to 1."""
    if not weights.sum() > 0:
        raise ValueError("There is no complete row to average over. Pass rows with every input.")
    return weights / weights.sum()


def subsample(shares: np.ndarray, most: int = _MOST_DRAWN_ROWS) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the shares of all the rows, or of a weighted sample of `most`."""
    if len(shares) <= most:
        return np.arange(len(shares)), shares
    chosen = np.random.default_rng(0).choice(len(shares), most, p=shares)
    return chosen, np.full(most, 1 / most)


def tabulate_average(
    taus: np.ndarray,
    mean: np.ndarray,
    blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    flagged: float,
    probability: float,
) -> pd.DataFrame:
    """Put a band round the `mean` of all the rows, from the posterior errors of a `subsample`.

    Each block has some rows' shares, their estimates (τ, rows) and their draws (τ, rows, draws).
    `flagged` is the share of the rows that is extrapolated.
    """
    errors = sum(shares @ draws - (means @ shares)[:, None] for shares, means, draws in blocks)
    _, sd, lower, upper = summarise_draws((mean[:, None] + errors).T, probability)
    figures = mean, sd, np.minimum(lower, mean), np.maximum(upper, mean)
    columns = dict(zip(INTERVAL, figures, strict=True))
    return pd.DataFrame({"tau": taus} | columns | {"extrapolated": flagged > 0.5})
