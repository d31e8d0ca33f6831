"""Acceptance gates that run a short training."""

import attrs
import torch

from contracts.gates.definition import GateContext
from contracts.outcomes import CannotRun, require
from core.evaluation import score
from core.extension import TRAIN, VALIDATION
from core.progress import progress_bar
from core.records import Window
from core.training import Trainer

OVERFIT_FACTOR = 10
# For each baseline, the metric to compare, and 1 if higher is better or -1 if lower is.
BASELINES = {"nearest context view": ("psnr", 1), "constant depth": ("abs_rel", -1)}


@attrs.frozen
class _ConstantBatches:
    window: Window

    def __getitem__(self, step: int) -> Window:
        return self.window


def check_overfitting(context: GateContext) -> str:
    """Training on one window reduces its loss tenfold."""
    trainer = context.build_trainer(steps=context.overfit_steps, accumulation=1)
    trainer.batches = _ConstantBatches(trainer.dataset.window(TRAIN, 0))  # type: ignore[assignment]
    first_loss, last_loss = _run_training(trainer, "Overfitting one window")[[0, -1]].tolist()
    message = f"the loss went from {first_loss:.4g} to {last_loss:.4g} in {context.overfit_steps} steps"
    require(0 <= last_loss * OVERFIT_FACTOR <= first_loss, f"{message}, which is not tenfold")
    return message


def check_validation_metrics(context: GateContext) -> str:
    """After a short run on many scenes, validation beats the nearest context view and a constant depth."""
    trainer = context.build_trainer(steps=context.validation_steps)
    dataset, window_count = trainer.dataset, context.config.validation_windows
    if len({dataset.scene_name(TRAIN, index) for index in dataset.spread(TRAIN, window_count + 1)}) < 2:
        raise CannotRun("the training split has only one scene")
    _run_training(trainer, "Training briefly")
    rows, messages, beats_baselines = score(trainer.model, dataset, VALIDATION, window_count).rows, [], True
    for baseline, (metric, sign) in BASELINES.items():
        if baseline in rows:
            model_value, baseline_value = rows["model"][metric], rows[baseline][metric]
            messages.append(f"{metric} {model_value:.3f} against {baseline_value:.3f} for the {baseline}")
            beats_baselines &= sign * model_value > sign * baseline_value
        else:
            messages.append(f"the data cannot score the {baseline}")
    require(beats_baselines and "model" in rows, "; ".join(messages))
    return "; ".join(messages)


def _run_training(trainer: Trainer, description: str) -> torch.Tensor:
    """Return the total loss of each micro-step, minus any log-likelihood term, which has no lower bound."""
    config, losses = trainer.config, []
    likelihood_weights = {
        f"loss/{loss.name}": loss.config.weight for loss in trainer.objective.order if "log_error" in loss.provides
    }
    with progress_bar(description, config.steps) as bar:
        for start in range(0, config.steps, config.accumulation):
            steps = range(start, min(start + config.accumulation, config.steps))
            for metrics in trainer.update(steps):
                if "loss/total" in metrics:
                    likelihood = sum(weight * metrics[name] for name, weight in likelihood_weights.items())
                    losses.append(metrics["loss/total"] - likelihood)
            bar.advance(len(steps))
    return torch.stack(losses)
