"""What every term does, and the linear terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from bqr._data.expressions import Factor
from bqr._data.variables import Frame, Variable
from bqr._terms.factors import Rates
from bqr._terms.hyperpriors import Hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.prior import Place, Prior


@dataclass(frozen=True)
class Extrapolation:
    """New rows that a term's `local` features do not serve, and what stands in for them.

    `share` is the variance that its weights leave unexplained, as a multiple of its
    `TermCovariance.variance`. `far` marks the rows of which the data say little. If the term has a
    run of weights for each group, `features` are for the run of each row's entry in `groups`.
    """

    rows: np.ndarray
    features: np.ndarray | None
    share: np.ndarray
    far: np.ndarray
    groups: np.ndarray | int = 0


@dataclass(frozen=True)
class Term(ABC):
    """A term bound to its training data: features times weights.

    `kind` names its type in a saved fit. With `rates`, it is the slope of that term in a column.
    """

    name: str
    rates: Rates | None = field(default=None, kw_only=True)
    kind: ClassVar[str]
    takes_new_levels: ClassVar[bool] = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of weights."""

    @property
    @abstractmethod
    def factors(self) -> tuple[Factor, ...]:
        """The factors that it reads."""

    @abstractmethod
    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and values of its features, each of shape (rows, width)."""

    @abstractmethod
    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Add the prior of its weights."""

    @abstractmethod
    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe all but its name and kind, giving each variable by its position."""

    @classmethod
    @abstractmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "Term":
        """Undo `to_json`."""

    @property
    def effect_name(self) -> str:
        """The name of its effect, which the curves of a ``by=`` share."""
        return self.name

    @property
    def is_shown(self) -> bool:
        """Whether it has an effect to report."""
        return True

    def dense(self, frame: Frame, rows: int, *, training: bool) -> np.ndarray:
        """Return the features of all its weights, with shape (weights, rows)."""
        columns, values = self.local(frame, rows, training=training)
        cells = columns.astype(np.intp) * rows + np.arange(rows)[:, None]
        found = np.bincount(cells.ravel(), values.ravel(), self.size * rows)
        if (mixing := self.mixing) is not None:
            found = mixing.T @ found.reshape(self.size // len(mixing), len(mixing), rows)
        return found.reshape(self.size, rows)

    @property
    def smooth_inputs(self) -> tuple[Factor, ...]:
        """The factors along which it is a curve. Any other factor then selects that curve."""
        return ()

    @property
    def fixed_hyperparameters(self) -> list[str]:
        """The labels of the hyperparameters that the formula fixes."""
        return []

    @property
    def basis_description(self) -> str | None:
        """Its basis in a few words, if it has one."""
        return None

    def differentiated(self, rates: Rates) -> "Term":
        """Return its slope in a column, which has the same weights."""
        return replace(self, rates=rates)

    @property
    def foci(self) -> list[tuple[float, float]]:
        """The ranges of its smooth input in which it has learnt to be most flexible."""
        return []

    @property
    def direction(self) -> int:
        """1 if its `local` coefficients must rise, −1 if they must fall, and otherwise 0."""
        return 0

    def grid_size(self, span: float) -> float:
        """Say how many points a plot needs to show its shape over a span of an input."""
        return 0

    def rows(self, frame: Frame) -> np.ndarray | slice:
        """Select the rows that it applies to."""
        return slice(None)

    @property
    def split_by(self) -> tuple[Factor, ...]:
        """The categories whose cells part its weights into blocks, of which a row reads one."""
        return ()

    @property
    def owners(self) -> range:
        """The cells of `split_by` in which it has weights. Each has a run of the same length."""
        return range(1)

    def in_blocks(self) -> "Term":
        """Return it with blocks that are independent under the prior."""
        return self

    @property
    def width(self) -> int:
        """The number of entries in a row of `local`."""
        return 1

    @property
    def mixing(self) -> np.ndarray | None:
        """The matrix that turns one run of weights into coefficients of the `local` features.

        None stands for the identity.
        """
        return None

    def coarsened(
        self, basis_size: Callable[[int, int], int]
    ) -> "tuple[Term | None, np.ndarray | None]":
        """Return what a smoother curve keeps of it, and the map from one run of those weights.

        None stands for the identity.
        """
        return self, None

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> "tuple[Term | None, np.ndarray | None]":
        """Do as `coarsened` does, for log s (the `curve` 1) or for the skew (2)."""
        return self.coarsened(basis_size)

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return its covariance in a sum of curves, each a prior, its θ and a factor."""
        amplitudes = [
            factor * amplitude
            for prior, theta, factor in curves
            for amplitude in prior.values(theta, self.name, "amplitude")
        ]
        return TermCovariance(np.array(amplitudes), np.empty((len(amplitudes), 0)))

    def interpolation(self, other: "Term") -> np.ndarray | None:
        """Return the map to one run of its weights, from those of the same term on another basis.

        None stands for the identity.
        """
        return None

    def mixed_covariance(self, parts: list[TermCovariance], shares: np.ndarray) -> TermCovariance:
        """Return its covariance in a mixture of fits, of which the first has the largest share."""
        return parts[0]

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say which rows lie outside the range of the training data."""
        return False

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Describe the rows that `local` does not serve, if there are any."""
        return None

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw, at unit variance, what the weights leave open at the rows that `beyond` found.

        `normals(k)` gives standard normals of shape (..., k), and the result is (..., rows).
        """
        raise NotImplementedError
