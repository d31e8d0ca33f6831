"""Projection of points to pixels, and unprojection of pixels to rays and points."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from core.geometry.matrices import invert_3x3
from core.precision import full_precision
from core.records import Cameras


class Projection(NamedTuple):
    """Points in each view: (column / width, row / height), planar depth, and the in-frustum mask."""

    place: Float[Tensor, "batch view point 2"]
    depth: Float[Tensor, "batch view point"]
    visible: Bool[Tensor, "batch view point"]


def compute_frustum_mask(
    x: Tensor, y: Tensor, z: Tensor, height: int = 1, width: int = 1
) -> Bool[Tensor, "*shape"]:
    """Mark the homogeneous pixels (x, y, z) that have positive depth and lie inside a `height` x `width` image."""
    max_x, max_y = (z if size == 1 else size * z for size in (width, height))
    return (x > 0) & (x < max_x) & (y > 0) & (y < max_y)


def compute_pixel_centers(height: int, width: int, like: Tensor) -> Float[Tensor, "3 pixel"]:
    """Return the homogeneous pixel centers in row-major order, with the dtype and device of `like`."""
    rows, columns = (torch.arange(size, dtype=like.dtype, device=like.device) + 0.5 for size in (height, width))
    rows, columns = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([columns, rows, torch.ones_like(rows)]).flatten(1)


@full_precision
def compute_unprojection_matrices(cameras: Cameras) -> Float[Tensor, "batch view 3 3"]:
    """Return the matrices from a homogeneous pixel of `cameras` to its world direction of unit planar depth."""
    return cameras.rotation @ invert_3x3(cameras.intrinsics.to(cameras.rotation.dtype))


@full_precision
def compute_ray_directions(cameras: Cameras) -> Float[Tensor, "batch view 3 height width"]:
    """Return the world direction of each pixel of `cameras`, scaled to unit planar depth."""
    matrices = compute_unprojection_matrices(cameras)
    directions = matrices @ compute_pixel_centers(cameras.height, cameras.width, matrices)
    return directions.unflatten(-1, (cameras.height, cameras.width))


def unproject(
    cameras: Cameras, depth: Float[Tensor, "batch view height width"]
) -> Float[Tensor, "batch view 3 height width"]:
    """Convert planar `depth`, in world units, to world points in the dtype of the poses of `cameras`."""
    return cameras.position[..., None, None] + compute_ray_directions(cameras) * depth[:, :, None]


@full_precision
def project(cameras: Cameras, points: Float[Tensor, "batch point 3"]) -> Projection:
    """Project world `points` into each of `cameras`. Visibility is the frustum test alone, without occlusion."""
    offsets = points.mT[:, None] - cameras.position[..., None]
    world_to_uv = cameras.resized(1, 1).intrinsics.to(offsets.dtype) @ cameras.rotation.mT.to(offsets.dtype)
    x, y, z = (world_to_uv @ offsets).unbind(-2)
    divisor = torch.where(z > 0, z, 1)
    return Projection(torch.stack([x / divisor, y / divisor], -1), z, compute_frustum_mask(x, y, z))


@full_precision
def compute_relative_projections(
    cameras: Cameras, source_cameras: Cameras | None = None
) -> Float[Tensor, "batch view source 3 4"]:
    """Return the matrices from (column * z, row * z, z, 1) in `cameras` to homogeneous pixels of `source_cameras`.

    `source_cameras` defaults to `cameras`.
    """
    source_cameras, dtype = source_cameras or cameras, cameras.rotation.dtype
    world_to_pixel = (source_cameras.intrinsics.to(dtype) @ source_cameras.rotation.mT.to(dtype))[:, None]
    # Camera centers are subtracted first, so that a distant origin loses no precision.
    baseline = (cameras.position[:, :, None] - source_cameras.position[:, None]).to(dtype)
    homography = world_to_pixel @ compute_unprojection_matrices(cameras)[:, :, None]
    return torch.cat([homography, world_to_pixel @ baseline[..., None]], -1)
