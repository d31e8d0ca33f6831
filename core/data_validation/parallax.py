"""Tells camera translation from pure rotation, by parallax in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.data_validation.epipolar import compute_pair_geometry, get_pixel_scale
from core.data_validation.features import ViewFeatures
from core.data_validation.pairs import ViewPair
from core.data_validation.photo_consistency import select_sweep_pairs, sweep_view_pair

MIN_PARALLAX_PIXELS = 0.75
# A pure rotation that leaves more error than this is ruled out, however noisy the poses are.
MAX_ROTATION_ERROR_PIXELS = 1.5
# A rotation can imitate translation past a distant wall. A displacement this large that the baseline explains to
# this relative error is translation all the same, since pose noise has no reason to follow the baseline.
LARGE_DISPLACEMENT_PIXELS, MAX_RELATIVE_ERROR = 4, 0.2
# Statistics use this quantile of the matches, so that a near object before a distant background counts.
QUANTILE = 0.75
# Rotation noise displaces matches too, and by chance along the baseline in a minority of the pairs.
MIN_PARALLAX_PAIR_FRACTION = 1 / 3
# Without matches: the photo-consistent fraction that is needed to decide, and the part of it that must shift.
MIN_MATCHED_FRACTION, MIN_SHIFTED_FRACTION = 0.15, 0.05
# Positions that differ by less than this fraction of their magnitude are equal up to float32 rounding.
POSITION_PRECISION = 2e-7


class PairMotion(NamedTuple):
    """Whether a pair's matches move once its stated rotation is removed, and whether its baseline is the cause."""

    is_displaced: bool
    has_parallax: bool


def classify_pair_motion(views: Sequence[ViewFeatures], poses: np.ndarray, pair: ViewPair) -> PairMotion:
    """Compare the translation in `poses` with the best pure rotation, as explanations of the inliers of `pair`."""
    geometry = compute_pair_geometry(views, poses, pair)
    first_rays = views[pair.first].rays[pair.first_keypoints[pair.inlier_mask]]
    second_rays = views[pair.second].rays[pair.second_keypoints[pair.inlier_mask]]
    # A fundamental matrix is degenerate under pure rotation and admits mismatches, so the fit is trimmed.
    is_fitted = np.ones(len(first_rays), bool)
    for _ in range(3):
        left, _, right = np.linalg.svd(first_rays[is_fitted].T @ second_rays[is_fitted])
        residuals = np.linalg.norm(first_rays @ left @ right - second_rays, axis=1)
        is_fitted = residuals <= np.quantile(residuals, 0.85)
    errors = geometry.error[pair.inlier_mask]
    angles = [np.hypot(geometry.parallax[pair.inlier_mask], errors), errors, residuals]
    displacement, error, rotation_error = np.quantile(angles, QUANTILE, axis=1) * get_pixel_scale(views, pair)
    is_displaced = bool(displacement > MIN_PARALLAX_PIXELS)
    is_translation = error < displacement / 2 and rotation_error > min(2 * error, MAX_ROTATION_ERROR_PIXELS)
    is_translation |= displacement > LARGE_DISPLACEMENT_PIXELS and error < MAX_RELATIVE_ERROR * displacement
    return PairMotion(is_displaced, is_displaced and bool(is_translation))


def detect_parallax(views: Sequence[ViewFeatures], poses: np.ndarray, motions: Sequence[PairMotion]) -> bool:
    """Return whether `views` can be triangulated. `motions` classifies their matched pairs, and may be empty."""
    positions = poses[:, :3, 3]
    if not np.ptp(positions, axis=0).any():
        return False
    if motions:
        displaced_count, parallax_count = np.sum(motions, axis=0)
        if parallax_count >= max(1, MIN_PARALLAX_PAIR_FRACTION * displaced_count):
            return True
        # The matched pairs may be bursts from one spot, in a capture whose other views are far apart.
        if len(motions) >= len(views) - 1:
            return False
    sweeps = [sweep_view_pair(views, poses, *pair) for pair in select_sweep_pairs(views)]
    if sweeps and all(sweep.match_mask.mean() >= MIN_MATCHED_FRACTION for sweep in sweeps):
        return any(sweep.parallax_mask.sum() > MIN_SHIFTED_FRACTION * sweep.match_mask.sum() for sweep in sweeps)
    return bool(np.ptp(positions, axis=0).max() > POSITION_PRECISION * np.abs(positions).max())
