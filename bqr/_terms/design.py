"""A formula's terms side by side: one feature matrix and one prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bqr._data.censoring import Censoring
from bqr._data.expressions import Factor
from bqr._data.tables import as_table
from bqr._data.variables import Frame, Variable, gap_key, is_missing, take
from bqr._maths.features import Features, Matrix
from bqr._maths.linalg import block_diagonal, chunks
from bqr._terms.auto_binding import SearchSpace
from bqr._terms.auto_term import AutoTerm
from bqr._terms.formula import Dot, Formula
from bqr._terms.gaps import GapTerm
from bqr._terms.gp_term import GPTerm
from bqr._terms.group_terms import GroupCurves, GroupLines, GroupTerm
from bqr._terms.hyperpriors import WIDE_SD, Hyperpriors
from bqr._terms.kriging import TermCovariance
from bqr._terms.linear_term import LinearTerm
from bqr._terms.prior import Place, Prior
from bqr._terms.terms import Term

MOST_DENSE_WEIGHTS = 3000
MOST_FEATURE_ENTRIES = 300_000_000
MOST_BLOCK_ENTRIES = 100_000_000
"""Of the groups' rows of the precision matrix. A fit needs about 150 bytes for each."""
_SMALL_MATRIX = 500_000
"""A feature matrix with fewer entries, or one that is half full, is quicker to use as an array."""
_SPARSE_SHARE = 0.05
"""A matrix with a smaller share of entries that are not zero is quicker to use as a sparse one."""
_KINDS: dict[str, type[Term]] = {
    term.kind: term
    for term in (LinearTerm, GPTerm, GroupTerm, GroupLines, GroupCurves, AutoTerm, GapTerm)
}


