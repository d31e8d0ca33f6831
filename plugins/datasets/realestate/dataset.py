"""RealEstate10K and ACID windows, and the published test protocol."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np
from attrs.validators import ge, gt, le

from core.captures import Capture
from core.config import DataConfig
from core.errors import UserError, format_counts
from core.extension import (
    TEST,
    TRAIN,
    VALIDATION,
    CaptureReader,
    Dataset,
    ReaderLookup,
    SplitFrames,
    select_evenly_spaced,
)
from core.plugin import hookimpl
from core.progress import progress_bar
from core.randomness import generator
from core.records import LabelledViews
from plugins.datasets.realestate.clips import Clip, read_chunk, read_text_clip
from plugins.datasets.realestate.index import INDEX_PATTERN, IndexEntry, find_index, read_index, read_json_object
from plugins.datasets.realestate.reader import ClipReader, write_text_clip
from plugins.datasets.sequences import SequenceDataset, WindowSelection

PROTOCOL_SIZE, PROTOCOL_FRAME_SIZE = (256, 256), (360, 640)
MAX_FIELD_OF_VIEW_DEGREES, MIN_BASELINE = 100, 1e-3
# The number of clips in train/ per validation clip, at least.
MIN_CLIPS_PER_VALIDATION_CLIP = 5


@attrs.frozen(kw_only=True)
class RealEstateConfig:
    """The selection of clips and windows."""

    # The evaluation index. The default is the evaluation_index*.json beside the splits that lists the test clips.
    index: str | None = None
    # The protocol skips test clips whose frames are not 360x640.
    any_frame_size: bool = False
    # Frames between a training window's first and last context view. The index's gaps are in [45, 136].
    min_gap: int = attrs.field(default=25, validator=gt(0))
    max_gap: int = attrs.field(default=136)
    windows_per_clip: int = attrs.field(default=16, validator=[ge(1), le(1024)])
    validation_clips: int = attrs.field(default=64, validator=ge(1))

    @max_gap.validator
    def _validate_max_gap(self, _: Any, max_gap: int) -> None:
        if max_gap < self.min_gap:
            raise ValueError(f"'max_gap' must be at least 'min_gap' ({self.min_gap}), got {max_gap}")


class UnusableClipError(Exception):
    """A clip yields no window. The message is its cause in `RealEstate.skipped`."""


class RealEstate(SequenceDataset):
    """RealEstate10K or ACID, as camera files with frames or as pixelSplat's chunks."""

    name = "realestate"
    Config = RealEstateConfig
    unseen_split = TEST
    presets: ClassVar[dict[str, Any]] = {
        "*": {"data": {"context_views": 2}},
        "smoke": {"data": {"image_size": [28, 28]}},
        "quick": {"data": {"image_size": [112, 112], "train_target_size": [56, 56]}},
        "main": {"data": {"image_size": [256, 256]}},
    }

    def __init__(self, data: DataConfig, config: Any = None, registry: ReaderLookup | None = None) -> None:
        super().__init__(data, config, registry)
        if data.metric:
            raise UserError("RealEstate10K and ACID poses have no metric scale. Omit --metric.")
        self._clip_paths = {split: _list_clips(self.root / split) for split in (TRAIN, TEST)}
        self._skip_causes = {split: dict[str, str]() for split in (TRAIN, VALIDATION, TEST)}
        self._validation_videos: set[str] = set()
        self._read_cached_clip = lru_cache(maxsize=8)(self._read_clip)

    @classmethod
    def recognises(cls, path: Path, registry: ReaderLookup) -> bool:
        """Return whether `path` has a train or test directory with chunks or camera files."""
        directories = (path / TRAIN, path / TEST)
        return any(any(d.glob("*.torch")) or any(map(ClipReader.recognises, d.glob("*.txt"))) for d in directories)

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write two training clips, one of which becomes the validation split."""
        count = views.views.cameras.count
        for key, frames in (("first", range(count // 2)), ("second", range(count // 2, count))):
            write_text_clip(directory / TRAIN / f"{key}.txt", views.views.select(frames))
        return directory

    def sizes(self) -> dict[str, int]:
        """Return the number of windows in each split. A test split without its index has none."""
        has_index = self.config.index or any(self.root.glob(INDEX_PATTERN))
        return {
            split: self._count_windows(split) if split != TEST or has_index else 0
            for split in (TRAIN, VALIDATION, TEST)
        }

    def size(self, split: str) -> int:
        """Return the number of windows in `split` alone, because counting the test split reads all its cameras."""
        return self._count_windows(split) or super().size(split)

    def settings(self, split: str) -> DataConfig:
        """Return the protocol's view counts and image size for the test split, and the run's otherwise."""
        if split != TEST:
            return self.data
        context, target = next(iter(self._test_entries.values()))
        return attrs.evolve(
            self.data, image_size=PROTOCOL_SIZE, context_views=len(context), target_views=len(target)
        )

    def choose(self, split: str, index: int) -> WindowSelection:
        """Return the index's frames for a test clip, and a seeded random sample otherwise."""
        if split == TEST:
            return self._select_test_window(key := self._test_keys[index], self._test_entries[key])
        if split == VALIDATION:
            return self._sample_window(self._validation_keys[index], 0)
        # Training clips are too numerous to validate in advance, so an unusable one is replaced by the next.
        for offset in range(len(self._training_keys)):
            key = self._training_keys[(index + offset) % len(self._training_keys)]
            try:
                if key not in self._skip_causes[TRAIN]:
                    if self._read_cached_clip(TRAIN, key)[0] in self._validation_videos:
                        raise UnusableClipError("clips of a video that validation uses")
                    return self._sample_window(key, index)
            except UnusableClipError as cause:
                self._skip_causes[TRAIN][key] = str(cause)
        raise UserError(f"{self.root} has no usable training clip: {format_counts(self.skipped(TRAIN))}.")

    def reader_of(self, capture: Capture) -> CaptureReader:
        """Return the reader of camera files."""
        return ClipReader()

    def skipped(self, split: str) -> Mapping[str, int]:
        """Count the skipped clips by cause. Training clips are counted when first read."""
        return Counter(self._skip_causes[split].values())

    def scene_name(self, split: str, index: int) -> str:
        """Return the key of the window's clip."""
        return self._test_keys[index] if split == TEST else super().scene_name(split, index)

    def target_numbers(self, split: str, index: int) -> Sequence[int] | None:
        """Return the frame indices of a test clip's targets."""
        return self._test_entries[self._test_keys[index]].target if split == TEST else None

    def sample_captures(self, limit: int) -> Mapping[str, Capture]:
        """Return the usable clips among `limit` evenly spaced ones."""
        clips, captures = [(split, key) for split, paths in self._clip_paths.items() for key in paths], {}
        for split, key in select_evenly_spaced(clips, limit):
            with suppress(UnusableClipError):
                captures[key] = self._read_cached_clip(split, key)[1]
        return captures

    def describe_splits(self) -> SplitFrames:
        """Return one ID per clip, because listing frames would read every camera file."""
        keys = {TRAIN: self._training_keys, VALIDATION: self._validation_keys}
        return {split: {key: [f"{self.name}/{key}"] for key in keys[split]} for split in keys}

    def restore_validation_split(self, recorded: SplitFrames) -> None:
        """Use the clips of `recorded[VALIDATION]` that still exist, even if others now sort before them."""
        keys = [key for key in self._clip_paths[TRAIN] if key in recorded[VALIDATION]]
        self._skip_causes[VALIDATION].clear()
        self._validation_videos.clear()
        self._validation_keys = self._select_validation_keys(keys, len(keys))
        self._training_keys = [key for key in self._clip_paths[TRAIN] if key not in recorded[VALIDATION]]

    def _count_windows(self, split: str) -> int:
        if split == TRAIN:
            return len(self._training_keys) * int(self.config.windows_per_clip)
        return len(self._validation_keys if split == VALIDATION else self._test_entries if split == TEST else ())

    @cached_property
    def _validation_keys(self) -> list[str]:
        """The first usable clips of train/, so that no model selection uses the test split."""
        keys = list(self._clip_paths[TRAIN])
        max_count = min(self.config.validation_clips, max(1, len(keys) // MIN_CLIPS_PER_VALIDATION_CLIP))
        return self._select_validation_keys(keys, max_count)

    def _select_validation_keys(self, keys: Sequence[str], max_count: int) -> list[str]:
        selected = []
        for key in keys:
            try:
                selected.append(self._sample_window(key, 0).scene)
                self._validation_videos.add(self._read_cached_clip(TRAIN, key)[0])
            except UnusableClipError as cause:
                self._skip_causes[VALIDATION][key] = str(cause)
            if len(selected) == max_count:
                break
        return selected

    @cached_property
    def _training_keys(self) -> list[str]:
        return list(self._clip_paths[TRAIN])[len(self._validation_keys) + len(self._skip_causes[VALIDATION]) :]

    @cached_property
    def _test_entries(self) -> dict[str, IndexEntry]:
        files, skipped, entries = self._clip_paths[TEST], self._skip_causes[TEST], {}
        if not files:
            return {}
        index = read_index(
            Path(self.config.index).expanduser() if self.config.index else find_index(self.root, files)
        )
        skipped |= {key: "clips in the index but not on disk" for key, e in index.items() if e and key not in files}
        with progress_bar("Reading test clips", len(files)) as bar:
            for key in files:
                try:
                    if (entry := index.get(key)) is None:
                        raise UnusableClipError(f"clips that are {'null' if key in index else 'not'} in the index")
                    self._select_test_window(key, entry)
                    entries[key] = entry
                except UnusableClipError as cause:
                    skipped[key] = str(cause)
                bar.advance()
        return entries

    @cached_property
    def _test_keys(self) -> list[str]:
        return list(self._test_entries)

    def _read_clip(self, split: str, key: str) -> tuple[str, Capture]:
        """Return a clip's video URL and its capture."""
        path = self._clip_paths[split][key]
        if not path.exists():
            raise UnusableClipError("clips whose chunk is not on disk")
        clip: Clip | None = read_chunk(path).get(key) if path.suffix == ".torch" else read_text_clip(path)
        if clip is None:
            raise UserError(f"{path} does not contain the clip {key}, which index.json assigns to it.")
        if all(image is None for image in clip.images):
            raise UnusableClipError("clips without frames")
        capture = clip.to_capture(center_crop=True)
        if (
            max(max(lens.field_of_view) for lens in {frame.lens for frame in capture.frames})
            > MAX_FIELD_OF_VIEW_DEGREES
        ):
            raise UnusableClipError(f"clips with a field of view above {MAX_FIELD_OF_VIEW_DEGREES} degrees")
        return clip.video_url or key, capture

    def _select_test_window(self, key: str, entry: IndexEntry) -> WindowSelection:
        capture = self._read_cached_clip(TEST, key)[1]
        frames, lens = {frame.number: frame for frame in capture.frames}, capture.frames[0].lens
        if not frames.keys() >= {*entry.context, *entry.target}:
            raise UnusableClipError("clips that lack a frame that the index names")
        if (lens.height, lens.width) != PROTOCOL_FRAME_SIZE and not self.config.any_frame_size:
            raise UnusableClipError("clips whose frames are not 360x640")
        context, target = ([frames[number] for number in numbers] for numbers in entry)
        if (
            len(context) == 2
            and np.linalg.norm((context[0].camera_to_world - context[1].camera_to_world)[:3, 3]) < MIN_BASELINE
        ):
            raise UnusableClipError(f"clips whose context views are under {MIN_BASELINE:g} apart")
        return WindowSelection(key, capture, context, target, capture.frames)

    def _sample_window(self, key: str, index: int) -> WindowSelection:
        """Space the context frames evenly over a random gap, and sample the targets from within it."""
        capture, view_count = (
            self._read_cached_clip(TRAIN, key)[1],
            self.data.context_views + self.data.target_views,
        )
        frames, rng = capture.frames, generator(0, index, f"realestate/{key}")
        if len(frames) < view_count:
            raise UnusableClipError("clips shorter than a window")
        min_gap, max_gap = np.clip((self.config.min_gap, self.config.max_gap), view_count - 1, len(frames) - 1)
        gap = rng.integers(min_gap, max_gap + 1)
        first = rng.integers(len(frames) - gap)
        context = first + np.linspace(0, gap, self.data.context_views).round().astype(int)
        target = rng.choice(
            np.setdiff1d(first + np.arange(gap + 1), context), self.data.target_views, replace=False
        )
        return WindowSelection(
            key, capture, [frames[n] for n in context], [frames[n] for n in sorted(target)], frames
        )


def _list_clips(directory: Path) -> dict[str, Path]:
    """Return each clip's path by key, sorted by path so that a sequential pass opens each chunk once."""
    if not (chunks := sorted(directory.glob("*.torch"))):
        return {path.stem: path for path in sorted(directory.glob("*.txt"))}
    if not (directory / "index.json").is_file():
        with progress_bar(f"Listing {directory}, which has no index.json", len(chunks)) as bar:
            paths_by_key: dict[str, Path] = {}
            for chunk in chunks:
                paths_by_key |= dict.fromkeys(sorted(read_chunk(chunk)), chunk)
                bar.advance()
        return paths_by_key
    names_and_keys = sorted(
        (Path(str(name)).name, key) for key, name in read_json_object(directory / "index.json").items()
    )
    paths = {name: directory / name for name in dict(names_and_keys)}
    return {key: paths[name] for name, key in names_and_keys}


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the data set."""
    return [RealEstate]
