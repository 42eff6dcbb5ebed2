"""Finding where a GP of one input needs a shorter lengthscale than elsewhere.

A focus with centre c and width w adds (Δ asinh((x − c)/w) / ℓ)² to the kernel's r², so the local
lengthscale grows in proportion to the distance from it. Each curve learns its own ℓ, as an entry of
θ. The centres and widths are found here, by maximising the evidence under a Gaussian approximation
of one curve's likelihood.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from bqr._maths.distributions import LogDensity
from bqr._maths.gaussian import Update
from bqr._maths.linalg import cholesky, invert_lower, solve_lower, solve_positive, thin
from bqr._terms.gp_term import GPTerm
from bqr._terms.kernels import FOCUS_SPAN, JITTER, KERNELS, Focus, distance
from bqr._terms.prior import Place, Prior

MOST_FOCI = 8
_LOG_ODDS_AGAINST = 4.0
"""The log prior odds against one more focus, wherever it is."""
AVERAGING_MARGIN = 4.0
"""Designs whose log posterior odds differ by less than this are both fitted, and averaged.
The less likely has under 2% of the weight when it enters, so the fit moves little."""
_GAIN_FOR_A_REFIT = 1.5
"""The gain in log evidence for which the foci are moved, and the model is fitted again."""
_LEAST_SCORE = 2.5
"""The score test, in sds, below which a new focus is not tried, since it is seldom kept."""
_CANDIDATES = 12
_KINDS = "amplitude", "lengthscale"
_MOST_STEPS, _SMALL_GAIN, _LONGEST_STEP, _CURVATURE_FLOOR = 30, 0.1, 1.5, 0.2
"""Settings of the optimiser. The floor keeps a flat direction from predicting a large gain."""
_OPTIMISM = 4.0
"""A search is given up if this multiple of its predicted gain would not reach its goal."""
_NARROWEST = 0.5
"""The least width of a focus, in gaps between the inputs there. The rows show no narrower."""


def log_prior(foci: tuple[Focus, ...], curves: int) -> float:
    """Return the log prior odds of some foci against none, in a formula with so many `curves`.

    A focus of width w has about 1/w places to choose from, in each of the curves.
    """
    return sum(float(np.log(focus.width / curves)) - _LOG_ODDS_AGAINST for focus in foci)


class TermLikelihood(NamedTuple):
    """The Gaussian likelihood of one term's weights u, with the other weights integrated out.

    It is written as z ~ N(Bu, I), where B is the `matrix` and z has the `values`.
    """

    matrix: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, fitted: Update, place: Place) -> "tuple[TermLikelihood, np.ndarray]":
        """Divide the term's posterior by its prior. Also returns that prior's Cholesky factor."""
        q, (columns, groups) = fitted.posterior, place
        if groups is None:
            lower, mean = fitted.prior.lower[columns, columns], fitted.white_mean[columns]
            root = fitted.white_root[:, columns].T
        else:
            own = groups.start, columns
            lower = fitted.prior.blocks[(*own, columns)]
            mean = solve_lower(lower, q.group_means[own])
            root = solve_lower(lower, np.hstack([q.cross[own], q.own[own]]))
        variances, axes = np.linalg.eigh(root @ root.T)
        # The whitened prior has unit variance, so the rows say nothing where the posterior has too.
        informed = variances < 1 - 1e-9
        variances, axes = np.maximum(variances[informed], 1e-14), axes[:, informed].T
        sd = np.sqrt(1 / variances - 1)
        matrix = (sd[:, None] * axes) @ invert_lower(lower)
        return cls(matrix, axes @ mean / (variances * sd)), lower

    def whitened(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return B and z whitened by the covariance of z under a prior, and the log evidence."""
        total = self.matrix @ covariance @ self.matrix.T
        total.reshape(-1)[:: len(total) + 1] += 1 + 1e-15 * total.trace()
        whitener = invert_lower(cholesky(total))
        z = whitener @ self.values
        return whitener @ self.matrix, z, np.log(whitener.diagonal()).sum() - 0.5 * z @ z


class FociChoice(NamedTuple):
    """Some foci, the term's log amplitude and log lengthscales with them, and the objective."""

    foci: tuple[Focus, ...]
    theta: np.ndarray
    objective: float = -np.inf


