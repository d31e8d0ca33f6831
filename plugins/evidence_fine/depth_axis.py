"""The coordinate in which depth is swept and predicted.

`log_depth` is -log(typical_depth / depth + offset), so it does not depend on the units. With an offset of zero
it is the logarithm of relative depth. With a positive offset, infinity has a finite coordinate, and distant depths
are spaced evenly in parallax.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

# Two values of `log_depth` within this distance are on the same surface.
SURFACE_TOLERANCE = 0.08


class DepthAxis(NamedTuple):
    """A `log_depth` coordinate and the range from `near` to `far` that a plane sweep covers in it.

    Decoded depth is at most `max_relative_depth` times the typical depth. `min_step` is the smallest spacing of
    the hypotheses around an estimate.
    """

    offset: float
    near: float
    far: float
    max_relative_depth: float
    min_step: float

    def encode(self, relative_depth: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Convert depth divided by the typical depth to `log_depth`."""
        return -(relative_depth.reciprocal() + self.offset).log()

    def decode(self, log_depth: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Convert `log_depth` to depth divided by the typical depth."""
        return ((-log_depth).exp() - self.offset).clamp_min(1 / self.max_relative_depth).reciprocal()

    def compute_relative_slope(self, log_depth: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the relative change of depth for a unit change of `log_depth`, which is at least 1."""
        return 1 + self.offset * self.decode(log_depth)

    def compute_planes(self, count: int, device: torch.device) -> Float[Tensor, " plane"]:
        """Return the centers of `count` equal bins of `log_depth`, nearest first."""
        return self.near + (self.far - self.near) * (torch.arange(count, device=device) + 0.5) / count


BOUNDED_AXIS = DepthAxis(0.0, math.log(1 / 6.5), math.log(5.5), 1e6, 0.008)
UNBOUNDED_AXIS = DepthAxis(0.25, -math.log(6 + 0.25), -math.log(0.25), 100.0, 0.003)
