"""The fused projection of Gaussians and its gradient. A CPU takes one block at a time, a CUDA thread one lane."""

import math
from typing import Any

import numpy as np
from numba import prange

from core.kernels import Kernel, inlined, kernel
from core.kernels.simd import (
    LANE_INDICES,
    SIMD_WIDTH,
    exp,
    gather_float4,
    load,
    load_like,
    reduce_any,
    sqrt,
    store,
    store_float4,
    to_int32,
    where,
)
from core.kernels.vectors import add3, clamp, cross3, dot3, scale3
from core.states.gaussian.harmonics import evaluate_basis
from core.states.gaussian.layout import COLOR, HARMONICS, LOG_SCALE, OPACITY_LOGIT, POSITION, QUATERNION

# Gaussians whose centers are nearer than this planar depth, in voxels, are culled.
NEAR_DEPTH = 0.02
# Added to the variance of every ellipse, in square pixels.
LOW_PASS_VARIANCE = 0.3
# A Gaussian does not contribute to a pixel where its alpha is lower.
MIN_ALPHA = 1 / 255
LOG_MIN_ALPHA = math.log(MIN_ALPHA)

_ZERO, _ONE, _TWO, _EXPONENT_LIMIT, _TINY = map(np.float32, (0, 1, 2, 30, 1e-24))
_NEAR, _LOW_PASS, _LOG_MIN = map(np.float32, (NEAR_DEPTH, LOW_PASS_VARIANCE, LOG_MIN_ALPHA))
_evaluate_basis = inlined(evaluate_basis)


@inlined
def _load3(array: Any, offset: int, lanes: Any) -> tuple[Any, ...]:
    return (
        load_like(array, offset, lanes),
        load_like(array, offset + SIMD_WIDTH, lanes),
        load_like(array, offset + 2 * SIMD_WIDTH, lanes),
    )


@inlined
def _store3(array: Any, offset: int, values: Any) -> None:
    store(array, offset, values[0])
    store(array, offset + SIMD_WIDTH, values[1])
    store(array, offset + 2 * SIMD_WIDTH, values[2])


@inlined
def _exp(value: Any) -> Any:
    return exp(clamp(value, -_EXPONENT_LIMIT, _EXPONENT_LIMIT))


@inlined
def _get_row(camera: Any, row: int) -> tuple[Any, ...]:
    return camera[3 * row], camera[3 * row + 1], camera[3 * row + 2]


@inlined
def _project_center(parameters: Any, start: int, camera: Any, lanes: Any) -> tuple[Any, ...]:
    """Return the offset from the camera, whether it is in front, the inverse depth, and the pixel coordinates."""
    offset = add3(_load3(parameters, start + POSITION * SIMD_WIDTH, lanes), scale3(_get_row(camera, 3), -_ONE))
    depth = dot3(offset, _get_row(camera, 2))
    inverse_depth = _ONE / where(depth > _NEAR, depth, _ONE)
    x, y = dot3(offset, _get_row(camera, 0)) * inverse_depth, dot3(offset, _get_row(camera, 1)) * inverse_depth
    return offset, depth > _NEAR, inverse_depth, x, y


@inlined
def _compute_jacobian_row(camera: Any, axis: int, center: Any, inverse_depth: Any) -> tuple[Any, Any]:
    """Return the derivative of one pixel coordinate, and whether the point of linearization is the center."""
    low, high = camera[14 + axis], camera[16 + axis]
    row = add3(scale3(_get_row(camera, 2), _ZERO - clamp(center, low, high)), _get_row(camera, axis))
    return scale3(row, inverse_depth), (center >= low) & (center <= high)


@inlined
def _load_axes(parameters: Any, start: int, lanes: Any) -> tuple[Any, ...]:
    """Return the three scaled axes of the Gaussian, its quaternion, and 2 over that's squared norm."""
    w = load_like(parameters, start + QUATERNION * SIMD_WIDTH, lanes)
    x, y, z = _load3(parameters, start + (QUATERNION + 1) * SIMD_WIDTH, lanes)
    k = _TWO / (w * w + x * x + y * y + z * z + _TINY)
    log_scale = _load3(parameters, start + LOG_SCALE * SIMD_WIDTH, lanes)
    first = (_ONE - k * (y * y + z * z), k * (x * y + w * z), k * (x * z - w * y))
    second = (k * (x * y - w * z), _ONE - k * (x * x + z * z), k * (y * z + w * x))
    third = (k * (x * z + w * y), k * (y * z - w * x), _ONE - k * (x * x + y * y))
    axes = scale3(first, _exp(log_scale[0])), scale3(second, _exp(log_scale[1])), scale3(third, _exp(log_scale[2]))
    return axes, w, (x, y, z), k


@inlined
def _project_axes(row: Any, axes: Any) -> tuple[Any, ...]:
    return dot3(row, axes[0]), dot3(row, axes[1]), dot3(row, axes[2])


