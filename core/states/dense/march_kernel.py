"""The fused ray marcher, for 16 adjacent rays on a CPU or for one ray on a GPU.

A grid is flat with z as the fastest axis, and each voxel is a float4: its density logit and three fields.
A camera is a 3x4 matrix in grid coordinates: the unprojection matrix, and the position as the last column.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from core.geometry.rays import MARCH_STEP, MIN_DIRECTION_COMPONENT
from core.kernels.dispatch import Kernel, inlined, kernel, locate_sample
from core.kernels.simd import (
    LANE_INDICES,
    SIMD_WIDTH,
    add_float4,
    exp,
    gather,
    gather_float4,
    load,
    load_like,
    reduce_any,
    sqrt,
    store,
    where,
)
from core.states.dense.density import DENSITY_SHARPNESS, EMPTY_LOGIT_THRESHOLD

Array = Any
# A float32 scalar or vector. Mixing it with a Python float would promote it to float64.
Real = Any
Values = tuple[Any, ...]

# The output planes after the three fields. FIRST_HIT is the distance of each ray's first occupied cell, at which
# the backward pass starts.
DEPTH, OPACITY, DISTANCE, FIRST_HIT, PLANE_COUNT = range(3, 8)

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
_STEP, _SHARPNESS, _MIN_SHARPENED_LOGIT = (
    np.float32(MARCH_STEP),
    np.float32(DENSITY_SHARPNESS),
    np.float32(EMPTY_LOGIT_THRESHOLD),
)
_EMPTY_NORMALIZER = np.float32(1 + math.exp(EMPTY_LOGIT_THRESHOLD))
# Above this a sample is opaque in float32. The clamp keeps the exponential finite.
_MAX_SHARPENED_LOGIT = np.float32(60)
# A ray terminates when its transmittance falls below this.
_MIN_TRANSMITTANCE = np.float32(2e-5)


@inlined
def _minimum(a: Real, b: Real) -> Real:
    return where(a < b, a, b)


@inlined
def _maximum(a: Real, b: Real) -> Real:
    return where(a > b, a, b)


@inlined
def _intersect_slab(origin: Real, direction: Real, size: int) -> Values:
    inverse_direction = ONE / where(abs(direction) > ZERO, direction, np.float32(MIN_DIRECTION_COMPONENT))
    lower, upper = -origin * inverse_direction, (np.float32(size) - origin) * inverse_direction
    return _minimum(lower, upper), _maximum(lower, upper)


@inlined
def _cast_ray(camera: Array, u: Real, v: Real, shape: Values) -> Values:
    """Compute `cast_rays`: (start, direction), the length, the entry distance, and the depth per distance."""
    x, y = (
        camera[0, 0] * u + (camera[0, 1] * v + camera[0, 2]),
        camera[1, 0] * u + (camera[1, 1] * v + camera[1, 2]),
    )
    z = camera[2, 0] * u + (camera[2, 1] * v + camera[2, 2])
    depth_per_distance = ONE / sqrt(x * x + y * y + z * z)
    x, y, z = x * depth_per_distance, y * depth_per_distance, z * depth_per_distance
    a, b, c = (
        _intersect_slab(camera[0, 3], x, shape[0]),
        _intersect_slab(camera[1, 3], y, shape[1]),
        _intersect_slab(camera[2, 3], z, shape[2]),
    )
    exit_distance = _maximum(_minimum(_minimum(a[1], b[1]), c[1]), ZERO)
    entry_distance = _minimum(_maximum(_maximum(_maximum(a[0], b[0]), c[0]), ZERO), exit_distance)
    # Clamped to the grid's size, so that the loop terminates for a non-finite camera.
    length = _minimum(exit_distance - entry_distance, np.float32(shape[0] + shape[1] + shape[2]))
    return (
        (
            camera[0, 3] + entry_distance * x,
            camera[1, 3] + entry_distance * y,
            camera[2, 3] + entry_distance * z,
            x,
            y,
            z,
        ),
        length,
        entry_distance,
        depth_per_distance,
    )


@inlined
def _locate_cell(ray: Values, distance: Real, shape: Values) -> Values:
    """Return the lowest corner's flat index, and the three interpolation weights."""
    x, weight_x = locate_sample(ray[0] + distance * ray[3], shape[0])
    y, weight_y = locate_sample(ray[1] + distance * ray[4], shape[1])
    z, weight_z = locate_sample(ray[2] + distance * ray[5], shape[2])
    return (x * shape[1] + y) * shape[2] + z, weight_x, weight_y, weight_z


