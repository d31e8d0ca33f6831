"""Per-token camera encodings. They are relative, and so invariant to a rigid transform of the world."""

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry import compute_ray_directions
from core.precision import full_precision
from core.records import Cameras

RAY_CHANNELS = 6
# Radians of rotary phase per radian between rays. The maximum gives about 90 degrees between adjacent tokens.
MIN_FREQUENCY, MAX_FREQUENCY = 2.0, 14.0
# The heads assume depths between the typical depth divided by this factor and multiplied by it.
DEPTH_RANGE_FACTOR = 1.6


@full_precision
def compute_token_rays(
    cameras: Cameras, reference: Cameras, size: tuple[int, int], unit: float
) -> Float[Tensor, "batch frame row column 6"]:
    """Return each token's ray origin, in multiples of `unit`, and unit direction, in the frame of `reference`."""
    axes = reference.rotation[:, :, None]
    origin = (cameras.position - reference.position)[:, :, None, None] @ axes / unit
    direction = compute_ray_directions(cameras.resized(*size)).movedim(2, -1) @ axes
    return torch.cat([origin.expand_as(direction), direction / direction.norm(dim=-1, keepdim=True)], -1).float()


@full_precision
def compute_ray_rotations(
    rays: Float[Tensor, "batch token 6"], head_count: int, head_width: int
) -> tuple[Float[Tensor, "batch token head width"], Float[Tensor, "batch token head width"]]:
    """Return rotary cosines and sines that give equal positions to `rays` through the same 3D point.

    Depth is unknown, so each head assumes a different depth.
    """
    origin, direction = rays[:, :, None].split(3, -1)
    depth = DEPTH_RANGE_FACTOR ** ((2 * torch.arange(head_count, device=rays.device) + 1) / head_count - 1)
    points = origin / depth[:, None] + direction
    pair_indices = torch.arange(head_width // 2, device=rays.device)
    frequencies = MAX_FREQUENCY * (MIN_FREQUENCY / MAX_FREQUENCY) ** (
        pair_indices // 3 / max(1, (len(pair_indices) - 1) // 3)
    )
    phases = points[..., pair_indices % 3] * frequencies
    return phases.cos().repeat_interleave(2, -1), phases.sin().repeat_interleave(2, -1)
