"""Loads each frame of a capture at its own aspect ratio and resolution."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import attrs
import numpy as np
import torch

from core.captures.borders import detect_interior_mask
from core.captures.capture import frame_cameras, to_channels_first
from core.captures.frame import Frame
from core.captures.images import read_image_size
from core.captures.masks import MaskedImage
from core.errors import UserError
from core.progress import progress_bar
from core.records import Cameras, Views

DEFAULT_MAX_PIXELS = 512 * 512
# The most frames of one size that are compared to detect their border.
BORDER_SAMPLE_COUNT = 24
# The number of frames that are decoded ahead of the consumer of `iterate_frame_images`.
CHUNK_SIZE = 32
MAX_THREADS = 8


@attrs.frozen(eq=False)
class FrameImage:
    """The undistorted image of `frame`: uint8 `rgb` with channels last, and a boolean `valid_mask`.

    Where `valid_mask` is false, `rgb` is interpolated from the valid pixels and holds nothing of the file's.
    """

    frame: Frame
    rgb: np.ndarray
    valid_mask: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        """The height and width in pixels."""
        return self.rgb.shape[0], self.rgb.shape[1]

    @property
    def camera_to_world(self) -> np.ndarray:
        """The 4x4 pose, with OpenCV axes."""
        return self.frame.camera_to_world

    @property
    def intrinsics(self) -> np.ndarray:
        """The 3x3 pinhole matrix in pixels of `rgb`."""
        return self.frame.get_intrinsics(self.size)

    @property
    def cameras(self) -> Cameras:
        """The camera, as one view with batch size 1."""
        return frame_cameras([self.frame], self.size)

    @property
    def views(self) -> Views:
        """The float32 image and its camera, as one view with batch size 1."""
        return Views(to_channels_first([self.rgb]) / 255, self.cameras)


def limit_image_size(height: int, width: int, max_pixels: int) -> tuple[int, int]:
    """Return the largest size with the aspect ratio of `height` x `width` that has at most `max_pixels`."""
    scale = min(math.sqrt(max_pixels / (height * width)), 1)
    return max(int(height * scale), 1), max(int(width * scale), 1)


def create_thread_pool() -> ThreadPoolExecutor:
    """Return a pool for Pillow and OpenCV calls, which release the GIL, sized by torch's thread count."""
    return ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS))


def load_frame_images(frames: Sequence[Frame], max_pixels: int = DEFAULT_MAX_PIXELS) -> list[FrameImage]:
    """Decode `frames`, each at its own aspect ratio with at most `max_pixels` pixels, and never enlarged.

    The masks exclude what mask files and alpha channels mark, what undistortion leaves empty, and any border
    that the frames share. The `frame` of a result carries that border in its `interior_mask`.
    """
    return list(iterate_frame_images(frames, max_pixels))


def iterate_frame_images(frames: Sequence[Frame], max_pixels: int = DEFAULT_MAX_PIXELS) -> Iterator[FrameImage]:
    """Yield the results of `load_frame_images` in order, holding a bounded number of them in memory."""
    if max_pixels < 1:
        raise UserError(f"`max_pixels` must be at least 1, got {max_pixels}.")
    sizes = [limit_image_size(*_get_stored_size(frame), max_pixels) for frame in frames]
    indices_by_size = defaultdict(list)
    for index, size in enumerate(sizes):
        indices_by_size[size].append(index)
    # Samples for border detection are kept as bytes, so that no file is decoded twice.
    samples: dict[int, MaskedImage] = {}
    interior_masks: dict[tuple[int, int], np.ndarray | None] = {}

    def decode(index: int) -> MaskedImage:
        rgb, valid_mask = frames[index].decode_image(sizes[index])
        return MaskedImage(_to_uint8(rgb), valid_mask)

    def load(index: int) -> FrameImage:
        frame, (rgb, valid_mask) = frames[index], samples.pop(index) if index in samples else decode(index)
        if (interior_mask := interior_masks.get(sizes[index])) is not None:
            frame = attrs.evolve(frame, interior_mask=interior_mask)
        rgb, valid_mask = frame.rectify_image(MaskedImage(rgb.astype(np.float32) / 255, valid_mask))
        return FrameImage(frame, _to_uint8(rgb), valid_mask)

    with create_thread_pool() as pool, progress_bar("Decoding images", len(frames)) as bar:
        for size, indices in indices_by_size.items():
            sample_indices = indices[:: math.ceil(len(indices) / BORDER_SAMPLE_COUNT)]
            if len(sample_indices) > 1:
                samples.update(zip(sample_indices, pool.map(decode, sample_indices), strict=True))
                interior_masks[size] = detect_interior_mask([samples[index].rgb for index in sample_indices])
        for chunk in batched(range(len(frames)), CHUNK_SIZE):
            for image in pool.map(load, chunk):
                bar.advance()
                yield image


def _get_stored_size(frame: Frame) -> tuple[int, int]:
    """Return the size of the lens, rescaled to the file's resolution, since the file may be a resized copy."""
    height, width = frame.lens.height, frame.lens.width
    if frame.image is None or not frame.has_plain_image:
        return height, width
    short_side, long_side = sorted(read_image_size(frame.image))
    return (short_side, long_side) if height <= width else (long_side, short_side)


def _to_uint8(rgb: np.ndarray) -> np.ndarray:
    return np.asarray((rgb * 255 + 0.5).astype(np.uint8))