@inlined
def _compute_view_basis(offset: Any) -> tuple[Any, ...]:
    x, y, z = scale3(offset, _ONE / sqrt(dot3(offset, offset) + _TINY))
    return _evaluate_basis(x, y, z)


@inlined
def _project_lanes(lanes: Any, block: int, lane: int, parameters: Any, camera: Any, projections: Any) -> None:
    channel_count = parameters.shape[1]
    start, rows, first_row = block * channel_count * SIMD_WIDTH + lane, to_int32(lanes) * 3, block * 3 * SIMD_WIDTH
    offset, front_mask, inverse_depth, x, y = _project_center(parameters, start, camera, lanes)
    axes = _load_axes(parameters, start, lanes)[0]
    x_axes = _project_axes(_compute_jacobian_row(camera, 0, x, inverse_depth)[0], axes)
    y_axes = _project_axes(_compute_jacobian_row(camera, 1, y, inverse_depth)[0], axes)
    xx, xy, yy, minors = dot3(x_axes, x_axes), dot3(x_axes, y_axes), dot3(y_axes, y_axes), cross3(x_axes, y_axes)
    inverse_determinant = _ONE / (dot3(minors, minors) + _LOW_PASS * (xx + yy + _LOW_PASS))
    xx, yy = xx + _LOW_PASS, yy + _LOW_PASS

    logit = load_like(parameters, start + OPACITY_LOGIT * SIMD_WIDTH, lanes)
    squared_radius = _TWO * (clamp(logit, _LOG_MIN, _ZERO) - _LOG_MIN)
    x_extent, y_extent = sqrt(squared_radius * xx), sqrt(squared_radius * yy)
    visible_mask = front_mask & (x_extent > _ZERO) & (x + x_extent > _ZERO) & (x - x_extent < camera[12])
    visible_mask = visible_mask & (y + y_extent > _ZERO) & (y - y_extent < camera[13])
    color = _load3(parameters, start + COLOR * SIMD_WIDTH, lanes)
    if channel_count > HARMONICS and reduce_any(visible_mask):
        basis = _compute_view_basis(offset)
        for index in range((channel_count - HARMONICS) // 3):
            coefficients = _load3(parameters, start + (HARMONICS + 3 * index) * SIMD_WIDTH, lanes)
            color = add3(color, scale3(coefficients, basis[index]))

    a, b, c = scale3((yy, _ZERO - xy, xx), inverse_determinant)
    opacity = _ONE / (_ONE + _exp(_ZERO - logit))
    red, green, blue = _relu(color[0]), _relu(color[1]), _relu(color[2])
    store_float4(projections, rows, first_row, _mask4(visible_mask, x, y, a, b))
    store_float4(projections, rows, first_row + 1, _mask4(visible_mask, c, opacity, x_extent, y_extent))
    store_float4(projections, rows, first_row + 2, _mask4(visible_mask, red, green, blue, inverse_depth))


@inlined
def _relu(value: Any) -> Any:
    return where(value > _ZERO, value, _ZERO)


@inlined
def _mask4(mask: Any, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    return where(mask, a, _ZERO), where(mask, b, _ZERO), where(mask, c, _ZERO), where(mask, d, _ZERO)


@inlined
def _backward_lanes(lanes: Any, block: int, lane: int, inputs: Any, grad_parameters: Any, active_mask: Any) -> None:
    """Write the gradient and mark the Gaussians that have one. A block that has none is left as it is."""
    parameters, camera, projections, grad_output = inputs
    channel_count = parameters.shape[1]
    start, rows, first_row = block * channel_count * SIMD_WIDTH + lane, to_int32(lanes) * 3, block * 3 * SIMD_WIDTH
    grad_x, grad_y, grad_a, grad_b = gather_float4(grad_output, rows, first_row)
    grad_c, grad_opacity, _, _ = gather_float4(grad_output, rows, first_row + 1)
    grad_red, grad_green, grad_blue, grad_inverse_depth = gather_float4(grad_output, rows, first_row + 2)
    magnitude = abs(grad_opacity) + abs(grad_red) + abs(grad_green) + abs(grad_blue) + abs(grad_inverse_depth)
    store(active_mask, block * SIMD_WIDTH + lane, where(magnitude > _ZERO, _ONE, _ZERO))
    if not reduce_any(magnitude > _ZERO):
        return

    # A culled Gaussian has a zero projection and a zero `grad_output`, and so gets a zero gradient.
    x, y, a, b = gather_float4(projections, rows, first_row)
    c, opacity, _, _ = gather_float4(projections, rows, first_row + 1)
    red, green, blue, inverse_depth = gather_float4(projections, rows, first_row + 2)
    store(grad_parameters, start + OPACITY_LOGIT * SIMD_WIDTH, grad_opacity * opacity * (_ONE - opacity))
    grad_color = (
        where(red > _ZERO, grad_red, _ZERO),
        where(green > _ZERO, grad_green, _ZERO),
        where(blue > _ZERO, grad_blue, _ZERO),
    )
    _store3(grad_parameters, start + COLOR * SIMD_WIDTH, grad_color)
    basis = _compute_view_basis(_project_center(parameters, start, camera, lanes)[0])
    for index in range((channel_count - HARMONICS) // 3):
        _store3(grad_parameters, start + (HARMONICS + 3 * index) * SIMD_WIDTH, scale3(grad_color, basis[index]))

    # The conic C is the inverse of A A^T + filter, so the gradient of the projected axes A is -2 C G C A.
    axes, w, vector, k = _load_axes(parameters, start, lanes)
    x_row, x_is_free = _compute_jacobian_row(camera, 0, x, inverse_depth)
    y_row, y_is_free = _compute_jacobian_row(camera, 1, y, inverse_depth)
    x_axes, y_axes = _project_axes(x_row, axes), _project_axes(y_row, axes)
    xx = _ZERO - _TWO * (a * a * grad_a + a * b * grad_b + b * b * grad_c)
    xy = _ZERO - (_TWO * b * (a * grad_a + c * grad_c) + (a * c + b * b) * grad_b)
    yy = _ZERO - _TWO * (b * b * grad_a + b * c * grad_b + c * c * grad_c)
    grad_x_axes, grad_y_axes = (
        add3(scale3(x_axes, xx), scale3(y_axes, xy)),
        add3(scale3(x_axes, xy), scale3(y_axes, yy)),
    )
    grad_log_scale = (
        grad_x_axes[0] * x_axes[0] + grad_y_axes[0] * y_axes[0],
        grad_x_axes[1] * x_axes[1] + grad_y_axes[1] * y_axes[1],
        grad_x_axes[2] * x_axes[2] + grad_y_axes[2] * y_axes[2],
    )
    _store3(grad_parameters, start + LOG_SCALE * SIMD_WIDTH, grad_log_scale)

    # A rotation by a small vector changes the loss by its product with `torque`.
    grad_x_row, grad_y_row = _combine_axes(axes, grad_x_axes), _combine_axes(axes, grad_y_axes)
    torque = scale3(add3(cross3(grad_x_row, x_row), cross3(grad_y_row, y_row)), k)
    store(grad_parameters, start + QUATERNION * SIMD_WIDTH, _ZERO - dot3(torque, vector))
    _store3(grad_parameters, start + (QUATERNION + 1) * SIMD_WIDTH, add3(scale3(torque, w), cross3(torque, vector)))

    forward = _get_row(camera, 2)
    grad_x = grad_x - where(x_is_free, dot3(grad_x_row, forward) * inverse_depth, _ZERO)
    grad_y = grad_y - where(y_is_free, dot3(grad_y_row, forward) * inverse_depth, _ZERO)
    grad_depth = grad_x * x + grad_y * y + grad_inverse_depth * inverse_depth
    grad_depth = _ZERO - (grad_depth + grad_log_scale[0] + grad_log_scale[1] + grad_log_scale[2])
    grad_position = _combine_axes((_get_row(camera, 0), _get_row(camera, 1), forward), (grad_x, grad_y, grad_depth))
    _store3(grad_parameters, start + POSITION * SIMD_WIDTH, scale3(grad_position, inverse_depth))


@inlined
def _combine_axes(axes: Any, weights: Any) -> tuple[Any, ...]:
    return add3(add3(scale3(axes[0], weights[0]), scale3(axes[1], weights[1])), scale3(axes[2], weights[2]))


@kernel
def _project_all(parameters: Any, camera: Any, projections: Any) -> None:
    for block in prange(len(parameters)):
        _project_lanes(load(LANE_INDICES, 0), np.int64(block), 0, parameters, camera, projections)


@inlined
def _project_one(index: int, parameters: Any, camera: Any, projections: Any) -> None:
    lane = index % SIMD_WIDTH
    _project_lanes(np.float32(lane), index // SIMD_WIDTH, lane, parameters, camera, projections)


@kernel
def _backward_all(
    parameters: Any, camera: Any, projections: Any, grad_output: Any, grad_parameters: Any, active_mask: Any
) -> None:
    for block in prange(len(parameters)):
        inputs = (parameters, camera, projections, grad_output)
        _backward_lanes(load(LANE_INDICES, 0), np.int64(block), 0, inputs, grad_parameters, active_mask)


@inlined
def _backward_one(
    index: int,
    parameters: Any,
    camera: Any,
    projections: Any,
    grad_output: Any,
    grad_parameters: Any,
    active_mask: Any,
) -> None:
    lane, inputs = index % SIMD_WIDTH, (parameters, camera, projections, grad_output)
    _backward_lanes(np.float32(lane), index // SIMD_WIDTH, lane, inputs, grad_parameters, active_mask)


project_kernel, project_backward_kernel = Kernel(_project_all, _project_one), Kernel(_backward_all, _backward_one)