@inlined
def _get_corner(cell: Values, shape: Values, corner: int) -> Values:
    """Return the flat offset of `corner` from the lowest corner, and its trilinear weight."""
    x, y, z = corner >> 2, corner >> 1 & 1, corner & 1
    weight = (
        (cell[1] if x else ONE - cell[1]) * (cell[2] if y else ONE - cell[2]) * (cell[3] if z else ONE - cell[3])
    )
    return (x * shape[1] + y) * shape[2] + z, weight


@inlined
def _sample_trilinear(grid: Array, cell: Values, shape: Values) -> Values:
    a = b = c = d = ZERO * cell[1]
    for corner in range(8):
        shift, weight = _get_corner(cell, shape, corner)
        w, x, y, z = gather_float4(grid, cell[0], shift)
        a, b, c, d = a + weight * w, b + weight * x, c + weight * y, d + weight * z
    return a, b, c, d


@inlined
def _scatter_add_trilinear(grid: Array, cell: Values, shape: Values, values: Values) -> None:
    for corner in range(8):
        shift, weight = _get_corner(cell, shape, corner)
        add_float4(
            grid, cell[0], shift, (weight * values[0], weight * values[1], weight * values[2], weight * values[3])
        )


@inlined
def _skip_empty_space(
    empty_distances: Array, shape: Values, ray: Values, distance: Real, length: Real, transmittance: Real
) -> Values:
    """Advance each active ray to its next occupied cell. Return the distances, the cells and the active mask."""
    while True:
        cell = _locate_cell(ray, distance, shape)
        active_mask = (distance < length) & (transmittance > _MIN_TRANSMITTANCE)
        empty_distance = gather(empty_distances, cell[0])
        skip_mask = active_mask & (empty_distance > ZERO)
        if not reduce_any(skip_mask):
            return distance, cell, active_mask
        distance = where(skip_mask, distance + empty_distance - (ONE - _STEP), distance)


@inlined
def _compute_step_transmittance(logit: Real, active_mask: Any) -> Values:
    """Return the transmittance of one step, and the mask of active samples with nonzero density."""
    sharpened = _SHARPNESS * logit
    # exp(-softplus(x) / 2) without the logarithm. Adding zero times the logit propagates NaN.
    odds = exp(_maximum(_minimum(sharpened, _MAX_SHARPENED_LOGIT), _MIN_SHARPENED_LOGIT)) + ZERO * sharpened
    step_transmittance = where(sharpened <= _MIN_SHARPENED_LOGIT, ONE, sqrt(_EMPTY_NORMALIZER / (ONE + odds)))
    return where(active_mask, step_transmittance, ONE), active_mask & (sharpened > _MIN_SHARPENED_LOGIT)


