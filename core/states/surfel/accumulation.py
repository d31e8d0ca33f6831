"""Projects and splats surfels in one CPU kernel, for calls that need no gradient. It stores nothing per surfel."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor

from core.kernels import as_array, can_fuse, get_partition_count, inlined, kernel
from core.kernels.simd import (
    LANE_INDICES,
    SIMD_WIDTH,
    add_to,
    exp,
    floor,
    gather,
    load,
    reduce_any,
    sqrt,
    store,
    store_float4,
    to_int32,
    where,
)
from core.kernels.vectors import add3, clamp, dot3, scale3
from core.states.surfel.projection import (
    LOG_DEPTH_RANGE,
    LOW_PASS_VARIANCE,
    MIN_INCIDENCE_COSINE,
    Blending,
    SurfelCamera,
    Surfels,
    accumulate_surfels_reference,
)

# One pass sums this many features. With the four further sums, a SIMD vector then holds two pixels.
FEATURES_PER_PASS, SUM_COUNT = 4, 8
# Each thread sums into an image of its own, and takes runs of this many surfels in turn.
MAX_PARTITIONS, RUN_LENGTH = 4, 4096

_ZERO, _HALF, _ONE, _TWO = map(np.float32, (0, 0.5, 1, 2))
_LOW_PASS, _MIN_COSINE, _LOG_RANGE = map(np.float32, (LOW_PASS_VARIANCE, MIN_INCIDENCE_COSINE, LOG_DEPTH_RANGE))
_LANE_PIXELS = (np.arange(SIMD_WIDTH) // SUM_COUNT + 0.5).astype(np.float32)


def accumulate_surfels(
    surfels: Surfels,
    features: Float[Tensor, "channel surfel"],
    camera: SurfelCamera,
    reference_depth: Float[Tensor, ""],
    blending: Blending,
    angle_limits: Float[Tensor, "row column"] | None = None,
) -> Float[Tensor, "total pixel"]:
    """Compute `accumulate_surfels_reference`, with the kernel where that is possible."""
    requires_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (*surfels, features, *camera[:2]))
    if requires_grad or not (features.is_cpu and can_fuse(features)) or features.shape[1] < SIMD_WIDTH:
        return accumulate_surfels_reference(surfels, features, camera, reference_depth, blending, angle_limits)
    limits = [limit for axis in camera.get_jacobian_limits() for limit in axis]
    constants = [*limits, camera.get_max_stretch() ** -2, float(reference_depth), blending.angle_scale**-2]
    angle_limits = features.new_full((1, 1), torch.inf) if angle_limits is None else angle_limits
    left, top, right, bottom = camera.bounds
    constants += [
        blending.stretch,
        left,
        top,
        angle_limits.shape[1] / (right - left),
        len(angle_limits) / (bottom - top),
    ]
    packed = np.array([*camera.matrix.flatten().tolist(), *camera.position.tolist(), *constants], np.float32)
    arguments = (
        tuple(map(as_array, surfels)),
        packed,
        as_array(angle_limits),
        blending.depth_power,
        blending.angle_power,
    )
    partition_count, parts = min(MAX_PARTITIONS, get_partition_count(features)), []
    for group in features.split(FEATURES_PER_PASS):
        # The last vector of a row may reach one pixel past it.
        images = features.new_zeros(partition_count, camera.height, camera.width + 1, SUM_COUNT)
        _accumulate_all(*arguments, as_array(group), images.numpy())
        sums = sum(images[1:], images[0])[:, :-1].permute(2, 0, 1).flatten(1)
        parts.append(sums[: len(group)])
    return torch.cat([*parts, sums[FEATURES_PER_PASS:]])


@inlined
def _load3(array: Any, start: int) -> tuple[Any, ...]:
    count = array.shape[1]
    return load(array, start), load(array, count + start), load(array, 2 * count + start)


@inlined
def _load_feature(features: Any, channel: int, start: int, weight: Any) -> Any:
    return load(features, channel * features.shape[1] + start) * weight if channel < len(features) else weight


@inlined
def _log(value: Any) -> Any:
    """Return the logarithm, to 1e-5 between -10 and 10, by the series of atanh at the value's 16th root."""
    root = sqrt(sqrt(sqrt(sqrt(value))))
    t = (root - _ONE) / (root + _ONE)
    series = np.float32(1 / 5) + t * t * (np.float32(1 / 7) + t * t * np.float32(1 / 9))
    return np.float32(32) * t * (_ONE + t * t * (np.float32(1 / 3) + t * t * series))


