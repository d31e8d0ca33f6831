"""The fused compositing of Gaussians and its gradient.

A CPU thread takes a band of rows and applies one Gaussian at a time to the 4x4 pixel patches in its bounding box.
A CUDA thread takes one pixel. Both passes run front to back, so nothing is stored for each Gaussian and pixel.
"""

from typing import Any

import numpy as np
from numba import prange

from core.kernels import Kernel, inlined, kernel
from core.kernels.simd import (
    SIMD_WIDTH,
    add_float4,
    gather_float4,
    load,
    reduce_add,
    reduce_any,
    store,
    store_float4,
    where,
)
from core.states.gaussian.layout import EXTENT, FEATURES, PROJECTION_SIZE
from core.states.gaussian.projection_kernel import LOG_MIN_ALPHA, MIN_ALPHA
from core.states.gaussian.tiling import BAND_HEIGHT, TILE_SIZE, get_pixel_range

MAX_ALPHA = 0.99
# A pixel takes no further Gaussian once its transmittance is this low.
MIN_TRANSMITTANCE = 1e-3
PATCH_SIZE = 4

_ZERO, _HALF, _ONE, _MIN_ALPHA, _MAX_ALPHA = map(np.float32, (0, 0.5, 1, MIN_ALPHA, MAX_ALPHA))
_MIN_TRANSMITTANCE, _MIN_EXPONENT = np.float32(MIN_TRANSMITTANCE), np.float32(LOG_MIN_ALPHA - 1e-3)
_LANE_ROWS, _LANE_COLUMNS = ((0.5 + axis).astype(np.float32) for axis in divmod(np.arange(SIMD_WIDTH), PATCH_SIZE))
# The eighth power of this quartic is exp to 4e-5 on the exponents that matter, in half the operations.
_P0, _P1, _P2, _P3, _P4 = (
    np.polynomial.Chebyshev.interpolate(lambda x: np.exp(x / 8), 4, (LOG_MIN_ALPHA, 0))
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype(np.float32)
)


@inlined
def _load_gaussian(projections: Any, index: int) -> tuple[Any, ...]:
    """Return the center, the coefficients of the exponent's quadratic form, the opacity and the features."""
    form = (-_HALF * projections[index, 2], -projections[index, 3], -_HALF * projections[index, 4])
    features = (
        projections[index, FEATURES],
        projections[index, FEATURES + 1],
        projections[index, FEATURES + 2],
        projections[index, FEATURES + 3],
    )
    return projections[index, 0], projections[index, 1], form, projections[index, 5], features


@inlined
def _compute_exponent(form: Any, dx: Any, dy: Any, transmittance: Any) -> Any:
    """Return the Gaussian's exponent at some pixels, or `_MIN_EXPONENT` at those to which it cannot contribute."""
    exponent = (form[0] * dx + form[1] * dy) * dx + form[2] * dy * dy
    exponent = where(transmittance > _MIN_TRANSMITTANCE, exponent, _MIN_EXPONENT)
    return where(exponent > _MIN_EXPONENT, exponent, _MIN_EXPONENT)


@inlined
def _compute_alpha(exponent: Any, opacity: Any) -> Any:
    square = exponent * exponent
    root = (_P0 + _P1 * exponent) + square * ((_P2 + _P3 * exponent) + _P4 * square)
    root = root * root
    root = root * root
    alpha = opacity * root * root
    alpha = where(alpha < _MAX_ALPHA, alpha, _MAX_ALPHA)
    return where(alpha > _MIN_ALPHA, alpha, _ZERO)


@inlined
def _dot4(first: Any, second: Any) -> Any:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2] + first[3] * second[3]


@inlined
def _accumulate4(sums: Any, weight: Any, values: Any) -> tuple[Any, ...]:
    return (
        sums[0] + weight * values[0],
        sums[1] + weight * values[1],
        sums[2] + weight * values[2],
        sums[3] + weight * values[3],
    )


@inlined
def _get_pixel4(image: Any, row: int, column: int) -> tuple[Any, ...]:
    return image[0, row, column], image[1, row, column], image[2, row, column], image[3, row, column]


