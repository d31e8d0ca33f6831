"""Camera calibration as a capture's files declare it, and undistortion."""

from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import cv2
import numpy as np

MAX_IMAGE_SIDE = 16_384
# An image side of 23 focal lengths subtends 170 degrees, which exceeds any pinhole camera.
MAX_SIDE_TO_FOCAL_RATIO = 23


@attrs.frozen(eq=False)
class Lens:
    """Intrinsics in pixels for images of `height` x `width`, with pixel centers at +0.5.

    `distortion` is OpenCV's (k1, k2, p1, p2[, k3[, k4, k5, k6]]), or (k1, k2, k3, k4) if `fisheye` is set.
    `r8_coefficient` is the r^8 radial term of nerfstudio's perspective model, which OpenCV's model lacks.
    Invalid values raise `ValueError`; the reader adds the file name.
    """

    intrinsics: np.ndarray
    height: int
    width: int
    distortion: tuple[float, ...] = ()
    fisheye: bool = False
    r8_coefficient: float = 0.0

    def __attrs_post_init__(self) -> None:
        (fx, _, cx), (_, fy, cy), _ = self.intrinsics.tolist()
        require_image_size(self.height, self.width)
        if not np.isfinite([fx, fy, cx, cy, *self.distortion, self.r8_coefficient]).all():
            raise ValueError("the intrinsics must be finite numbers.")
        if min(fx, fy) < 0:
            axes = " and ".join(axis for axis, focal in (("x", fx), ("y", fy)) if focal < 0)
            raise ValueError(
                f"a focal length is negative (fx = {fx:g}, fy = {fy:g}), which mirrors the image in {axes}. "
                f"Make it positive, and in every 4x4 pose negate the {axes} column, then the {axes} row."
            )
        if min(fx / self.width, fy / self.height) * MAX_SIDE_TO_FOCAL_RATIO < 1:
            raise ValueError(
                f"the focal length (fx = {fx:g}, fy = {fy:g}) is too short for {self.width}x{self.height} pixels. "
                "If the intrinsics are normalized, multiply fx and cx by the width, and fy and cy by the height."
            )
        if min(self.height, self.width) > 8 and 0 < cx < 1 and 0 < cy < 1:
            raise ValueError(f"(cx, cy) is {cx, cy}, which looks normalized. Multiply by the width and height.")

    @property
    def field_of_view(self) -> tuple[float, float]:
        """The horizontal and vertical field of view, in degrees, for a centered principal point."""
        x, y = np.degrees(2 * np.arctan((self.width, self.height) / self.intrinsics.diagonal()[:2] / 2))
        return float(x), float(y)

    @property
    def is_pinhole(self) -> bool:
        """Whether the lens has no distortion."""
        return not (self.fisheye or any(self.distortion) or self.r8_coefficient)

    def get_intrinsics(self, height: int, width: int) -> np.ndarray:
        """Return the intrinsics of the image resized to `height` x `width`."""
        return np.diag([width / self.width, height / self.height, 1]) @ self.intrinsics

    def undistort(self, image: np.ndarray, *, nearest: bool = False) -> np.ndarray:
        """Resample `image`, of any size, to the pinhole camera with the same intrinsics."""
        if self.is_pinhole:
            return image
        maps = _build_undistortion_maps(self, *image.shape[:2])
        interpolation = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
        return np.asarray(cv2.remap(image, maps.x, maps.y, interpolation, borderMode=cv2.BORDER_REPLICATE))

    def undistort_mask(self, valid_mask: np.ndarray) -> np.ndarray:
        """Return the undistorted pixels that sample inside the image, and only where `valid_mask` is true."""
        if self.is_pinhole:
            return valid_mask
        inside_mask = _build_undistortion_maps(self, *valid_mask.shape).inside_mask
        return np.asarray(inside_mask & (self.undistort((~valid_mask).astype(np.float32)) == 0))


@lru_cache(maxsize=16)
def build_lens(parameters: tuple[float, float, float, float], height: int, width: int, *distortion: Any) -> Lens:
    """Return the lens with `parameters` (fx, fy, cx, cy). Equal lenses are shared, with their undistortion maps."""
    fx, fy, cx, cy = parameters
    return Lens(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), height, width, *distortion)


class _UndistortionMaps(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    inside_mask: np.ndarray


@lru_cache(maxsize=4)
def _build_undistortion_maps(lens: Lens, height: int, width: int) -> _UndistortionMaps:
    # OpenCV puts pixel centers at integer coordinates.
    matrix = lens.get_intrinsics(height, width) - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    build_maps = (cv2.fisheye if lens.fisheye else cv2).initUndistortRectifyMap
    x, y = build_maps(
        matrix, np.array(lens.distortion or [0.0] * 4), np.eye(3), matrix, (width, height), cv2.CV_32FC1
    )
    if lens.r8_coefficient:
        offset_x, offset_y = np.arange(width) - matrix[0, 2], np.arange(height)[:, None] - matrix[1, 2]
        radial = lens.r8_coefficient * ((offset_x / matrix[0, 0]) ** 2 + (offset_y / matrix[1, 1]) ** 2) ** 4
        x += radial * offset_x
        y += radial * offset_y
    inside_mask = (np.abs(x + 0.5 - width / 2) <= width / 2) & (np.abs(y + 0.5 - height / 2) <= height / 2)
    if min(height, width) > 1:
        # Outside its calibrated radius the polynomial folds back into the image, and the Jacobian changes sign.
        (dx_dy, dx_dx), (dy_dy, dy_dx) = np.gradient(x), np.gradient(y)
        inside_mask &= (dx_dx * dy_dy > dx_dy * dy_dx) & (dx_dx + dy_dy > 0)
    return _UndistortionMaps(x, y, inside_mask)


def require_image_size(height: int, width: int) -> None:
    """Raise `ValueError` unless `height` and `width` are in [1, `MAX_IMAGE_SIDE`]."""
    if not 1 <= min(height, width) <= max(height, width) <= MAX_IMAGE_SIDE:
        raise ValueError(
            f"the width and height must be in [1, {MAX_IMAGE_SIDE:,}] pixels, got {width} and {height}."
        )
