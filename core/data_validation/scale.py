"""Compares triangulated points with a declared metric scale, a volume, and depth labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from core.captures.frame import Frame
from core.captures.loading import limit_image_size
from core.data_validation.triangulation import MIN_POINTS, SparsePoints
from core.errors import UserError
from core.records import Volume

# The range of median depth, in meters, that is accepted for poses declared metric.
MIN_METRIC_DEPTH, MAX_METRIC_DEPTH = 0.1, 100.0
# A volume of fixed size must contain this fraction of the points, at a median depth of at least this many voxels.
MIN_COVERAGE, MIN_DEPTH_VOXELS = 0.25, 1.0
LABEL_PIXELS = 320 * 240
# The tolerated factor between labels and triangulated depth: over the capture, and in any one frame.
MAX_CAPTURE_DEPTH_RATIO, MAX_FRAME_DEPTH_RATIO = 1.3, 3.0
# A measured correction within 15% of a power of ten, or of TUM's 1/5000, is reported as that value.
COMMON_DEPTH_SCALES = (*(10.0**exponent for exponent in range(-6, 4)), 1 / 5000, 1 / 256)


def compute_median_depth(points: SparsePoints) -> float | None:
    """Return the median planar depth of `points`, or None if there are fewer than `MIN_POINTS`."""
    return float(np.median(points.depths)) if len(points.depths) >= MIN_POINTS else None


def require_metric_scale(path: Path, points: SparsePoints) -> None:
    """Raise `UserError` if the `points` of the capture at `path` are implausibly near or far, read as meters."""
    if (depth := compute_median_depth(points)) and not MIN_METRIC_DEPTH <= depth <= MAX_METRIC_DEPTH:
        raise UserError(
            f"The poses of {path} and --metric do not match: they put surfaces about {depth:.3g} m away, "
            f"outside [{MIN_METRIC_DEPTH:g}, {MAX_METRIC_DEPTH:g}] m. Omit --metric to scale the scene to fit."
        )


def compute_volume_coverage(points: SparsePoints, volume: Volume) -> float | None:
    """Return the fraction of `points` inside `volume`, or None if there are fewer than `MIN_POINTS`."""
    if len(points.depths) < MIN_POINTS:
        return None
    coordinates = volume.to("cpu").to_grid(torch.from_numpy(points.positions)[None])
    return float(((coordinates >= 0) & (coordinates <= torch.tensor(volume.shape))).all(-1).float().mean())


def require_points_in_volume(points: SparsePoints, volume: Volume) -> None:
    """Raise `UserError` if `volume`, whose voxel size is fixed in meters, is too small or coarse for `points`."""
    coverage, depth = compute_volume_coverage(points, volume), compute_median_depth(points)
    voxel_size = float(volume.voxel_size)
    if coverage is not None and depth and (coverage < MIN_COVERAGE or depth < MIN_DEPTH_VOXELS * voxel_size):
        raise UserError(
            f"The cameras and the volume do not match. As meters, the poses put surfaces about {depth:.3g} m away, "
            f"and a volume of {voxel_size:g} m voxels, {voxel_size * max(volume.shape):g} m across, contains "
            f"{coverage:.0%} of them. Omit --metric to scale the scene to fit."
        )


def validate_depth_labels(frames: Sequence[Frame], points: SparsePoints) -> float | None:
    """Return the median ratio of the depth labels of `frames` to triangulated depth, or None if it is unknown.

    `points.image_indices` refers to `frames`. Raises `UserError` if the labels are in another unit than the poses.
    """
    order = np.argsort(points.image_indices, kind="stable")
    groups = np.split(order, np.searchsorted(points.image_indices[order], np.arange(1, len(frames))))
    ratios = {}
    for frame, indices in zip(frames, groups, strict=True):
        if len(indices) and (frame.depth or not frame.has_plain_image):
            size = limit_image_size(frame.lens.height, frame.lens.width, LABEL_PIXELS)
            x, y = np.minimum(points.pixels[indices] * size[::-1], np.array(size[::-1]) - 1).astype(int).T
            labels = frame.read_labels(size).depth[y, x]
            ratios[frame] = (labels / points.depths[indices])[labels > 0]
    if sum(map(len, ratios.values())) < MIN_POINTS:
        return None
    ratio = float(np.median(np.concatenate(list(ratios.values()))))
    _require_depth_ratio(next(iter(ratios)), ratio, MAX_CAPTURE_DEPTH_RATIO, "The depth labels, such as {},")
    for frame, frame_ratios in ratios.items():
        if len(frame_ratios) >= MIN_POINTS:
            _require_depth_ratio(
                frame, float(np.median(frame_ratios)), MAX_FRAME_DEPTH_RATIO, "The depth labels in {}"
            )
    return ratio


def _require_depth_ratio(frame: Frame, ratio: float, max_ratio: float, subject: str) -> None:
    if 1 / max_ratio <= ratio <= max_ratio:
        return
    scale = frame.depth_scale / ratio
    scale = next((common for common in COMMON_DEPTH_SCALES if abs(scale / common - 1) < 0.15), scale)
    raise UserError(
        f"{subject.format(frame.depth or frame.name)} are {ratio:.3g} times the depth triangulated from the "
        f"poses, so their unit differs. Set integer_depth_scale to {scale:.4g}; it is {frame.depth_scale:g} now."
    )
