"""The part of stage 2 that goes row by row, so that it can be done to each part of a table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, ndtri

from bqr._engines.problem import Problem
from bqr._maths.distributions import Known
from bqr._maths.gaussian import Gaussian, Gram
from bqr._maths.intervals import Intervals
from bqr._maths.linalg import generalised_inverse
from bqr._models.distribution import DistributionModel
from bqr._models.noise import SKEWS, Noise, log_density
from bqr._models.observations import Block, Part
from bqr._terms.design import Design

_MOST_LEVERAGE = 0.8
_PRIOR_ROWS = 3.0
"""For each weight, stage 1's density counts as this many rows near a line."""
_NEGLIGIBLE_SD, _CLOSE_LOG_SD = 0.1, 0.5
_NONE = np.empty(0)


class Located(NamedTuple):
    """Rows, with the sd of a curve at each, and stage 1's g, s and k if the model has them."""

    block: Block
    row_sd: np.ndarray
    g: np.ndarray = _NONE
    s: np.ndarray = _NONE
    k: np.ndarray = _NONE


@dataclass(frozen=True)
class Locator:
    """Finds the sd of a `curve` at rows of its `design`. Their features become those of `final`.

    In place of a Gaussian, `curve` may be the weights of the sd's logarithm.
    """

    design: Design
    final: Design
    curve: Gaussian | np.ndarray

    def __call__(self, block: Block) -> Located:
        """Locate rows."""
        if isinstance(self.curve, Gaussian):
            located = self.given(block, np.sqrt(block.features.variance(self.curve)))
        else:
            located = self.given(block, np.exp(block.features.dot(self.curve)))
        if self.final is self.design:
            return located
        features = self.final.own_features(block.features)
        return located._replace(block=located.block._replace(features=features))

    def hastened(self, sample: Located) -> "Locator":
        """Take the sd from a curve through its values in a `sample`, if that is close enough.

        It then only chooses the near rows, since no row has leverage to speak of.
        """
        features, logs = sample.block.features, np.log(sample.row_sd + 1e-300)
        if self.design.size > self.design.dense_size or np.any(
            sample.s.size and sample.row_sd > _NEGLIGIBLE_SD * sample.s
        ):
            return self
        gram, shift = features.sites(np.ones(len(logs)), logs)
        weights = generalised_inverse(gram.columns) @ shift
        is_close = np.abs(features.dot(weights) - logs).max() < _CLOSE_LOG_SD
        return replace(self, curve=weights) if is_close else self

    def part(self, part: Part) -> Iterator[Located]:
        """Locate a part of a large table."""
        yield self(part.block)

    def given(self, block: Block, row_sd: np.ndarray) -> Located:
        """Locate rows at which the sd is known."""
        return Located(block, row_sd)


@dataclass(frozen=True)
class DistributionLocator(Locator):
    """Also evaluates stage 1, whose g is the `curve`, and restores the residuals' sizes.

    `sharpness` is the law's information about g at each of `SKEWS`. Rows at `atoms` stay there.
    """

    model: DistributionModel
    weights: np.ndarray
    sharpness: np.ndarray
    atoms: np.ndarray

    def given(self, block: Block, row_sd: np.ndarray) -> Located:
        """Locate rows at which the sd is known."""
        g, s, k = self.model.at(self.weights, block.features)
        if not self.design.is_linear:
            # g took a share h, the leverage, of a residual's variance.
            leverage = np.interp(k, SKEWS, self.sharpness) * (row_sd / s) ** 2
            inflation = 1 / np.sqrt(1 - np.minimum(leverage, _MOST_LEVERAGE)) - 1
            if self.atoms.size:
                inflation[np.isin(block.y, self.atoms)] = 0
            bounds = None if block.bounds is None else g + (1 + inflation) * (block.bounds - g)
            block = block._replace(y=block.y + inflation * (block.y - g), bounds=bounds)
        return Located(block, row_sd, g, s, k)


@dataclass(frozen=True)
class Pose:
    """Puts rows into a problem of the paper's model."""

    def __call__(self, problem: Problem, rows: Located) -> Problem:
        """Return the same problem for other rows."""
        features, y, counts, bounds = rows.block
        return replace(
            problem,
            features=features,
            y=y,
            counts=counts,
            row_scale=np.broadcast_to(1.0, y.shape),
            start=problem.start._replace(row_sd=rows.row_sd),
            censored=Intervals.among(bounds),
        )


