"""A step of Fisher scoring that solves out the groups, for either stage.

A group has a weight in one curve or in two. Arrays over the groups have them on the last axis.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._engines.collapsed_vb import TOLERANCE
from bqr._engines.evidence import improve
from bqr._maths.gaussian import Gaussian, Gram, Sites, Update, update
from bqr._terms.prior import Prior

MOST_STEPS = 60
_SMALL_MOVE, _SMALL_GROUP_MOVE = 0.4, 0.003
"""Squared moves in posterior sds, for a shared degree of freedom and for a group.
The last move is made too, and leaves only a fraction of this."""
_SMALL_GAIN, _THETA_STEPS = 0.2, 4
_SLOWER, _FASTER = 0.6, 1.3


class Curvature(NamedTuple):
    """That of all the rows: products with its cross terms, and each group's `own` block.

    `core` is that of the core's rows, each counted for the groups that its own stands for.
    """

    to_groups: Callable[[np.ndarray], np.ndarray]
    to_shared: Callable[[np.ndarray], np.ndarray]
    own: np.ndarray
    core: Gram


class Step(NamedTuple):
    """The next weights and θ, and each group's `covariance` given the shared weights.

    `core` is the core's posterior under `core_prior`, in which a group's own variance is divided by
    the number that it stands for.
    """

    weights: np.ndarray
    theta: np.ndarray
    covariance: np.ndarray
    core: Update
    core_prior: Prior
    is_small: bool

    def own_variances(self) -> np.ndarray:
        """Return the diagonal of the `covariance`, in the order of the weights."""
        return np.einsum("iig->ig", self.covariance).ravel()

    def fitted(self, prior: Prior) -> Update:
        """Return the posterior of all the weights, with no root but the shared weights' own."""
        root, p = prior.root(self.theta), len(self.core.white_mean)
        variances, ties = self.own_variances(), self.covariance
        determinants = ties[0, 0] if len(ties) == 1 else ties[0, 0] * ties[1, 1] - ties[0, 1] ** 2
        shared = -2 * np.log(self.core.white_root.diagonal()).sum()
        own = np.log(root.pooled_sd**2 * np.ones(len(variances))).sum() - np.log(determinants).sum()
        posterior = Gaussian(self.weights, self.core.posterior.root[:p], np.sqrt(variances))
        return self.core._replace(posterior=posterior, prior=root, log_determinant=shared + own)


class Scoring:
    """Takes the steps. The core's groups come first, and each stands for its `multiples`."""

    def __init__(self, multiples: np.ndarray) -> None:
        self.multiples, self.last_gain = multiples, 0.0
        self.rate, self.last = np.ones(()), np.zeros(1)
        self.group_rates, self.group_last = np.ones(()), np.zeros(1)

    def at_prior_mean(self, prior: Prior, theta: np.ndarray, curvature: Curvature) -> Step:
        """Return the start of a model of one curve: zero weights, with their variances."""
        core_prior, zeros = self._of_core(prior, 1), np.zeros(len(curvature.core.columns))
        core = update(core_prior.root(theta), Sites(curvature.core, zeros))
        covariance = 1 / (curvature.own + prior.root(theta).pooled_sd ** -2)
        weights = np.zeros(len(prior.fixed) + covariance.size)
        return Step(weights, theta, covariance, core, core_prior, False)

    def step(
        self,
        prior: Prior,
        theta: np.ndarray,
        weights: np.ndarray,
        slope: np.ndarray,
        curvature: Curvature,
        search: Callable[[np.ndarray, float, float], float] | None = None,
    ) -> Step:
        """Step the groups' sds, the rest of θ, and the weights, given the rows' `slope` in them.

        `search` gives the length of a move of the core, from its slope and its prior's curvature.
        """
        p, (curves, _, groups) = len(prior.fixed), curvature.own.shape
        heights = weights[p:].reshape(curves, groups)
        shift = _times(curvature.own, heights) + slope[p:].reshape(curves, groups)
        theta, covariance, by_sds = _learn_sds(prior, theta, curvature.own, shift)
        group_move = (_times(covariance, shift) - heights).ravel()

        pull = slope[:p] - curvature.to_shared(group_move.reshape(curves, groups))
        core_prior, spare = self._of_core(prior, curves), np.zeros(curves * len(self.multiples))
        here, pull = np.append(weights[:p], spare), np.append(pull, spare)
        sites = Sites(curvature.core, curvature.core.dot(here) + pull)
        theta, core, by_rest = _learn(core_prior, theta, sites, TOLERANCE)
        move, uphill = core.posterior.mean - here, pull - core.prior.solve(here)
        gain, freedom = uphill @ move, p - np.sum(core.white_root**2)
        variances = np.einsum("iig->ig", covariance).ravel()
        is_small = (
            gain < _SMALL_MOVE * freedom
            and np.mean(group_move**2 / variances) < _SMALL_GROUP_MOVE
            and max(by_sds, by_rest) < _SMALL_GAIN
        )

        # What turns back on its last move is slowed. The shared weights must undo half of theirs.
        self.rate = _next_rates(self.rate, np.sum(self.last * uphill[:p]) + self.last_gain / 2)
        self.last_gain = gain
        self.group_rates = _next_rates(self.group_rates, self.group_last * group_move)
        self.last, self.group_last = move[:p], group_move
        move = self.rate * move
        if search and gain > 0:
            move *= search(move, uphill @ move, move @ core.prior.solve(move))
        following = _times(covariance, curvature.to_groups(move[:p])).ravel()
        move = np.append(move[:p], self.group_rates * group_move - following)
        return Step(weights + move, theta, covariance, core, core_prior, bool(is_small))

    def _of_core(self, prior: Prior, curves: int) -> Prior:
        """Hold the groups' sds. A group that stands for several has their prior precisions."""
        p, count, entries = len(prior.fixed), len(self.multiples), _sd_entries(prior)
        inflation = np.ones(p + curves * count)
        if (whole := prior.inflation) is not None:
            inflation = np.append(whole[:p], whole[p:].reshape(curves, -1)[:, :count])
        inflation[p:] /= np.tile(self.multiples, curves)
        held = [
            entry._replace(free=False) if j in entries else entry
            for j, entry in enumerate(prior.hyperparameters)
        ]
        pooled = entries.repeat(count)
        return replace(prior, hyperparameters=held, pooled=pooled, groups=[], inflation=inflation)


