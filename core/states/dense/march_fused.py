"""The fused ray marcher as a differentiable torch operation. It stores nothing per sample."""

from typing import Any

import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor
from torch.autograd.function import once_differentiable

from core.geometry.projection import compute_unprojection_matrices
from core.kernels.dispatch import get_partition_count
from core.kernels.simd import SIMD_WIDTH, pad_to_simd_width
from core.records import Cameras
from core.states.dense.density import DENSITY_SHARPNESS, EMPTY_LOGIT_THRESHOLD
from core.states.dense.march_kernel import DEPTH, OPACITY, PLANE_COUNT, march_backward, march_forward

MAX_SKIP_CELLS = 6


def march_fused(
    logits: Float[Tensor, "batch x y z"],
    fields: Float[Tensor, "batch channel x y z"],
    cameras: Cameras,
    has_backdrop: bool,
) -> tuple[Float[Tensor, "batch channel ray"], Float[Tensor, "batch 1 ray"], Float[Tensor, "batch 1 ray"]]:
    """Cast rays and compute `march_reference`. Return the fields, planar depth and opacity.

    The kernel takes three channels of `fields` per call. With `has_backdrop`, the first three get the backdrop.
    """
    matrices = torch.cat([compute_unprojection_matrices(cameras), cameras.position[..., None]], -1).float()
    empty_distances, size = _compute_empty_distances(logits.detach()).float(), (cameras.height, cameras.width)
    outputs: list[tuple[Tensor, ...]] = []
    for group in fields.split(3, 1):
        padding = logits.new_zeros(()).expand(*logits.shape, 3 - group.shape[1])
        grid = torch.cat([logits[..., None], group.movedim(1, -1), padding], -1)
        outputs.append(_MarchFunction.apply(grid, empty_distances, matrices, size, has_backdrop and not outputs))
    groups, depth, opacity = zip(*outputs, strict=True)
    composited = torch.cat(groups, 1) if len(groups) > 1 else groups[0]
    return composited[:, : fields.shape[1]].flatten(2), depth[0].flatten(2), opacity[0].flatten(2)


def _compute_empty_distances(logits: Float[Tensor, "batch x y z"]) -> UInt8[Tensor, "batch x y z"]:
    """Return each interpolation cell's Chebyshev distance to an occupied cell, up to `MAX_SKIP_CELLS`."""
    occupied_mask = _dilate(~(DENSITY_SHARPNESS * logits <= EMPTY_LOGIT_THRESHOLD), symmetric=False)
    empty_distances = (~occupied_mask).byte()
    for _ in range(MAX_SKIP_CELLS - 1):
        occupied_mask = _dilate(occupied_mask, symmetric=True)
        empty_distances += ~occupied_mask
    return empty_distances


def _dilate(occupied_mask: Bool[Tensor, "batch x y z"], *, symmetric: bool) -> Bool[Tensor, "batch x y z"]:
    for axis in (1, 2, 3):
        previous, size = occupied_mask, occupied_mask.shape[axis] - 1
        occupied_mask = previous.clone()
        occupied_mask.narrow(axis, 0, size).bitwise_or_(previous.narrow(axis, 1, size))
        if symmetric:
            occupied_mask.narrow(axis, 1, size).bitwise_or_(previous.narrow(axis, 0, size))
    return occupied_mask


class _MarchFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        grid: Tensor,
        empty_distances: Tensor,
        cameras: Tensor,
        size: tuple[int, int],
        has_backdrop: bool,
    ) -> tuple[Tensor, ...]:
        height, width = size
        context.settings = (tuple(empty_distances.shape[1:]), width, has_backdrop)
        output = grid.new_empty(len(grid), PLANE_COUNT, cameras.shape[1], height, width + -width % SIMD_WIDTH)
        for *item, item_output in zip(grid, empty_distances, cameras, output, strict=True):
            march_forward(item_output[0].numel(), *item, *context.settings, item_output, get_partition_count(grid))
        context.save_for_backward(grid, empty_distances, cameras, output)
        return (
            output[:, :DEPTH, ..., :width],
            output[:, DEPTH, None, ..., :width],
            output[:, OPACITY, None, ..., :width],
        )

    @staticmethod
    @once_differentiable
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grid = context.saved_tensors[0]
        grad_grids = grid.new_zeros(len(grid), get_partition_count(grid), *grid.shape[1:])
        for item in zip(
            *context.saved_tensors, pad_to_simd_width(torch.cat(grad_outputs, 1)), grad_grids, strict=True
        ):
            march_backward(item[3][0].numel(), *item[:3], *context.settings, *item[3:])
        return grad_grids.sum(1), None, None, None, None
