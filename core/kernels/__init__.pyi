from .dispatch import (
    Kernel as Kernel,
    as_array as as_array,
    can_fuse as can_fuse,
    get_partition_count as get_partition_count,
    inlined as inlined,
    is_in_frustum as is_in_frustum,
    is_on_gpu as is_on_gpu,
    kernel as kernel,
    locate_sample as locate_sample,
    reference_operations as reference_operations,
    serial_kernel as serial_kernel,
    sync_thread_count as sync_thread_count,
)
from .simd.arithmetic import (
    SIMD_WIDTH as SIMD_WIDTH,
    exp as exp,
    floor as floor,
    reduce_add as reduce_add,
    reduce_any as reduce_any,
    sqrt as sqrt,
    to_int32 as to_int32,
    where as where,
)
from .simd.memory import (
    LANE_INDICES as LANE_INDICES,
    add_float4 as add_float4,
    add_to as add_to,
    gather as gather,
    gather_float4 as gather_float4,
    load as load,
    load_like as load_like,
    store as store,
    store_float4 as store_float4,
)
from .simd.padding import copy_with_simd_padding as copy_with_simd_padding, pad_to_simd_width as pad_to_simd_width
from .simd.warp import (
    WARP_SIZE as WARP_SIZE,
    get_warp_lane as get_warp_lane,
    get_warp_size as get_warp_size,
    reduce_warp_min as reduce_warp_min,
    reduce_warp_sum as reduce_warp_sum,
    sync_warp as sync_warp,
)