def _learn(
    prior: Prior, theta: np.ndarray, sites: Sites, tolerance: float
) -> tuple[np.ndarray, Update, float]:
    """Step θ a few times, since that costs less than a pass over the rows."""
    fitted = update(prior.root(theta), sites)
    for _ in range(_THETA_STEPS):
        moved, fitted, promised = improve(prior, theta, fitted, sites, tolerance)
        if moved is theta:
            return theta, fitted, 0.0
        theta = moved
    return theta, fitted, promised


def _learn_sds(
    prior: Prior, theta: np.ndarray, own: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Step the groups' sds, given the shared weights. Also returns the groups' covariances."""
    p, entries, theta = len(prior.fixed), _sd_entries(prior), theta.copy()
    inflation = np.ones(shift.size) if prior.inflation is None else prior.inflation[p:]

    def precisions() -> np.ndarray:
        return np.exp(-2 * theta[entries, None]) / inflation.reshape(shift.shape)

    precision, left = own[0], shift
    if len(own) == 2:
        # What the rows say of each weight, once the group's other weight is integrated out.
        precision = np.einsum("iig->ig", own)
        ratio = own[0, 1] / (precision + precisions())[::-1]
        precision, left = precision - ratio * own[0, 1], shift - ratio * shift[::-1]
    promised = 0.0
    for j, entry in enumerate(entries):
        # One curve's groups, beside an idle weight.
        factors = np.append(1, inflation.reshape(shift.shape)[j])
        alone = Prior(np.ones((1, 1)), [], [prior.hyperparameters[entry]], 0, [], factors)
        sites = Sites(Gram(np.zeros((len(factors), 1)), precision[j]), np.append(0, left[j]))
        (theta[entry],), _, more = _learn(alone, theta[[entry]], sites, 2 * TOLERANCE)
        promised += more
    total = own + np.eye(len(own))[:, :, None] * precisions()
    if len(own) == 1:
        return theta, 1 / total, promised
    (a, b), (_, d) = total
    return theta, np.array([[d, -b], [-b, a]]) / (a * d - b * b), promised


def _sd_entries(prior: Prior) -> np.ndarray:
    return np.unique(np.ravel(prior.pooled)[[0, -1]])  # type: ignore[arg-type]


def _times(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ijg,jg->ig", blocks, vectors)


def _next_rates(rates: np.ndarray, agreement: np.ndarray) -> np.ndarray:
    return np.where(agreement < 0, _SLOWER * rates, np.minimum(_FASTER * rates, 1))
