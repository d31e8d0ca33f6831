"""Ray marching in plain torch: the definition of the renderer, and the reference for the fused kernel."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from core.geometry.rays import MARCH_STEP, Segments
from core.geometry.sampling import sample_grid
from core.states.dense.density import compute_extinction

SAMPLES_PER_CHUNK = 2**22


def march_reference(
    logits: Float[Tensor, "batch x y z"],
    fields: Float[Tensor, "batch channel x y z"],
    segments: Segments,
    backdrop_channels: int,
) -> Float[Tensor, "batch channel+2 ray"]:
    """Composite `fields` along `segments`. Return them, followed by the expected distance and the opacity.

    The remaining transmittance terminates at the segment's end, where it contributes to the distance and to the
    first `backdrop_channels` fields.
    """
    sample_count = math.ceil(math.hypot(*logits.shape[1:]) / MARCH_STEP)
    distance = (torch.arange(sample_count, dtype=logits.dtype, device=logits.device) + 0.5) * MARCH_STEP
    chunks = zip(*(part.split(max(1, SAMPLES_PER_CHUNK // sample_count), -1) for part in segments), strict=True)
    return torch.cat(
        [_march_chunk(logits, fields, Segments(*chunk), distance, backdrop_channels) for chunk in chunks], -1
    )


def _march_chunk(
    logits: Float[Tensor, "batch x y z"],
    fields: Float[Tensor, "batch channel x y z"],
    segments: Segments,
    distance: Float[Tensor, " sample"],
    backdrop_channels: int,
) -> Float[Tensor, "batch channel+2 ray"]:
    start, direction, length = segments
    points = start.mT[:, :, None] + direction.mT[:, :, None] * distance[:, None]
    values = sample_grid(torch.cat([logits[:, None], fields], 1), points.flatten(1, 2))
    values = values.unflatten(-1, points.shape[1:3])

    optical_depth = compute_extinction(values[:, 0]) * MARCH_STEP * (distance < length[..., None])
    cumulative_depth = optical_depth.cumsum(-1)
    weight = (optical_depth - cumulative_depth).exp() * -torch.expm1(-optical_depth)
    transmittance = (-cumulative_depth[..., -1]).exp()

    composited = (weight[:, None] * values[:, 1:]).sum(-1)
    if backdrop_channels:
        backdrop = sample_grid(fields[:, :backdrop_channels], (start + direction * length[:, None]).mT)
        with_backdrop = composited[:, :backdrop_channels] + transmittance[:, None] * backdrop
        composited = torch.cat([with_backdrop, composited[:, backdrop_channels:]], 1)
    mean_distance = (weight * distance).sum(-1) + transmittance * length
    return torch.cat([composited, mean_distance[:, None], 1 - transmittance[:, None]], 1)
