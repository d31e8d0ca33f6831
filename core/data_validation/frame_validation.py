"""Validates each frame of a capture against the images. Every command that reads a capture goes through here."""

import logging
from collections.abc import Iterable, Sequence
from itertools import batched

import attrs
import numpy as np

from core.captures.capture import MISSING_IMAGE, Capture, ExcludedFrame, stack_poses
from core.captures.frame import Frame
from core.captures.loading import CHUNK_SIZE, FrameImage, create_thread_pool, iterate_frame_images
from core.data_validation.constraints import build_constraints
from core.data_validation.convention_check import (
    POSE_ADVICE,
    measure_match_errors,
    require_fitting_poses,
    require_stated_convention,
)
from core.data_validation.features import ViewFeatures, extract_features
from core.data_validation.pairs import ViewPair, match_view_pair, select_view_pairs
from core.data_validation.parallax import classify_pair_motion, detect_parallax
from core.data_validation.pose_outliers import (
    find_contradicted_groups,
    find_contradicted_views,
    find_isolated_views,
)
from core.data_validation.scale import compute_median_depth, require_metric_scale, require_points_in_volume
from core.data_validation.triangulation import (
    NO_POINTS,
    PairMatches,
    SparsePoints,
    measure_pair_depth,
    select_consistent_matches,
    triangulate_points,
)
from core.errors import UserError
from core.progress import progress_bar
from core.records import Volume

logger = logging.getLogger(__name__)

FULLY_MASKED, INCONSISTENT_POSE, ISOLATED_CAMERA = "fully masked", "pose contradicts the images", "isolated camera"
MAX_LOGGED_FRAMES = 20


@attrs.frozen(eq=False)
class FrameValidation:
    """The frames that passed validation, in the order given, and what was measured on them."""

    # Without parallax, these frames all have the same position.
    frames: tuple[Frame, ...]
    # Includes the frames that the capture's reader left out.
    excluded: tuple[ExcludedFrame, ...]
    has_parallax: bool
    # Their indices refer to `frames`.
    points: SparsePoints
    matches: tuple[PairMatches, ...]
    # The median error of the feature matches in pixels at the feature resolution, or None without matches.
    epipolar_error: float | None
    # The image of each of `frames`. `validate_capture` leaves it empty.
    images: tuple[FrameImage, ...] = ()
    # Whether any of `frames` has an invalid pixel.
    has_masked_pixels: bool = False

    @property
    def median_depth(self) -> float | None:
        """The median planar depth of `points` in the units of the poses, or None if there are too few."""
        return compute_median_depth(self.points)


def validate_frames(capture: Capture, images: Sequence[FrameImage], *, metric: bool = False) -> FrameValidation:
    """Test the poses of `images`, which are frames of `capture`, and leave out those that are wrong.

    `metric` says that the user declared the poses to be in meters. Raises `UserError` for a wrong convention,
    poses that fit under no convention, or an implausible metric scale. Logs each frame that is left out.
    """
    validation, kept_indices = _validate_images(capture, images, metric)
    kept_images = (
        attrs.evolve(images[i], frame=frame) for i, frame in zip(kept_indices, validation.frames, strict=True)
    )
    return attrs.evolve(validation, images=tuple(kept_images))


def validate_capture(capture: Capture, *, metric: bool = False) -> FrameValidation:
    """Decode every frame of `capture` and run `validate_frames`, without keeping the images in memory."""
    return _validate_images(capture, iterate_frame_images(capture.frames), metric)[0]


def require_volume_coverage(validation: FrameValidation, volume: Volume) -> None:
    """Raise `UserError` if `volume`, whose voxel size is fixed by `--metric`, misses the points of `validation`."""
    require_points_in_volume(validation.points, volume)


