"""Plane-sweep cost volumes, and their conversion to a depth distribution along each ray."""

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry.resizing import build_gaussian_matrix
from core.kernels.dispatch import can_fuse
from core.precision import full_precision
from core.records import Views
from core.stereo.descriptors import compute_descriptors
from core.stereo.photo_consistency import compute_matching_cost_fused, compute_matching_cost_reference
from core.stereo.sgm import aggregate_costs_sgm
from core.stereo.source_views import compute_reprojection_matrices, select_source_views

# The standard deviation, in pixels, of the Gaussian window over which cost is aggregated.
WINDOW_SIGMA = 1.8
WINDOW_TEMPERATURE = 0.02
SGM_TEMPERATURE = 1.5


def compute_log_spaced_depths(
    near: Float[Tensor, "*batch"], far: Float[Tensor, "*batch"], count: int
) -> Float[Tensor, "*batch depth"]:
    """Return the centers of `count` bins of equal width in log depth, from `near` to `far`."""
    fractions = (torch.arange(count, device=near.device) + 0.5) / count
    return near[..., None] * (far / near)[..., None] ** fractions


@full_precision
@torch.no_grad()
def compute_cost_volume(
    views: Views, depths: Float[Tensor, "batch view depth"]
) -> Float[Tensor, "batch view height width depth"]:
    """Return each pixel's matching cost against its view's source views, in [0, 1].

    `depths` holds the planar depth hypotheses of each of the `views`, in the units of the poses.
    """
    features = torch.cat([views.images, compute_descriptors(views.images)], 2)
    compute_cost = compute_matching_cost_fused if can_fuse(features) else compute_matching_cost_reference
    source_indices = select_source_views(views.cameras, depths[..., depths.shape[-1] // 2].mean(1))
    matrices = compute_reprojection_matrices(views.cameras, views.cameras, source_indices)
    return compute_cost(features, source_indices, matrices, depths)


@full_precision
def compute_depth_probability(
    cost: Float[Tensor, "batch view height width depth"],
) -> Float[Tensor, "batch view height width depth"]:
    """Return the softmax over depth of the locally aggregated `cost`. It is flat where matching is ambiguous."""
    height, width = cost.shape[2:4]
    row_filter = build_gaussian_matrix(height, WINDOW_SIGMA, cost) / -WINDOW_TEMPERATURE
    column_filter = build_gaussian_matrix(width, WINDOW_SIGMA, cost)
    return (column_filter @ (row_filter @ cost.flatten(3)).view_as(cost)).softmax(-1)


@full_precision
def compute_sgm_depth_probability(
    cost: Float[Tensor, "batch view height width depth"], images: Float[Tensor, "batch view 3 height width"]
) -> Float[Tensor, "batch view height width depth"]:
    """Return the softmax over depth of `cost` after semi-global matching, guided by the edges of `images`.

    It includes a smoothness prior, so it must not be used as confidence.
    """
    return aggregate_costs_sgm(cost, images).div_(-SGM_TEMPERATURE).softmax(-1)


def compute_interquantile_mass(
    probability: Float[Tensor, "*ray depth"], low: float, high: float
) -> Float[Tensor, "*ray depth"]:
    """Return the part of each bin's `probability` that lies between the quantiles `low` and `high`."""
    cdf = probability.cumsum(-1).clamp(low, high)
    return cdf.diff(dim=-1, prepend=torch.full_like(cdf[..., :1], low))