@dataclass(frozen=True)
class CalibratedPose(Pose):
    """Puts rows into one τ's calibrated problem, where each counts for a `share`.

    A row's multiple of `sigma` is 1 if it is not `scaled`. Else it is s, times any `multiples`
    interpolated at its k among `skews`.
    """

    tau: float
    noise: Noise
    share: float
    sigma: float
    scaled: bool
    skews: np.ndarray | None = None
    multiples: np.ndarray | None = None

    def __call__(self, problem: Problem, rows: Located) -> Problem:
        """Return the same problem for other rows."""
        (features, y, counts, _), row_scale = rows.block, self.row_scale(rows)
        return replace(
            problem,
            features=features,
            y=y,
            counts=counts if self.share == 1 else self.share * counts,
            row_scale=row_scale,
            sigma=Known(self.sigma),
            start=problem.start._replace(row_sd=rows.row_sd),
            censored=self.censored(rows, row_scale)[0],
        )

    def row_scale(self, rows: Located) -> np.ndarray:
        """Return each row's multiple of σ. Where it can, every τ shares one array."""
        if not self.scaled:
            return np.broadcast_to(1.0, rows.s.shape)
        if self.skews is None or self.multiples is None:
            return rows.s
        return rows.s * np.interp(rows.k, self.skews, self.multiples)

    def censored(self, rows: Located, row_scale: np.ndarray) -> tuple[Intervals | None, np.ndarray]:
        """Return the censored rows, and the share of each one's information that is not seen.

        An interval that holds the quantile m has its ends moved to where the asymmetric Laplace
        has the levels that stage 1 gives them. Its score is then τ − w, for stage 1's
        w = P(y < m | interval), and it lacks the information w(1 − w) of a row's τ(1 − τ).
        """
        if (censored := Intervals.among(rows.block.bounds)) is None:
            return None, _NONE
        tau, own, ends = self.tau, censored.rows, np.array(censored[1:])
        g, s, k = rows.g[own], rows.s[own], rows.k[own]
        below, above = log_expit(np.multiply.outer([1, -1], self.noise.logits((ends - g) / s, k)))
        left, right = np.log(tau) - below[0], np.log1p(-tau) - above[1]
        holds = (left > 0) & (right > 0)
        moved = self.sigma * row_scale[own] * np.array([-left / (1 - tau), right / tau])
        ends = np.where(holds, g + s * self.noise.quantile(tau, k)[0].value + moved, ends)
        under, over = -tau * np.expm1(-left[holds]), -(1 - tau) * np.expm1(-right[holds])
        unseen = np.zeros(len(own))
        unseen[holds] = under * over / (under + over) ** 2 / (tau * (1 - tau))
        return Intervals(own, *ends), unseen

    def sandwich(self, weights: np.ndarray, total: float, size: int, rows: Located) -> list[Gram]:
        """Return H = Σ pxxᵀ/σ and J = Σ (τ − [y < f])²xxᵀ/σ², at a line that may be wrong."""
        return rows.block.features.grams(self.sandwich_rows(weights, total, size, rows))

    def sandwich_rows(
        self, weights: np.ndarray, total: float, size: int, rows: Located
    ) -> np.ndarray:
        """Return each row's factors of xxᵀ in H and J.

        p is a kernel estimate on Hall and Sheather's bandwidth for `total` rows, shrunk to stage
        1's density where few rows are near the line, for the `size` of the design.
        """
        ((features, y, counts, _), _, g, s, k), tau = rows, self.tau
        line, z = features.dot(weights), ndtri(tau)
        bandwidth = (1.96**2 * 0.75 / np.pi * np.exp(-z * z) / (2 * z * z + 1) / total) ** (1 / 3)
        # A normal kernel with the variance of a uniform one of that half-width.
        sd = bandwidth / 3**0.5 * s / self.noise.quantile(tau, k)[0].density
        kernel = np.exp(-0.5 * np.minimum(((y - line) / sd) ** 2, 200)) / (sd * (2 * np.pi) ** 0.5)
        near = 2 * bandwidth * total / size
        share = near / (near + _PRIOR_ROWS)
        modelled = np.exp(log_density((line - g) / s, k, self.noise.gamma)) / s
        density = share * kernel + (1 - share) * modelled
        squares = share * (tau - (y < line)) ** 2 + (1 - share) * tau * (1 - tau)
        return self.share * counts * np.array([density / self.sigma, squares / self.sigma**2])
