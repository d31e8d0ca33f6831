"""Co-visibility of frames from their cameras alone, without occlusion."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from numba import prange
from torch import Tensor

from core.devices import get_cached_constant
from core.geometry.projection import compute_frustum_mask, compute_unprojection_matrices
from core.kernels.dispatch import Kernel, can_fuse, inlined, is_in_frustum, kernel
from core.precision import full_precision
from core.records import Cameras

# The default scene depth, in meters.
TYPICAL_DEPTH = 5.0
# A frustum is sampled between the typical depth divided by this factor and multiplied by it.
DEPTH_RANGE_FACTOR = 2.5
# A rank-1 lattice over column, row and log depth.
LATTICE_POINT_COUNT, LATTICE_GENERATOR = 256, (1, 99, 27)


@full_precision
@torch.no_grad()
def frustum_overlap(
    cameras: Cameras, others: Cameras, typical_depth: Float[Tensor, " batch"] | float = TYPICAL_DEPTH
) -> Float[Tensor, "batch view other"]:
    """Return the fraction of each frustum of `cameras` that lies inside each frustum of `others`.

    Frusta are sampled around `typical_depth`, a planar depth in the units of the poses.
    """
    cameras, others = (group.resized(1, 1).map(Tensor.double) for group in (cameras, others))
    origin, point_indices = (
        cameras.position[:, :1],
        torch.arange(LATTICE_POINT_COUNT, device=cameras.position.device),
    )
    lattice = get_cached_constant(LATTICE_GENERATOR, point_indices)[:, None] * point_indices
    u, v, w = (lattice % LATTICE_POINT_COUNT + 0.5).double() / LATTICE_POINT_COUNT
    depth = (typical_depth * origin.new_ones(1)).view(-1, 1, 1, 1) * DEPTH_RANGE_FACTOR ** (2 * w - 1)
    rays = compute_unprojection_matrices(cameras) @ torch.stack([u, v, torch.ones_like(v)])
    points = ((cameras.position - origin)[..., None] + rays * depth).float()
    world_to_image = others.intrinsics @ others.rotation.mT
    matrices = torch.cat([world_to_image, world_to_image @ (origin - others.position)[..., None]], -1).float()

    if not can_fuse(points):
        return torch.stack(
            [_compute_overlap_reference(view_points, matrices) for view_points in points.unbind(1)], 1
        )
    overlap = points.new_empty(len(points), cameras.count, others.count)
    for arrays in zip(points, matrices, overlap, strict=True):
        _overlap_kernel(overlap[0].numel(), *arrays)
    return overlap


def _compute_overlap_reference(
    points: Float[Tensor, "batch 3 point"], matrices: Float[Tensor, "batch other 3 4"]
) -> Float[Tensor, "batch other"]:
    x, y, z = (matrices[..., :3] @ points[:, None] + matrices[..., 3:]).unbind(2)
    return compute_frustum_mask(x, y, z).float().mean(-1)


@inlined
def _compute_pair_overlap(pair_index: int, points: Any, matrices: Any, overlap: Any) -> None:
    view, other = pair_index // len(matrices), pair_index % len(matrices)
    x, y, z, m, inside_count = points[view, 0], points[view, 1], points[view, 2], matrices[other], np.float32(0)
    for point in range(len(x)):
        u = m[0, 0] * x[point] + m[0, 1] * y[point] + m[0, 2] * z[point] + m[0, 3]
        v = m[1, 0] * x[point] + m[1, 1] * y[point] + m[1, 2] * z[point] + m[1, 3]
        depth = m[2, 0] * x[point] + m[2, 1] * y[point] + m[2, 2] * z[point] + m[2, 3]
        inside_count += np.float32(is_in_frustum(u, v, depth, 1, 1))
    overlap[view, other] = inside_count / np.float32(len(x))


@kernel
def _compute_all_overlaps(points: Any, matrices: Any, overlap: Any) -> None:
    for pair in prange(overlap.size):
        _compute_pair_overlap(np.int64(pair), points, matrices, overlap)


_overlap_kernel = Kernel(_compute_all_overlaps, _compute_pair_overlap)


def select_top_context(overlap: Float[Tensor, "batch view other"], count: int) -> Bool[Tensor, "batch view other"]:
    """Return the mask of the `count` frames with the largest nonzero `overlap` for each view."""
    top_indices = overlap.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.zeros_like(overlap, dtype=torch.bool).scatter(-1, top_indices, True) & (overlap > 0)


def compute_baselines(cameras: Cameras, others: Cameras) -> Float[Tensor, "batch view other"]:
    """Return the distance between each center of `cameras` and each of `others`, in the units of the poses."""
    return (cameras.position[:, :, None] - others.position[:, None]).norm(dim=-1).float()


@full_precision
def find_revisits(
    cameras: Cameras, others: Cameras, *, distance: float = 0.5, degrees: float = 10.0
) -> Bool[Tensor, "batch view other"]:
    """Return the mask of the pairs of `cameras` and `others` that have nearly the same pose.

    `distance` is the maximum baseline in the units of the poses, and `degrees` the maximum relative rotation angle.
    """
    trace = cameras.rotation.double().flatten(-2) @ others.rotation.double().flatten(-2).mT
    return (compute_baselines(cameras, others) <= distance) & (trace >= 1 + 2 * math.cos(math.radians(degrees)))
