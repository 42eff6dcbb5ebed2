"""A formula's terms side by side: one feature matrix and one prior."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from scipy import sparse

from bqr._data.censoring import Censoring
from bqr._data.expressions import Factor
from bqr._data.rows import Rows
from bqr._data.tables import as_table
from bqr._data.variables import Frame, Variable, is_missing
from bqr._maths.blocks import Blocks, Layout, as_blocks
from bqr._maths.features import DenseFeatures, Features, SparseFeatures
from bqr._maths.gaussian import Ties
from bqr._maths.linalg import block_diagonal, chunks, generalised_inverse
from bqr._terms.bases import TermCovariance, distinct_rows
from bqr._terms.formula import Formula, GPSpec, GroupSpec, LinearSpec
from bqr._terms.gp_binding import bind_gp
from bqr._terms.gp_term import GPTerm
from bqr._terms.groups import GroupCurves, GroupLines, GroupTerm, bind_groups
from bqr._terms.prior import Prior
from bqr._terms.terms import WIDE_SD, Hyperpriors, LinearTerm, Term, take

MOST_DENSE_WEIGHTS = 3000
MOST_FEATURE_ENTRIES = 300_000_000
MOST_GROUP_CELLS = 10_000_000
"""Of groups × dense weights. A fit that holds that matrix needs about 400 bytes for each cell."""
_MOST_UNPOOLED_GROUPS = 50
_FEWEST_BLOCKS, _FEWEST_BLOCK_WEIGHTS = 6, 120
"""Below these, dense algebra is as quick."""
_AMPLE_POINTS, _FEWEST_POINTS = 300, 16
_DENSE_CELLS = 100_000
_WIDE = 200
"""From this many weights, it pays to skip the zeros of a matrix."""
_COLLINEAR = 0.1
"""An eigenvalue of the linear features' correlation below which their own priors are too tight."""
_KINDS: dict[str, type[Term]] = {
    term.kind: term for term in (LinearTerm, GPTerm, GroupTerm, GroupLines, GroupCurves)
}