@inlined
def _compute_initial_remainder(composite: Any, grad_output: Any, row: int, column: int) -> Any:
    """Return the part of the linearized loss that scales with the transmittance of the first Gaussian."""
    remainder = _dot4(_get_pixel4(composite, row, column), _get_pixel4(grad_output, row, column))
    return remainder - grad_output[4, row, column] * (_ONE - composite[4, row, column])


@inlined
def _accumulate_gradient(sums: Any, alpha: Any, dx: Any, dy: Any, features: Any, pixel: Any) -> tuple[Any, ...]:
    """Add some pixels' terms to a Gaussian's sums, and return those with the new transmittance and remainder."""
    transmittance, remainder, grad_pixel = pixel
    weight = alpha * transmittance
    own_term = weight * _dot4(features, grad_pixel)
    remainder = remainder - own_term
    grad_exponent = where(alpha < _MAX_ALPHA, own_term - remainder * alpha / (_ONE - alpha), _ZERO)
    (x, y, xx, xy), (yy, total, absolute, total_weight), grad_features = sums
    x_term, y_term = grad_exponent * dx, grad_exponent * dy
    sums = (
        (x + x_term, y + y_term, xx + x_term * dx, xy + x_term * dy),
        (yy + y_term * dy, total + grad_exponent, absolute + abs(grad_exponent), total_weight + weight),
        _accumulate4(grad_features, weight, grad_pixel),
    )
    return sums, transmittance - weight, remainder


@inlined
def _finish_gradient(first: Any, second: Any, form: Any, opacity: Any) -> tuple[Any, ...]:
    """Convert the moments of the exponent's gradient to the first two float4 of the projection's gradient."""
    (x, y, xx, xy), (yy, total, absolute, total_weight) = first, second
    grad_x, grad_y = -(form[0] * (x + x) + form[1] * y), -(form[1] * x + form[2] * (y + y))
    return (grad_x, grad_y, -_HALF * xx, -xy), (-_HALF * yy, total / opacity, absolute, total_weight)


@inlined
def _get_patch_ranges(projections: Any, index: int, top: int, height: int, width: int) -> tuple[int, ...]:
    """Return the ranges of patch rows, from the band's `top`, and of patch columns that a Gaussian overlaps."""
    bottom = min(top + BAND_HEIGHT, height)
    first_row, stop_row = get_pixel_range(projections[index, 1], projections[index, EXTENT + 1], top, bottom)
    first_column, stop_column = get_pixel_range(projections[index, 0], projections[index, EXTENT], 0, width)
    return (first_row - top) >> 2, (stop_row - top + 3) >> 2, first_column >> 2, (stop_column + 3) >> 2


@inlined
def _load4(array: Any, offset: int) -> tuple[Any, ...]:
    return (
        load(array, offset),
        load(array, offset + SIMD_WIDTH),
        load(array, offset + 2 * SIMD_WIDTH),
        load(array, offset + 3 * SIMD_WIDTH),
    )


@inlined
def _gather_band(band: int, projections: Any, starts: Any, indices: Any) -> Any:
    """Copy a band's Gaussians in depth order. In a loop of their own, the cache misses overlap."""
    gaussians = np.empty((starts[band + 1] - starts[band], PROJECTION_SIZE), np.float32)
    for index in range(len(gaussians)):
        for part in range(3):
            values = gather_float4(projections, np.int32(0), 3 * indices[starts[band] + index] + part)
            store_float4(gaussians, np.int32(0), 3 * index + part, values)
    return gaussians


