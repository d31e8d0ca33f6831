"""Sparse surface points, from feature matches or else from photo-consistency."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.data_validation.constraints import MIN_TOLERANCE
from core.data_validation.epipolar import compute_pair_geometry, get_diagonal_scale, get_pixel_scale
from core.data_validation.features import ViewFeatures
from core.data_validation.pairs import ViewPair
from core.data_validation.photo_consistency import select_sweep_pairs, sweep_view_pair

MIN_PARALLAX_PIXELS = 2.0
# Parallax must exceed the epipolar error by this factor, which bounds the relative depth error.
MIN_PARALLAX_TO_ERROR = 5
MIN_POINTS = 20
# Photo-consistency gives points for a pair only if this fraction of its pixels match, and one in this many.
MIN_MATCHED_FRACTION, PIXEL_STRIDE = 0.2, 16


class SparsePoints(NamedTuple):
    """Surface points, each with the view that observes it. A point appears once for each such view."""

    # (point, 3) in the world frame.
    positions: np.ndarray
    image_indices: np.ndarray
    # (point, 2): x and y as fractions of that view's width and height.
    pixels: np.ndarray
    # Planar depth in that view.
    depths: np.ndarray


NO_POINTS = SparsePoints(np.empty((0, 3)), np.empty(0, int), np.empty((0, 2)), np.empty(0))


class PairMatches(NamedTuple):
    """Matches between images `first` and `second` that agree with the poses, as fractions of width and height."""

    first: int
    second: int
    first_uv: np.ndarray
    second_uv: np.ndarray


def select_consistent_matches(
    views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair]
) -> list[ViewPair]:
    """Keep the inliers that `poses` explain, in those of `pairs` where they are the majority."""
    consistent_pairs = []
    for pair in pairs:
        errors = compute_pair_geometry(views, poses, pair).error * get_diagonal_scale(views, pair)
        if 2 * (is_kept := pair.inlier_mask & (errors < MIN_TOLERANCE)).sum() >= pair.inlier_count:
            keypoints = pair.first_keypoints[is_kept], pair.second_keypoints[is_kept]
            consistent_pairs.append(ViewPair(pair.first, pair.second, *keypoints, is_kept[is_kept]))
    return consistent_pairs


def triangulate_pair(
    views: Sequence[ViewFeatures], poses: np.ndarray, pair: ViewPair
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first view's keypoint index, planar depth and parallax for each well-conditioned match."""
    geometry = compute_pair_geometry(views, poses, pair)
    min_parallax = np.maximum(
        MIN_PARALLAX_PIXELS / get_pixel_scale(views, pair), MIN_PARALLAX_TO_ERROR * geometry.error
    )
    is_kept = pair.inlier_mask & (geometry.parallax > min_parallax)
    keypoints = pair.first_keypoints[is_kept]
    return (
        keypoints,
        views[pair.first].rays[keypoints, 2] / geometry.inverse_distance[is_kept],
        geometry.parallax[is_kept],
    )


def measure_pair_depth(views: Sequence[ViewFeatures], poses: np.ndarray, pair: ViewPair) -> float | None:
    """Return the median depth of the matches of `pair` from the nearer of its cameras, or None without parallax."""
    depths = (triangulate_pair(views, poses, direction)[1] for direction in (pair, pair.reverse()))
    return min((float(np.median(depth)) for depth in depths if len(depth)), default=None)


def triangulate_points(views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair]) -> SparsePoints:
    """Triangulate each matched keypoint of `views` from the partner that gives it the most parallax."""
    depths, parallaxes = ([np.zeros(len(view.pixels)) for view in views] for _ in range(2))
    for pair in (*pairs, *(pair.reverse() for pair in pairs)):
        keypoints, depth, parallax = triangulate_pair(views, poses, pair)
        is_better = parallax > parallaxes[pair.first][keypoints]
        depths[pair.first][keypoints[is_better]] = depth[is_better]
        parallaxes[pair.first][keypoints[is_better]] = parallax[is_better]
    samples = [(index, views[index].uv[depth > 0], depth[depth > 0]) for index, depth in enumerate(depths)]
    if sum(len(depth) for *_, depth in samples) < MIN_POINTS:
        samples += _sample_swept_depths(views, poses)
    return _unproject_samples(views, poses, samples)


def _sample_swept_depths(
    views: Sequence[ViewFeatures], poses: np.ndarray
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    samples = []
    for first, second in select_sweep_pairs(views):
        sweep = sweep_view_pair(views, poses, first, second)
        if (
            is_kept := sweep.parallax_mask & (sweep.disparity > MIN_PARALLAX_PIXELS)
        ).mean() >= MIN_MATCHED_FRACTION:
            uv = (np.argwhere(is_kept)[::PIXEL_STRIDE] + 0.5)[:, ::-1] / is_kept.shape[::-1]
            samples.append((first, uv, 1 / sweep.inverse_depth[is_kept][::PIXEL_STRIDE]))
    return samples


def _unproject_samples(
    views: Sequence[ViewFeatures], poses: np.ndarray, samples: Sequence[tuple[int, np.ndarray, np.ndarray]]
) -> SparsePoints:
    """Lift `samples`, each a view index with uv coordinates and planar depths, into the world frame."""
    parts = [NO_POINTS]
    for index, uv, depth in samples:
        to_world = poses[index, :3, :3] @ np.linalg.inv(views[index].frame.get_intrinsics((1, 1)))
        positions = poses[index, :3, 3] + depth[:, None] * (uv @ to_world[:, :2].T + to_world[:, 2])
        parts.append(SparsePoints(positions, np.full(len(depth), index), uv, depth))
    return SparsePoints(*(np.concatenate(field) for field in zip(*parts, strict=True)))
