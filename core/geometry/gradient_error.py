"""The multi-scale gradient error of a depth map, which losses share."""

from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor

# Errors are compared between pixels at these distances.
GRADIENT_DISTANCES = (1, 3, 9)


def compute_gradient_error(
    error: Float[Tensor, "*image height width"], weight: Float[Tensor, "*image height width"]
) -> Float[Tensor, ""]:
    """Return the mean absolute difference of `error` between nearby pixels, weighted by both pixels' `weight`."""
    terms = []
    for axis, distance in product((-2, -1), GRADIENT_DISTANCES):
        length = max(0, error.shape[axis] - distance)
        difference = error.narrow(axis, 0, length) - error.narrow(axis, -length, length)
        pair_weight = weight.narrow(axis, 0, length) * weight.narrow(axis, -length, length)
        terms.append((difference.abs() * pair_weight).sum() / pair_weight.sum().clamp_min(1))
    return torch.stack(terms).mean()
