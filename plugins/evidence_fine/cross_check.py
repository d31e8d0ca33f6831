"""Tests the plane sweep's depth against that of the source views. Nothing here is learned."""

import torch

from core.geometry import apply_gaussian_blur
from core.precision import full_precision
from plugins.evidence_fine.consistency_features import compute_window_maximum
from plugins.evidence_fine.depth_axis import DepthAxis
from plugins.evidence_fine.plane_sweep import PlaneSweep
from plugins.evidence_fine.view_graph import Maps, ViewGraph

# Confidence is halved at this predicted relative depth error.
ERROR_TOLERANCE = 0.05
# A larger difference in `log_depth` counts as this, so that one occluded source does not decide.
MAX_DIFFERENCE = 0.3
# In pixels of the sweep's half size: the matching precision, and the radius over which a foreground expands.
MATCH_PRECISION, EDGE_RADIUS = 0.1, 2


@full_precision
@torch.no_grad()
def cross_check_confidence(graph: ViewGraph, axis: DepthAxis, sweep: PlaneSweep) -> Maps:
    """Lower the confidence where the sources disagree, at depth edges, and where parallax cannot resolve depth.

    `sweep` covers every image.
    """
    log_depth = sweep.log_depth[graph.indices]
    source_log_depth, depth, mask = graph.warp_sources(
        sweep.log_depth[:, None], graph.typical_depth * axis.decode(log_depth)
    )
    difference = (source_log_depth[:, :, 0] - axis.encode(depth / graph.source_typical_depth)).abs()
    maximum, minimum = (sign * compute_window_maximum(sign * log_depth, EDGE_RADIUS) for sign in (1, -1))
    local_difference = (sweep.local_log_depth[graph.indices] - log_depth).abs()
    errors = [
        difference.where(mask, 1e3).amin(1),
        0.5 * (difference.clamp(max=MAX_DIFFERENCE) * mask).sum(1) / mask.sum(1).clamp_min(1),
        # On a plane, a window's maximum and minimum are equally far from its center.
        0.5 * (maximum + minimum - 2 * log_depth),
        0.3 * local_difference,
        0.2 * compute_window_maximum(local_difference.clamp(max=MAX_DIFFERENCE), EDGE_RADIUS),
        MATCH_PRECISION / (graph.parallax * log_depth.shape[-1] * (-log_depth).exp()).clamp_min(1e-6),
    ]
    variance = torch.stack(errors).square().sum(0) * axis.compute_relative_slope(log_depth).square()
    confidence = sweep.confidence[graph.indices] / (1 + variance / ERROR_TOLERANCE**2)
    # An isolated confident pixel is usually a chance match.
    return confidence.minimum(apply_gaussian_blur(confidence, EDGE_RADIUS)) * mask.any(1)
