"""Gibbs sampling on the scale mixture, with c = τ(1−τ), r = y − X u, and each row's rate k.

A sweep draws σ | u, then w | u, σ, then θ | w, σ with u integrated out, then u | θ, w, σ. Those
steps alone crawl at extreme τ, where w pins u down, so the sweep begins with slice moves of u that
have w integrated out. A censored row's y is integrated out with w, and drawn just before it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dasum

from bqr._engines import guided, mixing
from bqr._engines.censored import CensoredRows
from bqr._engines.moves import Proposal, slice_ellipse, slice_line
from bqr._engines.problem import Estimate, Problem, conjugate_sigma
from bqr._maths.distributions import HalfGIG, InverseGamma, Known
from bqr._maths.gaussian import PriorRoot, Sites, Update, update
from bqr._maths.pinball import pinball

_SLICE_MOVES = 3
_SLICE_SDS = 8.0
_MOST_THETA_MOVES = 5
_MOST_THINNING = 8
_SWEEPS_PER_TICK = 20
_LEAST_RESIDUAL = 1e-6
"""In units of a row's scale. A residual of exactly zero would give 1/w an infinite mean."""


class State(NamedTuple):
    """One chain's place. `root` factors the prior at θ, and `acceptance` is that of θ's moves."""

    weights: np.ndarray
    theta: np.ndarray
    root: PriorRoot
    sigma: float = math.nan
    w: np.ndarray = np.empty(0)
    acceptance: float = 1.0