@inlined
def _march_rays_forward(
    lane_offsets: Real,
    first_ray: int,
    grid: Array,
    empty_distances: Array,
    cameras: Array,
    settings: Values,
    output: Array,
) -> None:
    (shape, image_width, has_backdrop), plane_size = settings, output[0].size
    ray, length, entry_distance, depth_per_distance = _cast_pixel_rays(
        lane_offsets, first_ray, cameras, shape, image_width, output
    )
    red = green = blue = mean_distance = ZERO * lane_offsets
    transmittance = mean_distance + ONE
    distance, cell, active_mask = _skip_empty_space(
        empty_distances, shape, ray, mean_distance + HALF * _STEP, length, transmittance
    )
    store(output, FIRST_HIT * plane_size + first_ray, distance)
    while reduce_any(active_mask):
        logit, r, g, b = _sample_trilinear(grid, cell, shape)
        step_transmittance, _ = _compute_step_transmittance(logit, active_mask)
        weight = transmittance * (ONE - step_transmittance)
        red, green, blue = red + weight * r, green + weight * g, blue + weight * b
        mean_distance = mean_distance + weight * distance
        transmittance = transmittance * step_transmittance
        distance, cell, active_mask = _skip_empty_space(
            empty_distances, shape, ray, distance + _STEP, length, transmittance
        )
    if has_backdrop and reduce_any(transmittance > _MIN_TRANSMITTANCE):
        _, r, g, b = _sample_trilinear(grid, _locate_cell(ray, length, shape), shape)
        backdrop_weight = where(transmittance > _MIN_TRANSMITTANCE, transmittance, ZERO)
        red, green, blue = red + backdrop_weight * r, green + backdrop_weight * g, blue + backdrop_weight * b
    mean_distance = mean_distance + transmittance * length
    depth = where(length > ZERO, (entry_distance + mean_distance) * depth_per_distance, ZERO)
    for index, value in enumerate((red, green, blue, depth, ONE - transmittance, mean_distance)):
        store(output, index * plane_size + first_ray, value)


@inlined
def _march_rays_backward(
    lane_offsets: Real,
    first_ray: int,
    grid: Array,
    empty_distances: Array,
    cameras: Array,
    settings: Values,
    output: Array,
    grad_output: Array,
    grad_grid: Array,
) -> None:
    """March again from front to back. The sum over later samples is the ray's total minus the prefix sum."""
    (shape, image_width, has_backdrop), plane_size = settings, output[0].size
    ray, length, _, depth_per_distance = _cast_pixel_rays(
        lane_offsets, first_ray, cameras, shape, image_width, output
    )
    grad_red = load_like(grad_output, first_ray, lane_offsets)
    grad_green = load_like(grad_output, plane_size + first_ray, lane_offsets)
    grad_blue = load_like(grad_output, 2 * plane_size + first_ray, lane_offsets)
    grad_opacity = load_like(grad_output, OPACITY * plane_size + first_ray, lane_offsets)
    grad_depth = load_like(grad_output, DEPTH * plane_size + first_ray, lane_offsets)
    grad_distance = where(length > ZERO, depth_per_distance * grad_depth, ZERO)
    suffix_sum = ZERO * lane_offsets
    for index, grad_plane in enumerate(
        (grad_red, grad_green, grad_blue, ZERO * lane_offsets, grad_opacity, grad_distance)
    ):
        suffix_sum += grad_plane * load_like(output, index * plane_size + first_ray, lane_offsets)
    transmittance = ZERO * lane_offsets + ONE
    distance, cell, active_mask = _skip_empty_space(
        empty_distances,
        shape,
        ray,
        load_like(output, FIRST_HIT * plane_size + first_ray, lane_offsets),
        length,
        transmittance,
    )
    while reduce_any(active_mask):
        logit, r, g, b = _sample_trilinear(grid, cell, shape)
        step_transmittance, occupied_mask = _compute_step_transmittance(logit, active_mask)
        if reduce_any(occupied_mask):
            weight = transmittance * (ONE - step_transmittance)
            grad_weight = grad_distance * distance + grad_opacity + grad_red * r + grad_green * g + grad_blue * b
            suffix_sum, transmittance = suffix_sum - weight * grad_weight, transmittance * step_transmittance
            sigmoid = ONE - step_transmittance * step_transmittance / _EMPTY_NORMALIZER
            grad_logit = where(
                occupied_mask, (transmittance * grad_weight - suffix_sum) * sigmoid * _STEP * _SHARPNESS, ZERO
            )
            _scatter_add_trilinear(
                grad_grid, cell, shape, (grad_logit, weight * grad_red, weight * grad_green, weight * grad_blue)
            )
        distance, cell, active_mask = _skip_empty_space(
            empty_distances, shape, ray, distance + _STEP, length, transmittance
        )
    if has_backdrop and reduce_any(transmittance > _MIN_TRANSMITTANCE):
        backdrop_weight = where(transmittance > _MIN_TRANSMITTANCE, transmittance, ZERO)
        _scatter_add_trilinear(
            grad_grid,
            _locate_cell(ray, length, shape),
            shape,
            (
                ZERO * lane_offsets,
                backdrop_weight * grad_red,
                backdrop_weight * grad_green,
                backdrop_weight * grad_blue,
            ),
        )


