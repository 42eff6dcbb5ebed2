"""How tables, reprs and plots name the model and the method, and the caveats that they share."""

from bqr._engines.registry import ENGINES
from bqr._results.record import Record

MEAN_FIELD = (
    "Mean-field bands are too narrow, often by a third or more. For bands to report, use "
    "method='collapsed_vb', 'gibbs' or 'nuts'."
)
_PAPER = (
    "The paper's model (calibrate=False) has one σ, and its bands hold the true curve less often "
    "than they state."
)


def model_name(calibrated: bool) -> str:
    """Say which model it is."""
    return "calibrated model" if calibrated else "the paper's model"


def is_mean_field(record: Record) -> bool:
    """Say whether the engine ignores correlations that matter to the bands."""
    return record.method == "vb" or not record.options.get("full_rank", True)


def caption(calibrated: bool, record: Record) -> str:
    """Name the model and the method in one line."""
    narrow = " (mean-field bands are too narrow)" if is_mean_field(record) else ""
    return f"{model_name(calibrated)}, {ENGINES[record.method].description}{narrow}"


def caveats(calibrated: bool, record: Record) -> list[str]:
    """List the reasons why this kind of fit has narrow bands."""
    return [_PAPER] * (not calibrated) + [MEAN_FIELD] * is_mean_field(record)
