"""Starts and resumes training runs."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from core.config.parsing import parse_overrides
from core.config.schema import PLUGIN_SECTIONS, RESUMABLE_KEYS, RunConfig
from core.config.structuring import structure, unstructure
from core.errors import UserError
from core.evaluation.runs import Report, write_report
from core.extension.dataset import VALIDATION
from core.registry.lookup import Registry
from core.runs.directory import Run
from core.runs.gate_records import check_acceptance_gates
from core.runs.location import require_unused_directory
from core.runs.splits import (
    INHERITED,
    describe_run_splits,
    require_unchanged_training_frames,
    restore_validation_split,
)
from core.runs.weights import load_weights
from core.training.checkpoint import find_latest_checkpoint, restore_checkpoint
from core.training.distributed import initialize_process_group
from core.training.optimization import optimize_model
from core.training.selection import BEST_RULES, require_selection_metric, save_final_weights
from core.training.trainer import Trainer

# Under a rule that selects the best validation, the final weights also depend on these keys.
VALIDATION_KEYS = ("validate_every", "monitor_windows")


def train(
    config: RunConfig,
    out: str | Path | None = None,
    *,
    skip_gates: str | None = None,
    registry: Registry | None = None,
) -> Report:
    """Train `config` in the new or empty directory `out`, by default under `outputs`, and return its validation.

    `skip_gates` is the reason for starting the `main` preset without its acceptance gates.
    """
    registry = registry or Registry()
    with initialize_process_group() as distributed:
        if out:
            distributed.run_on_main_process(lambda: require_unused_directory(Path(out)))
        trainer = Trainer(config, registry, distributed)
        load_earlier_weights(trainer, registry)

        def create_run() -> Path:
            gates = check_acceptance_gates(trainer.config, registry, skip_gates)
            parent = Run(trainer.config.start_from, registry=registry) if trainer.config.start_from else None
            splits = describe_run_splits(trainer.dataset, parent)
            if INHERITED in splits:
                restore_validation_split(trainer.dataset, splits)
            require_selection_metric(trainer)
            trainer.dataset.prepare()
            return Run.create(out, trainer.config, registry, splits=splits, gates=gates).path

        return _complete_run(
            Run(distributed.run_on_main_process(create_run), registry=registry), trainer, registry, is_new=True
        )


def resume(path: str | Path, *, overrides: Iterable[str] = (), registry: Registry | None = None) -> Report:
    """Continue the run `path` from its latest checkpoint, and return its validation.

    Each of `overrides` has the form "key=YAML value", for a key on which the weights do not depend.
    """
    registry, changes = registry or Registry(), parse_overrides(overrides)
    run = Run(path, registry=registry)
    if run.output_directory != run.path:
        raise UserError(f"{path} is a bundled run, which is read-only. Use `core train --start-from {path}`.")
    fixed_keys = VALIDATION_KEYS if run.config.checkpoint_rule in BEST_RULES else ()
    mutable_keys = [key for key in RESUMABLE_KEYS if key not in fixed_keys]
    for key in changes.keys() - set(mutable_keys):
        raise UserError(f"A resumed run cannot change '{key}'. It can change {', '.join(mutable_keys)}.")
    run.require_plugins(registry, "architecture", "model", "dataset", *PLUGIN_SECTIONS.values())
    with initialize_process_group() as distributed:
        trainer = Trainer(structure(unstructure(run.config) | changes, RunConfig), registry, distributed)
        if not distributed.run_on_main_process(run.weights.exists):
            distributed.run_on_main_process(lambda: require_unchanged_training_frames(run, trainer.dataset))
        distributed.run_on_main_process(lambda: restore_validation_split(trainer.dataset, run.read_splits()))
        return _complete_run(run, trainer, registry, is_new=False)


def load_earlier_weights(trainer: Trainer, registry: Registry | None = None) -> None:
    """Load the final weights of the config's `start_from` run, if it names one, into the model of `trainer`."""
    if not trainer.config.start_from:
        return
    parent = Run(trainer.config.start_from, registry=registry)
    parent.require_finished()
    try:
        parent.load_weights_into(trainer.model)
    except UserError:
        options, parent_options = ({"plugin": c.plugin, **c.options} for c in (trainer.config, parent.config))
        differences = [f"{key}={value}" for key, value in parent_options.items() if options.get(key) != value]
        if not differences:
            raise
        raise UserError(
            f"The weights of {parent.name} do not fit this model. That run has {', '.join(differences)}. "
            "Use its plugin and the preset or options that it had."
        ) from None


def _complete_run(run: Run, trainer: Trainer, registry: Registry, *, is_new: bool) -> Report:
    distributed = trainer.distributed
    with ExitStack() as stack:
        distributed.run_on_main_process(lambda: stack.enter_context(run.locked()))
        if distributed.run_on_main_process(run.weights.exists):
            load_weights(trainer.learner, run.weights)
        else:
            checkpoint = distributed.run_on_main_process(lambda: find_latest_checkpoint(run))
            if not is_new:
                distributed.run_on_main_process(trainer.dataset.prepare)
                if not checkpoint:
                    load_earlier_weights(trainer, registry)
            if not distributed.is_main_process:
                trainer.dataset.prepare()
            try:
                optimize_model(run, trainer, restore_checkpoint(checkpoint, trainer) if checkpoint else 0)
                distributed.run_on_main_process(lambda: save_final_weights(run, trainer))
            except OSError as error:
                raise UserError(
                    f"Training stopped: {error}. The checkpoints in {run.path} are intact. "
                    f"Fix the cause, then continue with `core train --resume {run.path}`."
                ) from None
        dataset, window_count = trainer.dataset.with_native_aspect(), trainer.config.validation_windows
        return distributed.run_on_main_process(
            lambda: write_report(run, trainer.model, dataset, VALIDATION, window_count)
        )
