"""How tables and reprs name the model, and the caveats that they share with plots."""

from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record

MEAN_FIELD = (
    "Mean-field bands are too narrow, often by a third or more. For bands to report, use "
    "method='collapsed_vb', 'gibbs' or 'nuts'."
)
_GUIDED = (
    "Mean-field ADVI takes its correlations from collapsed VB and learns no others, so its bands "
    "can be narrow. Check them with full_rank=True or method='gibbs'."
)
_PAPER = (
    "The paper's model (calibrate=False) has one noise scale σ for all rows, and its bands hold "
    "the true curve less often than they state."
)


def model_name(calibrated: bool) -> str:
    """Say which model it is."""
    return "calibrated model" if calibrated else "the paper's model"


def is_mean_field(record: Record) -> bool:
    """Say whether the engine treats f and w as independent, which is what narrows the bands."""
    return record.method == "vb" or (
        _is_diagonal_advi(record) and bool(record.options.get("latent"))
    )


def caption(record: Record) -> str:
    """Write what a reader must know of the fit in a plot's title. Usually that is nothing."""
    return "mean-field bands are too narrow" if is_mean_field(record) else ""


def caveats(calibrated: bool, record: Record) -> list[str]:
    """List the reasons why this kind of fit has narrow bands."""
    found = [] if calibrated else [_PAPER]
    if is_mean_field(record):
        return [*found, MEAN_FIELD]
    return [*found, _GUIDED] if _is_diagonal_advi(record) else found


def scale_of_terms(posterior: Posterior) -> str | None:
    """Say what coefficients and effects describe, if that is not simply the quantile of y."""
    domain, y = posterior.domain, posterior.design.response.factor.name
    if domain.hides_link:
        return (
            f"Each is that of the best curve of this form through the quantile of {y}, by the "
            f"pinball loss. Predictions come from a model that keeps to the values that {y} can "
            f"take."
        )
    if domain.link.is_identity and not domain.has_ties:
        return None
    rows = f", among the rows where {y} is not at a bound" if any(domain.masses) else ""
    return f"They are on the scale {domain.link.describe(y)}{rows}."


def _is_diagonal_advi(record: Record) -> bool:
    """Say whether the fit is by mean-field ADVI."""
    return record.method == "advi" and not record.options.get("full_rank")
