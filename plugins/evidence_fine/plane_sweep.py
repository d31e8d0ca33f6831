"""The plane sweep over the whole depth range, which gives the evidence. Nothing here is learned."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry import apply_gaussian_blur
from core.precision import full_precision
from core.stereo import compute_depth_probability, compute_interquantile_mass, compute_sgm_depth_probability
from plugins.evidence_fine.cost_volume import (
    HALF_SIZE_WEIGHT,
    average_over_sources,
    halve_resolution,
    minimize_over_sources,
)
from plugins.evidence_fine.depth_axis import SURFACE_TOLERANCE, DepthAxis
from plugins.evidence_fine.pyramid import PyramidLevel, resize_maps
from plugins.evidence_fine.view_graph import AnyMaps, ViewGraph

FILTERED_COST_TEMPERATURE = 0.01
# A source's weight at a pixel is this power of its best match there at any depth.
SOURCE_WEIGHT_POWER = 4
VOLUME_FEATURE_COUNT = 14


class PlaneSweep(NamedTuple):
    """The result of the sweep, at half size.

    `log_depth` is from semi-global matching and `local_log_depth` from the unregularized cost. `confidence` is the
    unregularized probability near `log_depth`. `volumes`, at quarter size, holds 4 costs and 3 distributions.
    """

    log_depth: AnyMaps
    local_log_depth: AnyMaps
    confidence: AnyMaps
    source_weights: Float[Tensor, "_image source _height _width"]
    volumes: Float[Tensor, "_image 7 quarter_height quarter_width plane"] | None


def compute_plane_depths(
    graph: ViewGraph, axis: DepthAxis, planes: Float[Tensor, " plane"]
) -> Float[Tensor, "image plane 1 1"]:
    """Return the planar depth of the `planes` of each reference image."""
    return graph.typical_depth[..., None] * axis.decode(planes)[:, None, None]


@full_precision
@torch.no_grad()
def sweep_planes(
    full: PyramidLevel, half: PyramidLevel, axis: DepthAxis, planes: Float[Tensor, " plane"]
) -> PlaneSweep:
    """Match at both sizes. The half size tolerates the gaps between `planes` when the parallax is large."""
    depths = compute_plane_depths(full.graph, axis, planes)
    (fine, _), (coarse, mask) = full.match(depths, halve=True), half.match(depths)
    pair_costs, quarter_mask = halve_resolution(fine.lerp(coarse, HALF_SIZE_WEIGHT)), halve_resolution(mask)
    best_match = ((1 - apply_gaussian_blur(pair_costs, 1.1)) * quarter_mask).amax(2) + 0.02
    source_weights = resize_maps(best_match, half.size) ** SOURCE_WEIGHT_POWER
    source_weights = source_weights / source_weights.mean(1, keepdim=True)
    weights = mask * source_weights[:, :, None]
    fine, coarse = (average_over_sources(cost, weights).contiguous() for cost in (fine, coarse))
    cost = fine.lerp(coarse, HALF_SIZE_WEIGHT)
    local = compute_depth_probability(cost[None])[0]
    smooth = compute_sgm_depth_probability(cost[None], half.images[None])[0]
    filtered = (half.average_within_edges(cost) / -FILTERED_COST_TEMPERATURE).softmax(-1)

    # The interquantile mean is finer than the planes, and ignores the tails of the distribution.
    log_depth = compute_interquantile_mass(smooth, 0.3, 0.7) @ planes / 0.4
    window = 1 - ((planes - log_depth[..., None]) / (2 * SURFACE_TOLERANCE)).square().square()
    confidence = (local * window.clamp_min(0)).sum(-1)
    volumes = [
        *(halve_resolution(values, -3) for values in (fine, coarse)),
        average_over_sources(pair_costs, quarter_mask),
        minimize_over_sources(pair_costs, quarter_mask),
        *(halve_resolution(values, -3) for values in (local, smooth, filtered)),
    ]
    return PlaneSweep(log_depth, planes[local.argmax(-1)], confidence, source_weights, torch.stack(volumes, 1))


@full_precision
@torch.no_grad()
def compute_volume_features(
    graph: ViewGraph,
    axis: DepthAxis,
    planes: Float[Tensor, " plane"],
    volumes: Float[Tensor, "image 7 height width plane"],
    depth_and_confidence: Float[Tensor, "all_images 2 _ _"],
) -> tuple[Float[Tensor, "image height width plane"], Float[Tensor, "image 14 height width plane"]]:
    """Return the sweep's logits, and features of each cell: its costs and its relation to the sources' surfaces."""
    fine, coarse, unweighted, best, local, smooth, filtered = volumes.unbind(1)
    logits = (smooth + 0.1 / len(planes) ** 2).log()
    depths = compute_plane_depths(graph, axis, planes).expand(-1, -1, *logits.shape[1:3])
    warped = graph.warp_sources(depth_and_confidence, depths)
    (source_log_depth, source_confidence), mask = warped.values.unbind(2), warped.in_frustum_mask.float()
    log_depth = axis.encode(warped.depth / graph.source_typical_depth[..., None])
    distance_behind = (log_depth - source_log_depth) / SURFACE_TOLERANCE
    agreement, side = mask / (1 + distance_behind.square()), distance_behind.clamp(-2, 2) / 2
    cross_view = [
        mask.mean(1),
        agreement.mean(1),
        2 * (agreement * source_confidence).mean(1),
        (side * mask * source_confidence).mean(1),
    ]
    features = [
        *(8 * (cost - cost.mean(-1, keepdim=True)) for cost in (fine, coarse, unweighted)),
        5 * best - 3,
        *(2 * probability.sqrt() for probability in (local, smooth, filtered)),
        logits / 4 + 1.5,
        2 * smooth.cumsum(-1) - 1,
        planes.expand_as(logits),
        *(2 * values.movedim(1, -1) for values in cross_view),
    ]
    return logits, torch.stack(features, 1)
