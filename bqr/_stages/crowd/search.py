"""Stage 1 on a crowd: the ordinary climb on the core, and then scoring on all the groups."""

from dataclasses import replace

import numpy as np

from bqr._engines.laplace import Point, climb
from bqr._models.distribution import DistributionModel
from bqr._stages.crowd.first import Climb
from bqr._stages.crowd.shards import Crowd, choose_core, group_codes
from bqr._stages.crowd.ties import ties
from bqr._stages.first import MOST_ENLARGEMENTS, FirstStage, Search, carried
from bqr._stages.start import start
from bqr._terms.design import Design
from bqr._terms.refinement import Pattern

_START_STEPS = 3


class CrowdSearch(Search):
    """Does what `Search` does, with the core as its first subsample."""

    def run(self, design: Design) -> FirstStage:
        """Climb. The result has the core's groups first."""
        design, self.multiples = choose_core(design, self.rows, design.prior(self.main))
        found = super().run(design)
        design = found.model.design.with_ties(ties(found))
        return found._replace(model=replace(found.model, design=design))

    def _from_cold(self, design: Design, patterns: dict[str, Pattern]) -> FirstStage:
        crowd, found = self._crowd(design), None
        rows, block, model, places = crowd.core
        y = block.y if patterns else self.tamed[rows]
        point, rounding = start(model, block, y, patterns, self.rows)
        for left in reversed(range(MOST_ENLARGEMENTS)):
            (_, block, model, places), larger = crowd.core, None
            if found is None:
                data = crowd.observed(block, rounding)
                summit = climb(model, data, point, self.tick)
                point, (larger, starts) = summit.point, self._refined(model, summit, data)
            if larger is None or not left:
                found = Climb(crowd, rounding).run(_extended(crowd, point, found), self.tick)
                larger, starts = self._refined(found.model, found.summit, found.data)
                if larger is None or not left:
                    break
                weights, theta, variance = found.summit.point
                point = Point(weights[places], theta, variance[rows])
            crowd = self._crowd(replace(larger, terms=(*larger.terms[:-1], design.terms[-1])))
            point = carried(point, model, block, crowd.core.model, crowd.core.block, starts)
        assert found is not None
        scores = np.empty(len(self.rows.y))
        for rows, block, model, places in crowd.shards:
            scores[rows] = model.normal_scores(found.posterior.mean[places], block, rounding)[0]
        patterns = self.refiner.patterns(found.model.design, scores)
        return found._replace(scores=scores, patterns=patterns)

    def _crowd(self, design: Design) -> Crowd:
        return Crowd.of(DistributionModel(design, self.main), self.block(design), self.multiples)


def _extended(crowd: Crowd, of_core: Point, last: FirstStage | None) -> Point:
    """Add the other groups to a point, from the `last` fit or else by reweighted least squares."""
    (model, whole, *_), (weights, theta, _) = crowd, of_core
    p, location = model.gamma.stop, model.curves[0]
    if last is not None:
        groups = last.posterior.mean[last.model.gamma.stop :]
        return Point(np.append(weights[:p], groups), theta, last.summit.point.variance)
    weights = np.pad(weights[:p], (0, model.size - p))
    codes, (g, s, _) = group_codes(whole.features), model.at(weights, whole.features)
    precision, of_prior = whole.counts / s**2, np.exp(-2 * theta[location.prior.pooled])
    for _ in range(_START_STEPS):
        own = 1 / (np.bincount(codes, precision) + of_prior)
        heights = own * np.bincount(codes, precision * (whole.y - g))
        precision = 13 * whole.counts / (12 * s**2 + (whole.y - g - heights[codes]) ** 2)
    weights[location.pooled], variance = heights, own[codes]
    weights[crowd.core.places], variance[crowd.core.rows] = of_core.weights, of_core.variance
    return Point(weights, theta, variance)
