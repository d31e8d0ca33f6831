"""Kernel functions that convert between the two memory layouts of the fused warp.

*Planar* arrays are (channel, frame, pixel). *Blocked* arrays are (channel block, frame and pixel, 16 channels).
"""

from typing import Any

import numpy as np
from numba import prange

from core.kernels.dispatch import Kernel, inlined, kernel
from core.kernels.simd import (
    LANE_INDICES,
    SIMD_WIDTH,
    gather_float4,
    load,
    load_like,
    store,
    store_float4,
    to_int32,
)
from core.retrieval.warp_arithmetic import ZERO, Array

FLOAT4_PER_BLOCK = SIMD_WIDTH // 4


@inlined
def _load_channel(planar: Array, channel: int, offset: int, lanes: Any) -> Any:
    """Load pixels of `channel` from `offset`, or zeros if it is past the last channel."""
    plane_size = planar.shape[1] * planar.shape[2]
    return load_like(planar, channel * plane_size + offset, lanes) if channel < len(planar) else ZERO * lanes


@inlined
def _get_float4_offset(blocked: Array, pixel: int, float4_index: int) -> int:
    block, index_in_block = float4_index // FLOAT4_PER_BLOCK, float4_index % FLOAT4_PER_BLOCK
    return (block * int(blocked.shape[1]) + pixel) * FLOAT4_PER_BLOCK + index_in_block


@inlined
def copy_to_blocked(planar: Array, planar_offset: int, lanes: Any, blocked: Array, blocked_offset: int) -> None:
    """Copy pixels from `planar_offset` in `planar` to `blocked_offset` in `blocked`."""
    for float4_index in range(len(blocked) * FLOAT4_PER_BLOCK):
        a = _load_channel(planar, 4 * float4_index, planar_offset, lanes)
        b = _load_channel(planar, 4 * float4_index + 1, planar_offset, lanes)
        c = _load_channel(planar, 4 * float4_index + 2, planar_offset, lanes)
        d = _load_channel(planar, 4 * float4_index + 3, planar_offset, lanes)
        offset = _get_float4_offset(blocked, blocked_offset, float4_index)
        store_float4(blocked, to_int32(lanes) * FLOAT4_PER_BLOCK, offset, (a, b, c, d))


@inlined
def copy_to_planar(blocked: Array, blocked_offset: int, lanes: Any, planar: Array, planar_offset: int) -> None:
    """Copy pixels from `blocked_offset` in `blocked` to `planar_offset` in `planar`."""
    for float4_index in range(-(-len(planar) // 4)):
        offset = _get_float4_offset(blocked, blocked_offset, float4_index)
        float4 = gather_float4(blocked, to_int32(lanes) * FLOAT4_PER_BLOCK, offset)
        for channel, values in enumerate(float4):
            if 4 * float4_index + channel < len(planar):
                store(
                    planar, (4 * float4_index + channel) * planar.shape[1] * planar.shape[2] + planar_offset, values
                )


@inlined
def _interleave_pixels(
    lanes: Any, offset: int, planar: Array, depth: Array, width: int, blocked: Array, tap_depths: Array
) -> None:
    copy_to_blocked(planar, offset, lanes, blocked, offset)
    depth_offset = offset // planar.shape[2] * depth.shape[1] + offset % planar.shape[2]
    upper = load_like(depth, depth_offset, lanes), load_like(depth, depth_offset + 1, lanes)
    lower = load_like(depth, depth_offset + width, lanes), load_like(depth, depth_offset + width + 1, lanes)
    store_float4(tap_depths, to_int32(lanes), offset, upper + lower)


@kernel
def _interleave_on_cpu(planar: Array, depth: Array, width: int, blocked: Array, tap_depths: Array) -> None:
    for packet in prange(blocked.shape[1] // SIMD_WIDTH):
        _interleave_pixels(
            load(LANE_INDICES, 0), np.int64(packet) * SIMD_WIDTH, planar, depth, width, blocked, tap_depths
        )


@inlined
def _interleave_on_gpu(
    index: int, planar: Array, depth: Array, width: int, blocked: Array, tap_depths: Array
) -> None:
    _interleave_pixels(ZERO, index, planar, depth, width, blocked, tap_depths)


interleave_kernel = Kernel(_interleave_on_cpu, _interleave_on_gpu)
