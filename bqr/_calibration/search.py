"""Running the pilot from a cold start: its first guess, its bases, and a ladder of samples."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bqr._calibration.adaptive import Skew
from bqr._calibration.pilot import LEAST_SCALE, Curve, Data, Pilot, begin, fit_skew, settle, sharpen
from bqr._calibration.roles import scale_hyperpriors, skew_hyperpriors
from bqr._calibration.scores import student_scores
from bqr._maths.gaussian import Gram, Sites
from bqr._terms.design import Design
from bqr._terms.refinement import Fitted, Refiner, short_start
from bqr._terms.terms import Hyperpriors

_MOST_ROUNDS = 12
_LADDER_ROWS = 30_000
_LADDER_RATIO = 20
_MOST_TIED = 0.4
_MOST_SHARPENINGS = 3
_FLEXIBLE = 0.06
_ALL = slice(None)

Subset = np.ndarray | slice


class Found(NamedTuple):
    """A settled pilot, with the design that it settled on, and the change of skew if any."""

    design: Design
    data: Data
    pilot: Pilot
    skew: tuple[Curve, Skew] | None


class PilotSearch:
    """Fits the pilot, enlarging the bases until they pass their checks."""

    def __init__(
        self, refiner: Refiner, hyperpriors: Hyperpriors, tick: Callable[[], None]
    ) -> None:
        self.refiner, self.hyperpriors, self.tick = refiner, hyperpriors, tick
        rows = self.rows = refiner.rows
        self.y = (rows.y - rows.centre) / rows.scale
        self.fences = (np.array(rows.fences) - rows.centre) / rows.scale
        self.blur = (rows.resolution / rows.scale) ** 2 / 12

    def run(self, design: Design) -> Found:
        """Return the pilot on all the rows."""
        data = self.data(design)
        ladder = _ladder(data)
        (design, data, pilot, _), gram = self._best_start(design, data, ladder[0])
        # Noise that is mostly ties, or absent, has no density to adapt to.
        if self.rows.atoms[1].sum() > _MOST_TIED or np.median(pilot.s) < 10 * LEAST_SCALE:
            if len(ladder) > 1:
                pilot = _carried(pilot, data, ladder[0], _ALL)
                pilot = settle(data, data.features.gram(data.counts), pilot, self.tick)
            return Found(design, data, pilot, None)

        rung = data.take(ladder[0])
        flexible = pilot.location.update.degrees_of_freedom() > _FLEXIBLE * rung.counts.sum()
        for sweep in range(_MOST_SHARPENINGS):
            before = pilot.information
            pilot, skew = sharpen(rung, gram, pilot)
            # Go on while sharper curves reveal sharper noise, and once more if the curves are so
            # flexible that the first sweep changed the residuals.
            if pilot.information < 1.2 * before and (sweep or not flexible):
                break
        # Each rung starts so near its answer that one Newton step reaches it.
        for last, rows in itertools.pairwise(ladder):
            rung = data.take(rows)
            gram = rung.features.gram(rung.counts)
            pilot, skew = sharpen(rung, gram, _carried(pilot, data, last, rows))
            self.tick()
        curve = fit_skew(data, gram, skew, design.prior(skew_hyperpriors()))
        return Found(design, data, pilot, (curve, skew))

    def data(self, design: Design) -> Data:
        """Return all the rows, with a design's features."""
        features = design.features(self.rows.frame, len(self.y), training=True)
        return Data(features, self.y, self.rows.counts, self.blur)

    def _best_start(self, design: Design, data: Data, rows: Subset) -> tuple[Found, Gram]:
        """Settle on some rows. A curve finer than the start looks like noise, so look for one."""
        found, gram = self._refined(design, data, rows, {}, self.fences)
        peaks = self.refiner.peaks(design)
        if patterns := self._patterns(found, rows) | peaks:
            finer = self.refiner.resolve(found.design, patterns)
            # Least squares must not see outliers, but a narrow peak only looks like them.
            fences = np.array([-np.inf, np.inf]) if peaks else self.fences
            other = self._refined(finer, self.data(finer), rows, patterns, fences)
            counts = data.counts[rows]
            # A run of outliers is no chance pattern, so it need not prove itself.
            if peaks or other[0].pilot.misfit(counts) < found.pilot.misfit(counts):
                return other
        return found, gram

    def _refined(
        self, design: Design, data: Data, rows: Subset, patterns: dict[str, int], fences: np.ndarray
    ) -> tuple[Found, Gram]:
        pilot: Pilot | None = None
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            some = data.take(rows)
            gram = some.features.gram(some.counts)
            location, log_scale = design.prior(self.hyperpriors), design.prior(scale_hyperpriors())
            if pilot is None:
                theta = short_start(location, patterns)
                tamed = some._replace(y=np.clip(some.y, *fences))
                pilot = begin(tamed, gram, location, log_scale, theta)
            else:
                sites = Sites(gram, np.zeros(design.size))
                pilot = pilot._replace(
                    location=pilot.location.under(location, sites),
                    log_scale=pilot.log_scale.under(log_scale, sites),
                )
            pilot = settle(some, gram, pilot, self.tick)
            total = some.counts.sum()
            fits = [
                Fitted(
                    c.prior,
                    c.theta,
                    c.sites.gram.columns[0, 0] / total,
                    c.update.degrees_of_freedom(),
                )
                for c in (pilot.location, pilot.log_scale)
            ]
            better = self.refiner.refine(design, fits)
            if better is None or not rounds_left:
                break
            design, data = better, self.data(better)
        assert pilot is not None
        return Found(design, data, pilot, None), gram

    def _patterns(self, found: Found, rows: Subset) -> dict[str, int]:
        pilot, counts = found.pilot, self.rows.counts[rows]
        e = (self.y[rows] - pilot.g) / pilot.s
        scores = student_scores(e, pilot.variance / pilot.s**2, counts / counts.sum())
        return self.refiner.patterns(found.design, rows, counts * scores.location)


def _ladder(data: Data) -> list[Subset]:
    """Return growing samples of the rows, ending with all of them."""
    ladder: list[Subset] = [_ALL]
    size = above = len(data.y)
    while size > 2 * _LADDER_ROWS:
        size = max(size // _LADDER_RATIO, _LADDER_ROWS)
        rows = data.features.covering_rows(size)
        if len(rows) > above / 2:
            break
        ladder.insert(0, rows)
        above = len(rows)
    return ladder


def _carried(pilot: Pilot, data: Data, last: Subset, rows: Subset) -> Pilot:
    """Move up a rung. Rows of rare features are on every rung, and the rest have no leverage."""
    leverage = np.zeros(len(data.y))
    leverage[last] = pilot.leverage()
    return pilot.at(data.features.take(rows), leverage[rows])
