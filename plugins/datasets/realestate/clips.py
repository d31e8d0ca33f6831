"""Read clips from camera text files with image files, or from pixelSplat's chunks."""

import io
import os
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from PIL import Image

from core.captures import (
    Capture,
    Convention,
    Frame,
    Lens,
    are_poses,
    open_image,
    to_homogeneous,
    to_rgb,
    validate_frame_count,
)
from core.errors import UserError
from plugins.datasets.text import read_numbered_lines

CONVENTION = Convention(world_to_camera=True)
# fx, fy, cx and cy as fractions of the width and height, two unused values, and a 3x4 world-to-camera matrix.
CAMERA_VALUE_COUNT = 18
# Larger values indicate intrinsics in pixels.
MAX_NORMALIZED_FOCAL_LENGTH, MAX_NORMALIZED_PRINCIPAL_POINT = 20, 2
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


@attrs.frozen(eq=False)
class ClipFrame(Frame):
    """A frame that is resized as in the published protocol: Lanczos filtering, then an optional center crop."""

    # The bytes of the image file, for a frame that is stored in a chunk.
    encoded_image: torch.Tensor | None = attrs.field(default=None, kw_only=True)
    center_crop: bool = attrs.field(default=False, kw_only=True)

    def get_intrinsics(self, size: tuple[int, int]) -> np.ndarray:
        """Return the exact intrinsics, in pixels, of the image at `size` (height, width)."""
        resized_size, (top, left) = self._compute_crop(size)
        return np.asarray(self.lens.get_intrinsics(*resized_size) - [[0, 0, left], [0, 0, top], [0, 0, 0]])

    def read_rgb(self, size: tuple[int, int]) -> np.ndarray:
        """Return RGB in [0, 1] at `size` (height, width), resized in 8 bits as the protocol does."""
        resized_size, (top, left) = self._compute_crop(size)
        with _open_frame_image(self.image, self.name, self.encoded_image) as image:
            resized = to_rgb(image).resize(resized_size[::-1], Image.Resampling.LANCZOS)
        return np.asarray(resized, np.float32)[top : top + size[0], left : left + size[1]] / 255

    def _compute_crop(self, size: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the size to resize to, and the (top, left) offset of the crop."""
        scale = max(size[0] / self.lens.height, size[1] / self.lens.width)
        resized = (round(self.lens.height * scale), round(self.lens.width * scale)) if self.center_crop else size
        return resized, ((resized[0] - size[0]) // 2, (resized[1] - size[1]) // 2)


class Clip(NamedTuple):
    """A clip as stored. Each of `images` is a path, the bytes of an image file, or None if it is missing."""

    path: Path
    key: str
    video_url: str
    frame_names: Sequence[str]
    cameras: np.ndarray
    images: Sequence[Path | torch.Tensor | None]

    def to_capture(self, *, center_crop: bool) -> Capture:
        """Convert the frames that have an image. A frame's number is its index in the whole clip."""
        matrices = self.cameras[:, 6:].reshape(-1, 3, 4)
        if not (valid_mask := are_poses(matrices)).all():
            cause = "the last 12 values are not a rotation and a translation."
            raise self._build_error(int(valid_mask.argmin()), cause)
        poses, lenses, frames = CONVENTION.read(to_homogeneous(matrices)), dict[bytes, Lens](), list[Frame]()
        missing_names = []
        for number, (name, image) in enumerate(zip(self.frame_names, self.images, strict=True)):
            if image is None:
                missing_names.append(name)
                continue
            path, encoded_image = (image, None) if isinstance(image, Path) else (self.path, image)
            if not frames:
                with _open_frame_image(path, name, encoded_image) as first_image:
                    size = first_image.height, first_image.width
            if (lens_key := self.cameras[number, :4].tobytes()) not in lenses:
                lenses[lens_key] = self._build_lens(number, *size)
            pose, lens = poses[number], lenses[lens_key]
            frames.append(
                ClipFrame(number, name, pose, lens, path, encoded_image=encoded_image, center_crop=center_crop)
            )
        return Capture(self.path, tuple(frames), tuple(missing_names), convention=CONVENTION)

    def _build_lens(self, number: int, height: int, width: int) -> Lens:
        fx, fy, cx, cy = self.cameras[number, :4]
        if max(fx, fy) > MAX_NORMALIZED_FOCAL_LENGTH or max(cx, cy) > MAX_NORMALIZED_PRINCIPAL_POINT:
            raise self._build_error(
                number,
                f"fx, fy, cx and cy are {fx:g}, {fy:g}, {cx:g} and {cy:g}, which suggests pixel units. "
                "Divide fx and cx by the image width, and fy and cy by the height.",
            )
        try:
            return Lens(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]) * [[width], [height], [1]], height, width)
        except ValueError as error:
            raise self._build_error(number, str(error)) from None

    def _build_error(self, number: int, cause: str) -> UserError:
        return UserError(f"Frame {number} of the clip {self.key} in {self.path}: {cause}")


