"""From a design to the problems that engines solve: the pilot, the bases and the default fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bqr._calibration.departure import Calibration
from bqr._calibration.noise import sparsity
from bqr._calibration.pilot import Guess, T, first_guess, fit_pilot
from bqr._design.design import Design
from bqr._design.refinement import Fitted, Refiner
from bqr._design.sample import Sample
from bqr._design.terms import Role
from bqr._engines import collapsed_vb
from bqr._engines.problem import VAGUE_SIGMA, Estimate, Problem, Start
from bqr._gp.bases import Reach
from bqr._maths.distributions import InverseGamma, LogDensity
from bqr._maths.gaussian import Gaussian, Sites
from bqr._maths.quantiles import SampleQuantiles

LN = LogDensity.log_normal


@dataclass(frozen=True)
class Preparation:
    """All that is settled before an engine runs, so that every engine solves the same problems.

    `guides` are the collapsed-VB fits. `inherited` is, for each τ, the zero-mean uncertainty of the
    pilot that is added to any engine's weights; its normal variables are shared by all τ. It is
    None for the paper's model.
    """

    design: Design
    problems: list[Problem]
    guides: list[Estimate]
    inherited: list[Gaussian] | None
    calibration: Calibration | None
    pilot_converged: bool
    short_bases: list[str]

    def reach(self, index: int, theta: np.ndarray) -> list[Reach]:
        """Return each term's fitted covariance at one τ."""
        parts = [(self.problems[index].prior, theta, 1.0)]
        if self.calibration:
            parts += [(c.prior, c.theta, f) for c, f in self.calibration.reach_parts(index)]
        out = []
        for term in self.design.terms:
            a, l = [], []
            for prior, th, f in parts:
                ls = prior.values(th, term.name, "lengthscale")
                for amp in prior.values(th, term.name, "amplitude"):
                    a.append(f * amp); l.append(ls)
                for amp in prior.values(th, term.name, "trend"):
                    a.append(f * amp * 1.5); l.append(np.full(len(ls), 2.0))
            out.append(Reach(np.array(a), np.array(l)))
        return out

    def pilot_hyperparameters(self) -> dict[str, float]:
        """Return the hyperparameters of the pilot's curves by label, in the user's units."""
        return {}


def main_role(sample, priors, calibrate):
    return Role(LN(T.get("ga", 0.7), T.get("gas", 1.5)), LN(T.get("gl", 0.5), T.get("gls", 1.0)), trend=LN(T.get("gt", 1.0), 1.5) if calibrate else None, main=True, response_scale=sample.scale, user_priors=priors)


def prepare(design: Design, sample: Sample, taus: np.ndarray, calibrate: bool, sigma, priors: Mapping[str, LogDensity], tick: Callable[[str], None]) -> Preparation:
    y = (sample.y - sample.centre) / sample.scale
    counts = sample.counts
    main = main_role(sample, priors, calibrate)
    sa = LN(T.get("sa", 0.2), T.get("sas", 1.5))
    spread = Role(sa, LN(T.get("sl", 0.5), T.get("sls", 0.7)), trend=LN(T.get("st", 0.5), 1.5), coefficient=LN(0.1, 1.5))
    refiner, guess, restarts = Refiner(design, sample), None, 0
    for attempt in range(12):
        features = design.features(sample.frame, len(y), training=True)
        location, scale = design.prior(main), design.prior(spread)
        if guess is None:
            low, high = (np.array(sample.units[2:]) - sample.centre) / sample.scale
            theta = location.start.copy()
            for i, h in enumerate(location.hyperparameters):
                if h.kind == "lengthscale" and h.free:
                    theta[i] -= 0.7 + (restarts * 1.3 if restarts and h.term in rough else 0)
            guess = first_guess(features, np.clip(y, low, high), counts, location, scale, theta)
        pilot = fit_pilot(features, y, counts, location, scale, guess, 0.0)
        e = (y - pilot.location.values) / pilot.scale
        fits = []
        for c in (pilot.location, pilot.log_scale):
            fits.append(Fitted(c.prior, c.theta, c.sites.gram.columns[0, 0] / sample.total, len(c.update.white_root) - np.vdot(c.update.white_root, c.update.white_root)))
        rough = refiner.rough_terms(design, counts * np.tanh(e)) if restarts < 3 else []
        better = refiner.refine(design, fits, rough)
        if attempt == 11 or (better is None and not rough):
            break
        design = better or design
        restarts += bool(rough)
        guess = None if rough else Guess(pilot.location.theta, pilot.log_scale.theta, pilot.location.values, pilot.scale, pilot.variance)
    if calibrate:
        calibration = Calibration(design, features, y, counts, pilot, taus, np.isin(sample.y, sample.atoms[0]))
        guides = [collapsed_vb.fit(p) for p in calibration.problems]
        return Preparation(design, calibration.problems, guides, calibration.inherited(guides), calibration, pilot.converged, refiner.short)
    sq = SampleQuantiles(e, counts)
    problems = []
    for tau, q, sp in zip(taus, sq(taus), sparsity(sq, taus)):
        curve = pilot.location.values + q * pilot.scale
        r = y - curve
        loss = counts @ (r * (tau - (r < 0))) / sample.total + 1e-6
        lam = counts / (sp * pilot.scale * loss)
        problems.append(Problem(tau, features, y, counts, np.ones(len(y)), np.zeros(design.size), location, sigma, Start(pilot.location.theta, features.sites(lam, lam * curve))))
    guides = [collapsed_vb.fit(replace(p, sigma=VAGUE_SIGMA) if isinstance(sigma, LogDensity) else p) for p in problems]
    return Preparation(design, problems, guides, None, None, pilot.converged, refiner.short)
