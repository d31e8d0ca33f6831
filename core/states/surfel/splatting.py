"""Adds values onto an image through soft ellipses: a reference and its fused kernel.

An ellipse is (x, y, a, b, c) in pixels. At an offset (dx, dy) from its center it has the weight
max(0, 1 - a dx^2 - 2 b dx dy - c dy^2) cubed.
"""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from core.devices import get_cached_constant
from core.kernels import Kernel, can_fuse, get_partition_count, inlined, kernel
from core.kernels.simd import SIMD_WIDTH, add_to, copy_with_simd_padding, load, reduce_add, store
from core.kernels.vectors import clamp

# The reference handles this many pairs of an ellipse and a pixel at a time.
PAIRS_PER_CHUNK = 2**22


def splat(
    ellipses: Float[Tensor, "ellipse 5"],
    values: Float[Tensor, "ellipse channel"],
    pixel_mask: Bool[Tensor, "height width"],
) -> Float[Tensor, "height width channel"]:
    """Return the weighted sum of `values` at each pixel of `pixel_mask`, and zero at the others."""
    image: Tensor = (_Splat.apply if can_fuse(values) else splat_reference)(ellipses, values, pixel_mask)
    return image


def splat_reference(
    ellipses: Float[Tensor, "ellipse 5"],
    values: Float[Tensor, "ellipse channel"],
    pixel_mask: Bool[Tensor, "height width"],
) -> Float[Tensor, "height width channel"]:
    """Compute `splat` by listing every pair of an ellipse and a pixel of its bounding box."""
    height, width = pixel_mask.shape
    center, (a, b, c) = ellipses.detach()[:, :2], ellipses.detach()[:, 2:].unbind(1)
    extent = (torch.stack([c, a], 1) / (a * c - b * b)[:, None]).sqrt()
    size = get_cached_constant((width, height), center)
    first, stop = (
        (center + side * extent + 0.5).nan_to_num(0).clamp_min(0).minimum(size).long() for side in (-1, 1)
    )
    box_size = stop - first
    counts = box_size.prod(1)
    starts, image = counts.cumsum(0) - counts, values.new_zeros(height * width, values.shape[1])
    for chunk_index, indices in enumerate(torch.repeat_interleave(counts).split(PAIRS_PER_CHUNK)):
        offset = chunk_index * PAIRS_PER_CHUNK + torch.arange(len(indices), device=indices.device) - starts[indices]
        column = first[indices, 0] + offset % box_size[indices, 0]
        row = first[indices, 1] + offset // box_size[indices, 0]
        x, y, a, b, c = ellipses[indices].unbind(1)
        dx, dy = column + 0.5 - x, row + 0.5 - y
        weight = (1 - a * dx * dx - 2 * b * dx * dy - c * dy * dy).clamp_min(0) ** 3
        image = image.index_add(0, row * width + column, weight[:, None] * values[indices])
    return image.view(height, width, -1) * pixel_mask[..., None]


class _Splat(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ellipses: Tensor, values: Tensor, pixel_mask: Tensor) -> Tensor:
        inputs = (ellipses.contiguous(), copy_with_simd_padding(values), pixel_mask)
        image = copy_with_simd_padding(values.new_zeros(()).expand(*pixel_mask.shape, values.shape[1]))
        _scatter(len(values), *inputs, image, get_partition_count(values))
        context.save_for_backward(*inputs)
        return image[..., : values.shape[1]]

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_ellipses, grad_values = (torch.zeros_like(tensor) for tensor in context.saved_tensors[:2])
        _gather(
            len(grad_values),
            *context.saved_tensors,
            copy_with_simd_padding(grad_output),
            grad_ellipses,
            grad_values,
        )
        return grad_ellipses, grad_values[:, : grad_output.shape[-1]], None


_ZERO, _HALF, _ONE, _TWO, _THREE = map(np.float32, (0, 0.5, 1, 2, 3))


@inlined
def _find_next_pixel(position: Any, low: int, high: int) -> Any:
    """Return the first pixel whose center is past `position`, clamped to [`low`, `high`]. NaN gives `low`."""
    return np.uint64(np.int32(clamp(position + _HALF, np.float32(low), np.float32(high))))


@inlined
def _load_ellipse(ellipses: Any, index: int, top: int, bottom: int, width: int) -> tuple[Any, ...]:
    """Return the ranges of rows and columns of an ellipse's bounding box, and the ellipse."""
    x, y = ellipses[index, 0], ellipses[index, 1]
    a, b, c = ellipses[index, 2], ellipses[index, 3], ellipses[index, 4]
    inverse_determinant = _ONE / (a * c - b * b)
    x_extent, y_extent = math.sqrt(c * inverse_determinant), math.sqrt(a * inverse_determinant)
    rows = _find_next_pixel(y - y_extent, top, bottom), _find_next_pixel(y + y_extent, top, bottom)
    columns = _find_next_pixel(x - x_extent, 0, width), _find_next_pixel(x + x_extent, 0, width)
    return rows, columns, (x, y, a, b, c)


