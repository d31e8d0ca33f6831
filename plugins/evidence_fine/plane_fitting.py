"""Weighted least-squares plane fitting around every pixel, within edges."""

import torch

from core.precision import full_precision
from plugins.evidence_fine.edge_aware_filter import EdgeCosts, apply_edge_aware_filter
from plugins.evidence_fine.view_graph import Maps

# Keeps a slope near zero unless the weighted pixel coordinates have a larger variance, in squared image widths.
RIDGE = 5e-4
# An extrapolated plane reaches infinity, so the fitted inverse depth stays within this factor of the pixel's own.
MAX_DEPTH_RATIO = 4.0


@full_precision
def fit_planes(log_depth: Maps, weight: Maps, edge_costs: EdgeCosts) -> Maps:
    """Return each pixel's `log_depth` on the plane that fits its edge-aware neighborhood."""
    height, width = log_depth.shape[-2:]
    axes = [(torch.arange(size, device=log_depth.device) - size / 2) / width for size in (height, width)]
    y, x = torch.meshgrid(axes, indexing="ij")
    # Inverse depth, with any constant offset, is affine over the image of a plane.
    inverse_depth = (-log_depth).exp()
    basis = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], -1)
    moments = weight[..., None] * torch.cat(
        [basis.expand(*log_depth.shape, -1), inverse_depth[..., None] * basis[..., :3]], -1
    )
    sums = apply_edge_aware_filter(moments, edge_costs).movedim(-1, 0).contiguous()
    mean_x, mean_y, xx, xy, yy, mean, xd, yd = sums[1:] / sums[0]
    xx, xy, yy = xx - mean_x.square() + RIDGE, xy - mean_x * mean_y, yy - mean_y.square() + RIDGE
    xd, yd = xd - mean_x * mean, yd - mean_y * mean
    slope_terms = (yy * xd - xy * yd) * (x - mean_x) + (xx * yd - xy * xd) * (y - mean_y)
    fitted = mean + slope_terms / (xx * yy - xy.square()).clamp_min(RIDGE**2)
    return -fitted.clamp(inverse_depth / MAX_DEPTH_RATIO, inverse_depth * MAX_DEPTH_RATIO).log()
