"""Applies the updates of a run, with periodic logging, validation and checkpoints."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain

from torch import Tensor, nn

from core.errors import UserError
from core.extension.dataset import VALIDATION
from core.extension.model import Metrics
from core.progress import progress_bar
from core.runs.dashboards import Dashboards
from core.runs.directory import Run
from core.runs.logs import append_log_row, truncate_log
from core.scoring.windows import average_metrics
from core.training.checkpoint import save_checkpoint
from core.training.distributed import DistributedContext
from core.training.selection import BEST_RULES, save_weights_if_best, validate_model
from core.training.trainer import Trainer


class Interrupted(UserError):
    """Training stopped on a signal, after saving a checkpoint."""


def optimize_model(run: Run, trainer: Trainer, first_step: int) -> None:
    """Train from micro-step `first_step` to the end of `run`."""
    config, distributed, pending_metrics = trainer.config, trainer.distributed, list[dict[str, Tensor]]()
    with ExitStack() as stack:
        stop_requested = stack.enter_context(_defer_signals())
        stack.enter_context(trainer.synchronize_gradients())
        stack.enter_context(trainer.prefetch_batches())
        if distributed.is_main_process:
            truncate_log(run.path, first_step)
            dashboards = stack.enter_context(closing(Dashboards(run.path, config, purge_step=first_step + 1)))
            bar = stack.enter_context(progress_bar(f"Training {run.path}", config.steps, first_step))

        def log_metrics(step: int, metrics: Metrics) -> None:
            append_log_row(run.path, step, metrics)
            dashboards.write_metrics(step, metrics)

        def record_progress(step: int, metrics: Metrics | None, should_validate: bool, should_save: bool) -> None:
            if metrics:
                _require_finite_values(metrics, trainer, run, step)
                log_metrics(step, metrics)
                bar.note(f"loss {metrics['loss/total']:.3f}")
            if should_validate:
                evaluation = validate_model(trainer)
                log_metrics(step, {f"validation/{name}": value for name, value in evaluation.rows["model"].items()})
                dashboards.write_images(step, VALIDATION, evaluation.images)
                save_weights_if_best(run, trainer, step, evaluation.rows["model"])
            if should_save:
                save_checkpoint(run, trainer, step)

        for start in range(first_step, config.steps, config.accumulation):
            steps = range(start, min(start + config.accumulation, config.steps))
            pending_metrics += trainer.update(steps)
            if distributed.is_main_process:
                bar.advance(len(steps))

            should_stop, is_last = distributed.reduce_any(stop_requested.is_set()), steps.stop == config.steps
            should_save = should_stop or is_last or _is_due(config.checkpoint_every, steps)
            should_validate = (
                config.checkpoint_rule in BEST_RULES if is_last else _is_due(config.validate_every, steps)
            )
            metrics = None
            if should_save or _is_due(config.log_every, steps):
                metrics, pending_metrics = _average_over_processes(pending_metrics, distributed), []
            if metrics or should_validate:
                distributed.run_on_main_process(
                    partial(record_progress, steps.stop, metrics, should_validate, should_save)
                )
            if should_stop and not is_last:
                raise Interrupted(
                    f"Stopped and saved at step {steps.stop}. Continue with `core train --resume {run.path}`."
                )


def _average_over_processes(step_metrics: list[dict[str, Tensor]], distributed: DistributedContext) -> Metrics:
    """Return the mean of each metric over the micro-steps of all processes. This synchronizes with the device."""
    rows = [{name: value.item() for name, value in row.items()} for row in step_metrics]
    return average_metrics(chain.from_iterable(distributed.gather(rows)))


def _is_due(interval: int, steps: range) -> bool:
    return steps.stop // interval > steps.start // interval


def _require_finite_values(metrics: Metrics, trainer: Trainer, run: Run, step: int) -> None:
    checked_names = (name for name in metrics if name.startswith(("loss/", "optimizer/")))
    nonfinite_names = [name for name in checked_names if not math.isfinite(metrics[name])]
    if not nn.utils.get_total_norm(trainer.learner.parameters(), math.inf).isfinite():
        nonfinite_names.append("the weights")
    if nonfinite_names:
        raise UserError(
            f"By step {step} these were not finite: {', '.join(nonfinite_names)}. Any checkpoint in {run.path} is "
            "from before that. Lower optimizer.learning_rate, or run `core check` on the plugins."
        )


@contextmanager
def _defer_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets, so that the current update can finish and be saved."""
    stop_requested = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        stop_requested.set()
        restore_handlers()

    for number in signal_numbers:
        signal.signal(number, request_stop)
    try:
        yield stop_requested
    finally:
        restore_handlers()