@dataclass(frozen=True)
class Design:
    """Terms bound to their training data. The intercept is first, and a pooled grouping last.

    `collinear` is the prior covariance that the linear terms need beyond their own, if their inputs
    move together. The last `blocked` terms are split by the same categories. If the design
    `eliminates` them, their weights are pooled, in one wide block for each cell.
    """

    formula: Formula
    response: Variable
    variables: dict[Factor, Variable]
    terms: tuple[Term, ...]
    collinear: np.ndarray | None = None
    blocked: int = 0
    eliminates: bool = False

    @classmethod
    def bind(cls, formula: Formula, rows: Rows) -> "Design":
        """Bind a formula to the rows that it is fitted to."""
        terms = list(_bind_terms(formula, rows))
        terms = _economical(terms, rows.frame)
        terms.sort(key=lambda term: term.size if isinstance(term, GroupTerm) else 0)
        design = cls(formula, rows.response, rows.variables, tuple(terms))
        if refusal := design.refusal(len(rows.y)):
            raise ValueError(refusal)
        # The full variance of dependent or weighted rows' scores would tie the blocks together.
        design = design._with_blocks() if rows.sampling.is_simple else design
        labels = {f: rows.frame[f] for f, variable in rows.variables.items() if variable.levels}
        groups = {f.name: codes for f, codes in labels.items() if f in design.groupings}
        rows.sampling.check_groups(groups, list(labels.values()))
        return replace(design, collinear=design._collinear(rows))

    @cached_property
    def columns(self) -> list[slice]:
        """The weights of each term."""
        ends = np.cumsum([term.size for term in self.terms]).tolist()
        return [slice(end - term.size, end) for term, end in zip(self.terms, ends, strict=True)]

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.columns[-1].stop

    @property
    def dense_size(self) -> int:
        """The number of weights, less the pooled ones: wide blocks, or a large ``(1 | g)``."""
        return self.unblocked_size if self.eliminates else self.size - self.pooled_heights

    @property
    def pooled_heights(self) -> int:
        """The number of groups of a large ``(1 | g)`` that is pooled, or else 0."""
        last = self.terms[-1]
        return last.size * (isinstance(last, GroupTerm) and last.size > _MOST_UNPOOLED_GROUPS)

    @property
    def ties(self) -> Ties | None:
        """Those of the groups that the posterior's roots leave out, if they leave out any."""
        last = self.terms[-1]
        return last.ties if isinstance(last, GroupTerm) else None

    @property
    def unblocked_size(self) -> int:
        """The number of weights before the `blocked` terms."""
        return self.columns[-self.blocked - 1].stop

    @cached_property
    def layout(self) -> Layout:
        """The blocks of the pooled weights."""
        owners = [t.owners for t in self._pooled_terms] or [np.zeros(0, dtype=int)]
        return Layout.of(np.concatenate(owners))

    @property
    def width(self) -> int:
        """The number of feature entries in a row."""
        return self._entries[-1].stop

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
    def is_linear(self) -> bool:
        """Whether it has inputs, and only linear terms of them."""
        return len(self.terms) > 1 and all(isinstance(term, LinearTerm) for term in self.terms)

    @cached_property
    def is_monotone(self) -> bool:
        """Whether it has a monotone term."""
        return any(term.direction for term in self.terms)

    @cached_property
    def has_line(self) -> bool:
        """Whether it is linear, or takes some number's effect to be straight."""
        return self.is_linear or any(isinstance(t, LinearTerm) and t.numbers for t in self.terms)

    def refusal(self, rows: int) -> str | None:
        """Explain why the design is too large to fit, if it is."""
        if (size := self.size - self.pooled_heights) > MOST_DENSE_WEIGHTS:
            return (
                f"The formula needs {size:,} weights, and the limit is "
                f"{MOST_DENSE_WEIGHTS:,} beside the largest (1 | g). Use fewer terms or levels."
            )
        if rows * self.width > MOST_FEATURE_ENTRIES:
            return (
                f"{rows:,} rows need {rows * self.width:,} feature values, and the limit is "
                f"{MOST_FEATURE_ENTRIES:,}. Use sums of one-input gp() terms, a smaller basis=, "
                f"or fewer rows."
            )
        return None

    def refusal_of_groups(self) -> str | None:
        """Explain why there are too many groups for a fit that ties each to every dense weight."""
        if (cells := self.pooled_heights * self.dense_size) <= MOST_GROUP_CELLS:
            return None
        return (
            f"{self.pooled_heights:,} groups beside {self.dense_size:,} other weights make "
            f"{cells:,} pairs, and the limit is {MOST_GROUP_CELLS:,}. Use fewer terms or groups, "
            f"or the default fit with no options, cluster=, serial= or sampling_weights=."
        )

    def read(self, data: Any) -> tuple[Frame, np.ndarray]:
        """Read new rows. Returns the frame of the complete ones, and a mask that finds them."""
        table = as_table(data)
        frame = {
            factor: variable.read(table, new_levels=factor in self.groupings)
            for factor, variable in self.variables.items()
        }
        complete = np.ones(len(table), dtype=bool)
        for values in frame.values():
            complete &= ~is_missing(values)
        return (frame if complete.all() else take(frame, complete)), complete

    def read_response(self, table: Any) -> np.ndarray:
        """Read each y as (low, high], with shape (2, rows). An exact y has equal ends."""
        if self.formula.censoring:
            return self.formula.censoring.read(self.response, as_table(table))
        return np.tile(self.response.read(as_table(table)), (2, 1))

    def features(self, frame: Frame, rows: int, *, training: bool) -> Features:
        """Build X. At new rows, a term's features are zero where `Term.beyond` takes over."""
        columns = np.empty((rows, self.width), dtype=np.int32)
        values = np.empty((rows, self.width))
        for part in chunks(rows, self.width):
            piece = take(frame, part)
            for term, weights, entries in zip(self.terms, self.columns, self._entries, strict=True):
                own, places, found = term.rows(piece), columns[part, entries], values[part, entries]
                count = len(places) if isinstance(own, slice) else len(own)
                local, found[own, : term.width] = term.local(
                    take(piece, own), count, training=training
                )
                places[own, : term.width] = local + weights.start
                if term.width < places.shape[1]:
                    places[own, term.width :], found[own, term.width :] = weights.start, 0
        features = self._sparse(columns, values)
        small = rows * self.size <= _DENSE_CELLS and self.size <= max(_WIDE, 20 * self.width)
        compact = small or 4 * self.width > self.size > 50
        if compact and self.size == self.dense_size:
            return DenseFeatures(features.to_dense())
        return features

    def prior(self, hyperpriors: Hyperpriors) -> Prior:
        """Build the prior of the weights."""
        prior = Prior(np.zeros((self.dense_size, self.dense_size)))
        if self.eliminates:
            prior.layout, prior.pooled_fixed = self.layout, np.zeros(self.layout.size)
        for term, columns in zip(self.terms, self.columns, strict=True):
            term.add_prior(prior, columns, hyperpriors)
        if self.collinear is not None and hyperpriors.main:
            linear = np.concatenate([np.r_[c] for c in self._linear_columns()])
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
        }

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "Design":
        """Undo `to_json`. The formula comes back without its specs, which only binding needs."""
        response, *variables = map(Variable.from_json, [node["response"], *node["variables"]])
        terms = tuple(_KINDS[entry["type"]].from_json(entry, variables) for entry in node["terms"])
        censoring = node.get("censoring") and Censoring.from_json(node["censoring"])
        formula = Formula(node["formula"], response.factor, (), censoring)
        return cls(formula, response, {variable.factor: variable for variable in variables}, terms)

    def coarsened(
        self, basis_size: Callable[[int, int], int], most_weights: float
    ) -> "tuple[Design, np.ndarray, Blocks]":
        """Return a design for a smoother curve, and the maps of its dense and its pooled weights.

        `basis_size` gives a GP's new size, from its size and its number of inputs. A term that
        still has more than `most_weights` is left out.
        """
        terms: list[Any] = []
        lifts, blocked = [], 0
        for term, columns in zip(self.terms, self.columns, strict=True):
            coarse, lift = term.coarsened(basis_size)
            if kept := coarse is not None and coarse.size <= most_weights:
                terms.append(coarse)
                blocked += columns.start >= self.unblocked_size
            if columns.start < self.size - self.pooled_heights:
                lift = np.eye(term.size) if lift is None else lift
                lifts.append(lift if kept else lift[:, :0])
        own = replace(self, terms=tuple(terms), collinear=None, blocked=blocked)
        own, dense = replace(own, eliminates=self.eliminates and blocked > 0), len(lifts)
        if own.size == own.dense_size:
            none = Layout(self.layout.places[:, :0], 0)
            pooled = Blocks(np.empty((*self.layout.places.shape, 0)), self.layout, none)
        elif self.eliminates:
            pooled = Blocks.of(lifts[-self.blocked :], self.layout, own.layout)
        else:
            pooled = as_blocks(np.ones(self.pooled_heights))
        return own, block_diagonal(lifts[: dense - self.blocked * self.eliminates]), pooled

    def to_dense(self) -> "Design":
        """Return the same model with its wide blocks among the dense weights."""
        return replace(self, eliminates=False) if self.eliminates else self

    def with_groups(self, chosen: np.ndarray | slice) -> "Design":
        """Keep some of the `pooled_heights`, or put them in another order."""
        *others, last = self.terms
        assert isinstance(last, GroupTerm)
        grouping = replace(last.grouping, cells=last.grouping.cells[chosen])
        return replace(self, terms=(*others, replace(last, grouping=grouping)))

    def with_ties(self, ties: Ties) -> "Design":
        """Say how the `pooled_heights` that the posterior's roots leave out are tied to them."""
        *others, last = self.terms
        assert isinstance(last, GroupTerm)
        return replace(self, terms=(*others, replace(last, ties=ties)))

    def own_features(self, features: Features) -> Features:
        """Take over the features of a design that differs only in what it `eliminates`."""
        assert isinstance(features, SparseFeatures)
        return self._sparse(features.columns, features.values)

    def _sparse(self, columns: np.ndarray, values: np.ndarray) -> SparseFeatures:
        return SparseFeatures(
            columns, values, self._mixing, self.size, self._sparse_mixing, self._pooled_mixing
        )

    def _with_blocks(self) -> "Design":
        """Put last the terms of the categories that split the most weights, if that pays."""
        families: dict[tuple[Factor, ...], list[Term]] = {}
        for term in self.terms:
            if term.split_by and not isinstance(term, GroupTerm):
                families.setdefault(term.split_by, []).append(term)
        family = max(families.values(), key=lambda own: sum(t.size for t in own), default=[])
        # The terms that every block has come first, so that they have the same slots in all.
        last = sorted((t.in_blocks() for t in family), key=lambda t: isinstance(t, GPTerm))
        weights = sum(term.size for term in last)
        if (
            weights <= max(_FEWEST_BLOCK_WEIGHTS, self.pooled_heights)
            or last[0].owners[-1] + 1 < _FEWEST_BLOCKS
        ):
            return self
        others = [term for term in self.terms if not any(term is own for own in family)]
        blocked = replace(self, terms=(*others, *last), blocked=len(last), eliminates=True)
        return self if blocked.size > MOST_DENSE_WEIGHTS else blocked

    @property
    def _pooled_terms(self) -> list[Term]:
        pairs = zip(self.terms, self.columns, strict=True)
        return [term for term, columns in pairs if columns.start >= self.dense_size]

    @cached_property
    def _entries(self) -> list[slice]:
        """Each term's entries in a row. The curves of a ``by=`` share theirs."""
        entries: list[slice] = []
        for _, run in groupby(self.terms, lambda t: (t.split_by, t.kind, t.effect_name)):
            widths, start = [term.width for term in run], entries[-1].stop if entries else 0
            entries += [slice(start, start + max(widths))] * len(widths)
        return entries

    def _linear_columns(self) -> list[slice]:
        pairs = zip(self.terms, self.columns, strict=True)
        return [c for t, c in pairs if isinstance(t, LinearTerm) and c.start < self.unblocked_size]

    def _collinear(self, rows: Rows) -> np.ndarray | None:
        """Whiten the linear terms: an effect along a thin direction needs large coefficients."""
        unblocked = self.terms[: len(self.terms) - self.blocked]
        terms = [term for term in unblocked if isinstance(term, LinearTerm)]
        linear = Design(self.formula, self.response, self.variables, tuple(terms))
        numbers = [number for term in terms for number in term.numbers]
        if not numbers or (linear.size == 2 and len(numbers) == 1):
            return None
        gram = linear.features(rows.frame, len(rows.y), training=True).gram(
            rows.counts / rows.total
        )
        return generalised_inverse(gram.columns, below=_COLLINEAR)

    @cached_property
    def _mixing(self) -> np.ndarray:
        mixing = np.zeros((self.dense_size, self.dense_size))
        for term, columns in zip(self.terms, self.columns, strict=True):
            if columns.start < self.dense_size:
                mixing[columns, columns] = term.mixing
        return mixing

    @cached_property
    def _pooled_mixing(self) -> Blocks | None:
        if not self.eliminates:
            return None
        mixing = [term.mixing for term in self._pooled_terms]
        return Blocks.of(mixing, self.layout, self.layout)

    @cached_property
    def _sparse_mixing(self) -> sparse.csr_array | None:
        is_sparse = self.dense_size > _WIDE and np.mean(self._mixing != 0) < 0.05
        return sparse.csr_array(self._mixing) if is_sparse else None


