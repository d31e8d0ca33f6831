"""A coarse plane sweep between thumbnails, for captures that have too few feature matches."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from core.data_validation.features import ViewFeatures
from core.data_validation.pairs import sort_view_indices

MAX_SWEPT_PAIRS = 6
MIN_THUMBNAIL_SIDE = 24
# Hypotheses of baseline / depth, from 0 (infinity) upward, are this many pixels of disparity apart.
DISPARITY_STEP = 1.25
MAX_BASELINE_RATIO, MAX_HYPOTHESES = 0.9, 96
BAND_PASS_SIGMAS = (0.7, 2.0)
# In 8-bit levels. Local contrast below this is sensor noise.
NOISE_LEVEL = 0.5
WINDOW_SIZE = (21, 21)
# A pixel matches if the normalized cross-correlation of its window reaches this value.
MIN_CORRELATION = 0.7
MIN_CORRELATION_GAIN = 0.15


class SweepResult(NamedTuple):
    """For each thumbnail pixel of the first view: whether any depth matches, and the best hypothesis."""

    match_mask: np.ndarray
    # The matched pixels that correlate clearly better at their depth than at infinity.
    parallax_mask: np.ndarray
    disparity: np.ndarray
    inverse_depth: np.ndarray


def select_sweep_pairs(views: Sequence[ViewFeatures]) -> list[tuple[int, int]]:
    """Return up to `MAX_SWEPT_PAIRS` evenly spaced pairs of indices into `views` that are close in name order."""
    order = [index for index in sort_view_indices(views) if min(views[index].thumbnail.shape) >= MIN_THUMBNAIL_SIDE]
    offsets = (1, 2) if len(order) <= MAX_SWEPT_PAIRS else (1,)
    pairs = [(order[index], order[index + offset]) for offset in offsets for index in range(len(order) - offset)]
    return pairs[:: max(len(pairs) // MAX_SWEPT_PAIRS, 1)][:MAX_SWEPT_PAIRS]


def sweep_view_pair(views: Sequence[ViewFeatures], poses: np.ndarray, first: int, second: int) -> SweepResult:
    """Sweep fronto-parallel planes of `views[first]` through `views[second]`, under camera-to-world `poses`."""
    reference, source = _normalize_contrast(views[first]), _normalize_contrast(views[second])
    reference_intrinsics, source_intrinsics = (
        views[index].frame.get_intrinsics(views[index].thumbnail.shape) for index in (first, second)
    )
    # OpenCV puts pixel centers at integer coordinates.
    projection = (source_intrinsics - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]) @ poses[second, :3, :3].T
    y, x = np.indices(reference.shape) + 0.5
    homography = projection @ poses[first, :3, :3] @ np.linalg.inv(reference_intrinsics)
    at_infinity = np.tensordot(homography, np.stack([x, y, np.ones_like(x)]), 1).astype(np.float32)
    baseline = poses[first, :3, 3] - poses[second, :3, 3]
    length = float(np.linalg.norm(baseline))
    epipole = (projection @ baseline / (length or 1)).astype(np.float32)[:, None, None]

    focal_length = float(source_intrinsics[0, 0])
    count = min(int(MAX_BASELINE_RATIO * focal_length / DISPARITY_STEP) + 1, MAX_HYPOTHESES) if length else 1
    reference_energy = cv2.blur(reference**2, WINDOW_SIZE)
    correlations = []
    for index in range(count):
        map_x, map_y, depth = at_infinity + index * DISPARITY_STEP / focal_length * epipole
        depth = np.maximum(depth, 1e-6)
        warped = cv2.remap(source, map_x / depth, map_y / depth, cv2.INTER_LINEAR) * (depth > 1e-6)
        # The floor keeps a window that is almost blank from correlating with anything.
        energy = np.maximum(reference_energy * cv2.blur(warped**2, WINDOW_SIZE), 0.02)
        correlations.append(cv2.blur(reference * warped, WINDOW_SIZE) / np.sqrt(energy))
    disparity = np.argmax(correlations, axis=0) * DISPARITY_STEP
    best = np.max(correlations, axis=0)
    match_mask = best >= MIN_CORRELATION
    parallax_mask = match_mask & (best >= correlations[0] + MIN_CORRELATION_GAIN)
    return SweepResult(match_mask, parallax_mask, disparity, disparity / focal_length / (length or 1))


def _normalize_contrast(view: ViewFeatures) -> np.ndarray:
    """Band-pass the thumbnail and equalize its local contrast, so that one strong edge does not decide a window."""
    fine, coarse = (
        cv2.GaussianBlur(view.thumbnail.astype(np.float32), (0, 0), sigma) for sigma in BAND_PASS_SIGMAS
    )
    detail = (fine - coarse) * view.thumbnail_mask
    return np.asarray(detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), BAND_PASS_SIGMAS[1]) + NOISE_LEVEL**2))
