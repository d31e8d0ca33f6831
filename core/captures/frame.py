"""One posed image of a capture, decoded on demand."""

from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np

from core.captures.depth_labels import remove_depth_sentinels
from core.captures.images import read_map, read_mask, read_stored_image, resize_invalid_mask
from core.captures.lens import Lens
from core.captures.masks import MaskedImage, fill_masked_pixels, resize_mask
from core.errors import UserError


class Labels(NamedTuple):
    """One frame's ground truth, as `LabelledViews` defines it. `normal` has its channels last."""

    depth: np.ndarray
    mask: np.ndarray
    normal: np.ndarray | None = None


@attrs.frozen(eq=False)
class Frame:
    """One camera, with OpenCV axes, and its files. `number` is its index in the capture's own list, from 0.

    A format whose files are not plain images overrides `read_rgb` and `read_labels`.
    Every `size` is (height, width) in pixels.
    """

    number: int
    name: str
    camera_to_world: np.ndarray
    lens: Lens
    image: Path | None = None
    # Planar depth. A stored value times `depth_scale` is in the units of the poses, and 0 is unknown.
    depth: Path | None = None
    depth_scale: float = 1.0
    # Black where a pixel is not part of the scene.
    mask: Path | None = None
    # instant-ngp's inverted form: black where a pixel is part of the scene.
    dynamic_mask: Path | None = attrs.field(default=None, kw_only=True)
    # False on the border that all frames share. It has any resolution, and precedes undistortion.
    interior_mask: np.ndarray | None = attrs.field(default=None, kw_only=True)
    # The splits that the capture's file assigns the frame to, or None if the file declares no splits.
    splits: frozenset[str] | None = attrs.field(default=None, kw_only=True)

    def get_intrinsics(self, size: tuple[int, int]) -> np.ndarray:
        """Return the intrinsics of the image that `read_rgb` returns for `size`."""
        return self.lens.get_intrinsics(*size)

    def read_rgb(self, size: tuple[int, int]) -> np.ndarray:
        """Return undistorted float32 RGB in [0, 1], with channels last and masked pixels overwritten."""
        return self._rectify(self._read_image_file(size), undistort=True).rgb

    def read_labels(self, size: tuple[int, int]) -> Labels:
        """Return the ground truth. Depth is 0 where there is no label."""
        depth = np.zeros(size, np.float32)
        if self.depth:
            depth = remove_depth_sentinels(read_map(self.depth, self.lens, size)) * self.depth_scale
        return Labels(depth, np.ones(size, bool))

    def read_masked_image(self, size: tuple[int, int]) -> MaskedImage:
        """Return the image of `read_rgb` with its validity mask."""
        return self.rectify_image(self.decode_image(size))

    def decode_image(self, size: tuple[int, int]) -> MaskedImage:
        """Run the first stage of `read_masked_image`, whose output shows borders as they are stored."""
        if self.has_plain_image:
            return self._read_image_file(size)
        valid_mask = self._read_mask_files()
        valid_mask = np.ones(size, bool) if valid_mask is None else ~resize_invalid_mask(~valid_mask, size)
        return MaskedImage(self.read_rgb(size), self.lens.undistort_mask(valid_mask))

    def rectify_image(self, decoded: MaskedImage) -> MaskedImage:
        """Run the second stage of `read_masked_image`: mask the border, undistort, and fill masked pixels."""
        return self._rectify(decoded, undistort=self.has_plain_image)

    @property
    def has_plain_image(self) -> bool:
        """Whether `image` is an ordinary image file, which is so unless a subclass overrides `read_rgb`."""
        return type(self).read_rgb is Frame.read_rgb

    def _read_image_file(self, size: tuple[int, int]) -> MaskedImage:
        if self.image is None:
            raise UserError(f"The frame {self.name} is a camera without an image.")
        return read_stored_image(self.image, self.lens, size, self._read_mask_files())

    def _read_mask_files(self) -> np.ndarray | None:
        valid_mask = read_mask(self.mask, self.lens) if self.mask else None
        if self.dynamic_mask is None:
            return valid_mask
        static_mask = ~read_mask(self.dynamic_mask, self.lens)
        return static_mask if valid_mask is None else static_mask & resize_mask(valid_mask, static_mask.shape)

    def _rectify(self, decoded: MaskedImage, *, undistort: bool) -> MaskedImage:
        rgb, valid_mask = decoded
        if self.interior_mask is not None:
            valid_mask = valid_mask & ~resize_invalid_mask(~self.interior_mask, valid_mask.shape)
        if undistort:
            rgb, valid_mask = self.lens.undistort(rgb), self.lens.undistort_mask(valid_mask)
        return MaskedImage(fill_masked_pixels(rgb, valid_mask), valid_mask)
