"""Stage 1: where the climb of the distribution model starts, on which rows and on what bases."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from bqr._data.large import LargeTable
from bqr._engines.evidence import hyperparameter_root
from bqr._engines.laplace import Pause, Point, Summit, climb
from bqr._maths.blocks import diagonal, times
from bqr._maths.gaussian import Gaussian, Gram, Sites, update
from bqr._models.distribution import DistributionModel
from bqr._models.observations import Block, Observations
from bqr._stages.start import start
from bqr._stages.subsamples import Subsamples
from bqr._terms.design import Design
from bqr._terms.refinement import Fitted, Pattern, Refiner
from bqr._terms.terms import Hyperpriors

MOST_ENLARGEMENTS = 12
_STEPS_TO_LOOK, _MOST_LOOKS = (5, 1), 6
"""After so many steps of the first climb, and of later ones, the foci are checked."""
_LEAST_RISE = 3.0
"""In the bound. A climb that rises less after that check does not need another."""
_LEAST_SPARE_ROWS = 2.0


class FirstStage(NamedTuple):
    """The fitted distribution model. `posterior` includes the uncertainty of θ.

    `patterns` are those that are left in its residuals, which as normal scores are `scores`.
    A crowd has the shared part of its posterior in a `core`: stage 1 of a sample of its groups, and
    the number that each stands for.
    """

    model: DistributionModel
    data: Observations
    summit: Summit
    posterior: Gaussian
    patterns: dict[str, Pattern]
    scores: np.ndarray
    core: "tuple[FirstStage, np.ndarray] | None" = None

    @property
    def patterned(self) -> list[str]:
        """The terms along which the residuals hold a pattern that is beyond doubt."""
        return [name for name, pattern in self.patterns.items() if pattern.is_clear]

    def to_dense(self) -> "FirstStage":
        """Return the fit as samplers read it: wide blocks are dense, and the rest is diagonal."""
        if not self.model.design.eliminates:
            (columns, own), shift = self.summit.sites
            sites = Sites(Gram(columns, diagonal(own)), shift)
            return self._replace(summit=self.summit._replace(sites=sites))
        old, summit, order = self.model, self.summit, _dense_order(self.model)
        model = replace(old, design=old.design.to_dense())
        whole = self.data.whole
        whole = whole._replace(features=model.design.own_features(whole.features))
        (columns, none), (mean, root, _) = summit.sites.gram.to_dense(), self.posterior.to_dense()
        prior = replace(model.prior, hyperparameters=summit.prior.hyperparameters)
        if (inflation := summit.prior.inflation) is not None:
            prior = prior.inflated(inflation[order])
        summit = summit._replace(
            point=summit.point._replace(weights=summit.point.weights[order]),
            prior=prior,
            sites=Sites(Gram(columns[order][:, order], none), summit.sites.shift[order]),
            update=summit.update.to_dense(order),
        )
        posterior = Gaussian(mean[order], root[order], none)
        data = replace(self.data, whole=whole)
        return self._replace(model=model, data=data, summit=summit, posterior=posterior)


class Search:
    """Fits the distribution model, enlarging the bases until they pass their checks."""

    def __init__(
        self,
        refiner: Refiner,
        main: Hyperpriors,
        large: LargeTable | None,
        tick: Callable[[], None],
    ) -> None:
        self.refiner, self.main, self.large, self.tick = refiner, main, large, tick
        rows = self.rows = refiner.rows
        self.tamed = (np.clip(rows.y, *rows.fences) - rows.centre) / rows.scale

    def block(self, design: Design) -> Block:
        """Return the rows at hand, with a design's features."""
        return Block.of(design, self.rows.centre, self.rows.scale, self.rows)

    def run(self, design: Design) -> FirstStage:
        """Climb. Detail finer than the start looks like noise, so start again if there is some."""
        found = self._from_cold(design, {})
        if not found.patterns:
            return found
        short = self.refiner.short
        finer = self.refiner.resolve(found.model.design, found.patterns)
        other = self._from_cold(finer, found.patterns)
        # One lengthscale makes a narrow peak costly, but no noise puts a run of rows to one side.
        peaks = [any(p.is_peak for p in fit.patterns.values()) for fit in (found, other)]
        if other.summit.bound > found.summit.bound or peaks == [True, False]:
            return other
        self.refiner.short = short
        return found

    def _from_cold(self, design: Design, patterns: dict[str, Pattern]) -> FirstStage:
        model, block = DistributionModel(design, self.main), self.block(design)
        ladder = Subsamples(block, self.tamed, model.curves[0].prior, self.large)
        # Least squares must not see outliers, but a narrow peak only looks like them.
        y = block.y if patterns else self.tamed
        point, rounding = start(
            model,
            ladder.first_rows(block),
            y[ladder.first],
            patterns,
            self.rows,
        )
        rungs, enlargements = ladder.rungs, 0
        data = ladder.observations(model.design, block, rungs[0], rounding, self.rows.sampling)
        while True:
            steps = _STEPS_TO_LOOK[bool(enlargements)] if enlargements < _MOST_LOOKS else None
            summit, larger, starts = self._climb(model, data, point, steps)
            point, before, count = summit.point, data.sample, data.whole.counts.sum()
            if larger is not None and enlargements < MOST_ENLARGEMENTS:
                old, model, block = model, DistributionModel(larger, self.main), self.block(larger)
                data = ladder.observations(
                    model.design, block, rungs[0], rounding, self.rows.sampling
                )
                enlargements += 1
                point = carried(point, old, before, model, data.sample, starts)
            elif rungs := rungs[1:]:
                data = ladder.observations(
                    model.design, block, rungs[0], rounding, self.rows.sampling
                )
                variance = data.sample.features.variance(model.location(summit.update.posterior))
                point = point._replace(variance=variance * count / data.whole.counts.sum())
            else:
                break
        if summit.is_close:
            data = replace(data, is_close=True)
        fitted = summit.update.posterior
        more = hyperparameter_root(summit.prior, point.theta, summit.update)
        # One degree of freedom is that of s itself.
        wider = _student_factor(data.whole.counts.sum() + 1 - summit.update.degrees_of_freedom())
        root = wider * np.hstack([fitted.root, more])
        posterior = Gaussian(fitted.mean, root, wider * fitted.pooled_sd)
        scores = model.normal_scores(point.weights, block, rounding)[0]
        # Dependent noise and uneven weights make waves and peaks of their own.
        left = self.refiner.patterns(model.design, scores) if data.sampling.is_simple else {}
        return FirstStage(model, data, summit, posterior, left, scores)

    def _climb(
        self, model: DistributionModel, data: Observations, start: Point, steps: int | None
    ) -> tuple[Summit, Design | None, dict[str, float]]:
        """Climb and refine. The climb ends after some `steps` if its foci are then wrong."""
        focused, checked = None, -np.inf

        def refocuses(summit: Summit) -> bool:
            nonlocal focused, checked
            focused, checked = self._focused(model, summit, data), summit.bound
            return focused is not None

        summit = climb(model, data, start, self.tick, Pause(steps, refocuses) if steps else None)
        if focused:
            return summit, *focused
        if abs(summit.bound - checked) > _LEAST_RISE:
            return summit, *self._refined(model, summit, data)
        return summit, self.refiner.refine(model.design, _fitted(model, summit, data)), {}

    def _refined(
        self, model: DistributionModel, summit: Summit, data: Observations
    ) -> tuple[Design | None, dict[str, float]]:
        """Return any better design, with starts for θ. Foci can spare an enlargement."""
        focused = self._focused(model, summit, data)
        return focused or (self.refiner.refine(model.design, _fitted(model, summit, data)), {})

    def _focused(
        self, model: DistributionModel, summit: Summit, data: Observations
    ) -> tuple[Design, dict[str, float]] | None:
        fitted, design = summit.update, model.design
        if design.eliminates and any(term.smooth_inputs for term in design.terms[-1:]):
            fitted = fitted.to_dense(_dense_order(model))
        return self.refiner.adapt(design, self.main, _fitted(model, summit, data)[0], fitted)


