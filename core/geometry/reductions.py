"""Reductions over short axes, such as views."""

from jaxtyping import Bool, Float
from torch import Tensor


def sum_products(first: Tensor, second: Tensor, axis: int) -> Tensor:
    """Return `(first * second).sum(axis)` for a short `axis`, without allocating the product."""
    (a, b), *rest = zip(first.unbind(axis), second.unbind(axis), strict=True)
    total = a * b
    for a, b in rest:
        total.addcmul_(a, b)
    return total


def average_over_views(
    values: Float[Tensor, "batch view channel voxel"], visible: Bool[Tensor, "batch view voxel"]
) -> Float[Tensor, "batch channel voxel"]:
    """Average `values` over the views in which each voxel is `visible`, or return 0 if there are none."""
    weights = visible[:, :, None].float()
    return sum_products(values, weights / weights.sum(1, keepdim=True).clamp_min(1), 1)
