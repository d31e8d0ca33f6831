"""Selects the data and the split on which a run is evaluated or audited."""

from collections.abc import Iterable
from pathlib import Path

import attrs

from core.config.parsing import merge_mappings, parse_overrides
from core.config.schema import DataConfig
from core.config.structuring import structure, unstructure
from core.errors import UserError
from core.extension.dataset import ALL, VALIDATION, Dataset
from core.registry.lookup import Registry
from core.runs.directory import Run
from core.runs.factories import build_dataset
from core.runs.splits import require_unchanged_validation_scenes, restore_validation_split, shares_frames


def open_split(
    run: Run,
    data: str | Path | None,
    split: str | None,
    registry: Registry,
    *,
    metric: bool = False,
    pose_convention: str | None = None,
    overrides: Iterable[str] = (),
) -> tuple[Dataset, str]:
    """Return the data set at `data`, by default that of `run`, and the name of the split to evaluate.

    `split` defaults to validation, or to `get_unseen_split` for data that is new to the run. Validation never holds
    a frame that the run trained on. The other parameters are those of `evaluate`.
    """
    config = run.config.data
    training_path = Path(config.path) if config.path else None
    path = Path(data).expanduser().resolve() if data else training_path
    if path == training_path:
        run.require_plugins(registry, "dataset")
        config = attrs.evolve(
            config, metric=metric or config.metric, pose_convention=pose_convention or config.pose_convention
        )
    else:
        config = attrs.evolve(
            config, name=None, path=str(path), metric=metric, pose_convention=pose_convention, options={}
        )
    dataset = build_dataset(apply_data_overrides(config, overrides), registry)

    recorded = run.read_splits()
    is_related = path == training_path or bool(
        path and training_path and (path.is_relative_to(training_path) or training_path.is_relative_to(path))
    )
    is_new = not is_related or bool(path and recorded and not shares_frames(dataset, recorded))
    split = split or (get_unseen_split(dataset) if is_new else VALIDATION)
    if split == VALIDATION:
        restore_validation_split(dataset, recorded)
        if is_related:
            require_unchanged_validation_scenes(run, dataset)
    return dataset.with_native_aspect(), split


def apply_data_overrides(config: DataConfig, overrides: Iterable[str]) -> DataConfig:
    """Return `config` with `overrides` applied, each of which has the form "data.key=YAML value"."""
    changes = parse_overrides(overrides)
    for key in changes.keys() - {"data"}:
        raise UserError(f"Only keys under 'data' can be set here, got '{key}'.")
    return structure(merge_mappings({"data": unstructure(config)}, changes)["data"], DataConfig, "data")


def get_unseen_split(dataset: Dataset) -> str:
    """Return the split of `dataset` on which to evaluate a model that did not train on it."""
    return VALIDATION if dataset.unseen_split == ALL and ALL not in dataset.sizes() else dataset.unseen_split
