"""Measures one capture for `core data check`."""

from collections import Counter
from collections.abc import Sequence

import attrs
import numpy as np
import torch
from scipy.spatial import KDTree

from core.captures.alignment import stack_views
from core.captures.capture import Capture, ExcludedFrame, frame_cameras, stack_poses
from core.captures.frame import Frame
from core.captures.loading import create_thread_pool, load_frame_images
from core.captures.selection import select_context_frames
from core.config.schema import VolumeConfig
from core.data_validation.frame_validation import FrameValidation, validate_capture
from core.data_validation.scale import compute_volume_coverage, require_points_in_volume, validate_depth_labels
from core.data_validation.triangulation import SparsePoints
from core.errors import UserError, format_counts
from core.progress import progress_bar
from core.retrieval import frustum_overlap
from core.stereo import fit_volume

UNREADABLE = "unreadable"
MAX_NAMED_FRAMES = 20
MAX_OVERLAP_FRAMES = 256
PROBE_SIZE = (8, 8)


@attrs.frozen(eq=False)
class Inspection:
    """The facts about `capture` by heading, and its problems. `validation` is None if the capture was refused."""

    capture: Capture
    facts: dict[str, str]
    problems: list[str]
    validation: FrameValidation | None = None


def inspect_capture(capture: Capture, metric: bool, volume_config: VolumeConfig) -> Inspection:
    """Decode every file of `capture`, and validate its poses, scale and depth labels.

    `metric` says that the user declared the poses to be in meters. `volume_config` is the volume to measure.
    """
    errors = _find_unreadable_frames(capture)
    frames, problems = [frame for frame in capture.frames if frame not in errors], list(errors.values())
    unreadable = [ExcludedFrame(frame.name, UNREADABLE, number=frame.number) for frame in errors]
    excluded, validation = capture.list_excluded_frames(), None
    try:
        if frames:
            validation = validate_capture(attrs.evolve(capture, frames=tuple(frames)), metric=metric)
            frames, excluded = list(validation.frames), validation.excluded
    except UserError as error:
        problems.append(str(error))

    facts = _describe_frames(frames, [*excluded, *unreadable], capture) | (
        _describe_lenses(frames) if frames else {}
    )
    if validation:
        unit = "m" if metric or capture.metric else "units"
        facts |= _describe_geometry(validation, unit)
        try:
            facts["volume"] = _describe_volume(validation, capture, metric, volume_config, unit)
            if ratio := validate_depth_labels(validation.frames, validation.points):
                facts["depth labels"] = f"a median of {ratio:.2f} times the triangulated depth"
        except UserError as error:
            problems.append(str(error))
    return Inspection(capture, facts, problems, validation)


def _find_unreadable_frames(capture: Capture) -> dict[Frame, str]:
    def find_error(frame: Frame) -> str | None:
        try:
            frame.read_masked_image(PROBE_SIZE)
            frame.read_labels(PROBE_SIZE)
        except UserError as error:
            return str(error)
        return None

    errors: dict[Frame, str] = {}
    with create_thread_pool() as pool, progress_bar(f"Reading {capture.path}", len(capture.frames)) as bar:
        for frame, error in zip(capture.frames, pool.map(find_error, capture.frames), strict=True):
            errors |= {frame: error} if error else {}
            bar.advance()
    return errors


def _describe_frames(
    frames: Sequence[Frame], excluded: Sequence[ExcludedFrame], capture: Capture
) -> dict[str, str]:
    split_counts = Counter(split for frame in frames for split in sorted(frame.splits or ()))
    counts = Counter(frame.cause for frame in excluded) + Counter(capture.skipped)
    lines = [format_counts(counts) or "nothing", *map(str, excluded[:MAX_NAMED_FRAMES])]
    lines += [f"and {len(excluded) - MAX_NAMED_FRAMES:,} more"] * (len(excluded) > MAX_NAMED_FRAMES)
    return {
        "frames": f"{len(frames):,}" + (f" ({format_counts(split_counts)})" if split_counts else ""),
        "left out": "\n".join(lines),
    }


