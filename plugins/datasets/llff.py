"""The reader for LLFF's poses_bounds.npy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from core.captures import (
    INVALID_POSE,
    LOST_POSE,
    Capture,
    ExcludedFrame,
    Frame,
    are_poses,
    build_lens,
    copy_frame_files,
    find_image_directory,
    find_mask,
    list_images,
    perturb_pose,
    require_mostly_valid_poses,
    to_homogeneous,
    validate_frame_count,
)
from core.errors import UserError
from core.extension import CaptureReader
from core.plugin import hookimpl
from plugins.datasets.colmap import ColmapReader
from plugins.datasets.transforms import TransformsReader

FILE_NAME = "poses_bounds.npy"
# A row is the 3x5 matrix [rotation | position | (height, width, focal length)], then a near and a far depth.
ROW_LENGTH = 17
# LLFF's camera axes are (down, right, back). Right-multiplying a pose converts to OpenCV's, and back.
AXIS_SWAP = np.array([[0.0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])


class LlffReader(CaptureReader):
    """LLFF's poses_bounds.npy, beside its images directory."""

    name = "llff"

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Accept the file, or its directory unless that has a format that also stores distortion and names."""
        if path.is_dir() and (ColmapReader.recognises(path) or TransformsReader.recognises(path)):
            return False
        return (file := _get_file(path)).name == FILE_NAME and file.is_file()

    def write_altered(self, capture: Capture, frames: Sequence[Frame], directory: Path) -> Path | None:
        """Write the frames of `capture`, of which only `frames` have new images and poses."""
        rows = _read_rows(_get_file(capture.path))
        for frame in capture.frames:
            copy_frame_files(frame, directory, frame in frames)
        for frame in frames:
            rows[frame.number] = _encode_row(perturb_pose(frame, capture), *rows[frame.number, 4:15:5])
        np.save(directory / FILE_NAME, rows[[frame.number for frame in capture.frames]])
        return directory

    def read(self, path: Path) -> Capture:
        """Pair the rows with the images in lexicographic name order, as LLFF does."""
        file = _get_file(path)
        rows, image_directory = _read_rows(file), find_image_directory(file.parent)
        images = list_images(image_directory) if image_directory else []
        if len(images) != len(rows):
            raise UserError(
                f"{file} has {len(rows)} poses, but {image_directory or file.parent / 'images'} has {len(images)} "
                "images. The format pairs them by order, so the counts must be equal."
            )
        frames, excluded = [], []
        for number, (matrix, image) in enumerate(zip(rows[:, :15].reshape(-1, 3, 5), images, strict=True)):
            if not np.isfinite(matrix).all():
                excluded.append(ExcludedFrame(image.name, LOST_POSE, "it is not finite", number))
            elif not are_poses(pose := to_homogeneous(matrix[:, :4]) @ AXIS_SWAP):
                excluded.append(ExcludedFrame(image.name, INVALID_POSE, "its 3x3 block is not a rotation", number))
            else:
                height, width, focal_length = matrix[:, 4].tolist()
                try:
                    lens = build_lens(
                        (focal_length, focal_length, width / 2, height / 2), round(height), round(width)
                    )
                except ValueError as error:
                    raise UserError(f"Row {number} of {file}: {error}") from None
                frames.append(Frame(number, image.name, pose, lens, image, mask=find_mask(file.parent, image.name)))
        return require_mostly_valid_poses(Capture(file, tuple(frames), excluded=tuple(excluded)))


def _get_file(path: Path) -> Path:
    return path / FILE_NAME if path.is_dir() else path


def _read_rows(file: Path) -> np.ndarray:
    try:
        rows = np.lib.format.open_memmap(file, "r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read the array {file}: {error}.") from None
    if rows.ndim != 2 or rows.shape[1] != ROW_LENGTH or rows.dtype.kind != "f" or not len(rows):
        raise UserError(f"{file} must hold floats of shape (frames, {ROW_LENGTH}), got {rows.dtype} {rows.shape}.")
    validate_frame_count(file, len(rows))
    return np.array(rows, np.float64)


def _encode_row(camera_to_world: np.ndarray, height: float, width: float, focal_length: float) -> np.ndarray:
    matrix = np.column_stack([(camera_to_world @ AXIS_SWAP)[:3], (height, width, focal_length)])
    return np.append(matrix, (0, np.inf))


@hookimpl
def scene_state_readers() -> list[type[CaptureReader]]:
    """Register the reader."""
    return [LlffReader]