def _validate_images(
    capture: Capture, images: Iterable[FrameImage], metric: bool
) -> tuple[FrameValidation, list[int]]:
    views, pairs = _match_images(images)
    frames = [view.frame for view in views]
    fully_masked = {index: (FULLY_MASKED, "") for index, view in enumerate(views) if not view.valid_fraction}
    if len(fully_masked) == len(views):
        raise UserError(
            f"Every pixel of {capture.path} is masked or transparent. A mask is black where it excludes."
        )
    require_stated_convention(capture.path, views, pairs, capture.convention)

    poses = stack_poses(frames)
    outliers, has_parallax = _find_outliers(views, poses, pairs, fully_masked)
    if not has_parallax:
        # Depth is scaled by the baseline, which here is rounding noise. Equal positions mean "no scale".
        poses[:, :3, 3] = np.median(np.delete(poses[:, :3, 3], list(outliers), axis=0), axis=0)
        frames = [attrs.evolve(frame, camera_to_world=pose) for frame, pose in zip(frames, poses, strict=True)]
        outliers = _find_outliers(views, poses, pairs, outliers)[0]

    kept_indices = [index for index in range(len(views)) if index not in outliers]
    if 2 * len(kept_indices) < len(views) - len(fully_masked):
        raise UserError(
            f"The poses of {len(outliers) - len(fully_masked)} of the {len(views)} frames of {capture.path} "
            f"contradict the images, and no other convention fits. {POSE_ADVICE}"
        )
    views, poses, pairs = _select_views(views, poses, pairs, kept_indices)
    require_fitting_poses(capture.path, views, poses, pairs, has_outliers=len(outliers) > len(fully_masked))
    consistent_pairs = select_consistent_matches(views, poses, pairs)
    excluded = (ExcludedFrame(frames[i].name, *outliers[i], frames[i].number) for i in sorted(outliers))
    validation = FrameValidation(
        frames=tuple(frames[index] for index in kept_indices),
        excluded=(*excluded, *capture.list_excluded_frames()),
        has_parallax=has_parallax,
        points=triangulate_points(views, poses, consistent_pairs) if has_parallax else NO_POINTS,
        matches=tuple(
            PairMatches(first, second, views[first].uv[first_keypoints], views[second].uv[second_keypoints])
            for first, second, first_keypoints, second_keypoints, _ in consistent_pairs
        ),
        epipolar_error=measure_match_errors(views, poses, pairs).median if pairs else None,
        has_masked_pixels=any(view.valid_fraction < 1 for view in views),
    )
    if metric and not capture.metric:
        require_metric_scale(capture.path, validation.points)
    _log_validation(capture, validation)
    return validation, kept_indices


def _match_images(images: Iterable[FrameImage]) -> tuple[list[ViewFeatures], list[ViewPair]]:
    with create_thread_pool() as pool:
        chunks = batched(images, CHUNK_SIZE)
        views = [view for chunk in chunks for view in pool.map(extract_features, chunk)]
    candidates, pairs = select_view_pairs(views), []
    with progress_bar("Matching images", len(candidates)) as bar:
        for first, second in candidates:
            pairs.append(match_view_pair(views, first, second))
            bar.advance()
    return views, [pair for pair in pairs if pair]


def _select_views(
    views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair], indices: list[int]
) -> tuple[list[ViewFeatures], np.ndarray, list[ViewPair]]:
    """Keep the views at `indices` and the pairs between them, and renumber the pairs."""
    ranks = {index: rank for rank, index in enumerate(indices)}
    kept_pairs = (pair for pair in pairs if pair.first in ranks and pair.second in ranks)
    renumbered = [pair._replace(first=ranks[pair.first], second=ranks[pair.second]) for pair in kept_pairs]
    return [views[index] for index in indices], poses[indices], renumbered


def _find_outliers(
    views: Sequence[ViewFeatures], poses: np.ndarray, pairs: Sequence[ViewPair], known: dict[int, tuple[str, str]]
) -> tuple[dict[int, tuple[str, str]], bool]:
    """Return `known` plus the cause and detail of each further outlier, and whether the rest have parallax."""
    pairs = [pair for pair in pairs if known.keys().isdisjoint(pair[:2])]
    pair_constraints, triplet_constraints = build_constraints(views, poses, pairs)
    errors = find_contradicted_groups(len(views), pair_constraints)
    constraints = [c for c in (*pair_constraints, *triplet_constraints) if errors.keys().isdisjoint(c.views)]
    errors |= find_contradicted_views(constraints)
    outliers = known | {
        index: (INCONSISTENT_POSE, f"its feature matches are off by {error:.1%} of the image diagonal")
        for index, error in errors.items()
    }

    motions = {pair[:2]: classify_pair_motion(views, poses, pair) for pair in pairs}
    depths = {
        pair[:2]: depth
        for pair, constraint in zip(pairs, pair_constraints, strict=True)
        if not constraint.is_violated and motions[pair[:2]].has_parallax and outliers.keys().isdisjoint(pair[:2])
        if (depth := measure_pair_depth(views, poses, pair))
    }
    positions = {index: pose[:3, 3] for index, pose in enumerate(poses) if index not in outliers}
    for index, distance in find_isolated_views(positions, depths).items():
        outliers[index] = ISOLATED_CAMERA, f"it is {distance:.4g} units from the others, and no match confirms that"

    kept_indices = [index for index in positions if index not in outliers]
    kept_motions = [motion for pair, motion in motions.items() if outliers.keys().isdisjoint(pair)]
    return outliers, detect_parallax([views[index] for index in kept_indices], poses[kept_indices], kept_motions)


def _log_validation(capture: Capture, validation: FrameValidation) -> None:
    if excluded := validation.excluded:
        # Missing files come last and in runs, so one example of them is enough.
        named = [frame for frame in excluded if frame.cause != MISSING_IMAGE][:MAX_LOGGED_FRAMES] or excluded[:1]
        remainder = f"; and {len(excluded) - len(named):,} more" * (len(excluded) > len(named))
        logger.warning("Left out of %s: %s%s.", capture.path, "; ".join(map(str, named)), remainder)
    if not validation.has_parallax and len(validation.frames) > 1:
        logger.warning(
            "The views of %s show no parallax: the camera rotates but does not move. Depth is a guess.",
            capture.path,
        )
