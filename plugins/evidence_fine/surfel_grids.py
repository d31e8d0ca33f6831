"""Places surfels on the rays of context pixels, with the evidence for each. Nothing here is learned."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.devices import get_cached_constant
from core.geometry import compute_pixel_angles, compute_ray_directions, compute_unprojection_matrices
from core.precision import full_precision
from core.records import Cameras, Views
from core.states import PIXEL_RADIUS
from plugins.evidence_fine.pyramid import Size
from plugins.evidence_fine.view_graph import AnyMaps, Maps, ViewGraph

# At confidence 1, a source's color has half the weight of the reference's when they differ by this.
COLOR_TOLERANCE = 0.01
# The backdrop has one surfel for each cell of this many pixels a side, and further rows and columns at these
# distances, in cells, outside the image.
BACKDROP_CELL_SIZE = 8
BACKDROP_MARGINS = (1.0, 2.4, 4.5, 7.5, 12.0, 19.0)
BACKDROP_RADIUS = 1.5


class SurfelGrid(NamedTuple):
    """A grid of surfels for each image. `direction` has unit planar depth, and `angular_radius` is in radians."""

    direction: Float[Tensor, "image 3 _height _width"]
    depth: AnyMaps
    angular_radius: AnyMaps
    color: Float[Tensor, "image 3 _height _width"]
    density_logits: AnyMaps
    confidence: AnyMaps
    provenance: Float[Tensor, "image view _height _width"]


@full_precision
@torch.no_grad()
def build_surface_surfels(views: Views, graph: ViewGraph, depth: Maps, confidence: Maps) -> SurfelGrid:
    """Place a surfel at each pixel's swept planar `depth`, and color it from the views that agree there."""
    images, cameras = views.images.flatten(0, 1), views.cameras
    source_colors, _, in_frustum_mask = graph.warp_sources(images, depth)
    confidence = confidence.clamp(0, 1) * in_frustum_mask.any(1)
    difference = (source_colors - images[:, None]).square().mean(2)
    weights = in_frustum_mask * confidence[:, None] / (1 + difference / COLOR_TOLERANCE**2)
    reference_weight = 1 / (1 + weights.sum(1, keepdim=True))
    color = reference_weight * (images + (weights[:, :, None] * source_colors).sum(1))
    provenance = _build_one_hot_views(cameras) * reference_weight
    source_indices = graph.source_indices % cameras.count
    provenance.scatter_add_(1, source_indices[..., None, None].expand_as(weights), reference_weight * weights)
    direction = compute_ray_directions(cameras).flatten(0, 1)
    radius = PIXEL_RADIUS * compute_pixel_angles(cameras, direction)
    return SurfelGrid(direction, depth, radius, color, torch.zeros_like(depth), confidence, provenance)


def pool_to_backdrop(maps: Float[Tensor, "image *channel height width"], cell_counts: Size) -> Tensor:
    """Average `maps` over the backdrop's cells, and replicate the border cells over its margins."""
    pooled = functional.adaptive_avg_pool2d(maps, cell_counts)
    return functional.pad(pooled, (len(BACKDROP_MARGINS),) * 4, mode="replicate")


@full_precision
@torch.no_grad()
def build_backdrop_surfels(
    cameras: Cameras, images: Float[Tensor, "image 3 _ _"], depth: Maps, cell_counts: Size
) -> SurfelGrid:
    """Cover each image and its surroundings with large surfels, at the distance of its nearest cell."""
    cameras, margin = cameras.resized(*cell_counts), len(BACKDROP_MARGINS)
    margins = get_cached_constant(BACKDROP_MARGINS, depth)
    axes = [
        torch.cat([0.5 - margins.flip(0), torch.arange(count, device=depth.device) + 0.5, count - 0.5 + margins])
        for count in cell_counts
    ]
    rows, columns = torch.meshgrid(axes, indexing="ij")
    pixels = torch.stack([columns, rows, torch.ones_like(rows)]).flatten(1)
    direction = (compute_unprojection_matrices(cameras).flatten(0, 1) @ pixels).unflatten(-1, rows.shape)
    length = direction.square().sum(1).sqrt()
    border_length = functional.pad(length[:, margin:-margin, margin:-margin], (margin,) * 4, mode="replicate")

    # Inverse distance weighting of all cells makes the color smoother away from the image.
    positions = torch.stack([rows, columns], -1)
    cell_positions = positions[margin:-margin, margin:-margin].flatten(0, 1)
    squared_distance = (positions.flatten(0, 1)[:, None] - cell_positions).square().sum(-1)
    weights = (-2.5 * (squared_distance + 0.25).log()).softmax(1)
    color = functional.adaptive_avg_pool2d(images, cell_counts).flatten(2) @ weights.T
    outside_distance = squared_distance.amin(1).sqrt().view_as(rows).expand_as(length)

    spacing = torch.maximum(*torch.meshgrid([torch.gradient(axis)[0] for axis in axes], indexing="ij"))
    return SurfelGrid(
        direction,
        pool_to_backdrop(depth.log(), cell_counts).exp() * border_length / length,
        BACKDROP_RADIUS * spacing * compute_pixel_angles(cameras, direction),
        color.unflatten(-1, rows.shape),
        -2 * outside_distance.log1p(),
        torch.zeros_like(length),
        _build_one_hot_views(cameras) * (outside_distance == 0)[:, None],
    )


def _build_one_hot_views(cameras: Cameras) -> Float[Tensor, "image view 1 1"]:
    identity = torch.eye(cameras.count, device=cameras.intrinsics.device)
    return identity.repeat(len(cameras.intrinsics), 1)[..., None, None]
