"""The arithmetic that the CPU and CUDA warp kernels share. Each function takes scalars or SIMD vectors."""

from typing import Any

import numpy as np

from core.kernels.dispatch import inlined, is_in_frustum, locate_sample
from core.kernels.simd import SIMD_WIDTH, floor, gather_float4, load_like, where
from core.retrieval.warp import MIN_VISIBLE_WEIGHT

Array = Any
Values = tuple[Any, ...]
ZERO, HALF, ONE, INFINITY = map(np.float32, (0, 0.5, 1, np.inf))


@inlined
def unproject_pixel(lanes: Any, pixel: int, width: int, depth: Any) -> Values:
    """Return the homogeneous pixels (column * z, row * z, z) that start at the index `pixel`."""
    x = lanes + np.float32(pixel % width) + HALF
    row_offset = floor(x / np.float32(width))
    return (
        (x - row_offset * np.float32(width)) * depth,
        (row_offset + np.float32(pixel // width) + HALF) * depth,
        depth,
    )


@inlined
def project_point(m: Array, point: Values, height: int, width: int) -> Values:
    """Project `point` by the matrix `m`. Return whether it is in the context frustum, and its homogeneous pixel."""
    u, v, z = point
    x = m[0, 0] * u + (m[0, 1] * v + (m[0, 2] * z + m[0, 3]))
    y = m[1, 0] * u + (m[1, 1] * v + (m[1, 2] * z + m[1, 3]))
    context_z = m[2, 0] * u + (m[2, 1] * v + (m[2, 2] * z + m[2, 3]))
    return is_in_frustum(x, y, context_z, height, width) & (z > ZERO), x, y, context_z


@inlined
def _apply_occlusion_test(weight: Any, tap_depth: Any, depth: Any, max_difference: Any) -> Any:
    """Return `weight` if the tap passes the occlusion test, and otherwise 0.

    One comparison suffices: times infinity, `NO_OCCLUSION_TEST` always passes, and an invalid depth of 0 is NaN.
    """
    difference, bound = abs(tap_depth - depth), tap_depth * INFINITY
    return where(where(difference < bound, difference, bound) <= max_difference, weight, ZERO)


@inlined
def compute_taps(
    projection: Values, tap_depths: Array, frame: int, tolerance: Any, height: int, width: int
) -> Values:
    """Return the visibility of each point, the blocked index of its upper left tap, and its four weights."""
    is_inside, x, y, z = projection
    inverse_z, max_difference = ONE / z, tolerance * z
    (left, x_weight), (top, y_weight) = locate_sample(x * inverse_z, width), locate_sample(y * inverse_z, height)
    pixel = top * width + left + frame * tap_depths.shape[1]
    a, b, c, d = gather_float4(tap_depths, pixel, 0)
    a = _apply_occlusion_test((ONE - x_weight) * (ONE - y_weight), a, z, max_difference)
    b = _apply_occlusion_test(x_weight * (ONE - y_weight), b, z, max_difference)
    c = _apply_occlusion_test((ONE - x_weight) * y_weight, c, z, max_difference)
    d = _apply_occlusion_test(x_weight * y_weight, d, z, max_difference)
    weight_sum = a + b + c + d
    visible = is_inside & (weight_sum >= np.float32(MIN_VISIBLE_WEIGHT))
    normalization = where(visible, ONE / weight_sum, ZERO)
    return visible, pixel, (a * normalization, b * normalization, c * normalization, d * normalization)


@inlined
def sample_bilinear(block: Array, offset: int, weights: Values, width: int, lanes: Any) -> Any:
    """Interpolate one channel of `block`, or all 16, from the `offset` of the upper left tap."""
    lower_offset = offset + width * SIMD_WIDTH
    upper = weights[0] * load_like(block, offset, lanes) + weights[1] * load_like(block, offset + SIMD_WIDTH, lanes)
    return (
        upper
        + weights[2] * load_like(block, lower_offset, lanes)
        + weights[3] * load_like(block, lower_offset + SIMD_WIDTH, lanes)
    )


@inlined
def compute_squared_error(block: Array, offset: int, weights: Values, width: int, target_value: Any) -> Any:
    """Return the squared difference between a bilinear sample and `target_value`, in one or 16 channels."""
    difference = sample_bilinear(block, offset, weights, width, target_value) - target_value
    return difference * difference


@inlined
def select_best_match(candidate: Values, best: Values) -> Values:
    """Return the (error, frame, pixel, weights) with the smaller error. A tie or a NaN keeps `best`."""
    is_better, new, old = candidate[0] < best[0], candidate[3], best[3]
    return (
        where(is_better, candidate[0], best[0]),
        where(is_better, candidate[1], best[1]),
        where(is_better, candidate[2], best[2]),
        (
            where(is_better, new[0], old[0]),
            where(is_better, new[1], old[1]),
            where(is_better, new[2], old[2]),
            where(is_better, new[3], old[3]),
        ),
    )
