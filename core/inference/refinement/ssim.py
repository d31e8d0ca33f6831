"""The gradient of structural similarity: an autograd reference, and a fused CPU kernel."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor
from torch.nn import functional

from core.kernels import as_array, can_fuse, get_partition_count, inlined, kernel
from core.kernels.simd import SIMD_WIDTH, load, store

# The window is a Gaussian with a standard deviation of 1.5 pixels, cut off at this radius.
WINDOW_RADIUS = 3
_WINDOW = np.exp(-0.5 * (np.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1) / 1.5) ** 2)
WINDOW = (_WINDOW / _WINDOW.sum()).astype(np.float32)
C1, C2 = 0.01**2, 0.03**2

Image = Float[Tensor, "channel height width"]


def compute_ssim_map(image: Image, target: Image) -> Image:
    """Return the SSIM of `image` and `target` at each pixel and channel. Both are taken as zero outside."""
    window = torch.from_numpy(WINDOW).to(image)
    moments = torch.cat([image, target, image.square() + target.square(), image * target])[:, None]
    moments = functional.conv2d(moments, window.outer(window)[None, None], padding=WINDOW_RADIUS)[:, 0]
    mean, target_mean, square, product = moments.chunk(4)
    mean_product, mean_square = mean * target_mean, mean.square() + target_mean.square()
    numerator = (2 * mean_product + C1) * (2 * (product - mean_product) + C2)
    return numerator / ((mean_square + C1) * (square - mean_square + C2))


def compute_ssim_gradient(image: Image, target: Image) -> Image:
    """Return the gradient of the sum of `compute_ssim_map` with respect to `image`."""
    if not (image.is_cpu and can_fuse(image)) or image.shape[-1] < SIMD_WIDTH:
        with torch.enable_grad():
            image = image.detach().requires_grad_()
            return torch.autograd.grad(compute_ssim_map(image, target).sum(), image)[0]
    derivatives, gradient = image.new_empty(3, *image.shape), image.new_empty(image.shape)
    _compute_gradient(*map(as_array, (image, target, derivatives, gradient)), get_partition_count(image))
    return gradient


_ZERO, _ONE, _TWO, _C1, _C2 = map(np.float32, (0, 1, 2, C1, C2))


@inlined
def _filter_row(lines: Any, index: int, column: int) -> Any:
    """Apply the window along one of the zero-padded `lines`."""
    start = index * lines.shape[1] + column
    total = WINDOW[0] * load(lines, start)
    for tap in range(1, 2 * WINDOW_RADIUS + 1):
        total = total + WINDOW[tap] * load(lines, start + tap)
    return total


@inlined
def _store_derivatives(channel: int, row: int, image: Any, target: Any, derivatives: Any, lines: Any) -> None:
    """Store the derivatives of one row's SSIM by the window's mean, mean square and mean product."""
    (_, height, width), stride, zero = image.shape, lines.shape[1], load(image, 0) * _ZERO
    for start in range(0, width, SIMD_WIDTH):
        column, mean, target_mean, square, product = min(start, width - SIMD_WIDTH), zero, zero, zero, zero
        for source_row in range(max(row - WINDOW_RADIUS, 0), min(row + WINDOW_RADIUS + 1, height)):
            offset, weight = (
                (channel * height + source_row) * width + column,
                WINDOW[source_row - row + WINDOW_RADIUS],
            )
            x, y = load(image, offset), load(target, offset)
            mean, target_mean = mean + weight * x, target_mean + weight * y
            square, product = square + weight * (x * x + y * y), product + weight * x * y
        for index, moment in enumerate((mean, target_mean, square, product)):
            store(lines, index * stride + WINDOW_RADIUS + column, moment)
    for start in range(0, width, SIMD_WIDTH):
        column = min(start, width - SIMD_WIDTH)
        mean, target_mean = _filter_row(lines, 0, column), _filter_row(lines, 1, column)
        mean_product, mean_square = mean * target_mean, mean * mean + target_mean * target_mean
        luminance, structure = (
            _TWO * mean_product + _C1,
            _TWO * (_filter_row(lines, 3, column) - mean_product) + _C2,
        )
        luminance_scale = _ONE / (mean_square + _C1)
        structure_scale = _ONE / (_filter_row(lines, 2, column) - mean_square + _C2)
        scale = luminance_scale * structure_scale
        ssim, offset = luminance * structure * scale, (channel * height + row) * width + column
        by_mean = target_mean * (structure - luminance) * scale + mean * ssim * (structure_scale - luminance_scale)
        store(derivatives, offset, by_mean)
        store(derivatives, image.size + offset, ssim * structure_scale)
        store(derivatives, 2 * image.size + offset, luminance * scale)


@inlined
def _store_gradient(channel: int, row: int, inputs: Any, gradient: Any, lines: Any) -> None:
    image, target, derivatives = inputs
    (_, height, width), stride, zero = image.shape, lines.shape[1], load(image, 0) * _ZERO
    for index in range(3):
        for start in range(0, width, SIMD_WIDTH):
            column, total = min(start, width - SIMD_WIDTH), zero
            for source_row in range(max(row - WINDOW_RADIUS, 0), min(row + WINDOW_RADIUS + 1, height)):
                offset = index * image.size + (channel * height + source_row) * width + column
                total = total + WINDOW[source_row - row + WINDOW_RADIUS] * load(derivatives, offset)
            store(lines, index * stride + WINDOW_RADIUS + column, total)
    for start in range(0, width, SIMD_WIDTH):
        column = min(start, width - SIMD_WIDTH)
        offset = (channel * height + row) * width + column
        total = _filter_row(lines, 0, column) - load(image, offset) * _filter_row(lines, 1, column)
        store(gradient, offset, _TWO * (total + load(target, offset) * _filter_row(lines, 2, column)))


@kernel
def _compute_gradient(image: Any, target: Any, derivatives: Any, gradient: Any, partition_count: int) -> None:
    channel_count, height, width = image.shape
    row_count, all_lines = (
        channel_count * height,
        np.zeros((partition_count, 4, width + 2 * WINDOW_RADIUS), np.float32),
    )
    for stage in range(2):
        for partition in prange(partition_count):
            first, lines = np.int64(partition) * row_count, all_lines[partition]
            for index in range(first // partition_count, (first + row_count) // partition_count):
                if stage == 0:
                    _store_derivatives(index // height, index % height, image, target, derivatives, lines)
                else:
                    _store_gradient(index // height, index % height, (image, target, derivatives), gradient, lines)
