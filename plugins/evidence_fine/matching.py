"""The photometric cost of depth hypotheses against each source view: a reference and its fused kernels.

The source is warped into the reference view before the two are correlated, so the cost tolerates roll and scale.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor
from torch.nn import functional

from core.geometry import compute_frustum_mask, sample_images
from core.kernels import (
    LANE_INDICES,
    SIMD_WIDTH,
    Kernel,
    can_fuse,
    gather_float4,
    inlined,
    is_in_frustum,
    kernel,
    load,
    load_like,
    locate_sample,
    sqrt,
    store,
    where,
)
from core.stereo import MAX_COLOR_DIFFERENCE, compute_cosine_cost, compute_cosine_cost_inline
from plugins.evidence_fine.cost_volume import PairValues
from plugins.evidence_fine.view_graph import MAX_INVALID_FRACTION

# The separable window of the normalized cross-correlation.
WINDOW_TAPS = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
KERNEL_RADIUS = len(WINDOW_TAPS) // 2
# Added to the variances and the covariance of R + G + B, so that two uniform windows correlate.
VARIANCE_EPSILON = 1e-4
CORRELATION_WEIGHT = 0.75
# Subtracted from R + G + B to reduce the rounding error of variances.
MID_GRAY = 1.5
# Depth in a source is clamped to this, which projects a point behind the camera to the image border.
MIN_DEPTH = 1e-12


def compute_gray_statistics(images: Float[Tensor, "image 3 height width"]) -> Float[Tensor, "image 3 height width"]:
    """Return centered R + G + B, and its mean and variance in each window."""
    gray = images.sum(1) - MID_GRAY
    return torch.stack([gray, *_compute_window_moments(gray)], 1)


def compute_matching_cost(
    images: Float[Tensor, "image 3 height width"],
    gray_statistics: Float[Tensor, "image 3 height width"],
    source_pixels: Float[Tensor, "image source height width 4"],
    rays: Float[Tensor, "image source 3 pixel"],
    offsets: Float[Tensor, "image source 3"],
    depths: Float[Tensor, "image hypothesis #height #width"],
) -> tuple[PairValues, PairValues]:
    """Return costs in [0, 1], and 1 where a hypothesis projects to a valid source pixel. See `PyramidLevel`."""
    if not can_fuse(images) or images.shape[-1] < SIMD_WIDTH:
        return _compute_cost_reference(images, gray_statistics, source_pixels, rays, offsets, depths.flatten(2))
    shape = torch.Size([*rays.shape[:2], depths.shape[1], *images.shape[2:]])
    cost, mask, gray = (images.new_empty(shape) for _ in range(3))
    _warp(shape.numel(), images, source_pixels, rays, offsets, depths.flatten(2), gray, cost, mask)
    _correlate(shape.numel(), gray_statistics, gray.flatten(0, 2), cost.flatten(0, 2))
    return cost, mask


def project_hypotheses(
    rays: Float[Tensor, "image source 3 pixel"],
    offsets: Float[Tensor, "image source 3"],
    depths: Float[Tensor, "image hypothesis #pixel"],
    height: int,
    width: int,
) -> tuple[Float[Tensor, "image source point 2"], Tensor]:
    """Return source coordinates as fractions of the width and height, and a mask of those in the frustum."""
    x, y, z = (rays[:, :, :, None] * depths[:, None, None] + offsets[..., None, None]).flatten(3).unbind(2)
    uv = torch.stack([x / width, y / height], -1) / z.clamp_min(MIN_DEPTH)[..., None]
    return uv, compute_frustum_mask(x, y, z, height, width)


def _compute_cost_reference(
    images: Tensor, gray_statistics: Tensor, source_pixels: Tensor, rays: Tensor, offsets: Tensor, depths: Tensor
) -> tuple[PairValues, PairValues]:
    height, width = images.shape[-2:]
    uv, mask = project_hypotheses(rays, offsets, depths, height, width)
    samples = sample_images(source_pixels.movedim(-1, 2), uv).unflatten(-1, (-1, height, width))
    color, invalid_fraction = samples[:, :, :3], samples[:, :, 3]
    color_cost = ((color - images[:, None, :, None]).abs().sum(2) / MAX_COLOR_DIFFERENCE).clamp(max=1)

    gray = color.sum(2) - MID_GRAY
    reference_gray, reference_mean, reference_variance = gray_statistics[:, None, None].unbind(3)
    mean, variance = _compute_window_moments(gray)
    covariance = _compute_window_mean(reference_gray * gray) - reference_mean * mean + VARIANCE_EPSILON
    correlation_cost = compute_cosine_cost(covariance * (reference_variance * variance).rsqrt())
    cost = color_cost.lerp(correlation_cost, CORRELATION_WEIGHT)
    return cost, (mask.view_as(cost) & (invalid_fraction < MAX_INVALID_FRACTION)).float()


def _compute_window_mean(values: Float[Tensor, "*image height width"]) -> Float[Tensor, "*image height width"]:
    means = functional.pad(values.flatten(0, -3), (KERNEL_RADIUS,) * 4, mode="replicate")
    for axis in (-2, -1):
        first, *rest = (
            tap * means.narrow(axis, shift, values.shape[axis]) for shift, tap in enumerate(WINDOW_TAPS)
        )
        means = sum(rest, first)
    return means.view_as(values)


def _compute_window_moments(values: Float[Tensor, "*image height width"]) -> tuple[Tensor, Tensor]:
    mean = _compute_window_mean(values)
    return mean, _compute_window_mean(values.square()) - mean.square() + VARIANCE_EPSILON


# In the kernels, `lanes` is a SIMD vector on a CPU and a scalar in a CUDA thread, so both share the arithmetic.
_ZERO, _ONE, _MID_GRAY, _EPSILON, _MIN_DEPTH = map(np.float32, (0, 1, MID_GRAY, VARIANCE_EPSILON, MIN_DEPTH))
_OUTER_TAP, _INNER_TAP, _CENTER_TAP = map(np.float32, WINDOW_TAPS[:3])


@inlined
def project_pixels(
    lanes: Any, pixel: int, depths: Any, hypothesis: int, rays: Any, offset: Any, height: int, width: int
) -> tuple[Any, ...]:
    """Project the pixels from `pixel` on: the in-frustum mask, the upper left sample's index and two fractions."""
    count = rays.shape[1]
    if depths.shape[1] == 1:
        depth = depths[hypothesis, 0] + _ZERO * lanes
    else:
        depth = load_like(depths, hypothesis * count + pixel, lanes)
    x = load_like(rays, pixel, lanes) * depth + offset[0]
    y = load_like(rays, count + pixel, lanes) * depth + offset[1]
    z = load_like(rays, 2 * count + pixel, lanes) * depth + offset[2]
    inverse_z = _ONE / where(z > _MIN_DEPTH, z, _MIN_DEPTH)
    column, x_fraction = locate_sample(x * inverse_z, width)
    row, y_fraction = locate_sample(y * inverse_z, height)
    return is_in_frustum(x, y, z, height, width), row * width + column, x_fraction, y_fraction


