"""Detects the border that all frames share: letterbox bars, blank corners, or a fisheye's surround.

A black background or a saturated sky is constant too. It differs in that its outline moves between frames.
"""

from collections.abc import Sequence

import cv2
import numpy as np

MIN_IMAGE_SIDE = 16
# The largest range over all frames, in 8-bit levels, of a pixel that counts as constant. It admits JPEG noise.
MAX_CONSTANT_RANGE = 12
# The least step, in 8-bit levels, between a border and the scene next to it.
MIN_EDGE_CONTRAST = 16
# The width in pixels of the band in which resampling and compression blend a border with the scene.
TRANSITION_WIDTH = 2
# The fraction of (frame, pixel) samples along a border's outline at which that step must be present.
MIN_EDGE_FRACTION = 0.6
# Frames that barely differ cannot tell a border from the scene.
MAX_CONSTANT_FRACTION = 0.95
# This fraction of a border lies within this many 8-bit levels of one color.
MIN_FLAT_FRACTION, MAX_FLAT_DEVIATION = 0.7, 4
MAX_THIN_BAR_FRACTION, MAX_DARK_LEVEL = 0.05, 128
MIN_BAR_CONSTANT_FRACTION = 0.97
MAX_BAR_FRACTION = 0.4
MIN_INTERIOR_FRACTION = 0.3
# A lens leaves an outline that is nearly symmetric about the image center, and a skyline does not.
MIN_SYMMETRY = 0.85


def detect_interior_mask(images: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return a mask that is false on the shared border of uint8 RGB `images` of one size, or None if none."""
    if len(images) < 2 or min(images[0].shape[:2]) < MIN_IMAGE_SIDE:
        return None
    stack = np.stack(images)
    constant_mask = _reduce_channels(stack.max(0) - stack.min(0)) <= MAX_CONSTANT_RANGE
    if constant_mask.mean() > MAX_CONSTANT_FRACTION:
        return None
    bar_heights = [
        _measure_top_bar(np.rot90(stack, turns, (1, 2)), np.rot90(constant_mask, turns)) for turns in range(4)
    ]
    interior_mask = np.ones_like(constant_mask)
    for turns, height in enumerate(bar_heights):
        rows = np.rot90(stack[0], turns)
        is_thick_and_bright = (
            height > MAX_THIN_BAR_FRACTION * len(rows) and np.median(rows[:height]) > MAX_DARK_LEVEL
        )
        # Without an opposite bar, such a band is a clear sky over a level horizon.
        if bar_heights[turns - 2] or not is_thick_and_bright:
            np.rot90(interior_mask, turns)[:height] = False
    interior_mask &= ~_detect_surround(stack, constant_mask)
    return None if interior_mask.all() else interior_mask


def _reduce_channels(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(np.maximum(values[..., 0], values[..., 1]), values[..., 2]))


def _differs(pixels: np.ndarray, color: np.ndarray, threshold: int = MIN_EDGE_CONTRAST) -> np.ndarray:
    return _reduce_channels(np.abs(pixels.astype(np.int16) - color)) > threshold


def _is_flat(pixels: np.ndarray) -> bool:
    """Return whether most `pixels` have one color, more exactly than a wall or distant scenery does."""
    return bool(_differs(pixels, np.median(pixels, axis=0), MAX_FLAT_DEVIATION).mean() < 1 - MIN_FLAT_FRACTION)


def _measure_top_bar(stack: np.ndarray, constant_mask: np.ndarray) -> int:
    """Return the height of the constant rows at the top, with their transition, if they end in a straight edge."""
    is_constant_row = constant_mask.mean(1) >= MIN_BAR_CONSTANT_FRACTION
    constant_height = min(int(is_constant_row.argmin()), int(MAX_BAR_FRACTION * len(is_constant_row)))
    # Bars at the sides continue this bar's color below it.
    scene_columns = ~constant_mask.all(0)
    # A plain wall next to the bar is constant too, so the edge may lie above the last constant row.
    for height in range(constant_height, 0, -1):
        if not _is_flat(last_row := stack[0, height - 1]):
            continue
        rows = stack[:, height : height + TRANSITION_WIDTH + 1, scene_columns]
        is_scene_row = _differs(rows, np.median(last_row, axis=0)).mean((0, 2)) >= MIN_EDGE_FRACTION
        if is_scene_row.any():
            return height + int(is_scene_row.argmax()) + 1
    return 0


def _detect_surround(stack: np.ndarray, constant_mask: np.ndarray) -> np.ndarray:
    """Return the uniform region along the image edge, with its transition, if its outline is fixed and sharp."""
    no_surround = np.zeros_like(constant_mask)
    edge_mask = np.pad(no_surround[1:-1, 1:-1], 1, constant_values=True) & constant_mask
    if not edge_mask.any():
        return no_surround
    color = np.median(stack[0, edge_mask], axis=0)
    _, labels = cv2.connectedComponents((constant_mask & ~_differs(stack[0], color)).astype(np.uint8))
    surround = np.isin(labels, labels[edge_mask]) & (labels > 0)
    if not surround.any() or (~surround).mean() < MIN_INTERIOR_FRACTION or not _is_flat(stack[0, surround]):
        return no_surround
    distance = cv2.distanceTransform((~surround).astype(np.uint8), cv2.DIST_C, 3)
    border_mask, outline_mask = distance <= TRANSITION_WIDTH, distance == TRANSITION_WIDTH
    symmetry = (~border_mask & ~border_mask[::-1, ::-1]).sum() / max((~border_mask).sum(), 1)
    is_at_both_ends = (border_mask & border_mask[::-1, ::-1]).sum() >= border_mask.sum() / 4
    if symmetry < MIN_SYMMETRY or not is_at_both_ends:
        return no_surround
    return border_mask if _differs(stack[:, outline_mask], color).mean() >= MIN_EDGE_FRACTION else no_surround
