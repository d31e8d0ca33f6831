"""Evaluates a run, and writes each result to a new directory."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs
import torch

from core.config.structuring import unstructure
from core.errors import UserError
from core.evaluation.data import open_split
from core.extension.dataset import Dataset
from core.extension.model import Evaluation, Model
from core.io.atomic import atomic_write_path
from core.io.versioned import write_versioned_json
from core.progress import progress_bar
from core.randomness import fork_seeded_rng
from core.registry.lookup import Registry
from core.runs.dashboards import publish_images
from core.runs.directory import Run
from core.runs.freezing import read_frozen_record

METRICS_NAME, IMAGE_NAME = "metrics.json", "views.png"


@attrs.frozen
class Report:
    """An evaluation of `windows` windows, its files, and the number of items that its split excluded, by cause."""

    run: Path
    split: str
    windows: int
    evaluation: Evaluation
    metrics_file: Path
    image_file: Path | None
    skipped: Mapping[str, int] = attrs.field(factory=dict)


def evaluate(
    path: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    metric: bool = False,
    pose_convention: str | None = None,
    lpips: bool = False,
    overrides: Iterable[str] = (),
    windows: int | None = None,
    device: str = "auto",
    registry: Registry | None = None,
) -> Report:
    """Evaluate the run `path` on `split` of the data set at `data`, by default on its own validation split.

    `metric` declares that the poses are in meters, and `pose_convention` names their convention. `lpips` adds
    LPIPS. Each of `overrides` has the form "data.key=YAML value". `windows` limits the evaluation to that many
    evenly spaced windows. A sealed split is evaluated completely and only once, for a frozen run.
    """
    registry, overrides = registry or Registry(), tuple(overrides)
    run = Run(path, registry=registry)
    model = run.load_model(device=device)
    all_overrides = (*overrides, "data.lpips=true") if lpips else overrides
    dataset, split = open_split(
        run, data, split, registry, metric=metric, pose_convention=pose_convention, overrides=all_overrides
    )
    if split not in dataset.sealed_splits:
        return write_report(run, model, dataset, split, windows)
    if windows or overrides:
        raise UserError(
            f"The split '{split}' is scored whole and as the run was frozen, so without --windows or --set."
        )
    with dataset.unseal(split, read_frozen_record(run)) as results:
        report = write_report(run, model, dataset, split, None)
        results.update(file=str(report.metrics_file.resolve()), windows=report.windows, rows=report.evaluation.rows)
    return report


def open_evaluation_data(
    run: Run,
    data: str | Path | None,
    split: str | None,
    metric: bool,
    registry: Registry,
    *,
    pose_convention: str | None = None,
) -> tuple[Dataset, str]:
    """Return the data set and split that `evaluate` would use. Raise `UserError` if the split is sealed."""
    dataset, split = open_split(run, data, split, registry, metric=metric, pose_convention=pose_convention)
    if split in dataset.sealed_splits:
        raise UserError(f"The split '{split}' is sealed. Only `core eval` reads it, once, for a frozen run.")
    return dataset, split


@torch.no_grad()
def score(
    model: Model, dataset: Dataset, split: str, windows: int | None, advance: Callable[[], None] = lambda: None
) -> Evaluation:
    """Evaluate `model` deterministically on at most `windows` evenly spaced windows. Each calls `advance`."""
    with fork_seeded_rng(0, 0, "evaluation"):
        return model.eval().evaluate(dataset, split, dataset.spread(split, windows), advance)


def write_report(run: Run, model: Model, dataset: Dataset, split: str, windows: int | None) -> Report:
    """Evaluate `model` on at most `windows` windows of `split`, into the next numbered directory of `run`."""
    window_count = len(dataset.spread(split, windows))
    with progress_bar(f"Evaluating {split}", window_count) as bar:
        evaluation = score(model, dataset, split, windows, bar.advance)
    directory = run.create_numbered_directory("evaluations")
    save_evaluation(directory, evaluation, dataset, split, window_count)
    publish_images(run.output_directory, run.config, split, evaluation.images)
    return build_report(directory, Path(run.name), evaluation, dataset, split, window_count)


def save_evaluation(
    directory: Path, evaluation: Evaluation, dataset: Dataset, split: str, window_count: int
) -> None:
    """Write the contact sheet of `evaluation` to `directory`, and then its metrics, which mark it as complete."""
    if evaluation.picture is not None:
        with atomic_write_path(directory / IMAGE_NAME) as temporary_path:
            evaluation.picture.save(temporary_path)
    content = {
        "data": unstructure(dataset.settings(split)),
        "split": split,
        "reporting_only": split in dataset.reporting_splits,
        "windows": window_count,
        "image_sizes": evaluation.image_sizes,
        "skipped": dict(dataset.skipped(split)),
        "rows": evaluation.rows,
        "scenes": evaluation.scenes,
    }
    write_versioned_json(directory / METRICS_NAME, content)


def build_report(
    directory: Path, source: Path, evaluation: Evaluation, dataset: Dataset, split: str, window_count: int
) -> Report:
    """Return the report of an `evaluation` of `source` whose files are in `directory`."""
    image_path = None if evaluation.picture is None else directory / IMAGE_NAME
    skipped = dict(dataset.skipped(split))
    return Report(source, split, window_count, evaluation, directory / METRICS_NAME, image_path, skipped)