def _open_frame_image(
    path: Path | None, name: str, encoded_image: torch.Tensor | None
) -> AbstractContextManager[Image.Image]:
    if encoded_image is None:
        return open_image(str(path))
    return open_image(f"{name} in {path}", io.BytesIO(encoded_image.numpy().data))


def read_text_clip(path: Path) -> Clip:
    """Read a camera file: a video URL, then one line per frame, whose image file is named by its timestamp."""
    lines = read_numbered_lines(path)
    video_url = lines.pop(0)[1] if lines and len(lines[0][1].split()) == 1 else ""
    validate_frame_count(path, len(lines))
    timestamps, cameras = [], []
    for line_number, line in lines:
        timestamp, *values = line.split()
        try:
            if len(values) != CAMERA_VALUE_COUNT:
                raise ValueError(
                    f"expected {1 + CAMERA_VALUE_COUNT} space-separated numbers, got {1 + len(values)}"
                )
            timestamps.append(str(int(timestamp)))
            cameras.append(list(map(float, values)))
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}.") from None
    if not timestamps:
        raise UserError(f"{path} lists no camera.")
    image_paths = _find_image_paths(path)
    images = [image_paths.get(timestamp) for timestamp in timestamps]
    names = [image.name if image else timestamp for timestamp, image in zip(timestamps, images, strict=True)]
    return Clip(path, path.stem, video_url, names, np.array(cameras), images)


def _find_image_paths(camera_path: Path) -> dict[str, Path]:
    """Return a camera file's images, by timestamp without leading zeros."""
    split = Path(os.path.abspath(camera_path)).parent  # noqa: PTH100 - symbolic links must not be resolved.
    parents = (split, split.parent / "frames", split.parent / "frames" / split.name)
    directory = next(filter(Path.is_dir, (parent / camera_path.stem for parent in parents)), None)
    paths = sorted(directory.iterdir(), reverse=True) if directory else []
    return {path.stem.lstrip("0") or "0": path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES}


@lru_cache(maxsize=8)
def read_chunk(path: Path) -> dict[str, Clip]:
    """Return a chunk's clips by key. Only tensors and primitives are unpickled, and images are memory-mapped."""
    try:
        records = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} was not loaded: it contains objects other than tensors and primitives.") from None
    except (RuntimeError, ValueError, EOFError, OSError) as error:
        raise UserError(f"Cannot read the chunk {path}: {str(error).split('. ')[0]}.") from None
    if not (isinstance(records, list) and all(map(_is_valid_clip, records))):
        raise UserError(
            f"{path} is not a chunk. Expected a list of clips, each with a `key`, `cameras` of shape "
            f"(frames, {CAMERA_VALUE_COUNT}), and `images` with one uint8 tensor of file bytes per frame."
        )
    clips = {}
    for clip in records:
        key, images = clip["key"], clip["images"]
        validate_frame_count(path, len(images))
        names = [f"{key}/{number}" for number in range(len(images))]
        clips[key] = Clip(path, key, str(clip.get("url", "")), names, clip["cameras"].double().numpy(), images)
    return clips


def _is_valid_clip(clip: Any) -> bool:
    if not (isinstance(clip, dict) and isinstance(clip.get("key"), str) and isinstance(clip.get("images"), list)):
        return False
    cameras, images = clip.get("cameras"), clip["images"]
    are_bytes = all(isinstance(i, torch.Tensor) and i.dtype == torch.uint8 and i.ndim == 1 for i in images)
    return are_bytes and isinstance(cameras, torch.Tensor) and cameras.shape == (len(images), CAMERA_VALUE_COUNT)
