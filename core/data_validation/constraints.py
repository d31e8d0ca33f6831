"""Measures how well the poses explain each matched pair and triplet of views.

A pair tests the epipolar constraint. That is blind to errors along the epipolar lines, such as yaw on a sideways
path, so a triplet also tests whether two partners of a view triangulate its keypoints to the same depths.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from core.data_validation.epipolar import compute_pair_geometry, get_diagonal_scale
from core.data_validation.features import ViewFeatures
from core.data_validation.pairs import ViewPair, find_nearest_neighbors

# The tolerated error, in image diagonals: a multiple of the capture's lower-quartile error, within these bounds.
MIN_TOLERANCE, MAX_TOLERANCE, TOLERANCE_MULTIPLE = 0.012, 0.04, 8
# A camera that is this many times further from its nearest neighbor than is typical gets a lower minimum tolerance.
# Where parallax is small, a wrong position causes only small errors.
OUTLYING_SPACING_RATIO, MIN_OUTLYING_TOLERANCE = 4, 0.003
# A pair's error is that within which the poses explain this fraction of its inlier count.
EXPLAINED_FRACTION = 0.6
MIN_TRIPLET_KEYPOINTS = 5
MAX_TRIPLET_PARTNERS = 12
MAX_WEIGHT = 100


class Constraint(NamedTuple):
    """The `error`, in image diagonals, of a pair or triplet of `views`, measured on `weight` keypoints."""

    views: tuple[int, ...]
    error: float
    weight: int
    is_violated: bool


def build_constraints(
    views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair]
) -> tuple[list[Constraint], list[Constraint]]:
    """Return one constraint for each of `pairs` under `poses`, and those of the triplets of consistent pairs."""
    if not pairs:
        return [], []
    errors = [_measure_pair_error(views, poses, pair) for pair in pairs]
    tolerances = _estimate_tolerances(views, poses, errors)

    def build(members: tuple[int, ...], error: float, keypoint_count: int) -> Constraint:
        is_violated = any(error > tolerances[member] for member in members)
        return Constraint(members, error, min(keypoint_count, MAX_WEIGHT), is_violated)

    pair_constraints = [
        build(pair[:2], error, pair.inlier_count) for pair, error in zip(pairs, errors, strict=True)
    ]
    pairs_by_view = defaultdict(list)
    for pair, constraint in sorted(
        zip(pairs, pair_constraints, strict=True), key=lambda item: -item[0].inlier_count
    ):
        if not constraint.is_violated:
            pairs_by_view[pair.first].append(pair)
            pairs_by_view[pair.second].append(pair.reverse())
    triplets = (
        triplet
        for anchor_pairs in pairs_by_view.values()
        for triplet in _measure_triplets(views, poses, anchor_pairs[:MAX_TRIPLET_PARTNERS], tolerances.max())
    )
    return pair_constraints, [build(*triplet) for triplet in triplets]


def _measure_pair_error(views: Sequence[ViewFeatures], poses: np.ndarray, pair: ViewPair) -> float:
    """Any putative match may count as explained, because on a repeated pattern RANSAC can prefer the wrong set."""
    errors = np.sort(compute_pair_geometry(views, poses, pair).error)
    return float(errors[int(EXPLAINED_FRACTION * pair.inlier_count)]) * get_diagonal_scale(views, pair)


def _estimate_tolerances(views: Sequence[ViewFeatures], poses: np.ndarray, errors: Sequence[float]) -> np.ndarray:
    positions = poses[:, :3, 3]
    spacings = np.linalg.norm(positions[find_nearest_neighbors(views, positions, 1)[:, 0]] - positions, axis=1)
    # The upper quartile, so that a pause in a video does not make every other frame an outlier.
    is_outlying = spacings > OUTLYING_SPACING_RATIO * np.quantile(spacings, 0.75, method="lower")
    minimum = np.where(is_outlying, MIN_OUTLYING_TOLERANCE, MIN_TOLERANCE)
    return np.asarray(np.clip(TOLERANCE_MULTIPLE * np.quantile(errors, 0.25), minimum, MAX_TOLERANCE))


def _measure_triplets(
    views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair], tolerance: float
) -> list[tuple[tuple[int, ...], float, int]]:
    """Return the views, parallax error and keypoint count of each two of `pairs`, which share their first view."""
    anchor = pairs[0].first
    inverse_distance, sensitivity = np.full((2, len(pairs), len(views[anchor].pixels)), np.nan)
    for row, pair in enumerate(pairs):
        geometry, scale = compute_pair_geometry(views, poses, pair), get_diagonal_scale(views, pair)
        is_used = pair.inlier_mask & (geometry.error * scale < tolerance) & np.isfinite(geometry.sensitivity)
        inverse_distance[row, pair.first_keypoints[is_used]] = geometry.inverse_distance[is_used]
        sensitivity[row, pair.first_keypoints[is_used]] = geometry.sensitivity[is_used] / scale
    triplets: list[tuple[tuple[int, ...], float, int]] = []
    for first, second in combinations(range(len(pairs)), 2):
        errors = np.abs(inverse_distance[first] - inverse_distance[second]) / np.hypot(
            *sensitivity[[first, second]]
        )
        if len(errors := np.sort(errors[~np.isnan(errors)])) >= MIN_TRIPLET_KEYPOINTS:
            members = anchor, pairs[first].second, pairs[second].second
            triplets.append((members, float(errors[len(errors) // 2]), len(errors)))
    return triplets
