"""Recognizes the input of a reconstruction, and turns it into posed frames."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np
import xxhash

from core.captures import Capture, ExcludedFrame, Frame
from core.errors import UserError
from core.io import compute_file_checksum
from core.io.pycolmap_process import require_pycolmap
from core.reconstruction.defaults import MAX_IMAGE_COUNT
from core.reconstruction.photographs import PHOTOGRAPH_SUFFIXES, list_photographs, prepare_photographs
from core.reconstruction.poses import estimate_poses
from core.reconstruction.video_frames import VIDEO_SUFFIXES, extract_video_frames
from core.registry import Registry, open_capture

type PosedFrames = tuple[Sequence[Frame], Sequence[ExcludedFrame]]


@attrs.frozen
class CaptureSource:
    """A capture, whose poses, world frame and splits are kept."""

    capture: Capture

    def compute_checksum(self) -> str:
        """Return a checksum of everything that `load_frames` and the decoding of its result depend on."""
        checksum = xxhash.xxh3_128()
        for frame in self.capture.frames:
            lens, paths = frame.lens, (frame.image, frame.mask, frame.dynamic_mask)
            numbers = [frame.camera_to_world, lens.intrinsics, lens.height, lens.width, lens.distortion]
            checksum.update(np.concatenate([*numbers, lens.fisheye, lens.r8_coefficient], axis=None).tobytes())
            files = [path and path.is_file() and compute_file_checksum(path) for path in paths]
            checksum.update(ascii([frame.name, sorted(frame.splits or ()), files]).encode())
        return checksum.hexdigest()

    def load_frames(self, temporary_directory: Path, max_pixels: int) -> PosedFrames:
        """Return the capture's frames, and those that its reader left out."""
        return self.capture.frames, self.capture.list_excluded_frames()


@attrs.frozen
class PhotographSource:
    """Image files without poses."""

    paths: Sequence[Path]

    def compute_checksum(self) -> str:
        """Return a checksum of the names and contents of the files."""
        files = [(path.name, compute_file_checksum(path)) for path in self.paths]
        return xxhash.xxh3_128_hexdigest(ascii(files).encode())

    def load_frames(self, temporary_directory: Path, max_pixels: int) -> PosedFrames:
        """Return the posed photographs, reduced to `max_pixels` in `temporary_directory`, and the others."""
        images, unreadable = prepare_photographs(self.paths, temporary_directory, max_pixels)
        frames, unposed = estimate_poses(images)
        return frames, [*unreadable, *unposed]


@attrs.frozen
class VideoSource:
    """A video, of which at most `frame_count` frames are used."""

    path: Path
    frame_count: int | None

    def compute_checksum(self) -> str:
        """Return a checksum of the file and `frame_count`."""
        return f"{compute_file_checksum(self.path)}/{self.frame_count}"

    def load_frames(self, temporary_directory: Path, max_pixels: int) -> PosedFrames:
        """Return the posed frames, reduced to `max_pixels` in `temporary_directory`, and the unposed ones."""
        return estimate_poses(extract_video_frames(self.path, temporary_directory, max_pixels, self.frame_count))


type Source = CaptureSource | PhotographSource | VideoSource


def open_source(path: Path, video_frames: int | None, pose_convention: str | None, registry: Registry) -> Source:
    """Return the source at `path` without decoding an image. Refuse an option that does not apply to it."""
    if not path.exists():
        raise UserError(f"The input {path} does not exist.")
    is_video = path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES
    if video_frames is not None and not is_video:
        raise UserError(f"--video-frames applies to a video, and {path} is not one.")
    if not is_video and registry.find_reader(path):
        capture = open_capture(path, pose_convention=pose_convention, registry=registry)
        _require_image_count(path, len(capture.frames))
        return CaptureSource(capture)

    paths = list_photographs(path) if path.is_dir() else []
    if not (is_video or paths):
        raise UserError(
            f"{path} is not a capture, a directory of photographs ({' '.join(PHOTOGRAPH_SUFFIXES)}) "
            f"or a video file ({' '.join(VIDEO_SUFFIXES)})."
        )
    if pose_convention:
        raise UserError(f"--pose-convention applies to a capture with poses, and {path} has none.")
    _require_image_count(path, len(paths))
    require_pycolmap("Pose estimation")
    return VideoSource(path, video_frames) if is_video else PhotographSource(paths)


def _require_image_count(path: Path, count: int) -> None:
    if count > MAX_IMAGE_COUNT:
        raise UserError(f"{path} has {count:,} images, and the limit is {MAX_IMAGE_COUNT:,}. Use a subset.")
