"""Dense rendering with nerfacc and grid_sample, on the same rays and samples."""

import math

import nerfacc
import torch
from torch import Tensor
from torch.nn import functional

import core
from core.geometry.rays import MARCH_STEP, cast_rays
from core.states.dense.density import compute_extinction

# grid_sample parallelizes over the batch only, so the rays are split into one batch item for each thread.
# Chunks keep the samples in cache, and stop at their own longest ray.
RAYS_PER_CHUNK = 4096


def render_with_nerfacc(state: core.DenseState, cameras: core.Cameras) -> tuple[Tensor, Tensor]:
    """Return RGB and depth for one batch item. nerfacc's packed mode needs CUDA, so this is its batched mode."""
    rays = cast_rays(state.volume.localize(cameras), state.volume.shape)
    grid = torch.cat([state.density_logits[:, None], state.color], 1).contiguous()
    normalization = 2 / grid.new_tensor(state.volume.shape).flip(0)
    start, direction = (part[0].T.flip(-1) * normalization for part in rays.segments[:2])
    chunks = zip(
        *(part.split(RAYS_PER_CHUNK) for part in (start - 1, direction, rays.segments.length[0])), strict=True
    )
    outputs = torch.cat([_march_chunk(grid, *chunk) for chunk in chunks])
    size = (cameras.count, cameras.height, cameras.width)
    depth = rays.compute_depth(outputs[None, :, 3]) * state.volume.voxel_size.float()
    return outputs[:, :3].unflatten(0, size).movedim(-1, 1)[None], depth.unflatten(1, size)


def _march_chunk(grid: Tensor, start: Tensor, direction: Tensor, length: Tensor) -> Tensor:
    sample_count = max(1, math.ceil(length.max().item() / MARCH_STEP))
    midpoints = ((torch.arange(sample_count, device=grid.device) + 0.5) * MARCH_STEP).expand(len(length), -1)
    distance = torch.cat([midpoints, length[:, None]], 1)
    points = torch.addcmul(start[:, None], direction[:, None], distance[..., None])
    group_count = math.gcd(len(length), torch.get_num_threads())
    values = functional.grid_sample(
        grid.expand(group_count, -1, -1, -1, -1),
        points.view(group_count, 1, -1, sample_count + 1, 3),
        padding_mode="border",
        align_corners=False,
    )
    logits, color = values.transpose(0, 1).reshape(4, len(length), -1).split([1, 3])
    density = compute_extinction(logits[0, :, :-1]) * (midpoints < length[:, None])
    weights, _, _ = nerfacc.render_weight_from_density(
        midpoints - MARCH_STEP / 2, midpoints + MARCH_STEP / 2, density
    )
    weights = torch.cat([weights, 1 - weights.sum(1, keepdim=True)], 1)
    return nerfacc.accumulate_along_rays(weights, torch.cat([color, distance[None]]).movedim(0, -1))
