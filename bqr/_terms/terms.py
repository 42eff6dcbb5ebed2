"""`Term`: what every kind of term in a formula must do, once it is bound to the data."""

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
    """The new rows that a term's basis does not cover, and how the term is extended to them.

    Attributes
    ----------
    rows
        The positions of those rows.
    features
        The features that take the place of the `local` ones, or None if they are all zero.
    share
        The variance that the weights leave unexplained, as a multiple of `TermCovariance.variance`.
    far
        Whether the data say little about the row.
    groups
        For a term with a run of weights for each group, the group that each row's features read.
    """

    rows: np.ndarray
    features: np.ndarray | None
    share: np.ndarray
    far: np.ndarray
    groups: np.ndarray | int = 0


@dataclass(frozen=True)
class Term(ABC):
    """One term of a formula, bound to the training data: some features times Gaussian weights.

    A row has few features that are not zero, such as one indicator or four B-splines. `local` gives
    those, and `mixing` maps the weights to their coefficients. A term for groups repeats the same
    *run* of weights for each group, and any other term has a single run.

    `kind` names the type in a saved fit, and `takes_new_levels` says whether it can predict for a
    group that it has not seen. With `rates`, the term stands for its own slope in one column.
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
        """The inputs that the term reads."""

    @abstractmethod
    def local(self, frame: Frame, rows: int, *, training: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and the values of each row's features, both of shape (rows, width)."""

    @abstractmethod
    def add_prior(self, prior: Prior, place: Place, hyperpriors: Hyperpriors) -> None:
        """Add the prior of the term's weights, which lie at a `place` in the design's."""

    @abstractmethod
    def to_json(self, positions: Mapping[Factor, int]) -> dict[str, Any]:
        """Describe all but the name and the kind, for a saved fit. Inputs go by `positions`."""

    @classmethod
    @abstractmethod
    def from_json(cls, node: dict[str, Any], variables: list[Variable]) -> "Term":
        """Undo `to_json`."""

    @property
    def effect_name(self) -> str:
        """The name under which the term is reported. The curves of a ``by=`` share one."""
        return self.name

    @property
    def is_shown(self) -> bool:
        """Whether the term has an effect to report."""
        return True

    def dense(self, frame: Frame, rows: int, *, training: bool) -> np.ndarray:
        """Return the features as a full matrix, with shape (weights, rows)."""
        columns, values = self.local(frame, rows, training=training)
        cells = columns.astype(np.intp) * rows + np.arange(rows)[:, None]
        found = np.bincount(cells.ravel(), values.ravel(), self.size * rows)
        if (mixing := self.mixing) is not None:
            found = mixing.T @ found.reshape(self.size // len(mixing), len(mixing), rows)
        return found.reshape(self.size, rows)

    @property
    def smooth_inputs(self) -> tuple[Factor, ...]:
        """The inputs along which the term is a curve. Other inputs select or multiply the curve."""
        return ()

    @property
    def fixed_hyperparameters(self) -> list[str]:
        """The labels of the hyperparameters that the formula fixes."""
        return []

    @property
    def basis_description(self) -> str | None:
        """The term's basis in a few words, if it has one."""
        return None

    def differentiated(self, rates: Rates) -> "Term":
        """Return the term's slope in a column, as a term with the same weights."""
        return replace(self, rates=rates)

    @property
    def foci(self) -> list[tuple[float, float]]:
        """The ranges of its input in which the term has been given a shorter lengthscale."""
        return []

    @property
    def direction(self) -> int:
        """1 if the term must rise, −1 if it must fall, and otherwise 0."""
        return 0

    def grid_size(self, span: float) -> float:
        """Say how many points a plot needs, to show the term over a span of an input."""
        return 0

    def rows(self, frame: Frame) -> np.ndarray | slice:
        """Select the rows to which the term applies."""
        return slice(None)

    @property
    def split_by(self) -> tuple[Factor, ...]:
        """The categories by whose cells the weights fall into blocks, of which a row reads one."""
        return ()

    @property
    def block_range(self) -> range:
        """The cells of `split_by` in which the term has a run of weights."""
        return range(1)

    def in_blocks(self) -> "Term":
        """Return the term in a form whose blocks are independent under the prior."""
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

    def in_curve(
        self, curve: int, basis_size: Callable[[int, int], int]
    ) -> "tuple[Term | None, np.ndarray | None]":
        """Return the simpler version of the term that log s (`curve` 1) or the skew (2) has.

        That is None if the term does not enter the curve. The second result maps one run of its
        weights to this term's, with None for the identity. `basis_size` gives a GP's new size, from
        its size and its number of inputs.
        """
        return self, None

    def covariance(self, curves: list[tuple[Prior, np.ndarray, float]]) -> TermCovariance:
        """Return the term's fitted prior covariance, which extends it beyond its basis.

        A quantile is a sum of `curves`, such as g and a multiple of log s. Each is given by its
        prior, its hyperparameters θ, and its multiple.
        """
        amplitudes = [
            factor * amplitude
            for prior, theta, factor in curves
            for amplitude in prior.values(theta, self.name, "amplitude")
        ]
        return TermCovariance(np.array(amplitudes), np.empty((len(amplitudes), 0)))

    def interpolation(self, other: "Term") -> np.ndarray | None:
        """Return the map to one run of weights, from those of the same term on an `other` basis.

        None stands for the identity.
        """
        return None

    def mixed_covariance(self, parts: list[TermCovariance], shares: np.ndarray) -> TermCovariance:
        """Combine the `covariance` of several averaged fits. The first has the largest share."""
        return parts[0]

    def outside(self, frame: Frame) -> np.ndarray | bool:
        """Say which rows lie outside the range of the training data."""
        return False

    def beyond(self, frame: Frame, covariance: TermCovariance) -> Extrapolation | None:
        """Find the new rows that the basis does not cover, if there are any."""
        return None

    def draw_remainder(
        self, frame: Frame, covariance: TermCovariance, normals: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Draw, at unit variance, what the weights leave unexplained at the rows of `beyond`.

        `normals(k)` gives standard normals of shape (..., k), and the result is (..., rows).
        """
        raise NotImplementedError
