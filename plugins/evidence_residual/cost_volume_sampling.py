"""Samples per-view (row, column, slice) volumes at each voxel's projection: a reference and its fused kernel."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor

from core.geometry import Projection, sample_grid
from core.kernels import Kernel, can_fuse, inlined, kernel, locate_sample


def sample_frustum_volumes(
    volumes: Float[Tensor, "batch view channel height width slice"],
    projection: Projection,
    slice_position: Float[Tensor, "batch view voxel"],
) -> Float[Tensor, "batch view channel voxel"]:
    """Interpolate `volumes` at `projection` and `slice_position`, without gradients. Invisible voxels get 0."""
    if can_fuse(volumes):
        values = volumes.new_zeros(*volumes.shape[:3], slice_position.shape[-1])
        tensors = (volumes, projection.place, slice_position, projection.visible, values)
        _sample(slice_position.numel(), *(tensor.flatten(0, 1) for tensor in tensors))
        return values
    height, width = volumes.shape[3:5]
    points = torch.stack([projection.place[..., 1] * height, projection.place[..., 0] * width, slice_position], -1)
    values = sample_grid(volumes.flatten(0, 1), points.flatten(0, 1)).unflatten(0, volumes.shape[:2])
    return values * projection.visible[:, :, None]


@inlined
def _interpolate_slices(volume: Any, row: Any, column: Any, index: Any, weight: Any) -> Any:
    return volume[row, column, index] + weight * (volume[row, column, index + 1] - volume[row, column, index])


@inlined
def _sample_voxel(view: int, voxel: int, volumes: Any, uv: Any, slice_position: Any, values: Any) -> None:
    _, channels, height, width, slice_count = volumes.shape
    x, weight_x = locate_sample(uv[view, voxel, 0] * np.float32(width), width)
    y, weight_y = locate_sample(uv[view, voxel, 1] * np.float32(height), height)
    z, weight_z = locate_sample(slice_position[view, voxel], slice_count)
    for channel in range(channels):
        volume = volumes[view, channel]
        a, b = _interpolate_slices(volume, y, x, z, weight_z), _interpolate_slices(volume, y, x + 1, z, weight_z)
        c, d = (
            _interpolate_slices(volume, y + 1, x, z, weight_z),
            _interpolate_slices(volume, y + 1, x + 1, z, weight_z),
        )
        upper, lower = a + weight_x * (b - a), c + weight_x * (d - c)
        values[view, channel, voxel] = upper + weight_y * (lower - upper)


@inlined
def _run_sample_thread(index: int, volumes: Any, uv: Any, slice_position: Any, visible: Any, values: Any) -> None:
    view, voxel = index // slice_position.shape[1], index % slice_position.shape[1]
    if visible[view, voxel]:
        _sample_voxel(view, voxel, volumes, uv, slice_position, values)


@kernel
def _run_sample_loop(volumes: Any, uv: Any, slice_position: Any, visible: Any, values: Any) -> None:
    for view in range(len(slice_position)):
        for voxel in prange(slice_position.shape[1]):
            if visible[view, voxel]:
                _sample_voxel(view, voxel, volumes, uv, slice_position, values)


_sample = Kernel(_run_sample_loop, _run_sample_thread)
