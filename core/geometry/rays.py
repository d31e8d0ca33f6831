"""Camera rays, clipped to a volume."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from core.devices import get_cached_constant
from core.geometry.projection import compute_ray_directions
from core.records import Cameras

# The distance between samples, in voxels. The fused kernel's square root depends on it.
MARCH_STEP = 0.5
# Replaces a zero direction component, which avoids 0 / 0 for a ray in the plane of a face.
MIN_DIRECTION_COMPONENT = 1e-20


class Segments(NamedTuple):
    """Ray segments in grid coordinates. Directions have unit length."""

    start: Float[Tensor, "batch 3 ray"]
    direction: Float[Tensor, "batch 3 ray"]
    length: Float[Tensor, "batch ray"]


class Rays(NamedTuple):
    """Segments, with the distance from the camera to each and the planar depth per unit of distance."""

    segments: Segments
    entry: Float[Tensor, "batch ray"]
    depth_per_distance: Float[Tensor, "batch ray"]

    def compute_depth(self, distance: Float[Tensor, "batch ray"] | float) -> Float[Tensor, "batch ray"]:
        """Convert `distance` along each segment to planar depth, which is 0 where the ray misses."""
        return torch.where(self.segments.length > 0, (self.entry + distance) * self.depth_per_distance, 0)


def cast_rays(cameras: Cameras, shape: tuple[int, int, int]) -> Rays:
    """Clip each pixel's ray to the box from 0 to `shape`. `cameras` are in grid coordinates."""
    direction = compute_ray_directions(cameras).flatten(3).transpose(1, 2)
    depth_per_distance = direction.square().sum(1).rsqrt()
    direction = direction * depth_per_distance[:, None]
    origin = cameras.position.mT[..., None]
    inverse_direction = torch.where(direction == 0, MIN_DIRECTION_COMPONENT, direction).reciprocal()
    lower, upper = (
        -origin * inverse_direction,
        (get_cached_constant(shape, origin)[:, None, None] - origin) * inverse_direction,
    )
    exit_distance = torch.maximum(lower, upper).amin(1).clamp_min(0)
    entry = torch.minimum(torch.minimum(lower, upper).amax(1).clamp_min(0), exit_distance)
    start = torch.addcmul(origin, entry[:, None], direction)
    segments = Segments(start.flatten(2), direction.flatten(2), (exit_distance - entry).flatten(1))
    return Rays(segments, entry.flatten(1), depth_per_distance.flatten(1))