class Sweeper:
    """The transition for one problem. `sites` shape the slice moves, and `proposal` moves θ."""

    def __init__(self, problem: Problem, sites: Sites, proposal: Proposal | None) -> None:
        self.problem, self.sites, self.proposal = problem, sites, proposal
        self.sigma_prior = conjugate_sigma(problem, "gibbs")
        self.y, self.rates, counts = problem.target(), problem.rates(), problem.exact_counts()
        self.exact_rates, self.exact_total = counts / problem.row_scale, counts.sum()
        self.censored = CensoredRows.of(problem)
        # With θ held, one Gaussian serves every sweep.
        self.held = None if proposal else update(problem.prior.root(problem.prior.start), sites)

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        """Update every unknown once."""
        tau, features = self.problem.tau, self.problem.features
        c, drawn = tau * (1 - tau), self._draw_sigma(state, rng)
        k, curve = self.rates / drawn, self._slice(state, 1 / drawn, rng)
        r = self.y - curve
        if self.censored:
            rows = self.censored.rows
            r[rows] = self.censored.draw_residuals(curve[rows], 1 / drawn, rng)
        # w | u, σ ~ GIG(½, 1/(2c), (c/2)(kr/σ)²)
        w = HalfGIG(1 / (2 * c), c / 2 * np.maximum((k * r) ** 2, _LEAST_RESIDUAL**2)).draw(rng)
        # Given w, a row is a Gaussian site: λ = (c/2)(k/σ)²/w and η = λy − (½ − τ)k/σ.
        precision = c / 2 * k * k / w
        sites = features.sites(precision, precision * (curve + r) - (0.5 - tau) * k)
        theta, f, acceptance = self._move_theta(state.theta, update(state.root, sites), sites, rng)
        return State(f.posterior.draw(rng), theta, f.prior, drawn, w, acceptance)

    def _draw_sigma(self, state: State, rng: np.random.Generator) -> float:
        """σ | u ∝ InverseGamma(a₀ + n, b₀ + Σkρ(r)) of the exact rows, times ΠP of the others."""
        prior, censored = self.sigma_prior, self.censored
        if isinstance(prior, Known):
            return prior.value
        curve = self.problem.features.dot(state.weights)
        loss = self.exact_rates @ pinball(self.y - curve, self.problem.tau)
        exact = InverseGamma(prior.shape + self.exact_total, prior.scale + loss)
        if not censored:
            return float(exact.draw(rng))

        def log_density(move: float) -> float:
            beta = math.exp(-move) / state.sigma
            of_intervals = censored.log_likelihood(curve[censored.rows], beta)
            return float(of_intervals) - exact.shape * move - exact.scale * beta

        width = _SLICE_SDS / math.sqrt(exact.shape + 1)
        return state.sigma * math.exp(slice_line(log_density, width, rng))

    def _slice(self, state: State, beta: float, rng: np.random.Generator) -> np.ndarray:
        """Move u | θ, σ round ellipses of the guide's Gaussian, and return the new X u."""
        tau, features, gram = self.problem.tau, self.problem.features, self.sites.gram
        q = (self.held or update(state.root, self.sites)).posterior
        # Rows: u − mean, then a fresh direction for each move.
        axes = np.vstack([state.weights, q.draw(rng, (_SLICE_MOVES,))]) - q.mean
        middle, moves = features.dot(q.mean), features.dot(axes.T).T
        k = beta * self.exact_rates
        centre, curves = k * (self.y - middle), k * moves
        # With ρ(r) = |r|/2 + (τ − ½)r, all but Σk|r|/2 is quadratic in the axes' coefficients.
        linear = (tau - 0.5) * curves.sum(axis=1) - axes @ (self.sites.shift - gram.dot(q.mean))
        quadratic = 0.5 * axes @ gram.dot(axes.T)

        here, *directions = np.eye(len(axes))
        for direction in directions:
            plane = np.array([here, direction])
            terms = (plane @ linear).tolist(), (plane @ quadratic @ plane.T).tolist()
            missed = partial(_missed, centre, plane @ curves, *terms)
            if self.censored:
                rows = self.censored.rows
                missed = partial(
                    self._with_intervals, missed, middle[rows], plane @ moves[:, rows], beta
                )
            here = np.dot(slice_ellipse(missed, rng), plane)
        return middle + here @ moves

    def _with_intervals(
        self,
        missed: Callable,
        middle: np.ndarray,
        moves: np.ndarray,
        beta: float,
        cos: float,
        sin: float,
    ) -> float:
        assert self.censored
        return missed(cos, sin) + self.censored.log_likelihood(
            middle + np.dot((cos, sin), moves), beta
        )

    def _move_theta(
        self, theta: np.ndarray, f: Update, sites: Sites, rng: np.random.Generator
    ) -> tuple[np.ndarray, Update, float]:
        """Take Metropolis steps on p(θ | w, σ) ∝ evidence(θ)·p(θ)."""
        if self.proposal is None:
            return theta, f, 1.0
        prior, accepted = self.problem.prior, 0
        moves = min(len(prior.free), _MOST_THETA_MOVES)
        height = f.log_evidence + prior.log_hyperprior(theta)
        for _ in range(moves):
            moved = theta.copy()
            moved[prior.free], correction = self.proposal.propose(theta[prior.free], rng)
            try:
                with np.errstate(over="raise", invalid="raise", divide="raise"):
                    trial = update(prior.root(moved), sites)
                    reached = trial.log_evidence + prior.log_hyperprior(moved)
            except (np.linalg.LinAlgError, ArithmeticError):
                continue  # The t's tails reach θ at which K overflows, far outside the posterior.
            if reached - height + correction > -rng.standard_exponential():
                theta, f, height, accepted = moved, trial, reached, accepted + 1
        return theta, f, accepted / moves


def _missed(
    centre: np.ndarray, curves: np.ndarray, linear: list, quadratic: list, cos: float, sin: float
) -> float:
    """Return log likelihood − log sites on an ellipse, up to a constant."""
    (a, b), ((aa, ab), (_, bb)) = linear, quadratic
    loss = 0.5 * dasum(centre - np.dot((cos, sin), curves))
    return cos * (a + aa * cos + 2 * ab * sin) + sin * (b + bb * sin) - loss


