"""Fuses the depth that a state renders at its context cameras into oriented points."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from core.export.view_selection import embed_poses, estimate_depth_range, select_farthest_points
from core.geometry.projection import project, unproject
from core.geometry.resizing import compute_size_with_area
from core.progress import progress_bar
from core.records import Cameras, SceneState
from core.rendering.renderer import list_measurements, render

MAX_VIEWS, MAX_SOURCE_VIEWS = 256, 12
MAX_VIEW_PIXELS, MAX_TOTAL_PIXELS = 384 * 384, 2**22
# Depth beyond this multiple of the median is sky or distant background.
MAX_DEPTH_RATIO = 12
# A more transparent pixel blends its depth with that of the backdrop.
MIN_OPACITY = 0.9
# The relative depth error of a state that stores no uncertainty, and the limits of a stored one.
DEFAULT_UNCERTAINTY, MIN_UNCERTAINTY, MAX_UNCERTAINTY = 0.02, 0.01, 0.3
# Two depths are one surface if their relative difference is below twice the uncertainty, within these limits.
MIN_TOLERANCE, MAX_TOLERANCE = 0.03, 0.1
# The weight of a pixel with confidence 0, relative to one with confidence 1.
MIN_CONFIDENCE_WEIGHT = 0.1
# A pixel that is viewed at a smaller cosine to its normal lies on a depth discontinuity.
MIN_INCIDENCE_COSINE = 0.12


class OrientedPoints(NamedTuple):
    """Surface samples in grid coordinates. `footprint` is the distance between adjacent samples of one view."""

    position: Float[Tensor, "point 3"]
    normal: Float[Tensor, "point 3"]
    color: Float[Tensor, "point 3"]
    confidence: Float[Tensor, " point"]
    footprint: Float[Tensor, " point"]
    weight: Float[Tensor, " point"]


class _DepthMaps(NamedTuple):
    """Renderings at `cameras`, in grid coordinates. `weight` is 0 at a pixel that shows no surface."""

    cameras: Cameras
    depth: Float[Tensor, "view height width"]
    weight: Float[Tensor, "view height width"]
    uncertainty: Float[Tensor, "view height width"]
    confidence: Float[Tensor, "view height width"]
    color: Float[Tensor, "view 3 height width"]


def fuse_rendered_depth(state: SceneState) -> OrientedPoints:
    """Return the multi-view consistent surface samples of a batch of one on the CPU."""
    maps = _render_depth_maps(state)
    views = []
    with progress_bar("Fusing depth", maps.cameras.count) as bar:
        for index in range(maps.cameras.count):
            views.append(_sample_view(maps, index))
            bar.advance()
    return OrientedPoints(*map(torch.cat, zip(*views, strict=True)))


def _render_depth_maps(state: SceneState) -> _DepthMaps:
    cameras, median_depth = state.require_context_cameras(), estimate_depth_range(state).median
    cameras = cameras.select(select_farthest_points(embed_poses(cameras, median_depth), MAX_VIEWS))
    surface_site_count = int((~state.get_background_mask()).sum())
    pixel_count = min(
        cameras.height * cameras.width, surface_site_count, MAX_VIEW_PIXELS, MAX_TOTAL_PIXELS // cameras.count
    )
    cameras = cameras.resized(*compute_size_with_area(cameras.height, cameras.width, pixel_count))
    names = {"rgb", "depth", "opacity", "confidence", "uncertainty"}.intersection(list_measurements(state))
    views = []
    with progress_bar("Rendering depth", cameras.count) as bar:
        for index in range(cameras.count):
            rendering = render(state, cameras.select([index]), names)
            images = {name: values[0, 0] for name, values in rendering.named_tensors()}
            valid_mask = (images["opacity"] > MIN_OPACITY) & (images["depth"] > 0)
            valid_mask &= images["depth"] < MAX_DEPTH_RATIO * median_depth
            depth = (images["depth"] / state.volume.voxel_size[0].item()).where(valid_mask, 1)
            confidence = images.get("confidence", torch.ones_like(depth))
            uncertainty = images.get("uncertainty", torch.full_like(depth, DEFAULT_UNCERTAINTY))
            uncertainty = uncertainty.clamp(MIN_UNCERTAINTY, MAX_UNCERTAINTY)
            weight = valid_mask * (MIN_CONFIDENCE_WEIGHT + confidence) / (uncertainty * depth).square()
            views.append((depth, weight, uncertainty, confidence, images["rgb"].clamp(0, 1)))
            bar.advance()
    return _DepthMaps(state.volume.localize(cameras), *map(torch.stack, zip(*views, strict=True)))


def _sample_view(maps: _DepthMaps, index: int) -> OrientedPoints:
    camera = maps.cameras.select([index])
    depth, consistent_mask = _compute_consensus_depth(maps, index)
    points = unproject(camera, depth[None, None])[0, 0]
    dy, dx = torch.gradient(points, dim=(1, 2))
    normal = functional.normalize(torch.linalg.cross(dy, dx, dim=0), dim=0)
    cosine = (normal * functional.normalize(camera.position[0, 0, :, None, None] - points, dim=0)).sum(0)
    # Finite differences need a depth at each adjacent pixel.
    interior_mask = functional.max_pool2d((maps.weight[index] == 0).float()[None], 3, 1, 1)[0] == 0
    mask = consistent_mask & interior_mask & (cosine > MIN_INCIDENCE_COSINE)
    return OrientedPoints(
        position=points[:, mask].T,
        normal=normal[:, mask].T,
        color=maps.color[index][:, mask].T,
        confidence=maps.confidence[index][mask],
        footprint=torch.maximum(dx[:, mask].norm(dim=0), dy[:, mask].norm(dim=0)),
        weight=(maps.weight[index] * cosine)[mask],
    )


def _compute_consensus_depth(
    maps: _DepthMaps, index: int
) -> tuple[Float[Tensor, "height width"], Bool[Tensor, "height width"]]:
    """Average one view's depth with the source views that agree, and mark where they outweigh those that refute it.

    A source view refutes a point if it renders a surface behind it.
    """
    camera, depth, weight = maps.cameras.select([index]), maps.depth[index], maps.weight[index]
    points = unproject(camera, depth[None, None])[0, 0].flatten(1).T
    source_indices = _select_source_views(maps, index, points[weight.flatten() > 0])
    if not source_indices:
        return depth, weight > 0
    sources = maps.cameras.select(source_indices)
    source_depth, source_weight, point_depth = _sample_source_views(maps, source_indices, points)
    error = source_depth / point_depth - 1
    tolerance = (2 * maps.uncertainty[index].flatten()).clamp(MIN_TOLERANCE, MAX_TOLERANCE)
    agreeing_weight = source_weight * (1 - (error / tolerance).square()).clamp_min(0)
    refuting_weight = (source_weight * (error > tolerance)).sum(0)
    total_weight = weight.flatten() + agreeing_weight.sum(0)
    # A source's point lies on its own ray, at (1 + error) times the distance. `offset` is along the reference's z.
    source_z = (sources.position[0] - camera.position[0]) @ camera.rotation[0, 0, :, 2]
    offset = (agreeing_weight * error * (depth.flatten() - source_z[:, None])).sum(0) / total_weight.clamp_min(
        1e-30
    )
    return depth + offset.view_as(depth), (weight > 0) & (total_weight > refuting_weight).view_as(depth)


def _select_source_views(maps: _DepthMaps, index: int, points: Float[Tensor, "point 3"]) -> list[int]:
    """Return views that see many of `points` unoccluded, evenly spaced in the ranking so that baselines vary."""
    points = points[:: 1 + len(points) // 256]
    source_depth, source_weight, point_depth = _sample_source_views(maps, list(range(maps.cameras.count)), points)
    overlap = ((source_weight > 0) & (point_depth < source_depth * (1 + MAX_TOLERANCE))).sum(1)
    overlap[index] = 0
    ranking = overlap.argsort(descending=True, stable=True)[: int((overlap > 0.2 * overlap.max()).sum())]
    return ranking[:: max(1, -(-len(ranking) // MAX_SOURCE_VIEWS))].tolist()


def _sample_source_views(
    maps: _DepthMaps, indices: list[int], points: Float[Tensor, "point 3"]
) -> tuple[Float[Tensor, "source point"], Float[Tensor, "source point"], Float[Tensor, "source point"]]:
    """Return the rendered depth and weight at the pixels that `points` project to, and the points' own depth."""
    uv, point_depth, visible_mask = (values[0] for values in project(maps.cameras.select(indices), points[None]))
    height, width = maps.depth.shape[1:]
    column, row = (uv[..., 0] * width).long().clamp(0, width - 1), (uv[..., 1] * height).long().clamp(0, height - 1)
    pixels = (torch.tensor(indices)[:, None] * height + row) * width + column
    return maps.depth.take(pixels), maps.weight.take(pixels) * visible_mask, point_depth.where(visible_mask, 1)
