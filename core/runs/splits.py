"""Keeps the frames that a run trained on out of its validation split, however the data changes."""

from collections.abc import Iterable, Mapping, Sequence

from core.errors import UserError
from core.extension.dataset import TRAIN, VALIDATION, Dataset, SplitFrames
from core.io.versioned import read_versioned_json
from core.runs.directory import Run

# The recorded split of the frames that the `start_from` run and its ancestors trained on.
INHERITED = "inherited"


def describe_run_splits(dataset: Dataset, parent: Run | None) -> SplitFrames:
    """Return the splits to record for a run that trains on `dataset`, starting from the weights of `parent`."""
    splits = dict(dataset.describe_splits())
    if inherited := _merge_training_frames(parent.read_splits() if parent else {}):
        inherited_ids = _collect_frame_ids([inherited])
        splits[INHERITED] = inherited
        splits[VALIDATION] = {
            scene: untrained_ids
            for scene, frame_ids in splits.get(VALIDATION, {}).items()
            if (untrained_ids := [frame_id for frame_id in frame_ids if frame_id not in inherited_ids])
        }
    return splits


def shares_frames(dataset: Dataset, recorded: SplitFrames) -> bool:
    """Return True if `dataset` contains a frame of the `recorded` splits."""
    return not _collect_frame_ids(dataset.describe_splits().values()).isdisjoint(
        _collect_frame_ids(recorded.values())
    )


def restore_validation_split(dataset: Dataset, recorded: SplitFrames) -> None:
    """Give `dataset` the `recorded` validation split. Raise `UserError` if it would score a training frame."""
    if not (recorded and shares_frames(dataset, recorded)):
        return
    trained, validation = _merge_training_frames(recorded), recorded.get(VALIDATION, {})
    dataset.restore_validation_split({TRAIN: trained, VALIDATION: validation})
    forbidden_ids = _collect_frame_ids([trained]) - _collect_frame_ids([validation])
    current = dataset.describe_splits().get(VALIDATION, {})
    if not current or not forbidden_ids.isdisjoint(_collect_frame_ids([current])):
        raise UserError(
            f"{dataset.data.path} has no validation split for these weights, which were trained on frames of it. "
            "Use data that holds the run's validation frames, or evaluate with --split all."
        )


def require_unchanged_training_frames(run: Run, dataset: Dataset) -> None:
    """Raise `UserError` if the training split of `dataset` is not the one that `run` recorded."""
    if not (recorded := run.read_splits().get(TRAIN)):
        return
    current = dataset.describe_splits().get(TRAIN, {})
    if [*map(list, current.values())] != [*recorded.values()]:
        changed_scenes = [
            name for name in {**recorded, **current} if list(current.get(name, ())) != recorded.get(name)
        ]
        raise UserError(
            f"The training split of {dataset.data.path} has changed since {run.path} started, in the scenes "
            f"{', '.join(changed_scenes[:5])}. Restore the data, or start a new run."
        )


def require_unchanged_validation_scenes(run: Run, dataset: Dataset) -> None:
    """Raise `UserError` if `run` recorded no splits and its first validation scored other scenes of `dataset`."""
    path = run.path / "evaluations" / "001" / "metrics.json"
    if run.read_splits() or not (path.exists() and dataset.describe_splits()):
        return
    first = read_versioned_json(path)
    scene_names = {dataset.scene_name(VALIDATION, index) for index in dataset.spread(VALIDATION, first["windows"])}
    if first["split"] == VALIDATION and first["scenes"] and scene_names != first["scenes"].keys():
        raise UserError(
            f"The validation scenes of {dataset.data.path} have changed since {run.path} was trained, so it may "
            f"have trained on them. Give --data one of {', '.join(list(first['scenes'])[:5])}, and --split all."
        )


def _merge_training_frames(splits: SplitFrames) -> dict[str, list[str]]:
    own, inherited = splits.get(TRAIN, {}), splits.get(INHERITED, {})
    return {
        scene: [*dict.fromkeys([*own.get(scene, ()), *inherited.get(scene, ())])] for scene in {**own, **inherited}
    }


def _collect_frame_ids(splits: Iterable[Mapping[str, Sequence[str]]]) -> set[str]:
    return {frame_id for scenes in splits for frame_ids in scenes.values() for frame_id in frame_ids}