@inlined
def _composite_band(band: int, projections: Any, starts: Any, indices: Any, composite: Any, patches: Any) -> None:
    (_, height, width), top, patch_count = composite.shape, band * BAND_HEIGHT, patches.shape[1]
    patches[:, :, :4], patches[:, :, 4] = _ZERO, _ONE
    gaussians = _gather_band(band, projections, starts, indices)
    for index in range(len(gaussians)):
        x, y, form, opacity, features = _load_gaussian(gaussians, index)
        first_row, stop_row, first_column, stop_column = _get_patch_ranges(gaussians, index, top, height, width)
        for row in range(first_row, stop_row):
            dy = load(_LANE_ROWS, 0) + (np.float32(top + PATCH_SIZE * row) - y)
            for column in range(first_column, stop_column):
                dx = load(_LANE_COLUMNS, 0) + (np.float32(PATCH_SIZE * column) - x)
                offset = (row * patch_count + column) * 5 * SIMD_WIDTH
                transmittance = load(patches, offset + 4 * SIMD_WIDTH)
                exponent = _compute_exponent(form, dx, dy, transmittance)
                if reduce_any(exponent > _MIN_EXPONENT):
                    weight = _compute_alpha(exponent, opacity) * transmittance
                    sums = _accumulate4(_load4(patches, offset), weight, features)
                    for channel in range(4):
                        store(patches, offset + channel * SIMD_WIDTH, sums[channel])
                    store(patches, offset + 4 * SIMD_WIDTH, transmittance - weight)
    for row in range(min(BAND_HEIGHT, height - top)):
        for column in range(width):
            lane = np.uint64((row & 3) * PATCH_SIZE + (column & 3))
            for channel in range(4):
                composite[channel, top + row, column] = patches[row >> 2, column >> 2, channel, lane]
            composite[4, top + row, column] = _ONE - patches[row >> 2, column >> 2, 4, lane]