@inlined
def _compute_pixel_range(center: Any, variance: Any, size: int) -> tuple[Any, Any]:
    radius, limit = sqrt(variance), np.float32(size)
    return floor(clamp(center - radius + _HALF, _ZERO, limit)), floor(clamp(center + radius + _HALF, _ZERO, limit))


@inlined
def _project_vector(start: int, inputs: Any, height: int, width: int, shapes: Any, values: Any) -> bool:
    """Store the ellipses, boxes and weighted values of one vector of surfels, unless none is on screen."""
    (
        (position, sights, normals, radii, uncertainties, logits),
        camera,
        limits,
        depth_power,
        angle_power,
        features,
    ) = inputs
    x_row, y_row = (camera[0], camera[1], camera[2]), (camera[3], camera[4], camera[5])
    z_row = (camera[6], camera[7], camera[8])
    offset, radius = add3(_load3(position, start), (-camera[9], -camera[10], -camera[11])), load(radii, start)
    depth = dot3(offset, z_row)
    front_mask = depth > radius + np.float32(1e-6)
    if not reduce_any(front_mask):
        return False
    inverse_depth = _ONE / where(front_mask, depth, _ONE)
    x, y = (
        where(front_mask, dot3(offset, x_row) * inverse_depth, np.float32(-1e9)),
        dot3(offset, y_row) * inverse_depth,
    )

    sight, distance = _load3(sights, start), sqrt(_max(dot3(offset, offset), np.float32(1e-12)))
    chord = add3(scale3(offset, -_ONE / distance), sight)
    squared_angle = dot3(chord, chord)
    column = to_int32(clamp((x - camera[20]) * camera[22], _ZERO, np.float32(limits.shape[1] - 1)))
    row = to_int32(clamp((y - camera[21]) * camera[23], _ZERO, np.float32(limits.shape[0] - 1)))
    selected_mask = squared_angle < gather(limits, row * limits.shape[1] + column)
    if not reduce_any(selected_mask):
        return False

    normal = _load3(normals, start)
    cosine = dot3(normal, sight)
    tilt = scale3(normal, -_ONE / where(cosine < -_MIN_COSINE, cosine, -_MIN_COSINE))
    x_jacobian = add3(scale3(z_row, _ZERO - clamp(x, camera[12], camera[13])), x_row)
    y_jacobian = add3(scale3(z_row, _ZERO - clamp(y, camera[14], camera[15])), y_row)
    dx, dy = dot3(x_jacobian, sight), dot3(y_jacobian, sight)
    x_jacobian, y_jacobian = add3(x_jacobian, scale3(tilt, dx)), add3(y_jacobian, scale3(tilt, dy))
    scale, stretch = radius * inverse_depth * radius * inverse_depth, load(uncertainties, start) * camera[19]
    xx, yy = dot3(x_jacobian, x_jacobian) * scale + _LOW_PASS, dot3(y_jacobian, y_jacobian) * scale + _LOW_PASS
    xy = dot3(x_jacobian, y_jacobian) * scale
    determinant = _max(xx * yy - xy * xy, _LOW_PASS * _LOW_PASS)
    stretch = stretch * stretch / (_ONE + stretch * stretch * (dx * dx + dy * dy) * camera[16])
    xx, xy, yy = xx + stretch * dx * dx, xy + stretch * dx * dy, yy + stretch * dy * dy
    (left, right), (top, bottom) = _compute_pixel_range(x, xx, width), _compute_pixel_range(y, yy, height)
    visible_mask = selected_mask & (left < right) & (top < bottom)
    if not reduce_any(visible_mask):
        return False

    inverse = _ONE / _max(xx * yy - xy * xy, _LOW_PASS * _LOW_PASS)
    density = exp(clamp(load(logits, start), np.float32(-80), np.float32(80))) * sqrt(determinant * inverse)
    log_depth = _ZERO - _log(inverse_depth * camera[17])
    falloff = _ONE / sqrt(_ONE + squared_angle * camera[18])
    weight = density * sqrt(_max(inverse, np.float32(1e-12)))
    weight = weight * exp(np.float32(-depth_power) * clamp(log_depth, -_LOG_RANGE, _LOG_RANGE))
    for _ in range(angle_power):
        weight = weight * falloff
    for index, field in enumerate(
        (x, y, yy * inverse, _ZERO - _TWO * xy * inverse, xx * inverse, left, right, top)
    ):
        store(shapes, index * SIMD_WIDTH, field)
    store(shapes, 8 * SIMD_WIDTH, where(visible_mask, bottom, top))
    weighted = (
        _load_feature(features, 0, start, weight),
        _load_feature(features, 1, start, weight),
        _load_feature(features, 2, start, weight),
        _load_feature(features, 3, start, weight),
    )
    # Each surfel's sums are stored twice, once for each pixel of a vector.
    rows = to_int32(load(LANE_INDICES, 0)) * 4
    for shift in (0, 2):
        store_float4(values, rows, shift, weighted)
        store_float4(values, rows, shift + 1, (weight * log_depth, weight * log_depth * log_depth, weight, density))
    return True


