"""Cooperation between the 32 threads of a CUDA warp. On a CPU the same code runs as a warp of one thread.

A loop over `range(get_warp_lane(), count, get_warp_size())` visits each item once on either device.
Every thread of a warp must reach each reduction and each `sync_warp`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from core.kernels.simd.arithmetic import INT32, is_cuda_target

WARP_SIZE = 32


def get_warp_lane() -> int:
    """Return this thread's index within its warp."""
    return 0


def get_warp_size() -> int:
    """Return the number of threads that share an index."""
    return 1


def sync_warp() -> None:
    """Wait for the other threads of the warp, and make their earlier writes visible."""


def reduce_warp_min(value: Any) -> Any:
    """Return the minimum of an integer over the warp, as int32."""
    return value


def reduce_warp_sum(value: Any) -> Any:
    """Return the sum of a float32 over the warp."""
    return value


for _function in (get_warp_lane, get_warp_size):
    type_callable(_function)(lambda _: lambda: types.intp)
type_callable(sync_warp)(lambda _: lambda: types.none)
type_callable(reduce_warp_min)(lambda _: lambda value: types.int32 if isinstance(value, types.Integer) else None)
type_callable(reduce_warp_sum)(lambda _: lambda value: value if value == types.float32 else None)


def _emit_ptx(builder: Any, result_type: Any, instruction: str, constraints: str, *operands: Any) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.asm(function_type, instruction, constraints, operands, side_effect=True)


def _emit_butterfly(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    if not is_cuda_target(builder):
        return value
    for distance in (16, 8, 4, 2, 1):
        instruction = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        other = _emit_ptx(builder, INT32, instruction, "=r,r", builder.bitcast(value, INT32))
        value = combine(value, builder.bitcast(other, value.type))
    return value


@lower_builtin(get_warp_lane)
def _lower_get_warp_lane(context: Any, builder: Any, *_: Any) -> Any:
    if not is_cuda_target(builder):
        return context.get_constant(types.intp, 0)
    return builder.zext(_emit_ptx(builder, INT32, "mov.u32 $0, %laneid;", "=r"), context.get_value_type(types.intp))


@lower_builtin(get_warp_size)
def _lower_get_warp_size(context: Any, builder: Any, *_: Any) -> Any:
    return context.get_constant(types.intp, WARP_SIZE if is_cuda_target(builder) else 1)


@lower_builtin(sync_warp)
def _lower_sync_warp(context: Any, builder: Any, *_: Any) -> Any:
    if is_cuda_target(builder):
        _emit_ptx(builder, ir.VoidType(), "bar.warp.sync -1;", "~{memory}")
    return context.get_dummy_value()


@lower_builtin(reduce_warp_min, types.Integer)
def _lower_reduce_warp_min(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value = context.cast(builder, arguments[0], signature.args[0], types.int32)
    return _emit_butterfly(builder, value, lambda a, b: builder.select(builder.icmp_signed("<", a, b), a, b))


@lower_builtin(reduce_warp_sum, types.Float)
def _lower_reduce_warp_sum(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
    return _emit_butterfly(builder, arguments[0], builder.fadd)
