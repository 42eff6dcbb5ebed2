"""Handing a model to PyMC, and taking its trace back. PyMC is imported on first use."""

import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bqr._data.tables import as_table
from bqr._engines import registry
from bqr._engines.naming import row_labels
from bqr._engines.problem import Estimate
from bqr._errors import unknown
from bqr._fit import Fit
from bqr._fitting import Fitter
from bqr._posterior.assembly import assemble
from bqr._posterior.posterior import Posterior
from bqr._posterior.weights import DrawnWeights
from bqr._runtime import blas_threads

if TYPE_CHECKING:
    import pymc as pm

    from bqr._engines.pymc.graph import Graph

_PARTS = ("quantiles", "distribution", "lower mass", "upper mass")
_UNKNOWNS = ("u", "theta", "sigma", "w")


@dataclass(frozen=True)
class Writer:
    """Does the work of `Model.to_pymc` and `Model.from_trace`."""

    fitter: Fitter

    def to_pymc(self, latent: bool | None, part: str, new: Any) -> "pm.Model":
        """Return the graph of one stage."""
        if latent is not None:
            registry.check_value("latent", latent)
        if not isinstance(part, str) or part not in _PARTS:
            raise unknown("part", part, _PARTS)
        if part == "quantiles":
            graph = self._quantiles(latent is None or bool(latent))
            if new is not None:
                self._add_new(graph, new)
            return graph.model
        if not self.fitter.calibrate:
            raise ValueError(
                "The paper's model (calibrate=False) has no distribution of y. Leave out part=."
            )
        if latent or new is not None:
            raise ValueError(f"part={part!r} has no w and no new rows. Leave out latent= and new=.")
        from bqr._engines.pymc.distribution import distribution_graph

        first = [self.fitter.prepared.first, *self.fitter.masses][_PARTS.index(part) - 1]
        if first is None:
            raise ValueError(f"This response has no {part}. Use part='distribution'.")
        return distribution_graph(first.best).model

    def from_trace(self, trace: Any) -> Fit:
        """Return the fit whose curves are the trace's own."""
        from bqr._engines.pymc import traces

        groups, fitter = traces.groups_of(trace), self.fitter
        prepared, latent = fitter.prepared, "w" in groups["posterior"]
        with blas_threads(prepared.design.dense_size):
            draws, stats = traces.read(self._quantiles(latent), groups)
        is_chain = bool(groups["sample_stats"]) or len(draws["z"]) > 1
        estimates = []
        for k, problem in enumerate(prepared.problems.whole):
            own = {name: draws[name][:, :, k] for name in _UNKNOWNS if name in draws}
            u, theta, sigma, w = traces.unknowns(problem, own)
            estimates.append(
                traces.chain_estimate(problem, own, stats)
                if is_chain
                else Estimate(u, theta, sigma, w=w)
            )
        # The graph has joined the stages already.
        normals = None
        if prepared.joins is not None:
            normals = draws["z_pilot"][..., : prepared.joins[0].error.root.shape[1]]
        joined, rng = DrawnWeights(draws["weights"], normals), np.random.default_rng(0)
        posterior = assemble(prepared, estimates, fitter.noncrossing, 0, rng, joined)
        posterior = fitter.with_domain(posterior, fitter.masses)
        method = "nuts" if "diverging" in stats else "trace" if is_chain else "advi"
        options = {"from_trace": True}
        return fitter.finish(
            posterior, prepared, prepared.problems, estimates, method, options, 0.0
        )

    def _quantiles(self, latent: bool) -> "Graph":
        from bqr._engines.pymc.arrays import Arrays
        from bqr._engines.pymc.quantiles import QuantileModel

        fitter, rows, prepared = self.fitter, self.fitter.source.contiguous, self.fitter.prepared
        writer = QuantileModel(
            prepared.problems.whole,
            prepared.guides,
            prepared.hyperparameters(),
            Arrays(),
            centre=fitter.response.centre,
            scale=fitter.response.scale,
            joins=prepared.joins,
            y=rows.y,
        )
        graph = writer.graph(latent, row_labels(rows))
        # What a trace's arrays cannot show, such as a prior, is checked by this.
        formula = "".join(fitter.design.formula.text.split())
        described = repr((formula, sorted(fitter.priors.items()), fitter.calibrate))
        with graph.model:
            writer.arrays.data("fingerprint", np.array(zlib.crc32(described.encode()) % 99991.0))
        return graph

    def _add_new(self, graph: "Graph", new: Any) -> None:
        """Add f at new rows, by the default fit's rule for inputs that the basis does not cover."""
        from bqr._engines.pymc.quantiles import add_new_rows

        prepared, table = self.fitter.prepared, as_table(new)
        frame, complete = prepared.design.read(table)
        if not (len(table) and complete.all()):
            raise ValueError("new= is empty, or has a missing input. Pass complete rows.")
        posterior: Posterior = self.fitter.posterior(prepared, prepared.guides, 0)
        maps = list(posterior.row_maps(frame, len(table)))
        features = np.stack([own.apply(np.eye(prepared.design.size)) for own in maps])
        remainder_sd = np.sqrt([own.remainder() for own in maps])
        add_new_rows(graph, features, remainder_sd, posterior.centre, posterior.scale)
