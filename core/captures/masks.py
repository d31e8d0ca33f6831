"""Images with a validity mask, and the removal of masked content from them."""

from typing import NamedTuple

import cv2
import numpy as np

EMPTY_IMAGE_VALUE = 0.5


class MaskedImage(NamedTuple):
    """Float32 RGB in [0, 1] with channels last, and a boolean mask that is true where a pixel shows the scene."""

    rgb: np.ndarray
    valid_mask: np.ndarray


def resize_array(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize an image to `size` (height, width): area averaging to shrink it, bilinear to enlarge it."""
    if array.shape[:2] == size:
        return array
    is_shrinking = size[0] * size[1] < array.shape[0] * array.shape[1]
    return np.asarray(
        cv2.resize(array, size[::-1], interpolation=cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR)
    )


def resize_mask(valid_mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `valid_mask` so that a pixel is valid only if every pixel under the filter of `resize_array` is."""
    if valid_mask.all():
        return np.ones(size, bool)
    return np.asarray(resize_array((~valid_mask).astype(np.float32), size) == 0)


def fill_masked_pixels(rgb: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Replace the invalid pixels of float32 `rgb` by push-pull interpolation of the valid ones.

    The result does not depend on the invalid pixels. A constant fill would add an edge for stereo to match.
    """
    if valid_mask.all():
        return rgb
    if not valid_mask.any():
        return np.full_like(rgb, EMPTY_IMAGE_VALUE)
    height, width = valid_mask.shape
    half_size = (height + 1) // 2, (width + 1) // 2
    weight = resize_array(valid_mask.astype(np.float32), half_size)
    color_sum = resize_array(np.where(valid_mask[..., None], rgb, np.float32(0)), half_size)
    coarse = fill_masked_pixels(color_sum / np.maximum(weight, 1e-6)[..., None], weight > 1e-6)
    return np.where(valid_mask[..., None], rgb, resize_array(coarse, (height, width)).clip(0, 1))
