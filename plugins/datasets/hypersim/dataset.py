"""Hypersim's windows, in the training, validation, diagnostic and holdout splits."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs
from attrs.validators import ge

from core.captures import Capture, Frame, frame_cameras
from core.config import DataConfig
from core.errors import UserError
from core.extension import TRAIN, VALIDATION, CaptureReader, Dataset, ReaderLookup, select_evenly_spaced
from core.plugin import hookimpl
from core.records import LabelledViews
from core.retrieval import frustum_overlap
from plugins.datasets.hypersim.boundary import (
    read_boundary,
    read_ledger,
    record_holdout_evaluation,
    require_boundary,
)
from plugins.datasets.hypersim.cache import CacheEntry, prepare_cache
from plugins.datasets.hypersim.collection import INVALID_POSE_CAUSE, SceneCollection
from plugins.datasets.hypersim.frames import Trajectory, get_trajectory
from plugins.datasets.hypersim.layout import LABEL_MAPS, SPLIT_TABLE
from plugins.datasets.hypersim.metadata import get_known_fault
from plugins.datasets.hypersim.reader import HypersimReader
from plugins.datasets.hypersim.writer import write_collection
from plugins.datasets.sequences import SequenceDataset, WindowSelection, iterate_sliding_windows

DIAGNOSTIC, HOLDOUT = "diagnostic", "holdout"
SPLITS = (TRAIN, VALIDATION, DIAGNOSTIC, HOLDOUT)
# Over all of Hypersim's pixels, in meters.
MEDIAN_DEPTH = 4.8
# The fraction of the holdout's frames that must be on disk. A few were published without geometry.
MIN_HOLDOUT_COMPLETENESS = 0.99


@attrs.frozen(kw_only=True)
class HypersimConfig:
    """The selection of trajectories and windows."""

    # Frames between the starts of consecutive windows, and between consecutive views of a window.
    stride: int = attrs.field(default=2, validator=ge(1))
    spacing: int = attrs.field(default=1, validator=ge(1))
    trajectories: Literal["first", "all"] = "first"
    # "overlap" selects the trajectory's frames with the largest frustum overlap with the targets.
    context: Literal["neighbours", "overlap"] = "neighbours"
    # By default, each trajectory uses the preview encoding with the most files.
    encoding: Literal["tonemap", "gamma", "color"] | None = None
    # Applies to the training split only. Evaluation splits are never filtered.
    skip_known_faults: bool = True
    # The directory for resized frames. The default is "cache" beside the scenes.
    cache: str | None = None


class SplitContents(NamedTuple):
    """The captures and windows of a split that are on disk, and the counts of skipped items by cause."""

    captures: list[Capture]
    windows: list[WindowSelection]
    skipped: Counter[str]


class Hypersim(SequenceDataset):
    """Hypersim, with a diagnostic split and a sealed holdout."""

    name = "hypersim"
    Config = HypersimConfig
    has_one_lens = True
    sealed_splits = frozenset({HOLDOUT})
    reporting_splits = frozenset({DIAGNOSTIC, HOLDOUT})

    def __init__(self, data: DataConfig, config: Any = None, registry: ReaderLookup | None = None) -> None:
        super().__init__(data, config, registry)
        self._collection = SceneCollection(self.root)
        self._loaded_splits: dict[str, SplitContents] = {}

    @classmethod
    def recognises(cls, path: Path, registry: ReaderLookup) -> bool:
        """Return whether `path` contains the official split table or a scene."""
        return (path / SPLIT_TABLE).is_file() or any(map(HypersimReader.recognises, path.glob("ai_*/")))

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write one scene in each partition."""
        half = views.views.cameras.count // 2
        first, second = views.map(lambda tensor: tensor[:, :half]), views.map(lambda tensor: tensor[:, half:])
        scenes = {"ai_001_001": ("train", first), "ai_001_002": ("val", second), "ai_001_003": ("test", second)}
        return write_collection(directory, scenes)

    @classmethod
    def run_name(cls, plugin: str) -> str:
        """Prefix the plugin's name with the data set's, so that Hypersim runs sort together."""
        return f"hypersim_{'er' if plugin == 'evidence_residual' else plugin}"

    def sizes(self) -> dict[str, int]:
        """Return the number of windows in each split, or 0 for a sealed one."""
        unsealed = {TRAIN, VALIDATION, *self._loaded_splits, *([DIAGNOSTIC] if read_boundary(self.root) else [])}
        return {split: len(self._get_split(split).windows) if split in unsealed else 0 for split in SPLITS}

    def size(self, split: str) -> int:
        """Return the number of windows in `split`, without reading the other splits' cameras."""
        return (split in SPLITS and len(self._get_split(split).windows)) or super().size(split)

    def choose(self, split: str, index: int) -> WindowSelection:
        """Return the frames of window `index`."""
        window = self._get_split(split).windows[index]
        if self.config.context == "overlap":
            return window._replace(context=self._select_context_by_overlap(window))
        return window

    def reader_of(self, capture: Capture) -> CaptureReader:
        """Return the reader of single scenes."""
        return HypersimReader()

    def skipped(self, split: str) -> Mapping[str, int]:
        """Count the skipped items of `split` by cause, if it has been loaded."""
        return self._loaded_splits[split].skipped if split in self._loaded_splits else {}

    def sample_captures(self, limit: int) -> Mapping[str, Capture]:
        """Return up to `limit` evenly spaced training and validation scenes."""
        captures = [*self._get_split(TRAIN).captures, *self._get_split(VALIDATION).captures]
        return {capture.path.name: capture for capture in select_evenly_spaced(captures, limit)}

    def list_scenes(self, split: str) -> list[str]:
        """Return the names of the scenes in `split`, including those that are not on disk."""
        if split in self.reporting_splits:
            return list(getattr(require_boundary(self.root), split))
        partition = {TRAIN: "train", VALIDATION: "val"}[split]
        return [scene for scene, listing in self._collection.listings.items() if listing.partition == partition]

    def count_official_windows(self, split: str) -> int:
        """Count the windows that `split` would have under this config if no frame were skipped."""
        return sum(len(self._list_windows(numbers)) for numbers in self._list_official_frame_numbers(split))

    def notes(self) -> Mapping[str, str]:
        """Describe the official counts, the missing labels and the status of the holdout."""
        boundary, ledger, notes = read_boundary(self.root), read_ledger(self.root), {}
        for split in SPLITS if boundary else (TRAIN, VALIDATION):
            scene_count, window_count = len(self.list_scenes(split)), self.count_official_windows(split)
            notes[f"official {split}"] = f"{scene_count} scenes, {window_count:,} windows"
        trajectories = [*self._list_trajectories_on_disk(TRAIN), *self._list_trajectories_on_disk(VALIDATION)]
        for modality in LABEL_MAPS:
            count = sum(len(t.frame_numbers) - self._count_labelled_frames(t, [modality]) for t in trajectories)
            notes[f"frames without {modality}"] = f"{count:,}, which get no such label"
        if ledger:
            notes["ledger"] = f"{'evaluated' if ledger['finished'] else 'evaluation started'} for {ledger['run']}"
        elif not boundary:
            notes["boundary"] = "not declared, so every test scene is sealed; see `core data boundary`"
        return notes

    def prepare(self) -> None:
        """Cache the training and validation frames at the configured sizes."""
        entries, context_size = [], self.data.image_size
        for split in (TRAIN, VALIDATION):
            target_size = self.data.target_size(split)
            for trajectory in self._list_trajectories_on_disk(split):
                entries += [CacheEntry(trajectory, "rgb", size) for size in (context_size, target_size)]
                entries.append(CacheEntry(trajectory, "maps", target_size))
                if self.data.context_depth and split == TRAIN:
                    entries.append(CacheEntry(trajectory, "maps", context_size))
        directory = Path(self.config.cache).expanduser().resolve() if self.config.cache else self.root / "cache"
        prepare_cache(entries, directory)

    @contextmanager
    def unseal(self, split: str, frozen: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Open the holdout for the single evaluation that its ledger allows."""
        holdout = self._load_split(HOLDOUT)
        self._require_complete_holdout(holdout)
        with record_holdout_evaluation(self.root, frozen) as results:
            self._loaded_splits[HOLDOUT] = holdout
            try:
                yield results
            finally:
                del self._loaded_splits[HOLDOUT]

    def _get_split(self, split: str) -> SplitContents:
        if split not in self._loaded_splits:
            if split == HOLDOUT:
                require_boundary(self.root)
                raise UserError(
                    "The holdout is sealed. Only `core eval RUN --split holdout` reads it, once, after "
                    "`core freeze RUN`."
                )
            self._loaded_splits[split] = self._load_split(split)
        return self._loaded_splits[split]

    def _load_split(self, split: str) -> SplitContents:
        contents, skip_faults = SplitContents([], [], Counter()), self.config.skip_known_faults and split == TRAIN
        for scene, camera in self._iterate_cameras(split, skip_faults=False) if skip_faults else ():
            if fault := get_known_fault(scene, camera):
                contents.skipped[f"trajectories known for {fault}"] += 1
        for scene, camera in self._iterate_cameras(split, skip_faults=skip_faults):
            if not (self.root / scene).is_dir():
                contents.skipped["trajectories not downloaded"] += 1
            elif capture := self._collection.read_capture(scene, camera, self.config.encoding, contents.skipped):
                windows = self._list_windows(capture.frames)
                contents.captures.append(capture)
                contents.windows.extend(WindowSelection(scene, capture, *w, capture.frames) for w in windows)
                if not windows:
                    contents.skipped["trajectories shorter than a window"] += 1
        return contents

    def _iterate_cameras(self, split: str, *, skip_faults: bool) -> Iterator[tuple[str, str]]:
        """Yield the scene and camera name of each trajectory that the config selects."""
        for scene in self.list_scenes(split):
            cameras = self._collection.listings[scene].trajectories
            usable = [camera for camera in cameras if not (skip_faults and get_known_fault(scene, camera))]
            yield from ((scene, camera) for camera in (usable if self.config.trajectories == "all" else usable[:1]))

    def _list_official_frame_numbers(self, split: str) -> list[list[int]]:
        cameras = self._iterate_cameras(split, skip_faults=False)
        return [self._collection.listings[scene].trajectories[camera] for scene, camera in cameras]

    def _list_trajectories_on_disk(self, split: str) -> list[Trajectory]:
        return list(map(get_trajectory, self._get_split(split).captures))

    def _list_windows(self, frames: Sequence[Any]) -> list[tuple[list[Any], list[Any]]]:
        return list(iterate_sliding_windows(frames, self.data, self.config.spacing, self.config.stride))

    def _count_labelled_frames(self, trajectory: Trajectory, modalities: Sequence[str]) -> int:
        scene, camera = trajectory.scene_directory.name, trajectory.camera
        numbers_on_disk = (self._collection.list_frames_on_disk(scene, camera, name) for name in modalities)
        return len(set(trajectory.frame_numbers).intersection(*numbers_on_disk))

    def _select_context_by_overlap(self, window: WindowSelection) -> list[Frame]:
        """For each target in round-robin order, select the remaining frame with the largest frustum overlap."""
        candidates = [frame for frame in window.sequence if frame not in window.target]
        target_cameras = frame_cameras(window.target, self.data.image_size)
        candidate_cameras = frame_cameras(candidates, self.data.image_size)
        overlap, indices = frustum_overlap(target_cameras, candidate_cameras, MEDIAN_DEPTH)[0], []
        for view_index in range(self.data.context_views):
            indices.append(int(overlap[view_index % len(overlap)].argmax()))
            overlap[:, indices[-1]] = -1
        return [candidates[index] for index in sorted(indices)]

    def _require_complete_holdout(self, holdout: SplitContents) -> None:
        """Reject a partial download, because the evaluation cannot be repeated."""
        official_count = sum(map(len, self._list_official_frame_numbers(HOLDOUT)))
        labelled_count = sum(self._count_labelled_frames(get_trajectory(c), LABEL_MAPS) for c in holdout.captures)
        present_count = labelled_count + holdout.skipped[INVALID_POSE_CAUSE]
        scene_count = len({capture.path.name for capture in holdout.captures})
        has_enough_frames = holdout.windows and present_count >= MIN_HOLDOUT_COMPLETENESS * official_count
        if not has_enough_frames or scene_count < len(self.list_scenes(HOLDOUT)):
            raise UserError(
                f"Only {present_count:,} of the holdout's {official_count:,} frames, in {scene_count} of its "
                "scenes, have an image, depth and normals. "
                f"First run `core data download hypersim {self.root} --split test`."
            )


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the data set."""
    return [Hypersim]