class Chains:
    """Several chains of one problem, which advance together. `report` is told of their sweeps."""

    def __init__(
        self,
        problem: Problem,
        guide: Estimate,
        streams: list[np.random.Generator],
        report: Callable[[int], None],
    ) -> None:
        prior, sites = problem.prior, guided.guide_sites(guide)
        centre, root = guided.guide_theta(problem, guide), guided.theta_root(problem, guide)
        proposal = Proposal.around(centre[prior.free], root @ root.T, 0.5) if root.size else None
        self.sweeper, self.streams, self.report = Sweeper(problem, sites, proposal), streams, report
        self.states, self.sweeps = [], 0
        assert not isinstance(guide.sigma, np.ndarray)
        for rng in streams:
            # The starts are wider than the guide, so that R-hat can tell if it is wrong.
            theta = centre.copy()
            theta[prior.free] += np.clip(root @ rng.standard_normal(len(root)), -1, 1)
            f = update(prior.root(theta), sites)
            weights = 2 * f.posterior.draw(rng) - f.posterior.mean
            self.states.append(State(weights, theta, f.prior, 1 / guide.sigma.mean_inverse))

    def advance(self) -> None:
        """Sweep each chain once."""
        self.states = list(map(self.sweeper.sweep, self.states, self.streams))
        self.sweeps += 1
        if not self.sweeps % _SWEEPS_PER_TICK:
            self.report(self.sweeps)

    def warm_up(self, sweeps: int) -> None:
        """Sweep while fitting the proposal for θ. It is fixed afterwards, so draws are exact."""
        sweeper, seen = self.sweeper, []
        for done in range(1, sweeps + 1):
            self.advance()
            if sweeper.proposal:
                acceptance = np.mean([state.acceptance for state in self.states])
                sweeper.proposal = sweeper.proposal.adapted(float(acceptance))
                seen += [state.theta[sweeper.problem.prior.free] for state in self.states]
                if done in (sweeps // 3, 5 * sweeps // 6):
                    sweeper.proposal = sweeper.proposal.refitted(np.array(seen[len(seen) // 4 :]))

    def record(self, kept: dict[str, np.ndarray], first: int, thin: int) -> None:
        """Fill arrays with axes (chain, draw), named after fields of `State`, from draw `first`."""
        for draw in range(first, kept["weights"].shape[1]):
            for _ in range(thin):
                self.advance()
            for name, values in kept.items():
                values[:, draw] = [getattr(state, name) for state in self.states]


def sample(chains: Chains, draws: int, tune: int, thin: int | None, keep_w: bool) -> Estimate:
    """Run one problem. With no `thin`, double the run and the thinning until the chains mix."""
    problem, first = chains.sweeper.problem, chains.states[0]
    shapes = {"weights": first.weights.shape, "theta": first.theta.shape, "sigma": ()}
    shapes |= {"acceptance": ()} | ({"w": problem.y.shape} if keep_w else {})
    kept = {name: np.empty((len(chains.states), draws, *shape)) for name, shape in shapes.items()}
    theta = kept["theta"] if problem.prior.free.size else first.theta
    sigma = problem.sigma if isinstance(problem.sigma, Known) else kept["sigma"]
    # More sweeps cannot mend a run that keeps too few draws to pass.
    can_pass = kept["sigma"].size >= 2 * mixing.LEAST_ESS
    longest, spacing, filled = thin or (_MOST_THINNING if can_pass else 1), thin or 1, 0

    chains.warm_up(tune)
    while True:
        chains.record(kept, filled, spacing)
        figures = mixing.assess(problem, kept["weights"], theta, sigma)
        if mixing.has_mixed(figures) or spacing >= longest:
            break
        spacing, filled = 2 * spacing, draws // 2
        for values in kept.values():
            values[:, :filled] = values[:, 1 + draws % 2 :: 2]
    stats = figures | {"acceptance_rate": kept["acceptance"], "thin": float(spacing)}
    converged = mixing.has_mixed(figures)
    return Estimate(kept["weights"], theta, sigma, converged, kept.get("w"), stats=stats)


def fit(
    problems: list[Problem],
    guides: list[Estimate],
    rng: np.random.Generator,
    tick: Callable[..., None],
    *,
    draws: int = 800,
    tune: int = 100,
    chains: int = 4,
    thin: int | None = None,
) -> list[Estimate]:
    """Keep `draws` from each chain, one every `thin` sweeps, after `tune` sweeps of warm-up."""
    guided.check_room(problems, chains * draws)
    keep_w, planned = guided.keeps_latents(problems, chains * draws), tune + draws * (thin or 1)
    estimates = []
    for problem, guide in zip(problems, guides, strict=True):

        def report(sweeps: int, tau: float = problem.tau) -> None:
            share = _SWEEPS_PER_TICK / planned if sweeps <= planned else 0
            tick(f"τ = {tau:g}, sweep {sweeps}", steps=share)

        running = Chains(problem, guide, rng.spawn(chains), report)
        estimates.append(sample(running, draws, tune, thin, keep_w))
    return estimates
