"""Windows from a table of video segments. Splits share no scene."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs

from core.captures import Capture
from core.config import DataConfig
from core.errors import UserError
from core.extension import (
    ALL,
    TEST,
    TRAIN,
    VALIDATION,
    Clip,
    Dataset,
    ReaderLookup,
    VideoDataset,
    select_evenly_spaced,
)
from core.plugin import hookimpl
from core.records import LabelledViews, VideoWindow, Window
from core.retrieval import read_overlap_labels, retrieve_context_frames
from plugins.datasets.video_segments.cache import LatentCache
from plugins.datasets.video_segments.example import TABLE, write_example_dataset
from plugins.datasets.video_segments.scenes import FRAMES, LABELS, POSES, Scene, SegmentsConfig
from plugins.datasets.video_segments.table import Segment, read_segments

SCENE_CACHE_SIZE = 256


class VideoSegments(VideoDataset):
    """Your own posed videos: frames/, jsons/ and a CSV of segments."""

    name = "video_segments"
    Config = SegmentsConfig

    def __init__(self, data: DataConfig, config: Any = None, registry: ReaderLookup | None = None) -> None:
        super().__init__(data, config, registry)
        if data.path is None:
            raise UserError("The 'video_segments' data set needs --data PATH.")
        path = Path(data.path)
        self._root, table = (path, path / TABLE) if path.is_dir() else (path.parent, path)
        self._cache = LatentCache(self._root / "latents", data) if self.config.cached_latents else None
        segments = read_segments(table)
        self._first_frames = {segment.scene: segment.start for segment in reversed(segments)}
        self._get_scene = lru_cache(SCENE_CACHE_SIZE)(self._open_scene)

        split_by_scene = {}
        for position, scene in enumerate(sorted(self._first_frames)):
            for required_path in (self._root / FRAMES / scene, self._root / POSES / f"{scene}.json"):
                if not required_path.exists():
                    raise UserError(f"{table} lists the scene '{scene}', but {required_path} does not exist.")
            split_by_scene[scene] = {1: VALIDATION, 2: TEST}.get(position % self.config.hold_out_every, TRAIN)
        self._splits: dict[str, list[Segment]] = {split: [] for split in (TRAIN, VALIDATION, TEST, ALL)}
        self._skipped = dict.fromkeys(self._splits, 0)
        for segment in segments:
            targets = self._get_target_indices(segment)
            for split in (split_by_scene[segment.scene], ALL):
                if max(1, segment.start) <= targets[0] and targets[-1] <= segment.end:
                    self._splits[split].append(segment)
                else:
                    self._skipped[split] += 1

    @classmethod
    def recognises(cls, path: Path, registry: ReaderLookup) -> bool:
        """Accept a directory that contains frames and poses, or a CSV file in such a directory."""
        root = path.parent if path.suffix.lower() == ".csv" else path
        return (root / FRAMES).is_dir() and (root / POSES).is_dir()

    @classmethod
    def write_example(cls, directory: Path, views: LabelledViews) -> Path | None:
        """Write procedural rooms instead of `views`, whose intrinsics this layout cannot store."""
        return write_example_dataset(directory)

    def sizes(self) -> dict[str, int]:
        """Return the number of segments in each split."""
        return {split: len(segments) for split, segments in self._splits.items()}

    def skipped(self, split: str) -> Mapping[str, int]:
        """Count the segments that cannot be windows."""
        count = self._skipped[split]
        return {"too short for the targets, or with no earlier frame": count} if count else {}

    def sample_captures(self, limit: int) -> Mapping[str, Capture]:
        """Return one segment of each of a few scenes."""
        segments = select_evenly_spaced(
            list({segment.scene: segment for segment in self._splits[ALL]}.values()), limit
        )
        return {
            scene: self._get_scene(scene).build_capture(range(start, end + 1)) for _, scene, start, end in segments
        }

    def scene_name(self, split: str, index: int) -> str:
        """Return the segment's scene."""
        return self._splits[split][index].scene

    def clip(self, split: str, index: int) -> Clip:
        """Return the scene up to the segment's end."""
        segment = self._splits[split][index]
        scene = self._get_scene(segment.scene)
        return Clip(
            scene.get_cameras(range(segment.end + 1), self.data.image_size),
            self._get_target_indices(segment),
            scene.read_frames,
        )

    def window(self, split: str, index: int) -> Window:
        """Use the cached context, or else retrieve it from the earlier frames that the overlap labels list."""
        segment = self._splits[split][index]
        if self._cache:
            window = self.window_with_context(split, index, self._cache.get_context_indices(segment))
            return attrs.evolve(window, context_latents=self._cache.load_context_latents(segment))
        labels_directory = self._root / LABELS / segment.scene
        if not labels_directory.is_dir():
            return super().window(split, index)
        clip, count = self.clip(split, index), self.data.context_views
        overlapping = {other for frame in clip.targets for other in read_overlap_labels(labels_directory, frame)}
        recent = range(clip.targets.start)[-count:]
        candidates = sorted({*recent, *(frame for frame in overlapping if 0 <= frame < clip.targets.start)})
        selected = retrieve_context_frames(
            clip.cameras.select(clip.targets), clip.cameras.select(candidates), count
        )
        return self.read_window(clip, split, [candidates[position] for position in selected])

    def window_with_context(self, split: str, index: int, context: Sequence[int]) -> VideoWindow:
        """Add the cached target latents, which do not depend on `context`."""
        window = self.read_window(self.clip(split, index), split, context)
        return (
            attrs.evolve(window, latents=self._cache.load_target_latents(self._splits[split][index]))
            if self._cache
            else window
        )

    def _get_target_indices(self, segment: Segment) -> range:
        if self._cache:
            return self._cache.get_target_indices(segment)
        count = self.data.target_views
        stride = self.config.stride or max(1, (segment.end - segment.start) // count)
        return range(segment.end - (count - 1) * stride, segment.end + 1, stride)

    def _open_scene(self, name: str) -> Scene:
        return Scene(self._root, name, self._first_frames[name], self.config)


@hookimpl
def scene_state_datasets() -> list[type[Dataset]]:
    """Register the data set."""
    return [VideoSegments]
