"""The term for missing inputs, under ``missing="keep"``.

A number that is often missing gives its terms no value there, and has an effect of its own on each
curve. Other gaps are too few to show that effect. The row then takes the input's typical value,
and the error of doing so is left as variance that the weights do not explain.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.rows import Rows
from bqr._data.variables import Frame, Variable, gap_key
from bqr._maths.distributions import LogDensity
from bqr._terms.components import Scaled
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Place, Prior
from bqr._terms.terms import Extrapolation, Term

_FEWEST_GAPS = 10
_AMPLITUDE = LogDensity.log_normal(0.3, 1.5)


@dataclass(frozen=True)
class GapTerm(Term):
    """The effects of missing inputs, which are of three kinds.

    - A `learnt` input is missing often enough in training to get a weight for that.
    - An `unlearnt` one gets only a variance, by which its absence widens the intervals.
    - A category `with_gap_level` has a level for its gaps, so this term only flags unseen levels.

    If no input is learnt, the term has one weight, which no row reads.
    """

    learnt: tuple[Factor, ...]
    unlearnt: tuple[Factor, ...]
    with_gap_level: tuple[Factor, ...]
    kind = "gaps"

    @classmethod
    def bind(cls, rows: Rows) -> "GapTerm":
        """Sort the inputs that may be missing into the three kinds."""
        kept = {f: v for f, v in rows.variables.items() if v.fill is not None}
        with_gap_level = tuple(
            f for f, variable in kept.items() if variable.levels and variable.has_gaps
        )
        gaps = {f: rows.frame[gap_key(f)] for f in kept if gap_key(f) in rows.frame}
        learnt = tuple(f for f, own in gaps.items() if rows.counts @ own >= _FEWEST_GAPS)
        unlearnt = tuple(f for f in kept if f not in {*learnt, *with_gap_level})
        return cls("missing values", learnt, unlearnt, with_gap_level)

    @property
    def size(self) -> int:
        """One weight for each learnt input."""
        return max(len(self.learnt), 1)

    @property
    def width(self) -> int:
        """The number of weights, since a row may lack every input."""
        return self.size

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The learnt inputs."""
        return self.learnt

    @property
    def is_shown(self) -> bool:
        """Whether any input has a learnt effect of being missing."""
        return bool(self.learnt)

    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Put a 1 in the column of each input that the row lacks."""
        values = np.zeros((rows, self.size))
        for j, factor in enumerate(self.learnt if self.rates is None else ()):
            values[:, j] = frame.get(gap_key(factor), 0)
        return np.broadcast_to(np.arange(self.size), values.shape), values

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> tuple[Term | None, np.ndarray | None]:
        """Enter log s and the skew only if there is an effect to learn."""
        return self if self.learnt else None, None

    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Make the weights independent, with a learnt sd."""
        if not self.learnt:
            prior.fixed[place.columns, place.columns] = 1.0
            return
        default = hyperpriors.coefficient or _AMPLITUDE
        first = prior.declare(hyperpriors.hyperparameter(self.name, "amplitude", default))
        prior.add(place, first, Scaled(np.eye(self.size)))

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return zeros for the unlearnt inputs' sds, which `with_gap_variances` fills in later."""
        return TermCovariance(np.zeros(len(self.unlearnt)), np.empty((len(self.unlearnt), 0)))

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Flag the gaps of which nothing was learnt, and the levels that were never seen."""
        masks = [
            frame[key] for f in self.unlearnt + self.with_gap_level if (key := gap_key(f)) in frame
        ]
        return np.any(masks, axis=0)

    def is_open(self, frame: Frame) -> bool:
        """Say whether any row lacks an unlearnt input."""
        return any(frame[key].any() for key in map(gap_key, self.unlearnt) if key in frame)

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Add up the variances of the unlearnt inputs that each row lacks."""
        if self.rates is not None or not (sds := self._sds(frame, covariance)):
            return None
        share = np.square(sds).sum(axis=0) / covariance.variance
        (rows,) = share.nonzero()
        return (
            Extrapolation(rows, None, share[rows], np.ones(len(rows), bool)) if rows.size else None
        )

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw a value for each row, since each lacks values of its own."""
        return normals(len(next(iter(frame.values()))))

    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe its inputs."""
        kinds = self.learnt, self.unlearnt, self.with_gap_level
        return {"inputs": [[positions[factor] for factor in own] for own in kinds]}

    @classmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "GapTerm":
        """Undo `to_json`."""
        return cls(
            node["name"], *(tuple(variables[j].factor for j in own) for own in node["inputs"])
        )

    def _sds(self, frame: Frame, covariance: TermCovariance) -> list[np.ndarray]:
        """Return, for each unlearnt input that has gaps here, its sd in the rows that lack it."""
        pairs = zip(map(gap_key, self.unlearnt), covariance.amplitudes, strict=True)
        return [sd * frame[key] for key, sd in pairs if key in frame and frame[key].any()]
