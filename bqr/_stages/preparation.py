"""All that is settled before an engine runs: stage 1, the bases, the problems, the default fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bqr._data.large import LargeTable
from bqr._data.partitions import Partitions
from bqr._data.rows import Rows
from bqr._engines import collapsed_vb
from bqr._engines.problem import Estimate, Problem, Start
from bqr._maths.distributions import InverseGamma, LogDensity
from bqr._maths.gaussian import Gaussian, Sites, update
from bqr._maths.intervals import Intervals
from bqr._maths.pinball import pinball
from bqr._models.hyperpriors import main_hyperpriors
from bqr._models.noise import Noise
from bqr._models.observations import Block, Table
from bqr._models.user_priors import VAGUE_SIGMA
from bqr._stages.crowd.search import CrowdSearch
from bqr._stages.crowd.second import CrowdStage
from bqr._stages.first import FirstStage, Search
from bqr._stages.join import Join
from bqr._stages.posing import Located, Locator, Pose
from bqr._stages.second import SecondStage
from bqr._stages.undeclared import undeclared
from bqr._terms.bases import TermCovariance
from bqr._terms.design import Design
from bqr._terms.prior import Hyperparameter, Prior
from bqr._terms.refinement import Fitted, Refiner

_MOST_ENLARGEMENTS = 4


class Posing(NamedTuple):
    """How problems that were posed on the sample of a `large` table are posed on its other rows."""

    large: LargeTable
    locate: Locator
    poses: Sequence[Pose]

    def parts(self, table: Table | None = None) -> Partitions[Located]:
        """Locate the parts of the table, which may already have their features."""
        table = table or Table.of(self.large, self.locate.design)
        return table.parts.map(self.locate.part).kept(1.5 * self.locate.design.width + 7)

    def solve(
        self,
        problems: Sequence[Problem],
        parts: Partitions[Located],
        tick: Callable[..., None],
        **options: Any,
    ) -> list[Estimate]:
        """Fit each problem to all the rows, by collapsed VB."""
        # The sample's own rows stay behind.
        poses = [
            partial(pose, problem.without_rows())
            for pose, problem in zip(self.poses, problems, strict=True)
        ]
        return collapsed_vb.fit_in_passes(problems, parts, poses, tick, **options)

    def whole(self, problems: Sequence[Problem], rows: Rows) -> list[Problem]:
        """Pose the problems on all the rows of a table in memory."""
        located = self.locate(Block.of(self.locate.design, rows.centre, rows.scale, rows))
        return [pose(problem, located) for pose, problem in zip(self.poses, problems, strict=True)]


@dataclass(frozen=True)
class Preparation:
    """What every engine shares, so that all solve the same problems. Lists run over τ.

    `guides` are the collapsed-VB fits. The paper's model uses stage 1 only as a start, so it has
    no `first`, `joins` or `factors`; these say how far each of stage 1's curves moves a quantile.
    `short_bases` and `patterned` name the terms that are too coarse, by two checks.
    `undeclared` has the columns in which the noise is correlated, and the argument for each.
    With a `posing`, the `problems` hold only a sample of the rows that the guides were fitted to.
    """

    design: Design
    problems: list[Problem]
    guides: list[Estimate]
    short_bases: list[str]
    patterned: list[str]
    undeclared: dict[str, str]
    posing: Posing | None
    first: FirstStage | None = None
    joins: list[Join] | None = None
    factors: list[list[float]] | None = None

    def to_dense(self) -> "Preparation":
        """Put any wide blocks among the dense weights, as other engines need."""
        if not self.design.eliminates:
            return self
        design = self.design.to_dense()
        features = design.own_features(self.problems[0].features)
        problems = [
            replace(
                problem,
                features=features,
                prior=problem.prior.to_dense(),
                start=problem.start._replace(sites=problem.start.sites.to_dense()),
            )
            for problem in self.problems
        ]
        guides = []
        for guide in self.guides:
            assert isinstance(guide.weights, Gaussian) and guide.sites is not None
            weights, sites = guide.weights.to_dense(), guide.sites.to_dense()
            guides.append(replace(guide, weights=weights, sites=sites))
        return replace(
            self,
            design=design,
            problems=problems,
            guides=guides,
            posing=self.posing
            and self.posing._replace(locate=replace(self.posing.locate, final=design)),
            joins=self.joins and [join.to_dense() for join in self.joins],
        )

    def covariances(self, index: int, theta: np.ndarray) -> list[TermCovariance]:
        """Return each term's fitted covariance at one τ: the sum of its curves' covariances."""
        parts = [(self.problems[index].prior, theta, 1.0)]
        if self.first and self.factors:
            pairs = zip(self.first.model.curves, self.factors[index], strict=True)
            parts += [(c.prior, self.first.summit.point.theta[c.entries], f) for c, f in pairs]
        return self.design.covariances(parts)

    def hyperparameters(self) -> list[Hyperparameter]:
        """Name the entries of the engines' θ, which in the calibrated model are the departure's."""
        entries = self.problems[0].prior.hyperparameters
        if self.first is None:
            return entries
        return [entry._replace(kind=f"departure {entry.kind}") for entry in entries]

    def first_hyperparameters(self) -> dict[str, float]:
        """Return stage 1's hyperparameters by label, in the user's units."""
        if self.first is None:
            return {}
        pairs = zip(self.first.model.hyperparameters, self.first.summit.point.theta, strict=True)
        return {entry.label: float(np.exp(value) * entry.unit) for entry, value in pairs}


def prepare(
    design: Design,
    rows: Rows,
    large: LargeTable | None,
    taus: np.ndarray,
    calibrate: bool,
    sigma: InverseGamma | LogDensity,
    priors: Mapping[str, LogDensity],
    tick: Callable[..., None],
    crowd: bool = False,
) -> Preparation:
    """Fit stage 1, pose each τ's problem, and solve it by collapsed VB.

    `rows` are all the rows, or the sample of a `large` table. The preparation of a `crowd` of
    groups serves the default fit alone.
    """
    refiner, main = Refiner(design, rows), main_hyperpriors(rows.scale, priors, calibrate)
    searcher = CrowdSearch if crowd else Search
    search = searcher(refiner, main, large, lambda: tick("distribution", 0))
    first = search.run(design)
    if calibrate and crowd:
        return _on_crowd(first, rows, taus, refiner.short, tick)
    if calibrate:
        return calibrated(first, rows, taus, refiner.short, tick, large)

    design, block, table, posing = first.model.design, first.data.whole, first.data.table, None
    conjugate = sigma if isinstance(sigma, InverseGamma) else VAGUE_SIGMA
    for enlargements_left in reversed(range(_MOST_ENLARGEMENTS)):
        prior = design.prior(main)
        problems = _papers_problems(first, block, prior, taus, sigma)
        if large:
            theta, sites, _ = problems[len(problems) // 2].start
            curve = update(prior.root(theta), sites).posterior
            locate = Locator(design, design, curve)
            posing = Posing(large, locate.hastened(locate(block)), [Pose()] * len(taus))
        solvable = [replace(problem, sigma=conjugate) for problem in problems]
        guides = _guides(solvable, posing, posing.parts(table) if posing else None, tick)
        fits = [_as_fitted(prior, guide, rows.total) for guide in guides]
        larger = refiner.refine(design, fits, move_anchors=False)
        if larger is None or not enlargements_left:
            break
        design, block, table = larger, search.block(larger), None
    found = refiner.short, first.patterned, undeclared(first, rows, large)
    return Preparation(design, problems, guides, *found, posing)


def calibrated(
    first: FirstStage,
    rows: Rows,
    taus: np.ndarray,
    short: list[str],
    tick: Callable[..., None],
    large: LargeTable | None = None,
) -> Preparation:
    """Build stage 2 on ``first.posterior``, which a sampler may replace by its own moments."""
    second = SecondStage(first, (rows.atoms[0] - rows.centre) / rows.scale)
    posed = list(map(second.problem, taus))
    problems = [problem for problem, _, _ in posed]
    poses = [pose for _, pose, _ in posed]
    posing = Posing(large, second.locate.hastened(second.rows), poses) if large else None
    parts = posing.parts(first.data.table) if posing else None
    guides = _guides(problems, posing, parts, tick)
    if large:
        # The table's features would stay in memory for as long as the model does.
        first = first._replace(data=replace(first.data, table=None))
    return Preparation(
        second.design,
        problems,
        guides,
        short,
        first.patterned,
        undeclared(first, rows, large),
        posing,
        first,
        second.joins(posed, guides, parts),
        list(map(second.factors, taus)),
    )


def _on_crowd(
    first: FirstStage, rows: Rows, taus: np.ndarray, short: list[str], tick: Callable[..., None]
) -> Preparation:
    second, solved = CrowdStage(first, (rows.atoms[0] - rows.centre) / rows.scale), []
    for tau in taus:
        solved.append(second.solve(tau))
        tick(f"τ = {tau:g}")
    problems, guides, joins = (list(part) for part in zip(*solved, strict=True))
    found, factors = (
        (short, first.patterned, undeclared(first, rows, None)),
        list(map(second.core.factors, taus)),
    )
    return Preparation(first.model.design, problems, guides, *found, None, first, joins, factors)


def _guides(
    problems: list[Problem],
    posing: Posing | None,
    parts: Partitions[Located] | None,
    tick: Callable[..., None],
) -> list[Estimate]:
    if posing and parts:
        return posing.solve(problems, parts, tick)
    guides = []
    for problem in problems:
        guides.append(collapsed_vb.fit(problem))
        tick(f"τ = {problem.tau:g}")
    return guides


def _papers_problems(
    first: FirstStage,
    block: Block,
    prior: Prior,
    taus: np.ndarray,
    sigma: InverseGamma | LogDensity,
) -> list[Problem]:
    """Pose the paper's model, starting at stage 1's quantile with the precision p/σ expected."""
    (features, y, counts, bounds), model, (weights, theta, _) = (
        block,
        first.model,
        first.summit.point,
    )
    g, s, k = model.at(weights, first.data.whole.features)
    row_sd = np.sqrt(
        first.data.whole.features.variance(model.location(first.summit.update.posterior))
    )
    ones, zeros, problems = np.ones(len(y)), np.zeros(features.size), []
    for tau in taus:
        q = Noise(weights[model.gamma]).quantile(tau, k)[0]
        curve = g + s * q.value
        loss = counts @ (pinball(y - curve, tau) + 1e-3 * s) / counts.sum()
        precision = counts * q.density / (s * loss)
        sites = Sites(features.gram(precision), features.collect(precision * curve))
        start = Start(theta[model.curves[0].entries], sites, row_sd)
        problems.append(
            Problem(
                tau, features, y, counts, ones, zeros, prior, sigma, start, Intervals.among(bounds)
            )
        )
    return problems


def _as_fitted(prior: Prior, guide: Estimate, total: float) -> Fitted:
    assert guide.sites is not None
    count = update(prior.root(guide.theta), guide.sites).degrees_of_freedom()
    return Fitted(prior, guide.theta, guide.sites.gram.columns[0, 0] / total, count)