@inlined
def _max(value: Any, low: Any) -> Any:
    return where(value > low, value, low)


@inlined
def _splat_lane(lane: int, shapes: Any, values: Any, image: Any) -> None:
    x, y, a, b, c = shapes[0, lane], shapes[1, lane], shapes[2, lane], shapes[3, lane], shapes[4, lane]
    value, stride = load(values, lane * SIMD_WIDTH), image.shape[1]
    for column in range(np.int32(shapes[5, lane]), np.int32(shapes[6, lane]), 2):
        dx = load(_LANE_PIXELS, 0) + (np.float32(column) - x)
        constant, linear = _ONE - a * dx * dx, b * dx
        for row in range(np.int32(shapes[7, lane]), np.int32(shapes[8, lane])):
            dy = np.float32(row) + _HALF - y
            root = _max(constant - (linear + c * dy) * dy, _ZERO)
            add_to(image, (row * stride + column) * SUM_COUNT, root * root * (root * value))


@kernel
def _accumulate_all(
    surfels: Any, camera: Any, limits: Any, depth_power: int, angle_power: int, features: Any, images: Any
) -> None:
    count, (partition_count, height, stride, _) = features.shape[1], images.shape
    position, sight, normal, radius, uncertainty, logits = surfels
    for partition in prange(partition_count):
        shapes, values = np.empty((9, SIMD_WIDTH), np.float32), np.empty((SIMD_WIDTH, SIMD_WIDTH), np.float32)
        image = images[partition]
        inputs = (
            (position, sight, normal, radius, uncertainty, logits),
            camera,
            limits,
            depth_power,
            angle_power,
            features,
        )
        for run in range(np.int64(partition) * RUN_LENGTH, count, partition_count * RUN_LENGTH):
            for first in range(run, min(run + RUN_LENGTH, count), SIMD_WIDTH):
                # The last vector overlaps the one before it, whose lanes are skipped.
                start = min(first, count - SIMD_WIDTH)
                if _project_vector(start, inputs, height, stride - 1, shapes, values):
                    for lane in range(first - start, SIMD_WIDTH):
                        _splat_lane(lane, shapes, values, image)
