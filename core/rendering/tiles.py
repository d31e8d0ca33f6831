"""Splits the pixels of a set of cameras into tiles of bounded size."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import attrs

from core.records import Cameras


@attrs.frozen(eq=False)
class CroppedCameras(Cameras):
    """Cameras for a rectangle of larger images. `bounds` are those images' edges in the rectangle's pixels."""

    bounds: tuple[int, int, int, int]

    @property
    def full_image_bounds(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom edges of the uncropped images."""
        return self.bounds


class Tile(NamedTuple):
    """The views, pixel rows and pixel columns that are rendered together."""

    views: slice
    rows: slice
    columns: slice

    def crop_cameras(self, cameras: Cameras) -> Cameras:
        """Return the cameras whose images are this tile of the images of `cameras`."""
        top, left = self.rows.start, self.columns.start
        height, width = self.rows.stop - top, self.columns.stop - left
        if self.views != slice(0, cameras.count):
            cameras = cameras.map(lambda tensor: tensor[:, self.views])
        if (height, width) == (cameras.height, cameras.width):
            return cameras
        intrinsics = cameras.intrinsics - cameras.intrinsics.new_tensor([[0, 0, left], [0, 0, top], [0, 0, 0]])
        bounds = (-left, -top, cameras.width - left, cameras.height - top)
        return CroppedCameras(cameras.camera_to_world, intrinsics, height, width, bounds)


def split_into_tiles(cameras: Cameras, max_pixels: int) -> Iterator[Tile]:
    """Cover the images with tiles of at most `max_pixels` pixels: whole views, else whole rows, else segments."""
    sizes = (cameras.count, cameras.height, cameras.width)
    strides = (cameras.height * cameras.width, cameras.width, 1)
    steps = (max(1, max_pixels // stride) for stride in strides)
    slices = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(sizes, steps, strict=True)
    )
    return map(Tile._make, product(*slices))
