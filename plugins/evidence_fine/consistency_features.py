"""Depth hypotheses around an estimate, and features of its photometric and geometric consistency.

Nothing here is learned.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from core.precision import full_precision
from plugins.evidence_fine.cost_volume import (
    HALF_SIZE_WEIGHT,
    PairValues,
    average_over_sources,
    minimize_over_sources,
    soft_clip,
)
from plugins.evidence_fine.depth_axis import SURFACE_TOLERANCE, DepthAxis
from plugins.evidence_fine.plane_sweep import PlaneSweep
from plugins.evidence_fine.pyramid import IMAGE_FEATURE_COUNT, PyramidLevel, resize_maps
from plugins.evidence_fine.view_graph import Maps

# The hypotheses are these multiples of a step of `STEP_PIXELS` of parallax, the minimum and maximum within each
# radius (one of which is right at a blurred edge), the sweep's two depths and the sources' consensus.
STEP_MULTIPLES, STEP_PIXELS, MAX_STEP, NEIGHBORHOOD_RADII = (0, -1, 1, -2, 2), 0.6, 0.08, (2, 5)
HYPOTHESIS_COUNT = len(STEP_MULTIPLES) + 2 * len(NEIGHBORHOOD_RADII) + 3
# In pixels of the sweep's full size.
PARALLAX_RANGE = (2, 200)


class Hypotheses(NamedTuple):
    """Offsets of `log_depth`, the planar depths that they give, and the input features of the refinement.

    `visibility_weights` is `in_frustum_weights` times each source's weight, lowered where it is occluded.
    """

    offsets: Float[Tensor, "image hypothesis height width"]
    depths: Float[Tensor, "image hypothesis height width"]
    in_frustum_weights: PairValues
    visibility_weights: PairValues
    features: list[Float[Tensor, "image _channel height width"]]


def count_consistency_features(proposal_count: int) -> int:
    """Return the number of feature channels with `proposal_count` additional proposals."""
    return 3 * HYPOTHESIS_COUNT + 4 * proposal_count + 2 * len(NEIGHBORHOOD_RADII) + IMAGE_FEATURE_COUNT + 17


@full_precision
@torch.no_grad()
def evaluate_hypotheses(
    level: PyramidLevel,
    double_size_level: PyramidLevel | None,
    axis: DepthAxis,
    sweep: PlaneSweep,
    estimates: Float[Tensor, "all_images 5 height width"],
    proposals: Sequence[Float[Tensor, "all_images _ _"]],
) -> Hypotheses:
    """Match hypotheses at `level`, and at `double_size_level` too if it is given.

    `estimates` holds `log_depth`, `log_uncertainty` and RGB. `proposals` are further maps of `log_depth` to try.
    `sweep` covers every image.
    """
    graph, (_, width), sweep_width = level.graph, level.size, 2 * sweep.log_depth.shape[-1]
    log_depth, log_uncertainty = estimates[graph.indices, :2].unbind(1)
    parallax = (graph.parallax * sweep_width).clamp(*PARALLAX_RANGE) * width / sweep_width
    step = (STEP_PIXELS / parallax).clamp(axis.min_step, MAX_STEP)

    def upsample(maps: Tensor) -> Tensor:
        return resize_maps(maps[graph.indices], level.size)

    warped = graph.warp_sources(estimates, graph.typical_depth * axis.decode(log_depth))
    mask, gap = (
        warped.in_frustum_mask,
        warped.values[:, :, 0] - axis.encode(warped.depth / graph.source_typical_depth),
    )
    agreement = mask / (1 + (gap / SURFACE_TOLERANCE).square())
    relative_precision = (log_uncertainty[:, None] - warped.values[:, :, 1]).clamp(-3, 3).exp()
    consensus = _average_with_prior(gap.clamp(-0.5, 0.5), mask * relative_precision, 1)
    occluded, occluding = (mask * (sign * gap / SURFACE_TOLERANCE - 0.5).clamp(0, 1) for sign in (-1, 1))

    jumps = [
        sign * compute_window_maximum(sign * log_depth, radius) - log_depth
        for radius in NEIGHBORHOOD_RADII
        for sign in (-1, 1)
    ]
    jumps += [upsample(maps) - log_depth for maps in (sweep.log_depth, sweep.local_log_depth, *proposals)]
    steps = [(multiple * step).expand_as(log_depth) for multiple in STEP_MULTIPLES]
    offsets = torch.stack([*steps, *jumps, consensus], 1)
    depths = graph.typical_depth[..., None] * axis.decode(log_depth[:, None] + offsets)
    pair_costs, in_frustum_weights = level.match(depths)
    if double_size_level is not None:
        fine_costs, _ = double_size_level.match(functional.interpolate(depths, scale_factor=2.0), halve=True)
        pair_costs = fine_costs.lerp(pair_costs, HALF_SIZE_WEIGHT)
    visibility_weights = in_frustum_weights * (upsample(sweep.source_weights) * (1 - 0.7 * occluded))[:, :, None]
    cost_features = compute_cost_features(pair_costs, in_frustum_weights, visibility_weights)
    filtered_cost = level.average_within_edges(cost_features[1].movedim(1, -1)).movedim(-1, 1)

    maps = [
        log_depth,
        *(soft_clip(jump / step) / 2 for jump in jumps),
        *(soft_clip(slope * width / 2) for slope in torch.gradient(log_depth, dim=(-2, -1))),
        log_uncertainty,
        step.log().expand_as(log_depth) + 3.5,
        2 * mask.float().mean(1) - 1,
        2 * agreement.mean(1) - 1,
        2 * occluded.mean(1),
        2 * occluding.mean(1),
        soft_clip((occluding * relative_precision).sum(1)),
        3 * upsample(sweep.confidence) - 1,
        soft_clip(_average_with_prior(gap, agreement * relative_precision, 1) / step),
        soft_clip(consensus / SURFACE_TOLERANCE),
    ]
    color_error = _average_with_prior(warped.values[:, :, 2:] - level.images[:, None], agreement[:, :, None], 0.5)
    features = [
        *cost_features,
        soft_clip(4 * filtered_cost),
        *(values[:, None] for values in maps),
        soft_clip(20 * color_error),
        level.image_features,
    ]
    return Hypotheses(offsets, depths, in_frustum_weights, visibility_weights, features)


def compute_cost_features(
    pair_costs: PairValues, in_frustum_weights: PairValues, visibility_weights: PairValues
) -> list[Float[Tensor, "image _ height width"]]:
    """Return the first hypothesis's cost and the others' excess over it, for the mean and for the best source."""
    mean = average_over_sources(pair_costs, visibility_weights).movedim(-1, 1)
    best = minimize_over_sources(pair_costs, in_frustum_weights).movedim(-1, 1)
    return [
        4 * mean[:, :1] - 2,
        10 * (mean[:, 1:] - mean[:, :1]),
        4 * best[:, :1] - 2,
        soft_clip(10 * (best[:, 1:] - best[:, :1])),
    ]


def compute_window_maximum(maps: Maps, radius: int) -> Maps:
    """Return the maximum over a square window by doubling spans, which is much faster than max pooling."""
    maps = functional.pad(maps, (radius,) * 4, mode="replicate")
    for axis in (-2, -1):
        span = 1
        while (shift := min(span, 2 * radius + 1 - span)) > 0:
            length, span = maps.shape[axis] - shift, span + shift
            maps = maps.narrow(axis, 0, length).maximum(maps.narrow(axis, shift, length))
    return maps


def _average_with_prior(values: Tensor, weights: Tensor, prior_weight: float) -> Tensor:
    """Average over the sources and a zero of weight `prior_weight`."""
    return (values * weights).sum(1) / (weights.sum(1) + prior_weight)
