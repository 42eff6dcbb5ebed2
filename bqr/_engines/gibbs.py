"""Gibbs sampling on the scale mixture, with c = τ(1−τ), r = y − X u, and each row's rate k.

The conditionals of w | u and u | w alone crawl at extreme τ, where w pins u down. So the other
steps have w, and a censored row's y, integrated out. A sweep

1. draws σ | u;
2. in some turns, draws w and then u | w;
3. moves u round ellipses in the guide's coordinates ε, and in some turns moves θ with it.

All chains sweep together, in arrays whose first axis is the chain.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._engines import guided, mixing
from bqr._engines.limits import keeps_latents
from bqr._engines.moves import Proposal, choose, lattice
from bqr._engines.problem import Estimate, Problem, Problems, conjugate_sigma
from bqr._maths.distributions import HalfGIG, InverseGamma, Known
from bqr._maths.gaussian import Sites, Update, update
from bqr._maths.linalg import chunks

_ELLIPSES = 2
_COS, _SIN = (f(np.linspace(0, 2 * np.pi, 12, endpoint=False)) for f in (np.cos, np.sin))
"""Angles that go evenly round, so that each point of an ellipse would offer the same others."""
_WIDENING = 1.3
"""VB's tails are too light, so its sites are weakened by this share ÷ √(degrees of freedom)."""
_SHORT_MEMORY = 0.2
"""If ε keeps less of itself through a sweep, a draw given w adds little, and is seldom made."""
_SIGMA_POINTS, _SIGMA_SPACING = 8, 2.5
_MOST_THETA_MOVES = 4
"""A turn has one for every two entries of θ. Each factors a covariance, so they cost the most."""
_MOST_THINNING = 16
_SWEEPS_PER_TICK = 20
_KEPT = "weights", "theta", "sigma", "acceptance"
_LEAST_RESIDUAL = 1e-6
"""In units of a row's scale. A residual of exactly zero would give 1/w an infinite mean."""


class State(NamedTuple):
    """The chains' places. `guides` are q(u | θ) at their θ.

    `acceptance` is that of θ's last move, and `memory` the share of ε that the ellipses left.
    """

    weights: np.ndarray
    theta: np.ndarray
    sigma: np.ndarray
    guides: list[Update]
    acceptance: np.ndarray
    memory: float = 1.0


