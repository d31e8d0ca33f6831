"""Limits far depths in views without a sky, where the network can mistake a textureless wall for one."""

from jaxtyping import Float
from torch import Tensor

from plugins.evidence_fine.assembly import decode_uncertainty
from plugins.evidence_fine.depth_axis import DepthAxis
from plugins.evidence_fine.networks import DepthEstimate
from plugins.evidence_fine.view_graph import Maps, ViewGraph

# A pixel is certainly far if it is beyond this many typical depths, at this many expected errors from infinity.
FAR_DEPTH, CERTAINTY_MARGIN = 8.0, 3.0
# The fractions of such pixels at which a view and its sources have no sky, and at which they have one.
SKY_FRACTIONS = (0.03, 0.08)
# Without a sky, `log_depth` stays this many expected errors from infinity, but its limit is at least `MIN_LIMIT`.
ENCLOSED_MARGIN, MIN_LIMIT = 5.0, 0.3
# Without a sky, a depth with this expected relative error moves halfway to a nearer swept depth.
FALLBACK_UNCERTAINTY = 0.25


def compute_enclosure(estimate: DepthEstimate, graph: ViewGraph, axis: DepthAxis) -> Float[Tensor, "image 1 1"]:
    """Return 1 for a view that, like its sources, has no sky, falling to 0 for one that has."""
    error = decode_uncertainty(estimate.log_uncertainty)
    is_far = axis.decode(estimate.log_depth.minimum(axis.far - CERTAINTY_MARGIN * error)) > FAR_DEPTH
    fraction = is_far.float().mean((1, 2), keepdim=True)[graph.exposure_group_indices].mean(1)
    low, high = SKY_FRACTIONS
    return ((high - fraction) / (high - low)).clamp(0, 1)


def suppress_false_sky(
    estimate: DepthEstimate, enclosure: Float[Tensor, "image 1 1"], axis: DepthAxis
) -> DepthEstimate:
    """Keep the uncertain pixels of `estimate` away from infinity, in proportion to `enclosure`."""
    margin = ENCLOSED_MARGIN * enclosure * decode_uncertainty(estimate.log_uncertainty)
    return estimate._replace(log_depth=estimate.log_depth.minimum((axis.far - margin).clamp_min(MIN_LIMIT)))


def fall_back_to_sweep(
    depth: Maps, base_depth: Maps, uncertainty: Maps, enclosure: Float[Tensor, "image 1 1"]
) -> Maps:
    """Move `depth` towards a nearer `base_depth` where its expected relative error, `uncertainty`, is large."""
    weight = enclosure / (1 + (FALLBACK_UNCERTAINTY / uncertainty).square())
    return depth * (base_depth / depth).clamp(max=1) ** weight
