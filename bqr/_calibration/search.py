"""Running the pilot from a cold start: its first guess, its bases, and its ladder of sample sizes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bqr._calibration.adaptive import Skew
from bqr._calibration.pilot import LEAST_SCALE, Curve, Data, Pilot, begin, fit_skew, settle, sharpen
from bqr._calibration.roles import scale_role, skew_role
from bqr._calibration.scores import student_scores
from bqr._design.design import Design
from bqr._design.refinement import Fitted, Refiner, short_start
from bqr._design.terms import Role
from bqr._maths.gaussian import Gram, Sites

_MOST_ROUNDS = 12
_LADDER_ROWS = 30_000
_LADDER_RATIO = 20
_MOST_TIED = 0.4
_MOST_SHARPENINGS = 3
_FLEXIBLE = 0.06


class Found(NamedTuple):
    """A settled pilot, with the design that it settled on, and the change of skew if any."""

    design: Design
    data: Data
    pilot: Pilot
    skew: tuple[Curve, Skew] | None


class PilotSearch:
    """Fits the pilot, enlarging the bases until they pass their checks."""

    def __init__(self, refiner: Refiner, role: Role, tick: Callable[[], None]) -> None:
        self.refiner, self.role, self.tick = refiner, role, tick
        sample = self.sample = refiner.sample
        self.y = (sample.y - sample.centre) / sample.scale
        self.fences = (np.array(sample.fences) - sample.centre) / sample.scale
        self.peaks: dict[str, int] = {}
        self.blur = (sample.resolution / sample.scale) ** 2 / 12

    def run(self, design: Design) -> Found:
        """Return the pilot on all the rows."""
        data = self.data(design)
        ladder = _ladder(data)
        found, gram = self._refined(design, data, ladder[0], {})
        # A curve finer than the basis looks like noise. Start again where the residuals show one.
        self.peaks = self.refiner.peaks(design)
        if patterns := self._patterns(found, ladder[0]) | self.peaks:
            finer = self.refiner.resolve(found.design, patterns)
            other, other_gram = self._refined(finer, self.data(finer), ladder[0], patterns)
            counts = _select(data, ladder[0]).counts
            # A run of outliers is no chance pattern, so it need not prove itself.
            if self.peaks or other.pilot.misfit(counts) < found.pilot.misfit(counts):
                found, gram = other, other_gram

        design, data, pilot, _ = found
        rung = _select(data, ladder[0])
        # Noise that is mostly ties, or absent, has no density to adapt to.
        if self.sample.atoms[1].sum() > _MOST_TIED or np.median(pilot.s) < 10 * LEAST_SCALE:
            if len(ladder) > 1:
                gram = data.features.gram(data.counts)
                pilot = settle(data, gram, pilot.at(data.features), self.tick)
            return Found(design, data, pilot, None)
        flexible = pilot.location.update.freedom() > _FLEXIBLE * rung.counts.sum()
        for sweep in range(_MOST_SHARPENINGS):
            before = pilot.information
            pilot, skew = sharpen(rung, gram, pilot)
            # Go on while sharper curves reveal sharper noise, and once more if the curves are so
            # flexible that the first sweep changed the residuals.
            if pilot.information < 1.2 * before and (sweep or not flexible):
                break
        # Each rung starts so near its answer that one Newton step reaches it.
        for rows in ladder[1:]:
            rung = _select(data, rows)
            gram = rung.features.gram(rung.counts)
            pilot, skew = sharpen(rung, gram, pilot.at(rung.features))
            self.tick()
        curve = fit_skew(data, gram, skew, design.prior(skew_role()))
        return Found(design, data, pilot, (curve, skew))

    def data(self, design: Design) -> Data:
        """Return all the rows, with a design's features."""
        features = design.features(self.sample.frame, len(self.y), training=True)
        return Data(features, self.y, self.sample.counts, self.blur)

    def _refined(
        self, design: Design, data: Data, rows: np.ndarray | None, patterns: dict[str, int]
    ) -> tuple[Found, Gram]:
        pilot = None
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            some = _select(data, rows)
            gram = some.features.gram(some.counts)
            location, log_scale = design.prior(self.role), design.prior(scale_role())
            if pilot is None:
                # Least squares must not see outliers, but a narrow peak only looks like them.
                fences = (-np.inf, np.inf) if self.peaks.keys() & patterns else self.fences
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
                Fitted(c.prior, c.theta, c.sites.gram.columns[0, 0] / total, c.update.freedom())
                for c in (pilot.location, pilot.log_scale)
            ]
            better = self.refiner.refine(design, fits)
            if better is None or not rounds_left:
                break
            design, data = better, self.data(better)
        return Found(design, data, pilot, None), gram

    def _patterns(self, found: Found, rows: np.ndarray | None) -> dict[str, int]:
        pilot, chosen = found.pilot, slice(None) if rows is None else rows
        counts = self.sample.counts[chosen]
        e = (self.y[chosen] - pilot.g) / pilot.s
        scores = student_scores(e, pilot.variance / pilot.s**2, counts / counts.sum())
        return self.refiner.patterns(found.design, chosen, counts * scores.location)


def _ladder(data: Data) -> list[np.ndarray | None]:
    """Return growing samples of the rows, ending with None for all of them."""
    ladder: list[np.ndarray | None] = [None]
    size = len(data.y)
    while size > 2 * _LADDER_ROWS:
        size = max(size // _LADDER_RATIO, _LADDER_ROWS)
        rows = data.features.covering_rows(size)
        if len(rows) > (len(data.y) if ladder[0] is None else len(ladder[0])) / 2:
            break
        ladder.insert(0, rows)
    return ladder


def _select(data: Data, rows: np.ndarray | None) -> Data:
    return data if rows is None else data.take(rows)
