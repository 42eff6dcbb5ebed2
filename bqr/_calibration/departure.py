"""The calibrated model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bqr._calibration.noise import sparsity
from bqr._calibration.pilot import Pilot, T
from bqr._design.terms import Role
from bqr._engines.problem import Estimate, Problem, Start
from bqr._gp.evidence import hyperparameter_root
from bqr._gp.prior import Scaled
from bqr._maths.distributions import Known, LogDensity
from bqr._maths.gaussian import Gaussian, PriorRoot, Sites, apply_covariance, update
from bqr._maths.linalg import cholesky
from bqr._maths.quantiles import SampleQuantiles

LN = LogDensity.log_normal


class Calibration:
    def __init__(self, design, features, y, counts, pilot: Pilot, taus, atom):
        g, s = pilot.location.values, pilot.scale
        leverage = np.minimum(pilot.information * pilot.variance / s**2, 0.9)
        r = (y - g) / np.sqrt(1 - leverage)
        self.y = np.where(atom, y, g + r)
        sample = SampleQuantiles(r / s, counts)
        self.q, self.sparsity = sample(taus), sparsity(sample, taus)
        self.typical = typical = float((counts.sum() / (counts @ s**-2))) ** 0.5
        self.gram = gram = pilot.location.sites.gram.scaled(1 / pilot.information)

        loc, sc = pilot.location, pilot.log_scale
        mean_s = float(counts @ s / counts.sum())
        self.mean_s = mean_s
        K = mean_s**2 * (sc.prior.covariance(sc.theta) + 1e-2 * loc.prior.covariance(loc.theta))
        root = PriorRoot(cholesky(K), mean_s * sc.update.prior.pooled_sd)
        strength = 100.0
        proj = update(root, Sites(gram.scaled(strength), features.collect(strength * counts / s))).posterior
        self.beta_s = proj.mean
        ps = sc.update.posterior
        rs = np.hstack([ps.root, hyperparameter_root(sc.prior, sc.theta, sc.update)])
        self.root_s = apply_covariance(proj, features.gram(strength * counts / s).dot(rs))
        self.root_g = np.hstack([loc.update.posterior.root, hyperparameter_root(loc.prior, loc.theta, loc.update)])
        self.pilot, self.taus = pilot, taus
        self.problems = []
        for tau, q, sp in zip(taus, self.q, self.sparsity):
            c = tau * (1 - tau)
            unit = mean_s * sp * np.sqrt(c)
            amp = LN(T.get("da", 0.1) * unit, T.get("dsd", 1.0))
            prior = design.prior(Role(amp, LN(T.get("dl", 0.4), 0.7), coefficient=amp, intercept_sd=T.get("di", 0.1) * unit, learn_lengthscales=T.get("dlearn", False), response_scale=1.0))
            p = len(prior.fixed)
            prior.fixed += (T.get("db", 1.0) * sp * np.sqrt(c)) ** 2 * np.outer(self.beta_s[:p], self.beta_s[:p])
            sites = Sites(gram.scaled(1 / (c * sp**2)), np.zeros(design.size))
            self.problems.append(Problem(tau, features, self.y, counts, s, loc.update.posterior.mean + q * self.beta_s, prior, Known(c * sp), Start(prior.start, sites)))

    def inherited(self, estimates):
        out = []
        for q, estimate in zip(self.q, estimates):
            root = np.hstack([self.root_g, q * self.root_s])
            root = root - T.get("S", 1.0) * apply_covariance(estimate.weights, estimate.sites.gram.dot(root))
            pooled = np.hypot(self.pilot.location.update.posterior.pooled_sd, q * self.mean_s * self.pilot.log_scale.update.posterior.pooled_sd)
            out.append(Gaussian(np.zeros(len(root)), root, pooled * (1 - estimate.weights.pooled_sd**2 * estimate.sites.gram.pooled)))
        return out

    def reach_parts(self, index):
        return [(self.pilot.location, 1.0), (self.pilot.log_scale, abs(self.q[index]) * self.mean_s)]
