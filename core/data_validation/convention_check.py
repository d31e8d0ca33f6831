"""Decides whether the images agree with the poses as they were read, or with another convention."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.captures.capture import stack_poses
from core.captures.conventions import CONVENTIONS, Convention
from core.data_validation.epipolar import compute_pair_geometry, get_diagonal_scale, get_pixel_scale
from core.data_validation.features import ViewFeatures
from core.data_validation.pairs import ViewPair
from core.data_validation.photo_consistency import select_sweep_pairs, sweep_view_pair
from core.errors import UserError

POSE_ADVICE = "Check the intrinsics, and that each pose belongs to its image."
MAX_TESTED_PAIRS = 64
# With fewer matches, repeated patterns can outvote the scene, so photo-consistency decides first.
MIN_MATCHES = 50
# A match is explained if its epipolar error is below this fraction of the image diagonal.
EXPLAINED_ERROR = 0.015
# Poses fit if they explain the first fraction of the matches, and are wrong if they explain less than the second.
MIN_FITTING_FRACTION, MAX_FAILING_FRACTION = 0.6, 0.25
# Another convention must reduce the median error by this factor. Errors below `NOISE_PIXELS` count as equal.
MIN_ERROR_RATIO, NOISE_PIXELS = 4.0, 0.15
# On a straight drive or a telephoto orbit, a wrong convention is almost a symmetry. A smaller factor is then
# enough, if it improves nearly all of many pairs.
MIN_SIGN_TEST_RATIO, MIN_IMPROVED_FRACTION, MIN_SIGN_TEST_PAIRS = 1.5, 0.85, 16
# By photo-consistency, another convention must match this many times the pixels, and this fraction of them more.
MIN_SCORE_RATIO, MIN_SCORE_MARGIN = 1.4, 0.02


class MatchErrors(NamedTuple):
    """The median epipolar error in pixels, over all inliers and for each pair, and the explained fraction."""

    median: float
    pair_medians: np.ndarray
    explained_fraction: float


def measure_match_errors(
    views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair]
) -> MatchErrors:
    """Measure the inliers of up to `MAX_TESTED_PAIRS` of `pairs` under the camera-to-world `poses`."""
    pixel_errors, explained = [], []
    for pair in pairs[:: -(-len(pairs) // MAX_TESTED_PAIRS)]:
        error = compute_pair_geometry(views, poses, pair).error[pair.inlier_mask]
        pixel_errors.append(error * get_pixel_scale(views, pair))
        explained.append(error * get_diagonal_scale(views, pair) < EXPLAINED_ERROR)
    pair_medians = np.array([np.median(errors) for errors in pixel_errors])
    return MatchErrors(
        float(np.median(np.concatenate(pixel_errors))), pair_medians, float(np.concatenate(explained).mean())
    )


def count_matches(pairs: Sequence[ViewPair]) -> int:
    """Return the total number of inliers of `pairs`."""
    return sum(pair.inlier_count for pair in pairs)


def require_stated_convention(
    path: Path, views: Sequence[ViewFeatures], pairs: Sequence[ViewPair], stated: Convention
) -> None:
    """Raise `UserError` if another convention than `stated` clearly fits the images of the capture at `path`."""
    stored = stated.write(stack_poses(view.frame for view in views))
    # `stated` comes first, and so wins ties.
    candidates = {convention: convention.read(stored) for convention in dict.fromkeys((stated, *CONVENTIONS))}
    verdict = None
    if count_matches(pairs) < MIN_MATCHES:
        verdict = _compare_by_photo_consistency(views, candidates, stated)
    if verdict is None and pairs:
        verdict = _compare_by_matches(views, pairs, candidates, stated)
    if verdict and (best := verdict[0]) != stated:
        raise UserError(
            f"The poses of {path} were read as {stated}, but the images fit {best}: {verdict[1]}. "
            f"Add --pose-convention {best.name} to read them that way."
        )


def _compare_by_matches(
    views: Sequence[ViewFeatures],
    pairs: Sequence[ViewPair],
    candidates: dict[Convention, np.ndarray],
    stated: Convention,
) -> tuple[Convention, str] | None:
    fits = {convention: measure_match_errors(views, poses, pairs) for convention, poses in candidates.items()}
    best = min(fits, key=lambda convention: fits[convention].median)
    error, stated_error = fits[best].median, fits[stated].median
    ratios = fits[stated].pair_medians / np.maximum(fits[best].pair_medians, NOISE_PIXELS)
    is_much_better = stated_error > MIN_ERROR_RATIO * max(error, NOISE_PIXELS)
    is_always_better = (
        len(ratios) >= MIN_SIGN_TEST_PAIRS
        and (fits[stated].pair_medians > fits[best].pair_medians).mean() >= MIN_IMPROVED_FRACTION
        and np.median(ratios) >= MIN_SIGN_TEST_RATIO
    )
    if fits[best].explained_fraction < MIN_FITTING_FRACTION or not (is_much_better or is_always_better):
        return None
    return best, f"the median epipolar error falls from {stated_error:.1f} to {error:.1f} px"


def _compare_by_photo_consistency(
    views: Sequence[ViewFeatures], candidates: dict[Convention, np.ndarray], stated: Convention
) -> tuple[Convention, str] | None:
    if not (pairs := select_sweep_pairs(views)):
        return None
    scores = {}
    for convention, poses in candidates.items():
        matched_fractions = [sweep_view_pair(views, poses, *pair).match_mask.mean() for pair in pairs]
        scores[convention] = float(np.mean(matched_fractions))
        if scores[stated] * MIN_SCORE_RATIO > 1:
            return stated, ""
    best, second = sorted(scores, key=lambda convention: -scores[convention])[:2]
    runner_up = scores[second if best == stated else stated]
    if scores[best] < max(MIN_SCORE_RATIO * runner_up, runner_up + MIN_SCORE_MARGIN):
        return None
    return best, f"the fraction of photo-consistent pixels rises from {scores[stated]:.0%} to {scores[best]:.0%}"


def require_fitting_poses(
    path: Path, views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair], *, has_outliers: bool
) -> None:
    """Raise `UserError` if `poses` explain too few of the matches of `pairs`.

    `has_outliers` says that other views were excluded for contradicting these, which then must clearly fit.
    """
    if count_matches(pairs) < (MIN_MATCHES / 2 if has_outliers else MIN_MATCHES):
        return
    error, _, fraction = measure_match_errors(views, poses, pairs)
    if fraction < (MIN_FITTING_FRACTION if has_outliers else MAX_FAILING_FRACTION):
        raise UserError(
            f"The poses of {path} explain {fraction:.0%} of the feature matches between its images "
            f"(median epipolar error {error:.1f} px), and no other convention fits. {POSE_ADVICE}"
        )
