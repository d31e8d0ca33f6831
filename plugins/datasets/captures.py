"""The data set of one capture, or of a directory of captures."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np

from core.captures import Alignment, Capture, Frame, align_frame, decode_frame, write_capture
from core.config import DataConfig
from core.data_validation import validate_capture, validate_depth_labels
from core.errors import UserError
from core.extension import ALL, TEST, TRAIN, VALIDATION, CaptureReader, Dataset, ReaderLookup, select_evenly_spaced
from core.geometry import compute_size_with_area
from core.io import compute_file_checksum
from core.plugin import hookimpl
from core.records import LabelledViews, Window
from core.registry import Registry, open_capture
from plugins.datasets.capture_windows import CaptureWindows
from plugins.datasets.sequences import SequenceDataset, WindowSelection

# The cache of decoded images, which overlapping windows and later epochs share.
CACHE_BYTES, BYTES_PER_PIXEL = 256 * 2**20, 13


@attrs.frozen(kw_only=True)
class CapturesConfig:
    """The construction of windows from frames in name order."""

    # Frames between consecutive views of a window.
    spacing: int = attrs.field(default=1, validator=attrs.validators.ge(1))
    # Validation takes one capture in this many or, from a single capture, one frame in this many.
    hold_out_every: int = attrs.field(default=8, validator=attrs.validators.ge(2))
    # False skips the tests of poses, depth labels and borders, for a large collection that is known to be clean.
    validate_frames: bool = True


def _list_capture_paths(path: Path, registry: ReaderLookup) -> list[Path]:
    if registry.find_reader(path):
        return [path]
    return [directory for directory in sorted(path.glob("*/")) if registry.find_reader(directory)]


def _compute_frame_id(frame: Frame) -> str:
    """Identify a frame by its content, so that the ID survives a rename."""
    if frame.image and frame.has_plain_image:
        return compute_file_checksum(frame.image)
    return f"{frame.name} {frame.camera_to_world[:3, 3].tolist()}"


class Captures(SequenceDataset):
    """Your own posed images: one capture, or a directory of them."""

    name = "captures"
    Config = CapturesConfig
    is_fallback = True

    def __init__(self, data: DataConfig, config: Any = None, registry: ReaderLookup | None = None) -> None:
        super().__init__(data, config, registry)
        pixel_count = max(prod(data.image_size), prod(data.target_size(TRAIN)))
        self._decoder = lru_cache(CACHE_BYTES // (BYTES_PER_PIXEL * pixel_count))(decode_frame)
        self._get_frame_id = cache(_compute_frame_id)
        self._registry = registry or Registry()
        self._uses_native_aspect = False
        self._skipped = Counter[str]()
        self._scenes = [self._open_scene(path) for path in _list_capture_paths(self.root, self._registry)]
        self._splits = self._build_splits()

    @classmethod
    def recognises(cls, path: Path, registry: ReaderLookup) -> bool:
        """Return whether a reader recognizes `path` or one of its subdirectories."""
        return bool(_list_capture_paths(path, registry))

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write one transforms.json capture."""
        return write_capture(directory, views)

    def sizes(self) -> dict[str, int]:
        """Return the number of windows in each split. `test` exists only where a capture declares it."""
        return {split: len(windows) for split, windows in self._splits.items() if windows or split != TEST}

    def choose(self, split: str, index: int) -> WindowSelection:
        """Return the frames of window `index` of `split`."""
        return self._splits[split][index]

    def reader_of(self, capture: Capture) -> CaptureReader:
        """Return the reader that recognizes `capture`."""
        reader = self._registry.find_reader(capture.path)
        assert reader is not None
        return reader()

    def skipped(self, split: str) -> Mapping[str, int]:
        """Count the frames and captures that were left out, by cause. They are left out of every split."""
        return +self._skipped

    def sample_captures(self, limit: int) -> Mapping[str, Capture]:
        """Return up to `limit` evenly spaced captures, with the frames that passed validation."""
        return {scene.scene: scene.capture for scene in select_evenly_spaced(self._scenes, limit)}

    def with_native_aspect(self) -> Self:
        """Return a view of the data set whose windows keep their aspect ratio, at the area of `data.image_size`."""
        dataset = copy.copy(self)
        dataset._uses_native_aspect, dataset._splits = True, dict(self._splits)
        return dataset

    def describe_splits(self) -> dict[str, dict[str, list[str]]]:
        """Return, by scene, the IDs of the frames that training may read and of the validation targets."""
        frames: dict[str, dict[str, list[Frame]]] = {TRAIN: {}, VALIDATION: defaultdict(list)}
        for window in self._splits[TRAIN]:
            if window.scene not in frames[TRAIN]:
                frames[TRAIN][window.scene] = list(window.sequence)
        for window in self._splits[VALIDATION]:
            frames[VALIDATION][window.scene] += window.target
        return {
            split: {scene: sorted(set(map(self._get_frame_id, used))) for scene, used in scenes.items()}
            for split, scenes in frames.items()
        }

    def restore_validation_split(self, recorded: Mapping[str, Mapping[str, Sequence[str]]]) -> None:
        """Rebuild the validation split from the frames that `recorded`, a `describe_splits` result, held out."""
        training_ids, validation_ids = (
            {i for ids in recorded[split].values() for i in ids} for split in (TRAIN, VALIDATION)
        )
        validation_ids -= training_ids
        windows = []
        # Of scenes with identical frames, the one with the recorded name claims them.
        for scene in sorted(self._scenes, key=lambda scene: scene.scene not in recorded[VALIDATION]):
            ids = {frame: self._get_frame_id(frame) for frame in scene.capture.frames}
            targets = {frame for frame, frame_id in ids.items() if frame_id in validation_ids}
            validation_ids.difference_update(ids.values())
            if training_ids.isdisjoint(ids.values()) and not scene.declares_splits:
                windows += [window for window in scene.build_sliding_windows() if targets.issuperset(window.target)]
            else:
                windows += scene.build_held_out_windows([frame for frame in ids if frame in targets])
        self._splits[VALIDATION] = windows

    def _open_scene(self, path: Path) -> CaptureWindows:
        capture = open_capture(path, pose_convention=self.data.pose_convention, registry=self._registry)
        frames, excluded = capture.frames, capture.list_excluded_frames()
        if self.config.validate_frames:
            validation = validate_capture(capture, metric=self.data.metric)
            validate_depth_labels(validation.frames, validation.points)
            frames, excluded = validation.frames, validation.excluded
            self._has_masked_pixels |= validation.has_masked_pixels
        self._skipped.update(f"frames ({frame.cause})" for frame in excluded)
        self._skipped.update(capture.skipped)
        capture = attrs.evolve(capture, frames=frames, absent=(), excluded=excluded)
        return CaptureWindows(
            (path if path.is_dir() else path.parent).name, capture, self.data, self.config.spacing
        )

    def _build_splits(self) -> dict[str, list[WindowSelection]]:
        splits: dict[str, list[WindowSelection]] = {ALL: [], TRAIN: [], VALIDATION: [], TEST: []}
        training_windows = {}
        for scene in self._scenes:
            sliding = scene.build_sliding_windows()
            held_out = {
                split: scene.build_held_out_windows(scene.list_frames(split)) for split in (VALIDATION, TEST)
            }
            splits[VALIDATION] += held_out[VALIDATION]
            splits[TEST] += held_out[TEST]
            # A run that has not seen a capture is scored on the frames that the capture itself holds out, if any.
            splits[ALL] += (scored := held_out[TEST] or held_out[VALIDATION] or sliding)
            self._skipped["captures shorter than a window"] += not scored
            if sliding:
                training_windows[scene] = sliding
        if not splits[ALL]:
            raise UserError(
                f"A window takes {self.data.context_views} context and {self.data.target_views} target frames, "
                f"{self.config.spacing} apart, and no capture in {self.data.path} has that many usable frames."
            )
        undeclared = [scene for scene in training_windows if not scene.declares_splits]
        for scene in undeclared[1 :: self.config.hold_out_every]:
            splits[VALIDATION] += training_windows.pop(scene)
        if training_windows and not splits[VALIDATION]:
            scene = next(iter(undeclared or training_windows))
            targets = scene.select_held_out_frames(self.config.hold_out_every)
            training_windows[scene] = scene.build_sliding_windows(targets)
            splits[VALIDATION] = scene.build_held_out_windows(targets)
        splits[TRAIN] = [window for windows in training_windows.values() for window in windows]
        return splits

    def _prepare_copies(self, selection: WindowSelection, copies: dict[Frame, Frame]) -> dict[Frame, Frame]:
        """Reapply the border, and the pose convention or shared position where the stored pose is unchanged."""
        stored_frames = self.reader_of(selection.capture).read(selection.capture.path).frames
        stored_poses = {frame.number: frame.camera_to_world for frame in stored_frames}
        prepared = {}
        for frame, reread in copies.items():
            is_unchanged = np.array_equal(reread.camera_to_world, stored_poses[frame.number])
            pose = (frame if is_unchanged else reread).camera_to_world
            prepared[frame] = attrs.evolve(reread, camera_to_world=pose, interior_mask=frame.interior_mask)
        return prepared

    def _get_image_sizes(self, split: str, selection: WindowSelection) -> tuple[tuple[int, int], tuple[int, int]]:
        sizes = super()._get_image_sizes(split, selection)
        if not self._uses_native_aspect:
            return sizes
        context_lens, target_lens = selection.context[0].lens, selection.target[0].lens
        return (
            compute_size_with_area(context_lens.height, context_lens.width, prod(sizes[0])),
            compute_size_with_area(target_lens.height, target_lens.width, prod(sizes[1])),
        )

    def _load_window(self, split: str, selection: WindowSelection) -> Window:
        """Align the context and the targets separately, so that nothing of a target affects the context."""
        context, target = selection.context, selection.target
        aligned = selection._replace(
            context=list(map(align_frame, context, Alignment.for_source_views(context))),
            target=[align_frame(frame, Alignment.for_target_view(frame, target[0])) for frame in target],
        )
        return super()._load_window(split, aligned)


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the data set."""
    return [Captures]
