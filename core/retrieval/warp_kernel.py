"""`warp_best_context_reference` as a fused kernel, on 16 adjacent pixels at a time on a CPU and one on a GPU.

Both kernels use `warp_arithmetic`, and differ only in loop order: the CPU vectorizes geometry over pixels and
errors over channels, and buffers the taps between the two.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numba import prange
from torch import Tensor
from torch.nn import functional

from core.kernels.dispatch import Kernel, get_partition_count, inlined, kernel
from core.kernels.simd import (
    LANE_INDICES,
    SIMD_WIDTH,
    add_float4,
    load,
    load_like,
    pad_to_simd_width,
    reduce_add,
    reduce_any,
    store,
    where,
)
from core.retrieval.blocked_layout import FLOAT4_PER_BLOCK, copy_to_blocked, copy_to_planar, interleave_kernel
from core.retrieval.warp import WarpGeometry, WarpResult
from core.retrieval.warp_arithmetic import (
    INFINITY,
    ZERO,
    Array,
    Values,
    compute_squared_error,
    compute_taps,
    project_point,
    sample_bilinear,
    select_best_match,
    unproject_pixel,
)

# The number of target pixels that a CPU thread keeps in its cache while it iterates over the context frames.
TILE_SIZE = 20 * SIMD_WIDTH


def warp_best_context_fused(
    target: Float[Tensor, "batch view channel height width"],
    context: Float[Tensor, "batch source channel context_height context_width"],
    geometry: WarpGeometry,
) -> WarpResult:
    """Compute `warp_best_context_reference`, without gradients."""
    size, (height, width) = target.shape[-2:], context.shape[-2:]
    # The channel-first view of latents shaped (batch, channel, frame, ...) is already contiguous.
    target_planar, context_planar = (
        pad_to_simd_width(frames.transpose(1, 2).flatten(3)) for frames in (target, context)
    )
    depth, context_depth = pad_to_simd_width(geometry.depth.flatten(2)), geometry.context_depth.flatten(2)
    # Each pixel's depth is gathered with those of its right, lower and lower right neighbors.
    context_depth = functional.pad(context_depth, (0, context_planar.shape[-1] + width + 1 - height * width))
    blocked = context_planar.new_empty(
        -(-context_planar.shape[1] // SIMD_WIDTH), context_planar[0, 0].numel(), SIMD_WIDTH
    )
    tap_depths, sizes = context_planar.new_empty(*context_planar.shape[2:], 4), (size[1], height, width)
    warped, mismatch = target_planar.new_empty(target_planar.shape), depth.new_empty(depth.shape)
    source = torch.empty_like(mismatch, dtype=torch.int32)
    for index in range(len(target)):
        interleave_kernel(blocked.shape[1], context_planar[index], context_depth[index], width, blocked, tap_depths)
        geometry_arrays = (
            geometry.projections[index],
            geometry.pairs[index],
            geometry.tolerance[index],
            geometry.is_warpable[index],
        )
        outputs = (warped[index], mismatch[index], source[index])
        _warp_kernel(
            depth[index].numel(),
            target_planar[index],
            depth[index],
            blocked,
            tap_depths,
            *geometry_arrays,
            sizes,
            *outputs,
            get_partition_count(target_planar),
        )
    flat_outputs = (warped.transpose(1, 2), mismatch, source)
    return WarpResult(*(maps[..., : size.numel()].unflatten(-1, size) for maps in flat_outputs))


@inlined
def _warp_on_gpu(
    index: int,
    target: Array,
    depth: Array,
    blocked: Array,
    tap_depths: Array,
    projections: Array,
    pairs: Array,
    tolerance: Array,
    is_warpable: Array,
    sizes: Values,
    warped: Array,
    mismatch: Array,
    source: Array,
    _partition_count: int,
) -> None:
    (channels, _, pixel_count), (columns, height, width) = target.shape, sizes
    view, target_pixel = index // pixel_count, index % pixel_count
    point = unproject_pixel(ZERO, target_pixel, columns, depth[view, target_pixel])
    best = INFINITY, np.int32(-1), np.int32(0), (ZERO, ZERO, ZERO, ZERO)
    for frame in range(len(tap_depths)):
        projection = project_point(projections[view, frame], point, height, width)
        visible, pixel, weights = compute_taps(projection, tap_depths, frame, tolerance[view], height, width)
        if visible and pairs[view, frame]:
            error = ZERO
            for channel in range(channels):
                block, offset = blocked[channel // SIMD_WIDTH], pixel * SIMD_WIDTH + channel % SIMD_WIDTH
                error += compute_squared_error(block, offset, weights, width, target[channel, view, target_pixel])
            best = select_best_match((error, frame, pixel, weights), best)
    min_error, best_frame, best_pixel, best_weights = best
    mismatch[view, target_pixel], source[view, target_pixel] = min_error / np.float32(channels), best_frame
    for channel in range(channels):
        block, offset = blocked[channel // SIMD_WIDTH], best_pixel * SIMD_WIDTH + channel % SIMD_WIDTH
        value = sample_bilinear(block, offset, best_weights, width, ZERO)
        warped[channel, view, target_pixel] = (
            value if is_warpable[view] and best_frame >= 0 else target[channel, view, target_pixel]
        )


# Offsets in a tile's scratch buffer: its points, the current frame's errors and weights, and the best weights.
POINT_OFFSET, ERROR_OFFSET, WEIGHT_OFFSET, BEST_WEIGHT_OFFSET, SCRATCH_SIZE = (
    row * TILE_SIZE for row in (0, 3, 4, 8, 12)
)


@inlined
def _load_four_rows(scratch: Array, offset: int, lanes: Any) -> Values:
    a, b = load_like(scratch, offset, lanes), load_like(scratch, offset + TILE_SIZE, lanes)
    return (
        a,
        b,
        load_like(scratch, offset + 2 * TILE_SIZE, lanes),
        load_like(scratch, offset + 3 * TILE_SIZE, lanes),
    )


@inlined
def _compute_tile_errors(
    block: Array, target_block: Array, width: int, pixels: Array, scratch: Array, tile_offset: int
) -> Any:
    offset = load_like(pixels, tile_offset, ZERO) * SIMD_WIDTH
    weights = _load_four_rows(scratch, WEIGHT_OFFSET + tile_offset, ZERO)
    return compute_squared_error(block, offset, weights, width, load(target_block, tile_offset * SIMD_WIDTH))


@inlined
def _accumulate_errors(
    block: Array, target_block: Array, width: int, pixels: Array, scratch: Array, tile_offset: int
) -> None:
    """Accumulate the squared errors of four pixels, whose horizontal sums share their shuffles."""
    a = _compute_tile_errors(block, target_block, width, pixels, scratch, tile_offset)
    b = _compute_tile_errors(block, target_block, width, pixels, scratch, tile_offset + 1)
    c = _compute_tile_errors(block, target_block, width, pixels, scratch, tile_offset + 2)
    d = _compute_tile_errors(block, target_block, width, pixels, scratch, tile_offset + 3)
    add_float4(scratch, 0, (ERROR_OFFSET + tile_offset) >> 2, reduce_add((a, b, c, d)))


@inlined
def _update_best_matches(
    frame: int, pixels: Array, scratch: Array, min_errors: Array, best_frames: Array, tile_offset: int
) -> None:
    # All loads come first, or LLVM makes masked stores, which are slow on AMD processors.
    error = load(scratch, ERROR_OFFSET + tile_offset)
    candidate = (
        error,
        frame,
        load(pixels, tile_offset),
        _load_four_rows(scratch, WEIGHT_OFFSET + tile_offset, error),
    )
    best = (
        load(min_errors, tile_offset),
        load(best_frames, tile_offset),
        load(pixels, TILE_SIZE + tile_offset),
        _load_four_rows(scratch, BEST_WEIGHT_OFFSET + tile_offset, error),
    )
    min_error, best_frame, best_pixel, best_weights = select_best_match(candidate, best)
    store(min_errors, tile_offset, min_error)
    for tap in range(4):
        store(scratch, BEST_WEIGHT_OFFSET + tap * TILE_SIZE + tile_offset, best_weights[tap])
    store(best_frames, tile_offset, best_frame)
    store(pixels, TILE_SIZE + tile_offset, best_pixel)


@inlined
def _allocate_aligned(size: int) -> Array:
    """Return zeros that start on a cache line."""
    buffer = np.zeros(size + SIMD_WIDTH, np.float32)
    offset = -(np.int64(buffer.ctypes.data) // 4) % SIMD_WIDTH
    return buffer[offset : offset + size]


@kernel
def _warp_on_cpu(
    target: Array,
    depth: Array,
    blocked: Array,
    tap_depths: Array,
    projections: Array,
    pairs: Array,
    tolerance: Array,
    is_warpable: Array,
    sizes: Values,
    warped: Array,
    mismatch: Array,
    source: Array,
    partition_count: int,
) -> None:
    (channels, views, pixel_count), (columns, height, width) = target.shape, sizes
    for partition in prange(partition_count):
        block_count, scratch, lanes = len(blocked), _allocate_aligned(SCRATCH_SIZE), load(LANE_INDICES, 0)
        target_blocked = _allocate_aligned(block_count * TILE_SIZE * SIMD_WIDTH).reshape(-1, TILE_SIZE, SIMD_WIDTH)
        pixels, active_offsets = np.zeros(2 * TILE_SIZE, np.int32), np.empty(TILE_SIZE // SIMD_WIDTH, np.int64)
        # Adjacent views read similar context pixels, so the view index varies fastest.
        for task in range(np.int64(partition), views * -(-pixel_count // TILE_SIZE), partition_count):
            view, tile_start = task % views, task // views * TILE_SIZE
            offset, tile_length = view * pixel_count + tile_start, min(TILE_SIZE, pixel_count - tile_start)
            tile_stop = tile_start + tile_length
            min_errors, best_frames = mismatch[view, tile_start:tile_stop], source[view, tile_start:tile_stop]
            min_errors[:], best_frames[:] = np.inf, -1
            for tile_offset in range(0, tile_length, SIMD_WIDTH):
                copy_to_blocked(target, offset + tile_offset, lanes, target_blocked, tile_offset)
                point = unproject_pixel(lanes, tile_start + tile_offset, columns, load(depth, offset + tile_offset))
                for row, value in enumerate(point):
                    store(scratch, POINT_OFFSET + row * TILE_SIZE + tile_offset, value)

            for frame in range(len(tap_depths)):
                active_count, matrix = 0, projections[view, frame]
                for tile_offset in range(0, tile_length if pairs[view, frame] else 0, SIMD_WIDTH):
                    projection = project_point(
                        matrix, _load_four_rows(scratch, POINT_OFFSET + tile_offset, lanes)[:3], height, width
                    )
                    if reduce_any(projection[0]):
                        visible, pixel, weights = compute_taps(
                            projection, tap_depths, frame, tolerance[view], height, width
                        )
                        store(pixels, tile_offset, pixel)
                        store(scratch, ERROR_OFFSET + tile_offset, where(visible, ZERO, INFINITY))
                        for tap, weight in enumerate(weights):
                            store(scratch, WEIGHT_OFFSET + tap * TILE_SIZE + tile_offset, weight)
                        active_offsets[active_count] = tile_offset
                        active_count += reduce_any(visible)
                for block in range(len(blocked)):
                    context_block, target_block = blocked[block], target_blocked[block]
                    for group in range(active_count * FLOAT4_PER_BLOCK):
                        tile_offset = active_offsets[group >> 2] + 4 * (group & 3)
                        _accumulate_errors(context_block, target_block, width, pixels, scratch, tile_offset)
                for packet in range(active_count):
                    _update_best_matches(frame, pixels, scratch, min_errors, best_frames, active_offsets[packet])

            for block in range(len(blocked) if is_warpable[view] else 0):
                context_block, target_block = blocked[block], target_blocked[block]
                for tile_offset in range(tile_length):
                    if best_frames[tile_offset] >= 0:
                        best_weights = _load_four_rows(scratch, BEST_WEIGHT_OFFSET + tile_offset, ZERO)
                        tap_offset = pixels[TILE_SIZE + tile_offset] * SIMD_WIDTH
                        sample = sample_bilinear(context_block, tap_offset, best_weights, width, lanes)
                        store(target_block, tile_offset * SIMD_WIDTH, sample)
            for tile_offset in range(0, tile_length, SIMD_WIDTH):
                store(min_errors, tile_offset, load(min_errors, tile_offset) / np.float32(channels))
                copy_to_planar(target_blocked, tile_offset, lanes, warped, offset + tile_offset)


_warp_kernel = Kernel(_warp_on_cpu, _warp_on_gpu)
