"""Tests each view's depth against its neighbors' depth and images."""

from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.nn import functional

from core.geometry.projection import compute_pixel_centers, compute_relative_projections, project, unproject
from core.records import Cameras

# Overlap is measured at a square grid of pixels, for this many pairs of a point and a view at a time.
GRID_SIZE, PAIRS_PER_CHUNK = 8, 2**21
# A neighbor is worth half at these angles between its ray and the view's, in radians, and most between them.
MIN_ANGLE, MAX_ANGLE = 0.02, 0.3
# Two log depths agree if they differ by less than this, plus a share of their combined uncertainty.
DEPTH_TOLERANCE, UNCERTAINTY_SHARE = 0.01, 1.0
MAX_TOLERANCE = 0.15
# The votes for a point: its own view's, and each agreeing neighbor's. One that sees through it casts up to 2
# against, the more the more certain it is.
OWN_VOTE, AGREEMENT_VOTE = 1.0, 0.5
# Two colors agree if their mean absolute difference is well below this.
COLOR_TOLERANCE = 0.08


class ViewMaps(NamedTuple):
    """What fusion reads of every view, in grid coordinates."""

    cameras: Cameras
    images: Float[Tensor, "view 3 height width"]
    valid_mask: Bool[Tensor, "view height width"]
    depth: Float[Tensor, "view height width"]
    uncertainty: Float[Tensor, "view height width"]


class Comparison(NamedTuple):
    """A view's points as each neighbor sees them. `depth_error` is log(its surface's depth / the point's depth)."""

    visible_mask: Bool[Tensor, "neighbor pixel"]
    depth: Float[Tensor, "neighbor pixel"]
    depth_error: Float[Tensor, "neighbor pixel"]
    # The derivative of the point's log depth in the neighbor by its log depth in the view.
    depth_slope: Float[Tensor, "neighbor pixel"]
    uncertainty: Float[Tensor, "neighbor pixel"]
    # The index of the nearest pixel in the neighbor's flattened image.
    pixel_indices: Int[Tensor, "neighbor pixel"]


def rank_neighbors(maps: ViewMaps) -> Int[Tensor, "view neighbor"]:
    """Return for each view all others, first those that frame most of its surface from a useful angle."""
    cameras, size = maps.cameras, (GRID_SIZE, GRID_SIZE)
    depth = functional.interpolate(maps.depth[None], size, mode="nearest-exact")
    points, scores = unproject(cameras.resized(*size), depth)[0].flatten(2).mT, []
    chunk_size = max(1, PAIRS_PER_CHUNK // (cameras.count * GRID_SIZE**2))
    for chunk, origins in zip(points.split(chunk_size), cameras.position[0].split(chunk_size), strict=True):
        visible_mask = project(cameras, chunk.flatten(0, 1)[None]).visible[0].unflatten(1, chunk.shape[:2])
        rays = functional.normalize(chunk - cameras.position[0, :, None, None], dim=-1)
        squared_angle = (rays - functional.normalize(chunk - origins[:, None], dim=-1)).square().sum(-1)
        weight = (squared_angle + 1e-6) / (squared_angle + MIN_ANGLE**2) / (1 + squared_angle / MAX_ANGLE**2)
        scores.append((visible_mask * weight).mean(-1).T)
    # Rounded, so that ties on a regular path break the same way in any world frame.
    ranks = (100 * torch.cat(scores).clamp_min(1e-30).log()).round().fill_diagonal_(-torch.inf)
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :-1]