class FocusSearch:
    """Moves, drops and adds foci of one curve's term, to raise the log evidence plus log p(θ).

    Only the foci that are `of_spread`, or only those that are not, are changed. The others, and the
    rest of the term's prior, are held. `inputs` are the term's distinct inputs, sorted.
    """

    def __init__(
        self,
        term: GPTerm,
        of_spread: bool,
        inputs: np.ndarray,
        prior: Prior,
        theta: np.ndarray,
        likelihood: tuple[TermLikelihood, np.ndarray],
    ) -> None:
        self.x, self.kernel = term.basis.points[:, 0], KERNELS[term.basis.geometry.kernel]
        self.gaps, self.inputs, self.span = np.gradient(self.x), inputs, term.span
        (amplitude,), (first, *at_foci) = (prior.entries[term.name, kind] for kind in _KINDS)
        foci = list(zip(term.basis.geometry.foci, at_foci, strict=True))
        own = {j: focus for focus, j in foci if focus.of_spread == of_spread}
        self.current = FociChoice(tuple(own.values()), theta[[amplitude, first, *own]])
        self.held = [focus(self.x) * np.exp(-theta[j]) for focus, j in foci if j not in own]
        self.entries = [prior.hyperparameters[j] for j in (amplitude, [first, *at_foci][-1])]
        self.likelihood, lower = likelihood
        kernel = self._kernel(self._coordinates(self.current), theta[amplitude])[0]
        self.rest = lower @ lower.T - kernel
        self._hyperpriors: dict[int, LogDensity] = {}

    def run(self, curves: int, total_margin: float) -> list[FociChoice]:
        """Return the choices of foci that are worth a fit: the best, or else any that are close.

        A choice is close if its log odds are within a margin of the best. The `curves` of the
        formula share the `total_margin`, so that the number of fits does not grow with theirs.
        """
        penalty, margin = _LOG_ODDS_AGAINST + np.log(curves), total_margin / curves
        best = current = self.current
        close: list[FociChoice] = []
        if current.foci:
            current = current._replace(objective=self.objective(current)[0])
            best = self._optimised(current)
        is_better = best.objective > current.objective + _GAIN_FOR_A_REFIT
        # Try dropping each focus.
        for j in reversed(range(len(current.foci))):
            fewer = FociChoice(best.foci[:j] + best.foci[j + 1 :], np.delete(best.theta, 2 + j))
            fewer = self._optimised(fewer, best.objective - penalty - margin)
            if fewer.objective + penalty > best.objective:
                best, is_better = fewer, True
            elif fewer.objective + penalty > best.objective - margin:
                close.append(fewer)
        # Add foci, for as long as each gains more than its penalty.
        while len(best.foci) < MOST_FOCI:
            score, focus = self._best_new_focus(best)
            if score < _LEAST_SCORE + np.log(curves):
                break
            if not best.foci:
                best = best._replace(objective=self.objective(best)[0])
            theta = np.append(best.theta, np.log(0.4))
            theta[1] += 0.5
            more = self._optimised(FociChoice((*best.foci, focus), theta))
            if more.objective - penalty < best.objective:
                if more.objective - penalty > best.objective - margin:
                    close.append(more)
                break
            best, is_better = more, True
        return [best] if is_better else close

    def _coordinates(self, at: FociChoice) -> np.ndarray:
        """Return the points' coordinates over their lengthscales, with one row for each."""
        return np.array([self.x, *(f(self.x) for f in at.foci)]) * np.exp(-at.theta[1:, None])

    def _kernel(self, coordinates: np.ndarray, log_amplitude: float) -> tuple[np.ndarray, ...]:
        """Return K, and −2·∂K/∂r²."""
        points = np.vstack([coordinates, *self.held]).T
        r = distance(cdist(points, points, "sqeuclidean"))
        value, decay, diagonal = self.kernel.value(r), self.kernel.decay(r), len(r) + 1
        value.flat[::diagonal], decay.flat[::diagonal] = 1 + JITTER, 0
        variance = np.exp(2 * log_amplitude)
        return variance * value, variance * decay

    def objective(
        self, at: FociChoice
    ) -> tuple[float, Callable[[], tuple[np.ndarray, np.ndarray]]]:
        """Return the log posterior of some foci, and a function for its gradient and curvature.

        Those are in θ, each centre over its width, and each log width. Once B and z are whitened,
        the evidence has the differential ½ tr(E dK), with E = Bᵀ(zzᵀ − I)B, and the average
        information ½‖B dK Bᵀz‖².
        """
        coordinates, count = self._coordinates(at), len(at.foci)
        kernel, decay = self._kernel(coordinates, at.theta[0])
        matrix, z, value = self.likelihood.whitened(kernel + self.rest)
        prior, (centres, widths) = self._hyperprior(count), _centres_and_widths(at.foci)

        def slopes() -> tuple[np.ndarray, np.ndarray]:
            # Each entry but the amplitude changes one coordinate c, by d: dK = −decay·Δc·Δd.
            offsets = (self.x - centres[:, None]) / widths[:, None]
            rates = np.exp(-at.theta[2:, None]) / (FOCUS_SPAN * np.hypot(1, offsets))
            c = np.concatenate([coordinates, coordinates[1:], coordinates[1:]])
            d = -np.concatenate([coordinates, rates, rates * offsets])
            alpha = z @ matrix
            excess, weighted = alpha[:, None] * alpha - matrix.T @ matrix, alpha[:, None] * decay
            products = excess * decay
            gradient = np.append(
                np.vdot(excess, kernel), ((c @ products - c * products.sum(axis=0)) * d).sum(axis=1)
            )
            moves = c * (d @ weighted) + d * (c @ weighted) - c * d * weighted.sum(axis=0)
            moves = np.vstack([2 * kernel @ alpha, moves - (c * d) @ weighted]) @ matrix.T
            prior_slope, prior_curvature = prior.slope_and_curvature(at.theta)
            gradient[: count + 2] += prior_slope
            gradient[2 * count + 2 :] += 1
            curvature = np.diag(np.append(prior_curvature, np.zeros(2 * count)))
            return gradient, curvature + 0.5 * moves @ moves.T

        # The widths' part of `log_prior`. The rest depends only on the number of foci.
        return value + prior.kernel(at.theta).sum() + np.log(widths).sum(), slopes

    def _hyperprior(self, foci: int) -> LogDensity:
        """Return the prior of the amplitude and the lengthscales, given the number of foci."""
        if foci not in self._hyperpriors:
            amplitude, lengthscale = (entry.prior for entry in self.entries)
            first = lengthscale.times(self.span) if foci else lengthscale
            self._hyperpriors[foci] = LogDensity.stack([amplitude, first, *[lengthscale] * foci])
        return self._hyperpriors[foci]

    def _limits(self, start: FociChoice) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the greatest θ, centres and log widths."""
        count, (centres, widths) = len(start.foci), _centres_and_widths(start.foci)
        margin, ones = 0.1 * (self.x[-1] - self.x[0]), np.ones(count)
        place = np.clip(np.searchsorted(self.inputs, centres), 3, len(self.inputs) - 4)
        gaps = (self.inputs[place + 3] - self.inputs[place - 3]) / 6
        narrowest = np.maximum(_NARROWEST * gaps, 0.03 * np.interp(centres, self.x, self.gaps))
        largest_change = np.array([4 * self.entries[0].free, *[4] * (count + 1)])
        low = (
            start.theta - largest_change,
            ones * (self.x[0] - margin),
            np.log(np.fmin(narrowest, widths)),
        )
        high = start.theta + largest_change, ones * (self.x[-1] + margin), 0 * ones
        return np.concatenate(low), np.concatenate(high)

    def _optimised(self, start: FociChoice, goal: float = -np.inf) -> FociChoice:
        """Take Levenberg–Marquardt steps within the limits, while the `goal` is within reach."""
        count, (low, high) = len(start.foci), self._limits(start)
        of_centres, of_widths = slice(count + 2, 2 * count + 2), slice(2 * count + 2, None)
        centres, widths = _centres_and_widths(start.foci)
        here, units = np.concatenate([start.theta, centres, np.log(widths)]), np.ones(len(low))
        (value, slopes), best, ridge = self.objective(start), start, 1.0
        gradient, curvature = slopes()
        for _ in range(_MOST_STEPS):
            # An entry that presses on its limit is held.
            free = np.where(gradient > 0, here < high, here > low)
            slope, hessian = gradient * free, curvature * free * free[:, None]
            predicted_gain = (
                0.5 * slope @ solve_positive(hessian + _CURVATURE_FLOOR * np.eye(len(here)), slope)
            )
            if predicted_gain < _SMALL_GAIN or value + _OPTIMISM * predicted_gain + 1 < goal:
                break
            move = solve_positive(hessian + ridge * np.eye(len(here)), slope)
            move /= max(np.abs(move).max() / _LONGEST_STEP, 1)
            units[of_centres] = np.exp(here[of_widths])
            there = np.minimum(np.maximum(here + move * units, low), high)
            foci = map(Focus, there[of_centres].tolist(), np.exp(there[of_widths]).tolist())
            trial = FociChoice(tuple(foci), there[: count + 2])
            reached, slopes = self.objective(trial)
            expected = move @ (slope - 0.5 * hessian @ move)
            if reached - value < 0.25 * expected:
                ridge = 3 * ridge + (expected - reached + value) / (move @ move)
            elif reached - value > 0.75 * expected:
                ridge /= 3
            if reached > value:
                here, best, value, (gradient, curvature) = there, trial, reached, slopes()
            if expected < _SMALL_GAIN / 4:
                break
        return best._replace(objective=value)

    def _best_new_focus(self, at: FociChoice) -> tuple[float, Focus]:
        """Return the highest score test of 1/ℓ² = 0 for a new focus, given θ, and that focus.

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
        alpha = z @ matrix
        observed, expected = (
            ((trials @ products - trials * products.sum(axis=0)) * trials).sum(axis=1)
            for products in (np.outer(alpha, alpha) * decay, matrix.T @ matrix * decay)
        )
        ratios = (observed - expected) / np.sqrt(np.abs(expected) + 1e-300)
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


def _centres_and_widths(foci: tuple[Focus, ...]) -> np.ndarray:
    """Return the centres and the widths."""
    return np.reshape([focus[:2] for focus in foci], (-1, 2)).T
