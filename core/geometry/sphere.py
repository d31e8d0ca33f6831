"""Directions on the unit sphere."""

import math

import torch
from jaxtyping import Float64
from torch import Tensor

GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def compute_fibonacci_directions(count: int) -> Float64[Tensor, "3 direction"]:
    """Return `count` unit vectors that cover the sphere with nearly equal areas."""
    index = torch.arange(count, dtype=torch.float64)
    z = 1 - (2 * index + 1) / count
    radius, azimuth = (1 - z.square()).sqrt(), GOLDEN_ANGLE * index
    return torch.stack([radius * azimuth.cos(), radius * azimuth.sin(), z])
