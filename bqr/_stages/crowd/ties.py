"""How the groups outside the core are tied to the shared weights.

The rows fix a group's sum with the shared curve. So an error in that curve moves the group the
other way, by its mean over the group's rows, times the share by which the group is not shrunk.
Only a few such errors are large beside a group's own, such as the intercept's.
"""

import numpy as np

from bqr._maths.features import SparseFeatures
from bqr._maths.gaussian import Ties
from bqr._stages.crowd.shards import group_codes
from bqr._stages.first import FirstStage

_NEGLIGIBLE, _MOST_DIRECTIONS = 0.002, 60
"""The share of a typical group's own variance that may be left out."""


def ties(first: FirstStage) -> Ties:
    """Find the leading errors in the core, measure them in every group, and regress on them."""
    assert first.core is not None
    small, multiples = first.core
    model, (features, _, counts, _), p = (
        first.model,
        first.data.whole,
        first.model.design.dense_size,
    )
    assert isinstance(features, SparseFeatures)
    root, own = (
        small.model.location(small.posterior).root,
        model.location(first.posterior).pooled_sd,
    )
    weights = np.sqrt(multiples / multiples.sum()) / own[: len(multiples)]
    _, sizes, axes = np.linalg.svd(root[p:] * weights[:, None], full_matrices=False)
    count = np.clip(np.sum(np.cumsum(sizes[::-1] ** 2) > _NEGLIGIBLE), 1, _MOST_DIRECTIONS)

    precision, codes = (
        counts / model.at(first.posterior.mean, features)[1] ** 2,
        group_codes(features),
    )
    prior_sd = first.summit.update.prior.pooled_sd[: len(own)]
    share, shared = (1 - (own / prior_sd) ** 2) / np.bincount(codes, precision), features.up_to(p)
    errors = [np.bincount(codes, precision * shared.dot(root[:p] @ axis)) for axis in axes[:count]]
    scores = np.transpose(errors * share)
    regression = np.linalg.pinv(scores[: len(multiples)] * weights[:, None]) * weights
    return Ties(scores[len(multiples) :], regression)
