"""Reductions of matching costs over source views and pixels."""

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry import sum_products
from core.stereo import compute_mean_with_prior

PairValues = Float[Tensor, "image source hypothesis height width"]
CostVolume = Float[Tensor, "image height width hypothesis"]

# The weight of the half-size images in a cost that combines two sizes.
HALF_SIZE_WEIGHT = 0.4


def halve_resolution(values: Float[Tensor, "..."], row_axis: int = -2) -> Float[Tensor, "..."]:
    """Average 2x2 blocks. `row_axis` is negative, and the column axis follows it."""
    for axis in (row_axis, row_axis + 1):
        values = torch.add(*values.unflatten(axis, (-1, 2)).unbind(axis))
    return values.mul_(0.25)


def average_over_sources(cost: PairValues, weights: PairValues) -> CostVolume:
    """Average `cost` with `weights` of about 1, which are 0 outside a source's frustum."""
    return compute_mean_with_prior(sum_products(cost, weights, 1).movedim(1, -1), weights.sum(1).movedim(1, -1))


def minimize_over_sources(cost: PairValues, in_frustum_weights: PairValues) -> CostVolume:
    """Return the lowest cost, which is robust to occlusion. It is 1 where no source sees a hypothesis."""
    return ((cost - 1) * in_frustum_weights).amin(1).movedim(1, -1) + 1


def soft_clip(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Limit `values` to (-4, 4), with unit slope at zero."""
    return values / (1 + values.abs() / 4)