class Likelihood:
    """A problem's rows. Curves X u have the rows on their last axis, and σ broadcasts to them."""

    def __init__(self, problem: Problem) -> None:
        rows = problem.rows
        self.tau, self.features, self.y = rows.tau, rows.features, rows.y - rows.offset
        self.rates, self.exact_rates, self.exact_total = (
            rows.rates,
            rows.exact_rates,
            rows.exact_counts.sum(),
        )
        self.censored = censored = rows.censored
        if censored:
            offset = rows.offset[censored.rows]
            self.censored = replace(
                censored, low=censored.low - offset, high=censored.high - offset
            )

    def curves(self, weights: np.ndarray) -> np.ndarray:
        """Return X u."""
        flat = self.features.dot(weights.reshape(-1, weights.shape[-1]).T)
        return flat.T.reshape(*weights.shape[:-1], -1)

    def loss(self, curves: np.ndarray) -> np.ndarray:
        """Return Σkρ(r) over the exact rows, by ρ(r) = |r|/2 + (τ − ½)r."""
        r = self.y - curves
        return (self.tau - 0.5) * (r @ self.exact_rates) + 0.5 * (
            np.abs(r, out=r) @ self.exact_rates
        )

    def log_density(self, curves: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """Return log p(y | u, σ), but for a constant and the exact rows' −n log σ."""
        total = -self.loss(curves) / sigma[..., 0]
        if self.censored:
            total += self.censored.log_likelihood(curves[..., self.censored.rows], 1 / sigma)
        return total

    def draw_latents(
        self, curves: np.ndarray, sigma: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return every row's y, drawing the unseen, and w ~ GIG(½, 1/(2c), (c/2)(kr/σ)²)."""
        c, r = self.tau * (1 - self.tau), self.y - curves
        if self.censored:
            rows = self.censored.rows
            r[:, rows] = self.censored.draw_residuals(curves[:, rows], 1 / sigma, rng)
        squares = np.maximum((self.rates / sigma * r) ** 2, _LEAST_RESIDUAL**2)
        return curves + r, HalfGIG(1 / (2 * c), c / 2 * squares).draw(rng)


class _Span(NamedTuple):
    """The points ε that each chain can reach from some axes, of which the first is the origin.

    A point is held as its coefficients on the axes, since u, X u and z are all linear in them.
    """

    weights: np.ndarray
    curves: np.ndarray
    quadratic: np.ndarray

    @classmethod
    def of(cls, rows: Likelihood, guides: list[Update], axes: np.ndarray) -> "_Span":
        images = np.array(list(map(guided.images, guides, axes)))
        images[:, :, 1:] -= images[:, :, :1]
        u, z = images[:, 0], images[:, 1]
        return cls(u, rows.curves(u), 0.5 * (axes @ axes.swapaxes(1, 2) - z @ z.swapaxes(1, 2)))

    def heights(self, rows: Likelihood, points: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """Return what the guide misses, log p(y | u, σ) − ½zᵀz + ½εᵀε."""
        excess = (points @ self.quadratic * points).sum(axis=2)
        return rows.log_density(points @ self.curves, sigma[:, None, None]) + excess


class Sweeper:
    """The transition for one problem. `sites` make the guides, and `proposal` moves θ."""

    def __init__(self, problem: Problem, sites: Sites, proposal: Proposal | None) -> None:
        self.problem, self.sites, self.proposal = problem, sites, proposal
        self.sigma_prior, self.rows = conjugate_sigma(problem, "gibbs"), Likelihood(problem)

    def sweep(self, state: State, turn: str, rng: np.random.Generator) -> State:
        """Take the three steps. `turn` is "theta", "w" or neither."""
        curves = self.rows.curves(state.weights)
        state = state._replace(sigma=self._draw_sigma(curves, state.sigma[:, None], rng))
        if turn == "w":
            state = state._replace(weights=self._draw_weights(state, curves, rng))
        proposal = self.proposal if turn == "theta" else None
        moves = min(math.ceil(len(self.problem.prior.free) / 2), _MOST_THETA_MOVES)
        for _ in range(moves if proposal else 1):
            state = self._circle(state, proposal, rng)
        return state

    def _draw_sigma(
        self, curves: np.ndarray, sigma: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """σ | u ∝ InverseGamma(a₀ + n, b₀ + Σkρ(r)) of the exact rows, times ΠP of the others."""
        prior, rows = self.sigma_prior, self.rows
        if isinstance(prior, Known):
            return sigma[:, 0]
        shape = prior.shape + rows.exact_total
        if not rows.censored:
            return (prior.scale + rows.loss(curves)) / rng.gamma(shape, size=len(curves))
        # The sd of log σ is about 1/√n, where n is from the exact rows' count to that of all rows.
        n = (shape + 1) * ((shape + 1 + rows.censored.counts.sum()) / (shape + 1)) ** rng.random()
        spacing = _SIGMA_SPACING * rng.random((len(curves), 1)) / math.sqrt(n)
        options = sigma * np.exp(spacing * lattice((len(curves),), _SIGMA_POINTS, rng))
        heights = rows.log_density(curves[:, None], options[..., None])
        return options[choose(heights - shape * np.log(options) - prior.scale / options, rng)]

    def _draw_weights(
        self, state: State, curves: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Given w, a row is a Gaussian site: λ = (c/2)(k/σ)²/w and η = λy − (½ − τ)k/σ."""
        tau, features, sigma = self.problem.tau, self.rows.features, state.sigma[:, None]
        (y, w), k = self.rows.draw_latents(curves, sigma, rng), self.rows.rates / sigma
        precision = tau * (1 - tau) / 2 * k * k / w
        sites = map(features.sites, precision, precision * y - (0.5 - tau) * k)
        return np.array(
            [
                update(f.prior, own).posterior.draw(rng)
                for f, own in zip(state.guides, sites, strict=True)
            ]
        )

    def _propose(
        self, state: State, proposal: Proposal, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[Update], np.ndarray]:
        """Return new θ, their guides, and the part of the log acceptance ratio that ε is not in."""
        prior, theta, guides = self.problem.prior, state.theta.copy(), list(state.guides)
        theta[:, prior.free], ratio = proposal.propose(theta[:, prior.free], rng)
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            for chain, old in enumerate(state.guides):
                try:
                    guides[chain] = guided.gaussian(self.problem, self.sites, theta[chain])
                    ratio[chain] += (old.log_determinant - guides[chain].log_determinant) / 2
                except (np.linalg.LinAlgError, ArithmeticError):
                    ratio[chain] = -np.inf  # The t's tails reach θ at which K overflows.
        with np.errstate(over="ignore", invalid="ignore"):
            before, after = prior.hyperprior.kernel(np.array([state.theta, theta])[..., prior.free])
        return theta, guides, ratio + (after - before).sum(axis=1)

    def _circle(self, state: State, proposal: Proposal | None, rng: np.random.Generator) -> State:
        """Turn ε towards fresh normals, which leaves N(0, I) in place.

        With a `proposal`, θ first takes a Metropolis step with the first angle summed out. So θ is
        not held by one ε, and by the kinks that the likelihood has there.
        """
        chains, size = state.weights.shape
        axes = np.zeros((chains, 2 + _ELLIPSES, size))
        axes[:, 1] = list(map(guided.coordinates, state.guides, state.weights))
        axes[:, 2:] = rng.standard_normal((chains, _ELLIPSES, size))
        span, here = _Span.of(self.rows, state.guides, axes), np.zeros((chains, 2 + _ELLIPSES))
        here[:, 1] = 1
        for move in range(_ELLIPSES):
            points = _COS[:, None] * here[:, None]
            points[..., 0], points[..., 2 + move] = 1, _SIN
            heights = span.heights(self.rows, points, state.sigma)
            if proposal and not move:
                theta, guides, ratio = self._propose(state, proposal, rng)
                other = _Span.of(self.rows, guides, axes)
                there = other.heights(self.rows, points, state.sigma)
                ratio += np.logaddexp.reduce(there, axis=1) - np.logaddexp.reduce(heights, axis=1)
                taken = ratio > -rng.standard_exponential(chains)
                for old, new in zip((*span, heights), (*other, there), strict=True):
                    old[taken] = new[taken]
                pairs = zip(state.guides, guides, strict=True)
                state = state._replace(
                    theta=np.where(taken[:, None], theta, state.theta),
                    guides=[pair[take] for pair, take in zip(pairs, taken.tolist(), strict=True)],
                    acceptance=taken.astype(float),
                )
            here = points[choose(heights, rng)]
        weights = (here[:, None] @ span.weights)[:, 0]
        return state._replace(weights=weights, memory=here[:, 1].sum() / chains)


class Chains:
    """Several chains of one problem. `report` is told of their sweeps."""

    def __init__(
        self,
        problem: Problem,
        guide: Estimate,
        chains: int,
        rng: np.random.Generator,
        report: Callable[[int], None],
    ) -> None:
        prior, sites = problem.prior, guided.guide_sites(guide)
        centre, root = guided.guide_theta(problem, guide), guided.theta_root(problem, guide)
        count = update(prior.root(centre), sites).degrees_of_freedom()
        share = 1 / (1 + _WIDENING / math.sqrt(max(count, 9)))
        sites = Sites(sites.precision.scaled(share), share * sites.shift)
        proposal = Proposal.around(centre[prior.free], root @ root.T, 0.5) if root.size else None
        self.sweeper, self.rng, self.report = Sweeper(problem, sites, proposal), rng, report
        # The starts are wider than the guide, so that R-hat can tell if it is wrong.
        theta = np.tile(centre, (chains, 1))
        theta[:, prior.free] += np.clip(rng.standard_normal((chains, len(root))) @ root.T, -1, 1)
        guides = [guided.gaussian(problem, sites, own) for own in theta]
        weights = np.array([2 * f.posterior.draw(rng) - f.posterior.mean for f in guides])
        sigma = problem.sigma if isinstance(problem.sigma, Known) else guide.sigma
        assert isinstance(sigma, InverseGamma | Known)
        self.state = State(weights, theta, sigma.draw(rng, (chains,)), guides, np.ones(chains))
        self.sweeps, self.turns = 0, ["theta", "w", "theta"]

    def advance(self) -> None:
        """Sweep once."""
        self.sweeps += 1
        self.state = self.sweeper.sweep(
            self.state, self.turns[self.sweeps % len(self.turns)], self.rng
        )
        if not self.sweeps % _SWEEPS_PER_TICK:
            self.report(self.sweeps)

    def warm_up(self, sweeps: int) -> None:
        """Sweep while choosing the turns and θ's proposal. They then stay, so draws are exact."""
        sweeper, seen, memory = self.sweeper, [], []
        for done in range(1, sweeps + 1):
            self.advance()
            memory.append(self.state.memory)
            if sweeper.proposal:
                sweeper.proposal = sweeper.proposal.adapted(float(self.state.acceptance.mean()))
                seen += list(self.state.theta[:, sweeper.problem.prior.free])
                if done in (sweeps // 3, 5 * sweeps // 6):
                    sweeper.proposal = sweeper.proposal.refitted(
                        np.array(seen[len(seen) // 4 :: 3])
                    )
        if memory and np.mean(memory) < _SHORT_MEMORY:
            self.turns += ["", "theta"] * 3

    def record(self, draws: int, thin: int) -> dict[str, np.ndarray]:
        """Return arrays with axes (chain, draw), named after fields of `State`."""
        kept = {name: getattr(self.state, name)[:, None].repeat(draws, axis=1) for name in _KEPT}
        for draw in range(draws):
            for _ in range(thin):
                self.advance()
            for name, values in kept.items():
                values[:, draw] = getattr(self.state, name)
        return kept

    def latents(self, weights: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """Draw w for each kept draw, from its conditional."""
        rows = self.sweeper.rows
        w = np.empty((*sigma.shape, len(rows.y)))
        for chain in range(len(w)):
            for part in chunks(w.shape[1], w.shape[2], 2**15):
                curves = rows.curves(weights[chain, part])
                w[chain, part] = rows.draw_latents(curves, sigma[chain, part, None], self.rng)[1]
        return w


def sample(chains: Chains, draws: int, tune: int, thin: int | None, keep_w: bool) -> Estimate:
    """Run one problem. With no `thin`, lengthen the run until the chains mix, and thin it evenly.

    Most runs that fail do so narrowly, so a run grows by quarters and not by doubling.
    """
    problem, spacing = chains.sweeper.problem, thin or 1
    # More sweeps cannot mend a run that keeps too few draws to pass.
    can_pass = len(chains.state.sigma) * draws >= 2 * mixing.LEAST_ESS
    longest = draws * (thin or (_MOST_THINNING if can_pass else 1))

    chains.warm_up(tune)
    kept = run = chains.record(draws, spacing)
    while True:
        theta = kept["theta"] if problem.prior.free.size else kept["theta"][0, 0]
        sigma = problem.sigma if isinstance(problem.sigma, Known) else kept["sigma"]
        figures, length = (
            mixing.assess(problem, kept["weights"], theta, sigma),
            run["sigma"].shape[1],
        )
        if mixing.has_mixed(figures) or spacing * length >= longest:
            break
        if length == 2 * draws:
            run, length, spacing = kept, draws, 2 * spacing
        added = min(-(-draws // 4), 2 * draws - length)
        more = chains.record(added, spacing)
        run = {name: np.concatenate([run[name], more[name]], axis=1) for name in _KEPT}
        chosen = np.arange(1, draws + 1) * (length + added) // draws - 1
        kept = {name: values[:, chosen] for name, values in run.items()}
    stats = figures | {"acceptance_rate": kept["acceptance"], "thin": spacing * length / draws}
    converged = mixing.has_mixed(figures)
    w = chains.latents(kept["weights"], kept["sigma"]) if keep_w else None
    return Estimate(kept["weights"], theta, sigma, converged, w, stats=stats)


def fit(
    problems: Problems,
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
    size = len(guides), len(problems.whole[0].rows.y), chains * draws
    keep_w, planned = keeps_latents(*size), tune + draws * (thin or 1)
    estimates = []
    for problem, guide in zip(problems.whole, guides, strict=True):

        def report(sweeps: int, tau: float = problem.tau) -> None:
            share = _SWEEPS_PER_TICK / planned if sweeps <= planned else 0
            tick(f"τ = {tau:g}, sweep {sweeps}", steps=share)

        running = Chains(problem, guide, chains, rng.spawn(1)[0], report)
        estimates.append(sample(running, draws, tune, thin, keep_w))
    return estimates
