"""Alpha-composites projected Gaussians in depth order: the torch reference, and dispatch to the kernels."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from core.kernels import can_fuse, get_partition_count, is_on_gpu
from core.states.gaussian.layout import EXTENT, FEATURES
from core.states.gaussian.projection import Projections
from core.states.gaussian.projection_kernel import MIN_ALPHA
from core.states.gaussian.rasterization_kernel import (
    MAX_ALPHA,
    MIN_TRANSMITTANCE,
    composite_backward_kernel,
    composite_kernel,
)
from core.states.gaussian.tiling import TILE_SIZE, TileLists, build_band_lists, build_square_tile_lists

# The four composited features, then the accumulated alpha.
Composite = Float[Tensor, "5 height width"]
# The reference composites about this many pairs of a Gaussian and a pixel at a time.
PAIRS_PER_CHUNK = 2**22


def build_tile_lists(projections: Projections, height: int, width: int) -> TileLists:
    """Sort `projections` into the tiles that `rasterize` uses for their device."""
    if can_fuse(projections) and not is_on_gpu(projections):
        return build_band_lists(projections, height)
    return build_square_tile_lists(projections, height, width)


def rasterize(projections: Projections, tiles: TileLists, height: int, width: int) -> Composite:
    """Composite the features of `projections` over zero, in the order of `tiles`."""
    composite: Tensor = (_Rasterization.apply if can_fuse(projections) else rasterize_reference)(
        projections, tiles, height, width
    )
    return composite


def rasterize_reference(projections: Projections, tiles: TileLists, height: int, width: int) -> Composite:
    """Compute `rasterize` from square tiles, as a cumulative product over each tile's padded list."""
    column_count, device = -(-width // TILE_SIZE), projections.device
    starts, counts = tiles.starts[:-1].long(), tiles.starts.diff().long()
    indices = torch.cat([tiles.indices, tiles.indices.new_zeros(1)]).long()
    pixel_indices, chunks = torch.arange(TILE_SIZE**2, device=device), []
    tiles_per_chunk = max(1, PAIRS_PER_CHUNK // (TILE_SIZE**2 * max(1, int(counts.max()))))
    for tile in torch.arange(len(counts), device=device).split(tiles_per_chunk):
        ranks = torch.arange(max(1, int(counts[tile].max())), device=device)
        valid_mask = ranks < counts[tile, None]
        gaussians = projections[indices[(starts[tile, None] + ranks) * valid_mask]]
        x, y, a, b, c, opacity = gaussians[:, None, :, :EXTENT].unbind(-1)
        dx = (tile[:, None] % column_count * TILE_SIZE + pixel_indices % TILE_SIZE + 0.5)[..., None] - x
        dy = (tile[:, None] // column_count * TILE_SIZE + pixel_indices // TILE_SIZE + 0.5)[..., None] - y
        alpha = (opacity * (-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy).clamp(max=0).exp()).clamp(
            max=MAX_ALPHA
        )
        alpha = alpha * ((alpha > MIN_ALPHA) & valid_mask[:, None])
        transmittance = torch.cat([torch.ones_like(alpha[..., :1]), 1 - alpha[..., :-1]], -1).cumprod(-1)
        weights = alpha * transmittance * (transmittance > MIN_TRANSMITTANCE)
        chunks.append(torch.cat([weights @ gaussians[..., FEATURES:], weights.sum(-1, keepdim=True)], -1))
    image = torch.cat(chunks).view(-1, column_count, TILE_SIZE, TILE_SIZE, 5).permute(4, 0, 2, 1, 3)
    return image.flatten(3).flatten(1, 2)[:, :height, :width]


def rasterize_fused(projections: Projections, tiles: TileLists, height: int, width: int) -> Composite:
    """Compute `rasterize` with the kernel, without autograd."""
    composite = projections.new_empty(5, height, width)
    composite_kernel(_count_threads(tiles), projections, *tiles, composite, get_partition_count(projections))
    return composite


def rasterize_backward_fused(
    projections: Projections, tiles: TileLists, composite: Composite, grad_output: Composite
) -> Projections:
    """Return the gradient of `projections`, with the statistics that `layout` describes in its extent columns."""
    grad_projections = projections.new_zeros(projections.shape)
    arguments = (projections, *tiles, composite, grad_output, grad_projections, get_partition_count(projections))
    composite_backward_kernel(_count_threads(tiles), *arguments)
    return grad_projections


def _count_threads(tiles: TileLists) -> int:
    return (len(tiles.starts) - 1) * TILE_SIZE**2


class _Rasterization(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, projections: Tensor, tiles: TileLists, height: int, width: int) -> Tensor:
        composite = rasterize_fused(projections, tiles, height, width)
        context.save_for_backward(projections, *tiles, composite)
        return composite

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        projections, starts, indices, composite = context.saved_tensors
        grad_projections = rasterize_backward_fused(projections, TileLists(starts, indices), composite, grad_output)
        grad_projections[:, EXTENT:FEATURES] = 0
        return grad_projections, None, None, None
