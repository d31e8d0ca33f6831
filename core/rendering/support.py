"""Classifies pixels and points as unobserved, observed or triangulated, for any representation."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from PIL import Image
from torch import Tensor

from core.geometry.projection import compute_ray_directions
from core.precision import full_precision
from core.records import Cameras, SceneState
from core.records.rendering import SUPPORT_COLORS, Support
from core.rendering.visibility import DepthTest, ShadowMaps

# The rendered measurements that `compute_pixel_support` reads.
SUPPORT_INPUTS = ("depth", "normal", "opacity", "confidence")
# A pixel with less opacity shows the background, which no view determines.
MIN_OPACITY = 0.5
MIN_TRIANGULATED_CONFIDENCE = 0.1
# A point lies on the surface that a context view sees if their depths agree within this fraction.
DEPTH_TOLERANCE = 0.08
# Two rays meet opposite sides of a surface if the product of their cosines with its normal is below this.
OPPOSITE_SIDE_COSINE_PRODUCT = -0.05
# The points that are tested for free space along each ray, as fractions of its length.
RAY_SAMPLE_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.78, 0.85, 0.9, 0.95)
# Space that no view sees as empty blocks a ray within this fraction of depth behind a surface.
OCCLUDER_THICKNESS = 0.25
# Elsewhere it blocks a ray too, except in its first part, since every frustum narrows to a point, and except for a
# ray within this angle of one along which a view sees the same surface point.
UNTESTED_RAY_FRACTION, MAX_TRUSTED_ANGLE = 0.5, math.radians(30)
POINTS_PER_CHUNK = 2**20


class _Rays(NamedTuple):
    """The rays that end at a set of points: unit directions, and the unit surface normals at their ends."""

    direction: Float[Tensor, "3 point"]
    normal: Float[Tensor, "3 point"]


@full_precision
@torch.no_grad()
def compute_point_support(
    state: SceneState, points: Float[Tensor, "batch point 3"], confidence: Float[Tensor, "batch point"]
) -> UInt8[Tensor, "batch point"]:
    """Return the `Support` of surface `points`, in world coordinates, at which the state has `confidence`."""
    support = torch.zeros_like(confidence, dtype=torch.uint8)
    for batch_index, grid_points in enumerate(state.volume.to_grid(points)):
        shadow_maps = ShadowMaps(state, batch_index)
        view_indices = shadow_maps.select_keyframes(len(shadow_maps.positions))
        for start in range(0, len(grid_points), POINTS_PER_CHUNK):
            chunk = slice(start, start + POINTS_PER_CHUNK)
            max_counts = _get_max_support(confidence[batch_index, chunk])
            support[batch_index, chunk], _ = _count_observations(
                shadow_maps, view_indices, grid_points[chunk].T, max_counts
            )
    return support


@torch.no_grad()
def compute_pixel_support(
    state: SceneState, cameras: Cameras, measurements: Mapping[str, Float[Tensor, "batch channel ray"]]
) -> UInt8[Tensor, "batch view height width"]:
    """Return the `Support` of each pixel, from the `SUPPORT_INPUTS` rendered for `cameras` in grid coordinates."""
    depth, normal, opacity, confidence = (
        measurements[name].unflatten(-1, (cameras.count, -1)).transpose(1, 2) for name in SUPPORT_INPUTS
    )
    offsets = compute_ray_directions(cameras).flatten(3) * depth
    support = (_get_max_support(confidence) * (opacity >= MIN_OPACITY))[:, :, 0]
    for batch_index in range(len(support)):
        shadow_maps = ShadowMaps(state, batch_index)
        for view_index in range(cameras.count):
            view = (batch_index, view_index)
            origin, offset = cameras.position[view][:, None], offsets[view]
            rays = _Rays(_normalize(offset), _normalize(normal[view]))
            view_indices = shadow_maps.select_views(cameras, view_index)
            counts, cosine = _count_observations(shadow_maps, view_indices, origin + offset, support[view], rays)
            oblique_mask = cosine < math.cos(MAX_TRUSTED_ANGLE)
            for fraction in reversed(RAY_SAMPLE_FRACTIONS):
                indices = counts.nonzero()[:, 0]
                samples, direction = origin + fraction * offset[:, indices], rays.direction[:, indices]
                empty_mask, occupied_mask = _classify_space(shadow_maps, view_indices, samples, direction)
                occupied_mask |= oblique_mask[indices] & (fraction > UNTESTED_RAY_FRACTION)
                counts[indices[occupied_mask & ~empty_mask]] = Support.UNOBSERVED
            support[view] = counts
    return support.unflatten(-1, (cameras.height, cameras.width))


def colorize_support(
    support: UInt8[Tensor, "height width"], over: Float[Tensor, "3 height width"] | None = None
) -> Image.Image:
    """Color unobserved pixels red, observed ones yellow and triangulated ones blue, shaded by the RGB `over`."""
    colors = np.array(SUPPORT_COLORS, np.uint8)[support.cpu().numpy()]
    if over is not None:
        luminance = 255 * over.detach().mean(0).clamp(0, 1).cpu().numpy()
        colors = (0.6 * colors + 0.4 * luminance[..., None]).astype(np.uint8)
    return Image.fromarray(colors)


def _get_max_support(confidence: Float[Tensor, "*shape"]) -> UInt8[Tensor, "*shape"]:
    return (confidence >= MIN_TRIANGULATED_CONFIDENCE).to(torch.uint8) + Support.OBSERVED


def _count_observations(
    shadow_maps: ShadowMaps,
    view_indices: Sequence[int],
    points: Float[Tensor, "3 point"],
    max_counts: UInt8[Tensor, " point"],
    rays: _Rays | None = None,
) -> tuple[UInt8[Tensor, " point"], Float[Tensor, " point"]]:
    """Count the views, up to `max_counts`, that see each point, and from the same side as its ray if given.

    Also returns the largest cosine between each ray and the ray of a counted view.
    """
    max_cosine = torch.full_like(points[0], -1)
    counts, pending = torch.zeros_like(max_counts), max_counts.nonzero()[:, 0]
    for view_index in view_indices:
        test = shadow_maps.test_depth(view_index, points[:, pending])
        indices = pending[test.indices]
        depth_error = torch.maximum(test.min_surface_depth - test.depth, test.depth - test.max_surface_depth)
        if rays is None:
            visible_mask = depth_error < DEPTH_TOLERANCE * test.depth
        else:
            direction, normal = (values[:, indices] for values in rays)
            view_direction = _normalize(points[:, indices] - shadow_maps.positions[view_index, :, None])
            tolerance = _compute_ray_tolerance(
                test, shadow_maps.pixel_angles[view_index], view_direction, direction
            )
            cosine_product = (normal * direction).sum(0) * (normal * view_direction).sum(0)
            visible_mask = (depth_error < tolerance) & (cosine_product > OPPOSITE_SIDE_COSINE_PRODUCT)
            max_cosine[indices] = max_cosine[indices].maximum(
                (direction * view_direction).sum(0).where(visible_mask, -1)
            )
        counts[indices[visible_mask]] += 1
        pending = pending[counts[pending] < max_counts[pending]]
        if not len(pending):
            break
    return counts, max_cosine


def _classify_space(
    shadow_maps: ShadowMaps,
    view_indices: Sequence[int],
    points: Float[Tensor, "3 point"],
    direction: Float[Tensor, "3 point"],
) -> tuple[Bool[Tensor, " point"], Bool[Tensor, " point"]]:
    """Mark the `points` on rays along `direction` that a view sees as empty, and those just behind a surface."""
    empty_mask, occupied_mask = torch.zeros(2, points.shape[1], dtype=torch.bool, device=points.device)
    pending = torch.arange(len(empty_mask), device=points.device)
    for view_index in view_indices:
        test = shadow_maps.test_depth(view_index, points)
        indices = pending[test.indices]
        view_direction = _normalize(points[:, test.indices] - shadow_maps.positions[view_index, :, None])
        tolerance = _compute_ray_tolerance(
            test, shadow_maps.pixel_angles[view_index], view_direction, direction[:, indices]
        )
        depth_behind_surface = test.depth - test.max_surface_depth
        empty_mask[indices] = depth_behind_surface < tolerance
        occupied_mask[indices] |= depth_behind_surface < OCCLUDER_THICKNESS * test.depth
        remaining = (~empty_mask[pending]).nonzero()[:, 0]
        pending, points = pending[remaining], points[:, remaining]
        if not len(pending):
            break
    return empty_mask, occupied_mask


def _compute_ray_tolerance(
    test: DepthTest,
    pixel_angle: Float[Tensor, ""],
    view_direction: Float[Tensor, "3 framed"],
    direction: Float[Tensor, "3 framed"],
) -> Float[Tensor, " framed"]:
    """Return the depth tolerance, plus the depth interval over which the two rays are under one map pixel apart."""
    chord = (view_direction - direction).square().sum(0).sqrt().clamp_min(1e-6)
    return test.depth * (DEPTH_TOLERANCE + pixel_angle / chord)


def _normalize(vectors: Float[Tensor, "3 point"]) -> Float[Tensor, "3 point"]:
    return vectors * (vectors.square().sum(0) + 1e-20).rsqrt()