def _describe_lenses(frames: Sequence[Frame]) -> dict[str, str]:
    lenses = list({frame.lens for frame in frames})

    def format_range(values: Sequence[float]) -> str:
        return " to ".join(dict.fromkeys(f"{value + 0:.1f}" for value in (min(values), max(values))))

    entries = {"fx": (0, 0), "fy": (1, 1), "cx": (0, 2), "cy": (1, 2), "skew": (0, 1)}
    ranges = (
        f"{name} {format_range([lens.intrinsics[index] for lens in lenses])}" for name, index in entries.items()
    )
    sizes = sorted({f"{lens.width}x{lens.height}" for lens in lenses})
    notes = [", ".join(sizes[:3]) + " and more" * (len(sizes) > 3)]
    notes.append(f"horizontal field of view {format_range([lens.field_of_view[0] for lens in lenses])} degrees")
    notes += ["distortion is removed"] * any(not lens.is_pinhole for lens in lenses)
    notes += ["mask files are applied"] * any(frame.mask or frame.dynamic_mask for frame in frames)
    notes += ["a constant border is masked"] * any(frame.interior_mask is not None for frame in frames)
    return {"intrinsics": ", ".join(ranges), "images": "; ".join(notes)}


def _describe_geometry(validation: FrameValidation, unit: str) -> dict[str, str]:
    poses, depth = "no feature matches, so single frames are not tested", validation.median_depth
    if validation.epipolar_error is not None:
        matched_count = len({index for pair in validation.matches for index in pair[:2]})
        poses = (
            f"median epipolar error {validation.epipolar_error:.1f} px; "
            f"feature matches confirm {matched_count:,} of {len(validation.frames):,} frames"
        )
    if not validation.has_parallax:
        return {"poses": poses, "scale": "no parallax, so depth is unknown", "overlap": "unknown"}
    positions = np.unique(stack_poses(validation.frames)[:, :3, 3], axis=0)
    spacing = np.median(KDTree(positions).query(positions, 2)[0][:, 1])
    return {
        "poses": poses,
        "scale": f"cameras {spacing:.3g} {unit} apart over {np.linalg.norm(np.ptp(positions, axis=0)):.3g}; "
        + (f"median depth {depth:.3g} {unit}" if depth else "depth unknown"),
        "overlap": _describe_overlap(validation.frames, depth) if depth else "unknown",
    }


def _describe_overlap(frames: Sequence[Frame], depth: float) -> str:
    cameras = frame_cameras(frames, PROBE_SIZE)
    indices = range(0, len(frames), -(-len(frames) // MAX_OVERLAP_FRAMES))
    overlap = frustum_overlap(cameras.select(indices), cameras, depth)[0]
    overlap[range(len(indices)), indices] = 0
    best = overlap.amax(1)
    return f"frustum overlap with the nearest view: median {best.median():.0%}, minimum {best.min():.0%}"


def _describe_volume(
    validation: FrameValidation, capture: Capture, metric: bool, config: VolumeConfig, unit: str
) -> str:
    """Fit a volume as `encode` does for a fixed-grid architecture, and compare it with those views' points."""
    frames = select_context_frames(validation.frames)
    views, _ = stack_views(load_frame_images(frames))
    volume = fit_volume(views, torch.tensor([metric or capture.metric]), config)
    is_selected = np.isin(validation.points.image_indices, [validation.frames.index(frame) for frame in frames])
    points = SparsePoints(*(values[is_selected] for values in validation.points))
    # A format that is metric by definition may just show a large hall.
    if metric and not capture.metric:
        require_points_in_volume(points, volume)
    coverage = compute_volume_coverage(points, volume)
    return f"voxels of {float(volume.voxel_size):.3g} {unit} around {len(frames)} selected views; " + (
        "coverage unknown" if coverage is None else f"contains {coverage:.0%} of their triangulated points"
    )