@inlined
def _compute_falloff(ellipse: Any, column: int, row: int) -> tuple[Any, ...]:
    """Return the cube root of the weight, and the offset from the center."""
    x, y, a, b, c = ellipse
    dx, dy = np.float32(np.int32(column)) + _HALF - x, np.float32(np.int32(row)) + _HALF - y
    root = _ONE - a * dx * dx - _TWO * b * dx * dy - c * dy * dy
    return root if root > _ZERO else _ZERO, dx, dy


@inlined
def _scatter_rows(index: int, top: int, bottom: int, ellipses: Any, values: Any, mask: Any, image: Any) -> None:
    width, stride = image.shape[1], np.uint64(image.shape[2])
    rows, columns, ellipse = _load_ellipse(ellipses, index, top, bottom, width)
    for channel in range(np.uint64(0), stride, np.uint64(SIMD_WIDTH)):
        value = load(values, np.uint64(index) * stride + channel)
        for row in range(rows[0], rows[1]):
            for column in range(columns[0], columns[1]):
                if mask[row, column]:
                    root, _, _ = _compute_falloff(ellipse, column, row)
                    add_to(image, (row * np.uint64(width) + column) * stride + channel, root * root * root * value)


@inlined
def _scatter_one(index: int, ellipses: Any, values: Any, mask: Any, image: Any, _: int) -> None:
    _scatter_rows(index, 0, len(image), ellipses, values, mask, image)


@kernel
def _scatter_all(ellipses: Any, values: Any, mask: Any, image: Any, band_count: int) -> None:
    # Each thread owns a band of rows, so every pixel is summed in the order of the ellipses.
    for band in prange(band_count):
        top, bottom = band * len(image) // band_count, (band + 1) * len(image) // band_count
        for index in range(len(ellipses)):
            _scatter_rows(index, top, bottom, ellipses, values, mask, image)


@inlined
def _gather_one(
    index: int, ellipses: Any, values: Any, mask: Any, grad_output: Any, grad_ellipses: Any, grad_values: Any
) -> None:
    height, width, stride = grad_output.shape[0], grad_output.shape[1], np.uint64(grad_output.shape[2])
    rows, columns, ellipse = _load_ellipse(ellipses, index, 0, height, width)
    sum_x, sum_y, sum_xx, sum_xy, sum_yy = _ZERO, _ZERO, _ZERO, _ZERO, _ZERO
    for channel in range(np.uint64(0), stride, np.uint64(SIMD_WIDTH)):
        offset = np.uint64(index) * stride + channel
        value, grad_value = load(values, offset), load(grad_values, offset)
        for row in range(rows[0], rows[1]):
            for column in range(columns[0], columns[1]):
                if mask[row, column]:
                    root, dx, dy = _compute_falloff(ellipse, column, row)
                    grad_pixel = load(grad_output, (row * np.uint64(width) + column) * stride + channel)
                    grad_value = grad_value + root * root * root * grad_pixel
                    grad_root = _THREE * root * root * reduce_add((grad_pixel * value,))[0]
                    sum_x, sum_y = sum_x + grad_root * dx, sum_y + grad_root * dy
                    sum_xx, sum_xy = sum_xx + grad_root * dx * dx, sum_xy + grad_root * dx * dy
                    sum_yy = sum_yy + grad_root * dy * dy
        store(grad_values, offset, grad_value)
    if rows[0] < rows[1] and columns[0] < columns[1]:
        _, _, a, b, c = ellipse
        grad_ellipses[index, 0] = _TWO * (a * sum_x + b * sum_y)
        grad_ellipses[index, 1] = _TWO * (b * sum_x + c * sum_y)
        grad_ellipses[index, 2], grad_ellipses[index, 3], grad_ellipses[index, 4] = -sum_xx, -_TWO * sum_xy, -sum_yy


@kernel
def _gather_all(
    ellipses: Any, values: Any, mask: Any, grad_output: Any, grad_ellipses: Any, grad_values: Any
) -> None:
    for index in prange(len(ellipses)):
        _gather_one(index, ellipses, values, mask, grad_output, grad_ellipses, grad_values)


_scatter, _gather = Kernel(_scatter_all, _scatter_one), Kernel(_gather_all, _gather_one)