def _student_factor(spare_rows: float) -> float:
    """Return t/z at 97.5%. Errors go as s, so integrating over s makes them Student's t."""
    return float(stdtrit(max(spare_rows, _LEAST_SPARE_ROWS), 0.975) / ndtri(0.975))


def _dense_order(model: DistributionModel) -> np.ndarray:
    """Return the order that puts each curve's pooled weights after its dense ones."""
    return np.r_[*(curve.positions for curve in model.curves), model.gamma]


def _fitted(model: DistributionModel, summit: Summit, data: Observations) -> list[Fitted]:
    """Describe g and log s, to check their bases. A curve's first weight is its intercept."""
    information = summit.sites.gram.columns.diagonal() / data.expanded.counts.sum()
    count, theta = summit.update.degrees_of_freedom(), summit.point.theta
    return [
        Fitted(curve.prior, theta[curve.entries], information[curve.columns.start], count, size)
        for curve, size in zip(model.curves[:2], (None, model.scale_basis_size), strict=True)
    ]


def carried(
    point: Point,
    old: DistributionModel,
    before: Block,
    new: DistributionModel,
    after: Block,
    starts: dict[str, float],
) -> Point:
    """Move to other bases, by fitting each curve closely to its own values at the rows."""
    known = {h.label: t for h, t in zip(old.hyperparameters, point.theta, strict=True)} | starts
    point = point._replace(
        theta=np.array([known.get(h.label, h.start) for h in new.hyperparameters])
    )
    weights, lifted, p = np.zeros(new.size), old.lifted(point.weights), new.design.dense_size
    if new.design.eliminates:
        weights[new.gamma] = point.weights[old.gamma]
    else:
        weights[new.gamma.start :] = point.weights[old.gamma.start :]
        lifted[:, old.design.dense_size :] = 0
    sds: list[np.ndarray | float] = [old.at(point.weights, before.features)[1], 1.0, 1.0]
    for curve, values, sd in zip(new.curves, before.features.dot(lifted.T).T, sds, strict=True):
        precision = 1e3 * after.counts / sd**2
        (columns, own), shift = after.features.sites(precision, precision * values)
        columns, places = columns @ curve.lift, np.r_[curve.columns]
        sites = Sites(Gram(curve.lift.T @ columns[:p], np.empty(0)), shift[:p] @ curve.lift)
        if curve.design.eliminates:
            lift, places = curve.pooled_lift, curve.positions
            columns = np.vstack([sites.gram.columns, times(lift.T, columns[p:])])
            shift = np.append(sites.shift, times(lift.T, shift[p:]))
            sites = Sites(Gram(columns, lift.T @ own @ lift), shift)
        weights[places] = update(curve.prior.root(point.theta[curve.entries]), sites).posterior.mean
    return point._replace(weights=weights)