def _economical(terms: list[Term], frame: Frame) -> list[Term]:
    """Start many smooths on small bases, since a fit costs the cube of their total size."""
    smooths = {
        j: t
        for j, t in enumerate(terms)
        if isinstance(t, GPTerm) and t.automatic and len(t.numbers) == 1 and not t.by
    }
    size = max(_AMPLE_POINTS // max(len(smooths), 1), _FEWEST_POINTS)
    for j, term in smooths.items():
        if term.size > size:
            terms[j] = term.resized(distinct_rows(term.inputs(frame)), size, np.ones(1))
    return terms


def _bind_terms(formula: Formula, rows: Rows) -> Iterator[Term]:
    variables, frame, counts = rows.variables, rows.frame, rows.counts
    present = {
        frozenset(factor.name for factor in spec.factors)
        for spec in formula.terms
        if isinstance(spec, LinearSpec)
    }
    bound: set[frozenset[tuple[str, str]]] = set()
    names: Counter[str] = Counter()
    for spec in formula.terms:
        if isinstance(spec, LinearSpec):
            # A by=g adds C(g), which the formula may already hold as g.
            key = frozenset((factor.name, variables[factor].kind) for factor in spec.factors)
            if key not in bound:
                bound.add(key)
                yield LinearTerm.bind(spec, variables, frame, counts, present)
        elif isinstance(spec, GroupSpec):
            yield from bind_groups(spec, variables, frame, counts)
        else:
            name = spec.name
            names[name] += 1
            name += f" #{names[name]}" if names[name] > 1 else ""
            has_margin = any(
                isinstance(other, GPSpec)
                and not other.multipliers
                and (other.inputs, other.period, other.by) == (spec.inputs, spec.period, spec.by)
                for other in formula.terms
            )
            yield from bind_gp(spec, name, variables, frame, counts, has_margin)