def compare_with_neighbors(
    maps: ViewMaps, index: int, neighbors: Int[Tensor, " neighbor"], stride: int = 1
) -> Comparison:
    """Project every `stride`th pixel of view `index` into `neighbors`, and read their nearest pixels."""
    height, width = maps.depth.shape[1:]
    depth = maps.depth[index, ::stride, ::stride].flatten()
    pixels = compute_pixel_centers(height, width, depth).view(3, height, width)[:, ::stride, ::stride].flatten(1)
    cameras = maps.cameras.select([index]), maps.cameras.select(neighbors.tolist())
    matrices, points = compute_relative_projections(*cameras)[0, 0], (pixels * depth).expand(len(neighbors), -1, -1)
    x, y, z = torch.baddbmm(matrices[..., 3:], matrices[..., :3], points).unbind(1)
    z = z.clamp_min(1e-6)
    x, y = x / z, y / z
    column, row = x.clamp(0, width - 0.5), y.clamp(0, height - 0.5)
    pixel_indices = row.long().mul_(width).add_(column.long())

    read = partial(read_pixels, neighbors=neighbors, pixel_indices=pixel_indices)
    visible_mask = (column == x) & (row == y) & (z > 1e-6) & read(maps.valid_mask)
    depth_slope = 1 - matrices[:, 2, 3:] / z
    return Comparison(
        visible_mask, z, (read(maps.depth) / z).log_(), depth_slope, read(maps.uncertainty), pixel_indices
    )


def read_pixels(
    maps: Shaped[Tensor, "view *channel height width"],
    neighbors: Int[Tensor, " neighbor"],
    pixel_indices: Int[Tensor, "neighbor pixel"],
) -> Shaped[Tensor, "neighbor *channel pixel"]:
    """Read `maps` at the `pixel_indices` of each of `neighbors`."""
    pairs = zip(neighbors.tolist(), pixel_indices, strict=True)
    return torch.stack([maps[view].flatten(-2).index_select(-1, indices) for view, indices in pairs])


def compute_agreement(comparison: Comparison, uncertainty: Float[Tensor, " pixel"]) -> tuple[Tensor, Tensor]:
    """Mark the neighbors whose surface the point lies on, and those that see through the point."""
    combined = (comparison.uncertainty.square() + uncertainty.square()).sqrt_()
    tolerance = combined.mul_(UNCERTAINTY_SHARE).add_(DEPTH_TOLERANCE).clamp_(max=MAX_TOLERANCE)
    agreement_mask = comparison.visible_mask & (comparison.depth_error.abs() < tolerance)
    return agreement_mask, comparison.visible_mask & (comparison.depth_error > 2 * tolerance)


class Consensus(NamedTuple):
    """One view's depth after averaging with the neighbors that agree, and what the neighbors say of it."""

    depth: Float[Tensor, " pixel"]
    # In [0, 1]: how well the best agreeing neighbor's color matches.
    photo_consistency: Float[Tensor, " pixel"]
    # True where the neighbors that see through the point outweigh the view and those that agree with it.
    floater_mask: Bool[Tensor, " pixel"]
    uncertainty: Float[Tensor, " pixel"]


def compute_consensus(maps: ViewMaps, index: int, neighbors: Int[Tensor, " neighbor"]) -> Consensus:
    """Compare view `index` with `neighbors`."""
    depth, uncertainty = maps.depth[index].flatten(), maps.uncertainty[index].flatten()
    if not len(neighbors):
        return Consensus(depth, torch.zeros_like(depth), depth < 0, uncertainty)
    comparison = compare_with_neighbors(maps, index, neighbors)
    agreement_mask, conflict_mask = compute_agreement(comparison, uncertainty)
    relative_precision = (uncertainty / comparison.uncertainty).square_()
    weights = relative_precision.clamp(max=4) * agreement_mask * comparison.depth_slope.clamp(0, 1.5)
    shift = (weights * comparison.depth_error).sum(0) / (1 + (weights * comparison.depth_slope).sum(0))
    difference = (
        (read_pixels(maps.images, neighbors, comparison.pixel_indices) - maps.images[index].flatten(1))
        .abs_()
        .mean(1)
    )
    photo_consistency = (agreement_mask / (1 + (difference / COLOR_TOLERANCE).square())).amax(0)
    conflict_weight = (conflict_mask * (2 * relative_precision / (1 + relative_precision))).sum(0)
    floater_mask = conflict_weight > OWN_VOTE + AGREEMENT_VOTE * agreement_mask.sum(0)
    return Consensus(depth * shift.exp(), photo_consistency, floater_mask, uncertainty)
