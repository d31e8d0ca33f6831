"""The checkpoint rule, which selects a run's final weights from validation metrics alone."""

from core.errors import UserError
from core.evaluation.runs import score
from core.extension.dataset import VALIDATION
from core.extension.model import Evaluation, Metrics
from core.io import read_header, save_tensors
from core.runs.calibration import CALIBRATION_KEY, compute_calibration
from core.runs.directory import Run
from core.runs.weights import load_weights
from core.training.trainer import Trainer

# The metric of each rule that selects the best weights, and the sign that makes larger values better.
BEST_RULES = {"best_abs_rel": ("abs_rel", -1), "best_psnr": ("psnr", 1)}


def validate_model(trainer: Trainer) -> Evaluation:
    """Evaluate the current weights on `monitor_windows` validation windows."""
    return score(trainer.model, trainer.dataset.with_native_aspect(), VALIDATION, trainer.config.monitor_windows)


def require_selection_metric(trainer: Trainer) -> None:
    """Raise `UserError` if the validation of this model and data lacks the metric of the checkpoint rule."""
    if trainer.config.checkpoint_rule in BEST_RULES:
        metric, _ = BEST_RULES[trainer.config.checkpoint_rule]
        if metric not in (metrics := validate_model(trainer).rows["model"]):
            raise UserError(
                f"checkpoint_rule needs {metric}, and this run's validation gives {', '.join(metrics)}."
            )


def save_weights_if_best(run: Run, trainer: Trainer, step: int, validation_metrics: Metrics) -> None:
    """Save the weights of `step` if the checkpoint rule ranks `validation_metrics` above the best so far."""
    if trainer.config.checkpoint_rule not in BEST_RULES:
        return
    metric, sign = BEST_RULES[trainer.config.checkpoint_rule]
    merit = sign * validation_metrics[metric]
    if not run.best.exists() or merit > read_header(run.best, "weights")["merit"]:
        save_tensors(run.best, "weights", trainer.learner.state_dict(), step=step, merit=merit)


def save_final_weights(run: Run, trainer: Trainer) -> None:
    """Load the selected weights into `trainer`, and write them to the run's model.safetensors."""
    step = trainer.config.steps
    if trainer.config.checkpoint_rule in BEST_RULES:
        load_weights(trainer.learner, run.best)
        step = read_header(run.best, "weights")["step"]
    header = {"step": step, CALIBRATION_KEY: compute_calibration(run.path, trainer.objective.order)}
    save_tensors(run.weights, "weights", trainer.learner.state_dict(), **header)