class WeightMap(NamedTuple):
    """A linear map from one design's weights to another's, which keeps each group to itself.

    `blocks` has the shape (groups, the new block size, the old).
    """

    dense: Matrix
    blocks: np.ndarray

    def apply(self, dense: np.ndarray, in_groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map dense weights of shape (p, columns), and the groups' of shape (G, b, columns)."""
        return self.dense @ dense, self.blocks @ in_groups

    def vector(self, dense: np.ndarray, in_groups: np.ndarray) -> np.ndarray:
        """Map one set of weights, given as (p,) and (G, b), to a vector."""
        return np.append(self.dense @ dense, self.blocks @ in_groups[..., None])


@dataclass(frozen=True)
class Design:
    """Terms bound to their training data. The intercept is first.

    The last `blocked` terms are split by the same categories, and their weights lie in one block
    for each cell, which is called a group. The other weights are dense. A block is as large as the
    largest group needs, so some weights may belong to no term.

    `collinear` is the prior covariance that the linear terms need beyond their own, if their inputs
    move together. `order` names the effects as the formula lists them, which tables follow.
    With `best_lines`, a straight line is to be that of least pinball loss, even if the truth is a
    curve. Without, it is a term like any other.
    `search_space` has what the ``.`` of the formula may add.
    """

    formula: Formula
    response: Variable
    variables: dict[Factor, Variable]
    terms: tuple[Term, ...]
    collinear: np.ndarray | None = None
    blocked: int = 0
    order: tuple[str, ...] = ()
    best_lines: bool = True
    search_space: SearchSpace = SearchSpace()  # noqa: RUF009

    @cached_property
    def places(self) -> list[Place]:
        """Where each term's weights lie. In a block, the curves of a ``by=`` share their place."""
        places, first, start = [], len(self.terms) - self.blocked, 0
        for term in self.terms[:first]:
            places.append(Place(slice(start, start := start + term.size)))
        start = 0
        for family in _families(self.terms[first:]):
            sizes = [term.size // len(term.block_range) for term in family]
            for term, size in zip(family, sizes, strict=True):
                groups = slice(term.block_range.start, term.block_range.stop)
                places.append(Place(slice(start, start + size), groups))
            start += max(sizes)
        return places

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The number of dense weights, of groups, and of weights in a group's block."""
        first = len(self.terms) - self.blocked
        return (
            self.places[first - 1].columns.stop,
            max((term.block_range.stop for term in self.terms[first:]), default=0),
            max((place.columns.stop for place in self.places[first:]), default=0),
        )

    @cached_property
    def columns(self) -> list[Any]:
        """The positions of each term's weights among all: a slice if they are dense."""
        return [place.positions(*self.shape) for place in self.places]

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.shape[0] + self.shape[1] * self.shape[2]

    @property
    def dense_size(self) -> int:
        """The number of dense weights."""
        return self.shape[0]

    @property
    def width(self) -> int:
        """The number of feature entries in a row."""
        return self._entries[-1].stop + self.shape[2]

    @cached_property
    def input_columns(self) -> list[str]:
        """The names of the columns that the terms read."""
        return list(dict.fromkeys(c for f in self.variables for c in f.expression.columns()))

    @cached_property
    def groupings(self) -> set[Factor]:
        """The factors that can take a new level, since every term that reads them can."""
        closed = {f for term in self.terms if not term.takes_new_levels for f in term.factors}
        return {f for f, variable in self.variables.items() if variable.levels} - closed

    @cached_property
    def gp_terms(self) -> list[GPTerm]:
        """The ``gp()`` terms, whose bases a fit may change."""
        return [term for term in self.terms if isinstance(term, GPTerm)]

    @cached_property
    def auto_terms(self) -> list[AutoTerm]:
        """The ``auto()`` terms, which a fit may extend."""
        return [term for term in self.terms if isinstance(term, AutoTerm)]

    @property
    def unpooled_size(self) -> int:
        """The number of dense weights, and of the linear terms' weights in the blocks."""
        blocked = self.terms[len(self.terms) - self.blocked :]
        return self.dense_size + sum(t.size for t in blocked if isinstance(t, LinearTerm))

    @cached_property
    def is_linear(self) -> bool:
        """Whether it wants `best_lines`, and has inputs, and only linear terms of them."""
        terms = [term for term in self.terms if not isinstance(term, GapTerm)]
        return (
            self.best_lines
            and len(terms) > 1
            and all(isinstance(term, LinearTerm) for term in terms)
        )

    @cached_property
    def is_monotone(self) -> bool:
        """Whether it has a monotone term."""
        return any(term.direction for term in self.terms)

    @cached_property
    def has_line(self) -> bool:
        """Whether it is linear, or takes some number's effect to be straight."""
        has_number = any(isinstance(t, LinearTerm) and t.numbers for t in self.terms)
        return self.is_linear or (self.best_lines and has_number)

    def refusal(self, rows: int) -> str | None:
        """Explain why the design is too large to fit, if it is."""
        dense, groups, block = self.shape
        if dense > MOST_DENSE_WEIGHTS:
            return (
                f"The formula needs {dense:,} weights beside those of its largest grouping, and "
                f"the limit is {MOST_DENSE_WEIGHTS:,}. Use fewer terms or levels."
            )
        if (entries := groups * block * (dense + block)) > MOST_BLOCK_ENTRIES:
            return (
                f"The formula has {groups:,} groups or levels with {block:,} weights each, and "
                f"{dense:,} other weights. That makes {entries:,} pairs of weights, and the limit "
                f"is {MOST_BLOCK_ENTRIES:,}. Use fewer terms, or pass the groups as cluster=."
            )
        if rows * self.width > MOST_FEATURE_ENTRIES:
            return (
                f"{rows:,} rows need {rows * self.width:,} feature values, and the limit is "
                f"{MOST_FEATURE_ENTRIES:,}. Use sums of one-input gp() terms, a smaller basis=, "
                f"or fewer rows."
            )
        return None

    def read(self, data: Any) -> tuple[Frame, np.ndarray]:
        """Read new rows. Returns the frame of the complete ones, and a mask that finds them."""
        table = as_table(data)
        frame, complete = Frame(), np.ones(len(table), dtype=bool)
        for factor, variable in self.variables.items():
            frame |= variable.entries(table, new_levels=factor in self.groupings)
            complete &= ~is_missing(frame[factor])
        return (frame if complete.all() else take(frame, complete)), complete

    def terms_left_open(self, frame: Frame) -> list[int]:
        """Find the term for gaps, if some rows lack an input for which it has only a variance."""
        return [j for j, t in enumerate(self.terms) if isinstance(t, GapTerm) and t.is_open(frame)]

    def read_response(self, table: Any) -> np.ndarray:
        """Read each y as (low, high], with shape (2, rows). An exact y has equal ends."""
        if self.formula.censoring:
            return self.formula.censoring.read(self.response, as_table(table))
        return np.tile(self.response.read(as_table(table)), (2, 1))

    def features(self, frame: Frame, rows: int, *, training: bool) -> Features:
        """Build X. At new rows, a term's features are zero where `Term.beyond` takes over."""
        is_dense = self.auto_terms and not self._is_sparse
        features = (self._dense_features if is_dense else self._local_features)(
            frame, rows, training
        )
        return self._with_groups(features, frame, training) if self.blocked else features

    def _dense_features(self, frame: Frame, rows: int, training: bool) -> Features:
        matrix = np.empty((self.dense_size, rows))
        for term, place in zip(self.terms[: len(self.terms) - self.blocked], self.places):  # noqa: B905
            matrix[place.columns] = term.dense(frame, rows, training=training)
            matrix[place.columns, self._lacking(term, frame)] = 0
        return Features(matrix.T)

    def _lacking(self, term: Term, frame: Frame) -> np.ndarray | slice:
        """Select the rows where a term has no value, since the term for gaps stands in for it."""
        if not self._learnt_gaps or term.takes_new_levels or isinstance(term, GapTerm):
            return slice(0)
        keys = [gap_key(factor) for factor in term.factors if factor in self._learnt_gaps]
        masks = [frame[key] for key in keys if key in frame]
        return np.any(masks, axis=0) if masks else slice(0)

    @cached_property
    def _learnt_gaps(self) -> set[Factor]:
        return {f for term in self.terms if isinstance(term, GapTerm) for f in term.learnt}

    def _local_features(self, frame: Frame, rows: int, training: bool) -> Features:
        p, width = self.dense_size, self._entries[-1].stop
        columns, values = np.empty((rows, width), dtype=np.int32), np.empty((rows, width))
        for part in chunks(rows, width):
            piece = take(frame, part)
            for term, place, entries in zip(self.terms, self.places, self._entries, strict=False):
                own, at, found = term.rows(piece), columns[part, entries], values[part, entries]
                count = len(at) if isinstance(own, slice) else len(own)
                local, found[own, : term.width] = term.local(
                    take(piece, own), count, training=training
                )
                at[own, : term.width] = local + place.columns.start
                if term.width < at.shape[1]:
                    at[own, term.width :], found[own, term.width :] = place.columns.start, 0
                found[self._lacking(term, piece)] = 0
        if (rows * p <= _SMALL_MATRIX or 2 * width > p) and not self._is_sparse:
            cells = columns + p * np.arange(rows)[:, None]
            matrix = np.bincount(cells.ravel(), values.ravel(), rows * p).reshape(rows, p)
            return Features(matrix @ self._mixing)
        starts = np.arange(0, rows * width + 1, width, dtype=np.int32)
        matrix = sparse.csr_array((values.ravel(), columns.ravel(), starts), (rows, p))
        return Features(matrix, self._mixing)

    def prior(self, hyperpriors: Hyperpriors) -> Prior:
        """Build the prior of the weights."""
        p, groups, block = self.shape
        # A weight that belongs to no term is a standard normal that no row reads.
        unused = np.ones((groups, block))
        for columns, own in self.places[len(self.terms) - self.blocked :]:
            unused[own, columns] = 0
        prior = Prior(np.zeros((p, p)), unused)
        for term, place in zip(self.terms, self.places, strict=True):
            term.add_prior(prior, place, hyperpriors)
        if self.collinear is not None and hyperpriors.main:
            pairs = zip(self.terms[: len(self.terms) - self.blocked], self.columns, strict=False)
            linear = np.r_[*(columns for term, columns in pairs if isinstance(term, LinearTerm))]
            prior.fixed[np.ix_(linear, linear)] += WIDE_SD**2 * self.collinear
        return prior

    def covariances(self, curves: list[tuple[Prior, np.ndarray, float]]) -> list[TermCovariance]:
        """Return each term's covariance in a sum of curves, each a prior, its θ and a factor."""
        return [term.covariance(curves) for term in self.terms]

    def to_json(self) -> dict[str, Any]:
        """Describe the terms as bound, so that no later parser or basis can alter a saved fit."""
        positions = {factor: position for position, factor in enumerate(self.variables)}
        return {
            "formula": self.formula.text,
            "response": self.response.to_json(),
            "censoring": self.formula.censoring and self.formula.censoring.to_json(),
            "variables": [variable.to_json() for variable in self.variables.values()],
            "terms": [{"name": t.name, "type": t.kind} | t.to_json(positions) for t in self.terms],
            "offsets": [positions[factor] for factor in self.formula.offsets],
            "blocked": self.blocked,
            "best_lines": self.best_lines,
            "order": list(self.order),
            "dot": self.formula.dot and list(self.formula.dot),
        }

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "Design":
        """Undo `to_json`. The formula comes back without its specs, which only binding needs."""
        response, *variables = map(Variable.from_json, [node["response"], *node["variables"]])
        terms = tuple(_KINDS[entry["type"]].from_json(entry, variables) for entry in node["terms"])
        censoring = node.get("censoring") and Censoring.from_json(node["censoring"])
        offsets = tuple(variables[position].factor for position in node["offsets"])
        formula = Formula(node["formula"], response.factor, (), censoring, offsets)
        if dot := node.get("dot"):
            formula = formula._replace(dot=Dot(dot[0], tuple(dot[1]), tuple(dot[2]), dot[3]))
        by_factor = {variable.factor: variable for variable in variables}
        design = cls(
            formula, response, by_factor, terms, None, node["blocked"], tuple(node.get("order", ()))
        )
        return replace(design, best_lines=node["best_lines"])

    def with_terms(self, terms: "list[Term | None]") -> "Design":
        """Replace each term by another of the same kind, or leave it out."""
        kept = [(j, term) for j, term in enumerate(terms) if term is not None]
        blocked = sum(self.places[j].groups is not None for j, _ in kept)
        return replace(self, terms=tuple(term for _, term in kept), blocked=blocked)

    def coarsened(
        self, curve: int, basis_size: Callable[[int, int], int], most_weights: float
    ) -> "tuple[Design, WeightMap]":
        """Return a design for log s or the skew, and the map from its weights to this one's.

        `basis_size` gives a GP's new size, from its size and its number of inputs. A term that
        still has more than `most_weights` is left out, but for the intercept.
        """
        pairs = [term.in_curve(curve, basis_size) for term in self.terms]
        terms = [term if term and term.size <= most_weights else None for term, _ in pairs]
        terms[0] = self.terms[0]
        coarse = replace(self.with_terms(terms), collinear=None)
        maps = {j: run for j, (_, run) in enumerate(pairs) if terms[j]}
        return coarse, self.map_from(coarse, maps)

    def interpolation(self, other: "Design") -> WeightMap:
        """Return the map from the weights of the same terms on other bases."""
        pairs = enumerate(zip(self.terms, other.terms, strict=True))
        return self.map_from(other, {j: new.interpolation(old) for j, (new, old) in pairs})

    def map_from(self, other: "Design", runs: dict[int, np.ndarray | None]) -> WeightMap:
        """Return the map from the weights of a design whose terms stand for some of this one's.

        `runs` has, for each of those terms in order, its position here and the map of one run of
        its weights. None stands for the identity.
        """
        dense = np.zeros((self.dense_size, other.dense_size))
        blocks = np.zeros((*self.shape[1:], other.shape[2]))
        for (j, run), source in zip(runs.items(), other.places, strict=True):
            target = self.places[j]
            size = target.columns.stop - target.columns.start
            run = np.eye(size) if run is None else run
            if target.groups is None:
                dense[target.columns, source.columns] = block_diagonal([run] * (size // len(run)))
            else:
                blocks[target.groups, target.columns, source.columns] = run
        return WeightMap(sparse.csr_array(dense) if self._is_sparse else dense, blocks)

    def _with_groups(self, features: Features, frame: Frame, training: bool) -> Features:
        """Add the features of the `blocked` terms."""
        rows, (_, count, block) = len(features), self.shape
        groups, local = np.zeros(rows, dtype=np.int32), np.zeros((rows, block))
        for term, place in list(zip(self.terms, self.places, strict=True))[-self.blocked :]:
            own, size = np.arange(rows)[term.rows(frame)], term.size // len(term.block_range)
            columns, values = term.local(take(frame, own), len(own), training=training)
            groups[own] = term.block_range.start + columns[:, 0] // size
            cells = columns % size + size * np.arange(len(own))[:, None]
            run = np.bincount(cells.ravel(), values.ravel(), len(own) * size).reshape(-1, size)
            local[own, place.columns] = run if term.mixing is None else run @ term.mixing
            local[self._lacking(term, frame), place.columns] = 0
        return replace(features, groups=groups, local=local, group_count=count)

    @cached_property
    def _entries(self) -> list[slice]:
        """Each dense term's entries in a row. The curves of a ``by=`` share theirs."""
        entries: list[slice] = []
        for family in _families(self.terms[: len(self.terms) - self.blocked]):
            start = entries[-1].stop if entries else 0
            entries += [slice(start, start + max(term.width for term in family))] * len(family)
        return entries

    @cached_property
    def _is_sparse(self) -> bool:
        """Whether a row reads only a small share of the dense weights, even after `_mixing`."""
        read = sum(
            family[0].width if family[0].mixing is None else len(family[0].mixing)
            for family in _families(self.terms[: len(self.terms) - self.blocked])
        )
        return read < _SPARSE_SHARE * self.dense_size

    @cached_property
    def _mixing(self) -> Matrix:
        runs: list[np.ndarray] = []
        for term in self.terms[: len(self.terms) - self.blocked]:
            run = np.eye(term.size) if term.mixing is None else term.mixing
            runs += [run] * (term.size // len(run))
        return sparse.csr_array(block_diagonal(runs)) if self._is_sparse else block_diagonal(runs)


def _families(terms: tuple[Term, ...]) -> list[list[Term]]:
    """Gather the curves of each ``by=``, of which a row reads one. Other terms stand alone."""
    return [list(run) for _, run in groupby(terms, lambda t: (t.split_by, t.kind, t.effect_name))]