@inlined
def _lerp_float4(first: Any, second: Any, fraction: Any) -> tuple[Any, ...]:
    return (
        first[0] + fraction * (second[0] - first[0]),
        first[1] + fraction * (second[1] - first[1]),
        first[2] + fraction * (second[2] - first[2]),
        first[3] + fraction * (second[3] - first[3]),
    )


@inlined
def _warp_pixels(lanes: Any, index: int, pixel: int, hypothesis: int, inputs: Any, outputs: Any) -> None:
    """Store the warped gray value, the color cost and the mask of the pixels from `pixel` on, at `index`."""
    (image, source, rays, offset, depths), (gray, cost, mask) = inputs, outputs
    (height, width, _), count = source.shape, rays.shape[1]
    in_frustum, corner, x_fraction, y_fraction = project_pixels(
        lanes, pixel, depths, hypothesis, rays, offset, height, width
    )
    upper = _lerp_float4(gather_float4(source, corner, 0), gather_float4(source, corner, 1), x_fraction)
    lower = _lerp_float4(gather_float4(source, corner, width), gather_float4(source, corner, width + 1), x_fraction)
    red, green, blue, invalid_fraction = _lerp_float4(upper, lower, y_fraction)
    difference = abs(red - load_like(image, pixel, lanes)) + abs(green - load_like(image, count + pixel, lanes))
    difference = difference + abs(blue - load_like(image, 2 * count + pixel, lanes))
    color_cost = difference * np.float32(1 / MAX_COLOR_DIFFERENCE)
    store(gray, index, red + green + blue - _MID_GRAY)
    store(cost, index, where(color_cost < _ONE, color_cost, _ONE))
    store(mask, index, where(in_frustum & (invalid_fraction < np.float32(MAX_INVALID_FRACTION)), _ONE, _ZERO))


