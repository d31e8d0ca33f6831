"""Reprojection confidence as a per-pair torch loop, and with kornia. Both are direct implementations."""

from collections.abc import Callable

import torch
from kornia.geometry import depth_to_3d_v2, normalize_pixel_coordinates, project_points, transform_points
from kornia.geometry.depth import warp_frame_depth
from torch import Tensor
from torch.nn import functional

import core

TOLERANCE = core.ReprojectionConfig().occlusion_tolerance


def _convert_to_kornia_intrinsics(cameras: core.Cameras) -> Tensor:
    """kornia puts pixel centers at integers."""
    return cameras.intrinsics[0].float() - torch.tensor([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])


def _compute_relative_poses(cameras: core.Cameras, sources: core.Cameras) -> Tensor:
    return (sources.camera_to_world[0].inverse() @ cameras.camera_to_world[0]).float()


def kornia_warp(frames: Tensor, depth: Tensor, cameras: core.Cameras, sources: core.Cameras) -> Tensor:
    """Warp with kornia's own function."""
    relative = _compute_relative_poses(cameras, sources)
    # It takes one intrinsics matrix, so the context's is folded into the pose.
    intrinsics_change = torch.block_diag(
        _convert_to_kornia_intrinsics(cameras)[0].inverse() @ _convert_to_kornia_intrinsics(sources)[0],
        torch.ones(1),
    )
    return warp_frame_depth(
        frames, depth[:, None], intrinsics_change @ relative, _convert_to_kornia_intrinsics(cameras)
    )


def _compute_confidence(record: core.Record, temperature: float, generate_warps: Callable) -> Tensor:
    """Keep, at each pixel, the visible warp nearest the target, from the batches of `generate_warps`."""
    frames = []
    for view, target in enumerate(record.target[0]):
        min_mismatch, best = torch.full(target.shape[1:], torch.inf), torch.zeros_like(target)
        for warped, visible in generate_warps(view):
            mismatch, nearest = (warped - target).square().mean(1).where(visible, torch.inf).min(0)
            candidate = warped[0] if len(warped) == 1 else warped.gather(0, nearest.expand(1, *target.shape))[0]
            best, min_mismatch = (
                candidate.where(mismatch < min_mismatch, best),
                torch.minimum(mismatch, min_mismatch),
            )
        error = (record.prediction[0, view] - best).square().mean(0)
        frames.append((-error / temperature).exp() * (min_mismatch <= temperature))
    return torch.stack(frames)[None]


def _sample_context(
    record: core.Record, sources: slice, grid: Tensor, depth: Tensor, **options: bool
) -> tuple[Tensor, Tensor]:
    warped = functional.grid_sample(record.context[0, sources], grid, padding_mode="border", **options)
    visible = (grid.abs().amax(-1) < 1.02) & (depth > 0)
    if record.geometry.context_depth is not None:
        source_depth = functional.grid_sample(
            record.geometry.context_depth[0, sources, None], grid, "nearest", "border", **options
        )
        visible &= (source_depth[:, 0] - depth).abs() <= TOLERANCE * depth
    return warped, visible


def _get_target_depth(record: core.Record) -> Tensor:
    geometry = record.geometry
    return geometry.typical_depth.expand(record.mask.shape)[0] if geometry.depth is None else geometry.depth[0]


def compute_confidence_with_torch(record: core.Record, temperature: float) -> Tensor:
    """One grid_sample for each pair of frames, with each target unprojected once."""
    points = core.unproject(record.cameras, _get_target_depth(record)[None])[0].float().flatten(2)
    sources = record.context_cameras.resized(2, 2).map(Tensor.float)
    projections = sources.intrinsics[0] @ sources.camera_to_world[0].inverse()[:, :3]

    def generate_warps(view: int):
        for source, matrix in enumerate(projections):
            source_points = torch.addmm(matrix[:, 3:], matrix[:, :3], points[view]).view(
                1, 3, *record.mask.shape[-2:]
            )
            grid = (source_points[:, :2] / source_points[:, 2:] - 1).movedim(1, -1)
            yield _sample_context(record, slice(source, source + 1), grid, source_points[:, 2], align_corners=False)

    return _compute_confidence(record, temperature, generate_warps)


def compute_confidence_with_kornia(record: core.Record, temperature: float) -> Tensor:
    """The steps of kornia's warp_frame_depth, batched over the context, and keeping the depth for the test."""
    points = depth_to_3d_v2(_get_target_depth(record), _convert_to_kornia_intrinsics(record.cameras))
    intrinsics = _convert_to_kornia_intrinsics(record.context_cameras)[:, None, None]

    def generate_warps(view: int):
        relative = _compute_relative_poses(record.cameras.select([view]), record.context_cameras)
        source_points = transform_points(
            relative, points[view].flatten(0, 1).expand(len(relative), -1, -1)
        ).unflatten(1, points.shape[1:3])
        grid = normalize_pixel_coordinates(project_points(source_points, intrinsics), *record.context.shape[-2:])
        yield _sample_context(record, slice(None), grid, source_points[..., 2], align_corners=True)

    return _compute_confidence(record, temperature, generate_warps)
