"""16-lane vectors for the fused kernels, because Numba leaves short or branching loops scalar.

A kernel keeps either one item's channels in the lanes, or 16 adjacent items. In the second case the same code also
runs on scalars, which is how a CUDA thread processes one item. LLVM splits vectors to the processor's width.

This package is the only code that emits LLVM IR. The Python body of each primitive is its NumPy specification,
which runs under `NUMBA_DISABLE_JIT=1`.
"""

from core.kernels.simd.arithmetic import SIMD_WIDTH, exp, floor, reduce_add, reduce_any, sqrt, to_int32, where
from core.kernels.simd.memory import (
    LANE_INDICES,
    add_float4,
    add_to,
    gather,
    gather_float4,
    load,
    load_like,
    store,
    store_float4,
)
from core.kernels.simd.padding import copy_with_simd_padding, pad_to_simd_width
from core.kernels.simd.warp import (
    WARP_SIZE,
    get_warp_lane,
    get_warp_size,
    reduce_warp_min,
    reduce_warp_sum,
    sync_warp,
)

__all__ = [
    "LANE_INDICES",
    "SIMD_WIDTH",
    "WARP_SIZE",
    "add_float4",
    "add_to",
    "copy_with_simd_padding",
    "exp",
    "floor",
    "gather",
    "gather_float4",
    "get_warp_lane",
    "get_warp_size",
    "load",
    "load_like",
    "pad_to_simd_width",
    "reduce_add",
    "reduce_any",
    "reduce_warp_min",
    "reduce_warp_sum",
    "sqrt",
    "store",
    "store_float4",
    "sync_warp",
    "to_int32",
    "where",
]
