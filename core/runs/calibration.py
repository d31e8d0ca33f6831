"""Decides whether a run trained its expected depth error against depth labels."""

from collections.abc import Iterable
from pathlib import Path

from core.config.schema import RunConfig
from core.extension.loss import Loss
from core.runs.logs import METRICS_NAME, read_log

# The key of the result in the header of a run's final weights.
CALIBRATION_KEY = "has_calibrated_uncertainty"
# The only loss that could calibrate it in version 0.1, and the options with which it did.
UNRECORDED_LOSS, UNRECORDED_OPTIONS = "retrieval_uncertainty", {"source": "model", "error": "depth"}


def compute_calibration(run_directory: Path, losses: Iterable[Loss]) -> bool:
    """Return True if one of `losses` compares the model's uncertainty with depth, and ever had a label to use."""
    return any(
        _was_loss_active(run_directory, loss.name)
        for loss in losses
        if loss.config.weight > 0 and ("uncertainty" in loss.needs or {"model_log_error", "depth"} <= loss.needs)
    )


def infer_calibration(run_directory: Path, config: RunConfig) -> bool:
    """Return the result of `compute_calibration` for a run whose weights do not record it."""
    options = config.enabled("losses").get(UNRECORDED_LOSS, {})
    if not (options.get("weight") and UNRECORDED_OPTIONS.items() <= options.items()):
        return False
    # Without a log, only procedural data is known to have had labels.
    has_log = (run_directory / METRICS_NAME).exists()
    return _was_loss_active(run_directory, UNRECORDED_LOSS) if has_log else config.data.path is None


def _was_loss_active(run_directory: Path, name: str) -> bool:
    """A term without labels is exactly zero, and each row of the log is a mean over all steps since the last."""
    rows = read_log(run_directory)
    return any(value for row in rows for key, value in row.items() if f"{key}/".startswith(f"loss/{name}/"))