@inlined
def select_pair(pair: int, references: Any, sources: Any, rays: Any, offsets: Any, depths: Any) -> tuple[Any, ...]:
    """Return the inputs of the flattened (image, source) index `pair`."""
    image, source = pair // rays.shape[1], pair % rays.shape[1]
    return references[image], sources[image, source], rays[image, source], offsets[image, source], depths[image]


@inlined
def _warp_thread(
    index: int, images: Any, sources: Any, rays: Any, offsets: Any, depths: Any, gray: Any, cost: Any, mask: Any
) -> None:
    plane, pixel = index // rays.shape[3], index % rays.shape[3]
    inputs = select_pair(plane // depths.shape[1], images, sources, rays, offsets, depths)
    _warp_pixels(_ZERO, index, pixel, plane % depths.shape[1], inputs, (gray, cost, mask))


@kernel
def _warp_loop(
    images: Any, sources: Any, rays: Any, offsets: Any, depths: Any, gray: Any, cost: Any, mask: Any
) -> None:
    count = rays.shape[3]
    for plane in prange(cost.size // count):
        (pair, hypothesis), lanes = divmod(np.int64(plane), depths.shape[1]), load(LANE_INDICES, 0)
        inputs = select_pair(pair, images, sources, rays, offsets, depths)
        for start in range(0, count, SIMD_WIDTH):
            pixel = min(start, count - SIMD_WIDTH)
            _warp_pixels(lanes, np.int64(plane) * count + pixel, pixel, hypothesis, inputs, (gray, cost, mask))


@inlined
def _apply_taps(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    return _OUTER_TAP * (a + e) + _INNER_TAP * (b + d) + _CENTER_TAP * c


@inlined
def _load_column(values: Any, row: int, column: int, lanes: Any) -> tuple[Any, ...]:
    """Load the five rows of a window, replicating the image border."""
    last_row, width = values.shape[0] - 1, values.shape[1]
    return (
        load_like(values, max(row - 2, 0) * width + column, lanes),
        load_like(values, max(row - 1, 0) * width + column, lanes),
        load_like(values, row * width + column, lanes),
        load_like(values, min(row + 1, last_row) * width + column, lanes),
        load_like(values, min(row + 2, last_row) * width + column, lanes),
    )


@inlined
def _compute_column_moments(reference: Any, warped: Any, row: int, column: int, lanes: Any) -> tuple[Any, ...]:
    """Return the vertical window means of the warped gray value, its square, and its product with `reference`."""
    a, b, c, d, e = _load_column(reference, row, column, lanes)
    v, w, x, y, z = _load_column(warped, row, column, lanes)
    square = _apply_taps(v * v, w * w, x * x, y * y, z * z)
    return _apply_taps(v, w, x, y, z), square, _apply_taps(a * v, b * w, c * x, d * y, e * z)


@inlined
def _store_cost(lanes: Any, cost: Any, pixel: int, color_cost: Any, statistics: Any, columns: Any) -> None:
    """Combine the moments of a window's five `columns` into a correlation, and blend it with `color_cost`."""
    a, b, c, d, e = columns
    mean, square = _apply_taps(a[0], b[0], c[0], d[0], e[0]), _apply_taps(a[1], b[1], c[1], d[1], e[1])
    product = _apply_taps(a[2], b[2], c[2], d[2], e[2])
    reference_mean = load_like(statistics, cost.size + pixel, lanes)
    variances = load_like(statistics, 2 * cost.size + pixel, lanes) * (square - mean * mean + _EPSILON)
    correlation_cost = compute_cosine_cost_inline((product - reference_mean * mean + _EPSILON) / sqrt(variances))
    store(cost, pixel, color_cost + np.float32(CORRELATION_WEIGHT) * (correlation_cost - color_cost))


@inlined
def _correlate_thread(index: int, gray_statistics: Any, gray: Any, cost: Any) -> None:
    _, height, width = cost.shape
    plane, row, column = index // (height * width), index // width % height, index % width
    statistics = gray_statistics[plane // (len(cost) // len(gray_statistics))]
    reference, warped = statistics[0], gray[plane]
    columns = (
        _compute_column_moments(reference, warped, row, max(column - 2, 0), _ZERO),
        _compute_column_moments(reference, warped, row, max(column - 1, 0), _ZERO),
        _compute_column_moments(reference, warped, row, column, _ZERO),
        _compute_column_moments(reference, warped, row, min(column + 1, width - 1), _ZERO),
        _compute_column_moments(reference, warped, row, min(column + 2, width - 1), _ZERO),
    )
    _store_cost(_ZERO, cost[plane], row * width + column, cost[plane, row, column], statistics, columns)


@inlined
def _load_moments(moments: Any, offset: int) -> tuple[Any, ...]:
    size = moments.shape[1] * moments.shape[2]
    return load(moments, offset), load(moments, size + offset), load(moments, 2 * size + offset)


@kernel
def _correlate_loop(gray_statistics: Any, gray: Any, cost: Any) -> None:
    _, height, width = cost.shape
    for plane in prange(len(cost)):
        statistics = gray_statistics[np.int64(plane) // (len(cost) // len(gray_statistics))]
        reference, warped, costs, lanes = statistics[0], gray[plane], cost[plane], load(LANE_INDICES, 0)
        # The column moments are shared between windows. Each pass covers the whole image, because a load that
        # spans two recent stores stalls.
        stride = width + 2 * KERNEL_RADIUS
        moments = np.empty((3, height, stride), np.float32)
        for row in range(height):
            for start in range(0, width, SIMD_WIDTH):
                column = min(start, width - SIMD_WIDTH)
                mean, square, product = _compute_column_moments(reference, warped, row, column, lanes)
                offset = row * stride + KERNEL_RADIUS + column
                store(moments, offset, mean)
                store(moments, height * stride + offset, square)
                store(moments, 2 * height * stride + offset, product)
            for moment in range(3):
                for padding in range(KERNEL_RADIUS):
                    moments[moment, row, padding] = moments[moment, row, KERNEL_RADIUS]
                    moments[moment, row, stride - 1 - padding] = moments[moment, row, stride - 1 - KERNEL_RADIUS]
        for row in range(height):
            # The last vector of a row overlaps the previous one, so its color cost is loaded before any store.
            last_color_cost = load(costs, (row + 1) * width - SIMD_WIDTH)
            for start in range(0, width, SIMD_WIDTH):
                column = min(start, width - SIMD_WIDTH)
                offset, pixel = row * stride + column, row * width + column
                color_cost = load(costs, pixel) if column == start else last_color_cost
                columns = (
                    _load_moments(moments, offset),
                    _load_moments(moments, offset + 1),
                    _load_moments(moments, offset + 2),
                    _load_moments(moments, offset + 3),
                    _load_moments(moments, offset + 4),
                )
                _store_cost(lanes, costs, pixel, color_cost, statistics, columns)


_warp, _correlate = Kernel(_warp_loop, _warp_thread), Kernel(_correlate_loop, _correlate_thread)