@inlined
def _cast_pixel_rays(
    lane_offsets: Real, first_ray: int, cameras: Array, shape: Values, image_width: int, output: Array
) -> Values:
    """Cast the rays that start at the flat output index `first_ray`. Padding columns repeat the last column."""
    _, _, height, width = output.shape
    column = _minimum(lane_offsets + np.float32(first_ray % width), np.float32(image_width - 1))
    return _cast_ray(
        cameras[first_ray // (height * width)], column + HALF, np.float32(first_ray // width % height) + HALF, shape
    )


@kernel
def _run_forward_loop(
    grid: Array,
    empty_distances: Array,
    cameras: Array,
    shape: Values,
    image_width: int,
    has_backdrop: bool,
    output: Array,
    thread_count: int,
) -> None:
    # Round-robin assignment of rows balances the load and makes the summation order deterministic.
    width = output.shape[3]
    for thread in prange(thread_count):
        for row in range(thread * width, output[0].size, thread_count * width):
            for first_ray in range(row, row + width, SIMD_WIDTH):
                _march_rays_forward(
                    load(LANE_INDICES, 0),
                    first_ray,
                    grid,
                    empty_distances,
                    cameras,
                    (shape, image_width, has_backdrop),
                    output,
                )


@kernel
def _run_backward_loop(
    grid: Array,
    empty_distances: Array,
    cameras: Array,
    shape: Values,
    image_width: int,
    has_backdrop: bool,
    output: Array,
    grad_output: Array,
    grad_grids: Array,
) -> None:
    thread_count, width = len(grad_grids), output.shape[3]
    for thread in prange(thread_count):
        settings, grad_grid = (shape, image_width, has_backdrop), grad_grids[thread]
        for row in range(thread * width, output[0].size, thread_count * width):
            for first_ray in range(row, row + width, SIMD_WIDTH):
                _march_rays_backward(
                    load(LANE_INDICES, 0),
                    first_ray,
                    grid,
                    empty_distances,
                    cameras,
                    settings,
                    output,
                    grad_output,
                    grad_grid,
                )


@inlined
def _run_forward_thread(
    index: int,
    grid: Array,
    empty_distances: Array,
    cameras: Array,
    shape: Values,
    image_width: int,
    has_backdrop: bool,
    output: Array,
    _: int,
) -> None:
    _march_rays_forward(ZERO, index, grid, empty_distances, cameras, (shape, image_width, has_backdrop), output)


@inlined
def _run_backward_thread(
    index: int,
    grid: Array,
    empty_distances: Array,
    cameras: Array,
    shape: Values,
    image_width: int,
    has_backdrop: bool,
    output: Array,
    grad_output: Array,
    grad_grid: Array,
) -> None:
    _march_rays_backward(
        ZERO,
        index,
        grid,
        empty_distances,
        cameras,
        (shape, image_width, has_backdrop),
        output,
        grad_output,
        grad_grid,
    )


# Fills `output` for one batch item. Its shape is (plane, view, row, column), with columns padded to `SIMD_WIDTH`.
march_forward = Kernel(_run_forward_loop, _run_forward_thread)
# Accumulates into `grad_grids`, which holds one zeroed grid for each CPU thread, or one for a GPU.
march_backward = Kernel(_run_backward_loop, _run_backward_thread)