@kernel
def _composite_all(projections: Any, starts: Any, indices: Any, composite: Any, partition_count: int) -> None:
    for partition in prange(partition_count):
        patches = np.empty((BAND_HEIGHT // PATCH_SIZE, (composite.shape[2] + 3) >> 2, 5, SIMD_WIDTH), np.float32)
        for band in range(np.int64(partition), len(starts) - 1, partition_count):
            _composite_band(band, projections, starts, indices, composite, patches)


@inlined
def _backward_band(band: int, inputs: Any, grad_pairs: Any, patches: Any) -> None:
    projections, starts, indices, composite, grad_output = inputs
    (_, height, width), top, patch_count = composite.shape, band * BAND_HEIGHT, patches.shape[1]
    # Lanes outside the image keep a transmittance of zero, and so add nothing.
    patches[:] = _ZERO
    for row in range(min(BAND_HEIGHT, height - top)):
        for column in range(width):
            lane = np.uint64((row & 3) * PATCH_SIZE + (column & 3))
            for channel in range(4):
                patches[row >> 2, column >> 2, channel, lane] = grad_output[channel, top + row, column]
            patches[row >> 2, column >> 2, 4, lane] = _ONE
            patches[row >> 2, column >> 2, 5, lane] = _compute_initial_remainder(
                composite, grad_output, top + row, column
            )
    zero = load(_LANE_ROWS, 0) * _ZERO
    gaussians = _gather_band(band, projections, starts, indices)
    for index in range(len(gaussians)):
        x, y, form, opacity, features = _load_gaussian(gaussians, index)
        first_row, stop_row, first_column, stop_column = _get_patch_ranges(gaussians, index, top, height, width)
        sums = ((zero, zero, zero, zero), (zero, zero, zero, zero), (zero, zero, zero, zero))
        for row in range(first_row, stop_row):
            dy = load(_LANE_ROWS, 0) + (np.float32(top + PATCH_SIZE * row) - y)
            for column in range(first_column, stop_column):
                dx = load(_LANE_COLUMNS, 0) + (np.float32(PATCH_SIZE * column) - x)
                offset = (row * patch_count + column) * 6 * SIMD_WIDTH
                transmittance = load(patches, offset + 4 * SIMD_WIDTH)
                exponent = _compute_exponent(form, dx, dy, transmittance)
                if reduce_any(exponent > _MIN_EXPONENT):
                    pixel = (transmittance, load(patches, offset + 5 * SIMD_WIDTH), _load4(patches, offset))
                    alpha = _compute_alpha(exponent, opacity)
                    sums, transmittance, remainder = _accumulate_gradient(sums, alpha, dx, dy, features, pixel)
                    store(patches, offset + 4 * SIMD_WIDTH, transmittance)
                    store(patches, offset + 5 * SIMD_WIDTH, remainder)
        first, second = _finish_gradient(reduce_add(sums[0]), reduce_add(sums[1]), form, opacity)
        store_float4(grad_pairs, np.int32(0), 3 * (starts[band] + index), first)
        store_float4(grad_pairs, np.int32(0), 3 * (starts[band] + index) + 1, second)
        store_float4(grad_pairs, np.int32(0), 3 * (starts[band] + index) + 2, reduce_add(sums[2]))


@kernel
def _backward_all(
    projections: Any,
    starts: Any,
    indices: Any,
    composite: Any,
    grad_output: Any,
    grad_projections: Any,
    partition_count: int,
) -> None:
    grad_pairs = np.empty((len(indices), PROJECTION_SIZE), np.float32)
    for partition in prange(partition_count):
        patches = np.empty((BAND_HEIGHT // PATCH_SIZE, (composite.shape[2] + 3) >> 2, 6, SIMD_WIDTH), np.float32)
        for band in range(np.int64(partition), len(starts) - 1, partition_count):
            _backward_band(band, (projections, starts, indices, composite, grad_output), grad_pairs, patches)
    # A serial sum over the bands gives the same bits for any number of threads.
    for pair in range(len(indices)):
        for part in range(3):
            values = gather_float4(grad_pairs, np.int32(0), 3 * pair + part)
            add_float4(grad_projections, np.int32(0), 3 * indices[pair] + part, values)


@inlined
def _locate_pixel(thread: int, width: int) -> tuple[int, ...]:
    """Return a CUDA thread's tile, row and column."""
    tile, pixel, column_count = thread // TILE_SIZE**2, thread % TILE_SIZE**2, (width + TILE_SIZE - 1) // TILE_SIZE
    row = tile // column_count * TILE_SIZE + pixel // TILE_SIZE
    return tile, row, tile % column_count * TILE_SIZE + pixel % TILE_SIZE


@inlined
def _composite_one(thread: int, projections: Any, starts: Any, indices: Any, composite: Any, _: int) -> None:
    tile, row, column = _locate_pixel(thread, composite.shape[2])
    if row >= composite.shape[1] or column >= composite.shape[2]:
        return
    sums, transmittance = (_ZERO, _ZERO, _ZERO, _ZERO), _ONE
    for pair in range(starts[tile], starts[tile + 1]):
        x, y, form, opacity, features = _load_gaussian(projections, np.uint32(indices[pair]))
        dx, dy = np.float32(column) + _HALF - x, np.float32(row) + _HALF - y
        exponent = _compute_exponent(form, dx, dy, transmittance)
        if exponent > _MIN_EXPONENT:
            weight = _compute_alpha(exponent, opacity) * transmittance
            sums, transmittance = _accumulate4(sums, weight, features), transmittance - weight
            if transmittance <= _MIN_TRANSMITTANCE:
                break
    for channel in range(4):
        composite[channel, row, column] = sums[channel]
    composite[4, row, column] = _ONE - transmittance


@inlined
def _backward_one(
    thread: int,
    projections: Any,
    starts: Any,
    indices: Any,
    composite: Any,
    grad_output: Any,
    grad_projections: Any,
    _: int,
) -> None:
    tile, row, column = _locate_pixel(thread, composite.shape[2])
    if row >= composite.shape[1] or column >= composite.shape[2]:
        return
    transmittance, remainder = _ONE, _compute_initial_remainder(composite, grad_output, row, column)
    grad_pixel, zeros = _get_pixel4(grad_output, row, column), (_ZERO, _ZERO, _ZERO, _ZERO)
    for pair in range(starts[tile], starts[tile + 1]):
        index = np.uint32(indices[pair])
        x, y, form, opacity, features = _load_gaussian(projections, index)
        dx, dy = np.float32(column) + _HALF - x, np.float32(row) + _HALF - y
        exponent = _compute_exponent(form, dx, dy, transmittance)
        alpha = _compute_alpha(exponent, opacity)
        if alpha > _ZERO:
            pixel = (transmittance, remainder, grad_pixel)
            sums, transmittance, remainder = _accumulate_gradient(
                (zeros, zeros, zeros), alpha, dx, dy, features, pixel
            )
            first, second = _finish_gradient(sums[0], sums[1], form, opacity)
            add_float4(grad_projections, np.int32(0), 3 * np.int64(index), first)
            add_float4(grad_projections, np.int32(0), 3 * np.int64(index) + 1, second)
            add_float4(grad_projections, np.int32(0), 3 * np.int64(index) + 2, sums[2])
            if transmittance <= _MIN_TRANSMITTANCE:
                break


composite_kernel, composite_backward_kernel = (
    Kernel(_composite_all, _composite_one),
    Kernel(_backward_all, _backward_one),
)
