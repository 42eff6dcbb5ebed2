"""What the studies of accuracy share: options, scores and the peers' frozen results."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from report import machine, section

PAIRED_REPLICATES = 12
"""Errors are compared on the first samples, which are those that the peers were scored on."""
_SLACK = 1e-9
"""A band may close on a bound or a count."""


def parser(description: str | None, peers: Sequence[str]) -> argparse.ArgumentParser:
    """Make the command line that every study has."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("names", nargs="*", help="cases or kinds of case (default: all)")
    made.add_argument(
        "--method",
        choices=["bqr", *peers],
        default="bqr",
        help="score a peer in bqr's place, to check its frozen results",
    )
    return made


def chosen(cases: list[Any], names: list[str]) -> list[Any]:
    """Pick the cases that are named, or whose kind is. With no names, pick all."""
    labels = [{case.name, getattr(case, "kind", case.name)} for case in cases]
    if unknown := set(names).difference(*labels):
        raise SystemExit(f"Unknown: {sorted(unknown)}. Choose from {sorted(set().union(*labels))}.")
    return [case for case, own in zip(cases, labels, strict=True) if not names or own & set(names)]


def frozen(study: str, index: pd.Index) -> pd.DataFrame:
    """Read the peers' stored scores for some cells of a study."""
    path = Path(__file__).parent / "frozen" / f"{study}.csv"
    return pd.read_csv(path, index_col=list(index.names)).loc[index]


def band_scores(fits: np.ndarray, truth: np.ndarray) -> dict[str, np.ndarray]:
    """Score 95% bands at each τ, against a `truth` of shape (τ, rows).

    `fits` has the shape (replicates, 3 or 5, τ, rows): the estimate, the ends of the pointwise
    band, and perhaps those of the simultaneous one. The interval score is a band's width plus
    2/0.05 times the distance by which it misses.
    """
    if not np.isfinite(fits).all():
        raise ValueError("A prediction is not finite.")
    mean, lower, upper, *whole = fits.swapaxes(0, 1)
    miss = np.maximum(lower - _SLACK - truth, 0) + np.maximum(truth - upper - _SLACK, 0)
    scores = {
        "rmse": np.sqrt(((mean - truth) ** 2)[:PAIRED_REPLICATES].mean((0, 2))),
        "interval_score": (upper - lower + 40 * miss)[:PAIRED_REPLICATES].mean((0, 2)),
        "coverage": (miss == 0).mean((0, 2)),
    }
    if whole:
        holds = (whole[0] - _SLACK <= truth) & (truth <= whole[1] + _SLACK)
        scores["simultaneous"] = holds.all(2).mean(0)
    return scores


def beside_peer(scores: pd.DataFrame, study: str) -> pd.DataFrame:
    """Divide the errors in a table of `band_scores` by the peer's, and add its coverage."""
    peer = frozen(study, scores.index)
    return scores.drop(columns=["rmse", "interval_score"]).assign(
        **{
            "peer's coverage": peer["coverage"],
            "RMSE ÷ peer": scores["rmse"] / peer["rmse"],
            "interval score ÷ peer": scores["interval_score"] / peer["interval_score"],
        }
    )


def band_summary(cells: pd.DataFrame) -> pd.Series:
    """Average the cells of `beside_peer`, geometrically for the ratios."""
    summary = {"coverage": cells["coverage"].mean(), "worst cell": cells["coverage"].min()}
    for name in cells.columns.drop("coverage"):
        summary[name] = geometric_mean(cells[name]) if "÷" in name else cells[name].mean()
    return pd.Series(summary)


def pinball(residuals: np.ndarray, taus: np.ndarray) -> np.ndarray:
    """Return the mean pinball loss at each τ, for residuals of shape (τ, rows)."""
    if not np.isfinite(residuals).all():
        raise ValueError("A prediction is not finite.")
    return (residuals * (taus[:, None] - (residuals < 0))).mean(axis=1)


def geometric_mean(values: Iterable[float]) -> float:
    """Return the geometric mean of the values that are not missing."""
    return float(np.exp(np.log(pd.Series(values, dtype=float)).mean()))


def show(cells: pd.DataFrame, summary: pd.DataFrame, replicates: int | None = None) -> None:
    """Print every cell, and then the summary as the manual has it."""
    note = machine() + "."
    if replicates is not None:
        note += f" {replicates} replicates."
        if replicates < PAIRED_REPLICATES:
            note += f" The peers had {PAIRED_REPLICATES}, so these ratios are only a trial."
    print(cells.round(3).to_string(), end="\n\n")
    print(section("Summary", summary.map("{:.3f}".format).reset_index(), note))
