"""Finding where a GP of one input needs a shorter lengthscale than elsewhere.

A focus with centre c and width w adds (Δ asinh((x − c)/w) / ℓ)² to the kernel's r², so the local
lengthscale grows in proportion to the distance from it. Each curve learns its own ℓ, as an entry
of θ. The centres and widths are found here, by the evidence of g's sites.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from bqr._maths.distributions import LogDensity
from bqr._maths.gaussian import Update
from bqr._maths.linalg import cholesky, invert_lower, thin
from bqr._terms.gp_term import GPTerm
from bqr._terms.kernels import FOCUS_SPAN, JITTER, KERNELS, Focus, distance
from bqr._terms.prior import Hyperparameter

MOST_FOCI = 8
_PRICE = 4.0
"""The log prior odds against one more focus, wherever it is, which its evidence must repay."""
_WORTH_MOVING = 1.5
"""The gain in log evidence for which the foci are moved, and the model is fitted again."""
_LEAST_SCORE = 3.5
"""In sds. Below this score a search seldom repays the price, so a smooth curve is spared it."""
_CANDIDATES = 12
_NARROWEST = 0.5
"""A width, in gaps between the inputs there. The rows cannot show a narrower focus."""


class Likelihood(NamedTuple):
    """What the rows say of one term's weights u, the others integrated out: z ~ N(Bu, I)."""

    matrix: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, fitted: Update, columns: slice) -> "Likelihood":
        """Divide the term's posterior by its prior, in whitened coordinates."""
        root = fitted.white_root[:, columns]
        variances, axes = np.linalg.eigh(root.T @ root)
        seen = variances < 1 - 1e-12
        variances, axes = np.maximum(variances[seen], 1e-14), axes[:, seen].T
        sd = np.sqrt(1 / variances - 1)
        matrix = (sd[:, None] * axes) @ invert_lower(fitted.prior.lower[columns, columns])
        return cls(matrix, axes @ fitted.white_mean[columns] / (variances * sd))

    def whitened(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return B and z whitened by the covariance of z under a prior, and the log evidence."""
        total = self.matrix @ covariance @ self.matrix.T
        total.reshape(-1)[:: len(total) + 1] += 1 + 1e-15 * total.trace()
        whitener = invert_lower(cholesky(total))
        z = whitener @ self.values
        return whitener @ self.matrix, z, np.log(whitener.diagonal()).sum() - 0.5 * z @ z


class Focused(NamedTuple):
    """Foci, the term's log amplitude and log lengthscales that go with them, and their merit."""

    foci: tuple[Focus, ...]
    theta: np.ndarray
    objective: float = -np.inf


class FocusSearch:
    """Moves, drops and adds a term's foci, to raise the log evidence plus log p(θ).

    `entries` are the term's amplitude and last lengthscale, and `theta` its fitted amplitude and
    lengthscales. The rest of its prior is held.
    """

    def __init__(
        self,
        term: GPTerm,
        inputs: np.ndarray,
        entries: list[Hyperparameter],
        theta: np.ndarray,
        fitted: Update,
        columns: slice,
    ) -> None:
        self.x, self.kernel = term.basis.points[:, 0], KERNELS[term.basis.geometry.kernel]
        self.entries, self.likelihood = entries, Likelihood.of(fitted, columns)
        self.now = Focused(term.basis.geometry.foci, theta)
        self.gaps, self.inputs = np.gradient(self.x), inputs
        lower = fitted.prior.lower[columns, columns]
        self.rest = lower @ lower.T - self._kernel(self._coordinates(self.now), theta[0])[0]
        self.span = term.span

    def run(self) -> Focused | None:
        """Return better foci, if there are any that are worth another fit."""
        best = now = self.now._replace(objective=self.objective(self.now)[0])
        if now.foci:
            best = self._optimised(now)
        moved = best
        for j in reversed(range(len(now.foci))):
            fewer = Focused(best.foci[:j] + best.foci[j + 1 :], np.delete(best.theta, 2 + j))
            # A focus is dropped on less than it took to add it, so that the search cannot cycle.
            if (fewer := self._optimised(fewer)).objective > best.objective - _PRICE / 2:
                best = fewer
        while len(best.foci) < MOST_FOCI:
            score, focus = self._most_promising(best)
            if score < _LEAST_SCORE:
                break
            theta = np.append(best.theta, np.log(0.4))
            theta[1] += 0.5
            more = self._optimised(Focused((*best.foci, focus), theta))
            if more.objective < best.objective + _PRICE:
                break
            best = more
        return best if best is not moved or best.objective > now.objective + _WORTH_MOVING else None

    def _coordinates(self, at: Focused) -> np.ndarray:
        """Return the points' coordinates over their lengthscales, with one row for each."""
        return np.array([self.x, *(f(self.x) for f in at.foci)]) * np.exp(-at.theta[1:, None])

    def _kernel(self, coordinates: np.ndarray, log_amplitude: float) -> tuple[np.ndarray, ...]:
        """Return K, and −2·∂K/∂r²."""
        r = distance(((coordinates[:, :, None] - coordinates[:, None]) ** 2).sum(axis=0))
        variance, decay = np.exp(2 * log_amplitude), self.kernel.decay(r)
        np.fill_diagonal(decay, 0)
        return variance * (self.kernel.value(r, np) + JITTER * np.eye(len(r))), variance * decay

    def objective(self, at: Focused) -> tuple[float, np.ndarray]:
        """Return it, with its gradient in θ, each centre over its width, and each log width.

        The evidence has the differential ½ tr(E dK), with E = Bᵀ(zzᵀ − I)B once whitened.
        """
        coordinates = self._coordinates(at)
        kernel, decay = self._kernel(coordinates, at.theta[0])
        matrix, z, value = self.likelihood.whitened(kernel + self.rest)
        pull = z @ matrix
        excess = np.outer(pull, pull) - matrix.T @ matrix
        bonds = excess * decay
        by_coordinate = coordinates @ bonds - coordinates * bonds.sum(axis=0)
        by_theta = np.append(np.vdot(excess, kernel), -(by_coordinate * coordinates).sum(axis=1))
        centres, widths = np.reshape(at.foci, (-1, 2)).T[:, :, None]
        offsets = (self.x - centres) / widths
        by_offset = by_coordinate[1:] / (FOCUS_SPAN * np.hypot(1, offsets))
        by_offset *= np.exp(-at.theta[2:, None])
        prior = self._hyperprior(len(at.foci))
        by_theta += prior.slope_and_curvature(at.theta)[0]
        gradient = [by_theta, -by_offset.sum(axis=1), 1 - (by_offset * offsets).sum(axis=1)]
        # A focus has about 1/width places to choose from, so each has a prior chance of width.
        value += prior.kernel(at.theta).sum() + np.log(widths).sum()
        return value, np.concatenate(gradient)

    def _hyperprior(self, foci: int) -> LogDensity:
        amplitude, lengthscale = (entry.prior for entry in self.entries)
        first = lengthscale.times(self.span) if foci else lengthscale
        return LogDensity.stack([amplitude, first, *[lengthscale] * foci])

    def _optimised(self, start: Focused) -> Focused:
        count, (centres, widths) = len(start.foci), np.reshape(start.foci, (-1, 2)).T

        def decode(v: np.ndarray) -> Focused:
            theta, shifts, logs = np.split(v, [count + 2, 2 * count + 2])
            foci = map(Focus, (centres + widths * shifts).tolist(), np.exp(logs).tolist())
            return Focused(tuple(foci), theta)

        def cost(v: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.objective(decode(v))
            gradient[count + 2 : 2 * count + 2] *= widths / np.exp(v[2 * count + 2 :])
            return -value, -gradient

        span = self.x[-1] - self.x[0]
        place = np.clip(np.searchsorted(self.inputs, centres), 3, len(self.inputs) - 4)
        gaps = (self.inputs[place + 3] - self.inputs[place - 3]) / 6
        narrowest = np.maximum(_NARROWEST * gaps, 0.03 * np.interp(centres, self.x, self.gaps))
        narrowest = np.minimum(narrowest, widths)
        reach = np.array([4 * self.entries[0].free, *[4] * (count + 1)])
        low = [start.theta - reach, (self.x[0] - 0.1 * span - centres) / widths, np.log(narrowest)]
        high = [
            start.theta + reach,
            (self.x[-1] + 0.1 * span - centres) / widths,
            np.zeros(count),
        ]
        found = optimize.minimize(
            cost,
            np.concatenate([start.theta, np.zeros(count), np.log(widths)]),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(np.concatenate(low), np.concatenate(high)),
            options={"gtol": 0.1, "ftol": 0, "maxfun": 40 + 10 * count},
        )
        return decode(found.x)._replace(objective=-found.fun)

    def _most_promising(self, at: Focused) -> tuple[float, Focus]:
        """Return the best score test of 1/ℓ² = 0 for one more focus, allowing for the rest of θ.

        With D the whitened ∂K, a score is ½(zᵀDz − tr D), and two have the covariance ½ tr(DD′).
        """
        coordinates = self._coordinates(at)
        kernel, decay = self._kernel(coordinates, at.theta[0])
        matrix, z, _ = self.likelihood.whitened(kernel + self.rest)
        centres = np.concatenate([self.x, thin(self.x, len(self.x) // 3), self.x[-1:]])
        widths = np.interp(centres, self.x, self.gaps)
        widths[len(self.x) :] *= 4
        widths = np.minimum(widths, 1)
        trials = np.arcsinh((self.x - centres[:, None]) / widths[:, None])
        # zᵀDz and tr D cost little, so they pick the few trials whose variance is worked out.
        pull = z @ matrix
        seen, expected = (
            ((trials @ bonds - trials * bonds.sum(axis=0)) * trials).sum(axis=1)
            for bonds in (np.outer(pull, pull) * decay, matrix.T @ matrix * decay)
        )
        ratios = (seen - expected) / np.sqrt(np.abs(expected) + 1e-300)
        kept = np.argsort(-ratios)[:_CANDIDATES]
        lines = np.vstack([coordinates, trials[kept]])
        changes = np.concatenate([kernel[None], -decay * (lines[:, :, None] - lines[:, None]) ** 2])
        changes = (matrix @ changes @ matrix.T).reshape(len(changes), -1)
        scores = changes @ (np.outer(z, z) - np.eye(len(z))).ravel() / 2
        information, k = changes @ changes.T / 2, len(at.theta)
        # The priors of θ add about this much to its information.
        explained = np.linalg.solve(information[:k, :k] + 0.2 * np.eye(k), information[:k, k:])
        variances = information.diagonal()[k:] - (explained * information[:k, k:]).sum(axis=0)
        tests = (scores[k:] - scores[:k] @ explained) / np.sqrt(np.maximum(variances, 1e-300))
        best = kept[tests.argmax()]
        return tests.max(), Focus(float(centres[best]), float(widths[best]))
