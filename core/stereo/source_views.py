"""Selects the source views of each reference view, and warps them into it."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from core.geometry.projection import compute_frustum_mask, compute_pixel_centers, compute_relative_projections
from core.geometry.sampling import sample_images
from core.records import Cameras

SourceViewIndices = Int[Tensor, "batch view source"]

# A fixed number keeps the work linear in the number of views.
MAX_SOURCE_VIEWS = 3
# The preferred baseline, as a fraction of the scene's depth. A much shorter one gives little parallax.
PREFERRED_BASELINE = 0.1
_MIN_DEPTH = 1e-6


def select_source_views(cameras: Cameras, typical_depth: Float[Tensor, " batch"]) -> SourceViewIndices:
    """Return up to `MAX_SOURCE_VIEWS` indices for each view, ranked by frustum overlap and baseline.

    `typical_depth` is the scene's depth, in the units of `cameras`. A single view is its own source view.
    """
    view_count, device = cameras.count, typical_depth.device
    offsets = torch.arange(1, max(2, view_count), device=device)
    candidates = (torch.arange(view_count, device=device)[:, None] + offsets) % view_count
    candidates = candidates.expand(len(typical_depth), -1, -1)
    if candidates.shape[-1] <= MAX_SOURCE_VIEWS:
        return candidates
    depths = typical_depth[:, None, None, None, None] * torch.logspace(-1, 1, 3, 1.5, device=device)[:, None, None]
    _, _, visible = _project_to_sources(cameras.resized(8, 8), candidates, depths.expand(-1, view_count, -1, 8, 8))
    distances = (
        (cameras.position[:, :, None] - cameras.position[:, None]).norm(dim=-1).take_along_dim(candidates, 2)
    )
    baseline = distances / (PREFERRED_BASELINE * typical_depth[:, None, None])
    scores = visible.float().mean((3, 4, 5)) * baseline / (0.3 + baseline) / (1 + baseline / 8)
    # Rounded, so that ties on a regular trajectory break the same way in every world frame.
    order = (1e3 * scores).round().argsort(dim=2, descending=True, stable=True)
    return candidates.take_along_dim(order[..., :MAX_SOURCE_VIEWS], 2)


def compute_reprojection_matrices(
    cameras: Cameras, source_cameras: Cameras, source_indices: SourceViewIndices
) -> Float[Tensor, "batch view source 3 4"]:
    """Return the matrices from (column * z, row * z, z, 1) in `cameras` to homogeneous source pixels.

    `source_indices` index `source_cameras`. With a single view the matrices are zero, so nothing is visible.
    """
    matrices = compute_relative_projections(cameras, source_cameras)
    return matrices.take_along_dim(source_indices[..., None, None], 2) * (cameras.count > 1)


def warp_source_views(
    cameras: Cameras,
    source_indices: SourceViewIndices,
    depth: Float[Tensor, "batch view hypothesis height width"],
    maps: Float[Tensor, "batch view channel _ _"],
) -> tuple[
    Float[Tensor, "batch view source channel hypothesis height width"],
    Float[Tensor, "batch view source hypothesis height width"],
    Bool[Tensor, "batch view source hypothesis height width"],
]:
    """Project each pixel, at each planar `depth` in the units of `cameras`, into the views of `source_indices`.

    Returns the source views' `maps` there, the point's depth in the source view, and the in-frustum mask.
    """
    uv, source_depth, visible = _project_to_sources(cameras, source_indices, depth)
    source_maps = maps[torch.arange(len(maps), device=maps.device)[:, None], source_indices.flatten(1)]
    warped = sample_images(source_maps, uv.flatten(1, 2).flatten(2, 4))
    return warped.view(*source_depth.shape[:3], -1, *source_depth.shape[3:]), source_depth, visible


def _project_to_sources(
    cameras: Cameras, source_indices: SourceViewIndices, depth: Float[Tensor, "batch view hypothesis height width"]
) -> tuple[Tensor, Tensor, Tensor]:
    height, width = depth.shape[-2:]
    matrices = compute_reprojection_matrices(cameras, cameras.resized(1, 1), source_indices)
    rays = matrices[..., :3] @ compute_pixel_centers(height, width, depth)
    rays = rays.view(*source_indices.shape, 3, 1, height, width)
    x, y, z = torch.addcmul(matrices[..., 3, None, None, None], rays, depth[:, :, None, None]).unbind(3)
    visible = compute_frustum_mask(x, y, z) & (z > _MIN_DEPTH)
    z = z.clamp_min(_MIN_DEPTH)
    return torch.stack([x / z, y / z], -1), z, visible
