"""Vector loads and stores at flat offsets into C-contiguous float32 or int32 arrays.

Any other array is a typing error. Offsets are checked only under `NUMBA_BOUNDSCHECK=1`, and only on a CPU.
A *float4* is four adjacent floats. The float4 operations transpose: they take or return four vectors, of which
vector `k` holds component `k` of each lane's float4.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.extending import lower_builtin, type_callable

from core.kernels.simd.arithmetic import (
    FLOAT_VECTOR,
    INT32,
    INT_VECTOR,
    SIMD_WIDTH,
    SimdType,
    emit_shuffle,
    is_cuda_target,
    match_width,
)

LANE_INDICES = np.arange(SIMD_WIDTH, dtype=np.float32)
_FLOAT, _FLOAT4, _INT64 = ir.FloatType(), ir.VectorType(ir.FloatType(), 4), ir.IntType(64)


def load(array: Any, offset: Any) -> Any:
    """Read the vector that starts at `offset`."""
    return array.reshape(-1)[int(offset) + np.arange(SIMD_WIDTH)]


def load_like(array: Any, offset: Any, like: Any) -> Any:
    """Read a vector if `like` is a vector, and otherwise a scalar."""
    return load(array, offset) if np.ndim(like) else array.reshape(-1)[int(offset)]


def store(array: Any, offset: Any, value: Any) -> None:
    """Write a vector or a scalar at `offset`."""
    array.reshape(-1)[int(offset) + np.arange(np.size(value))] = value


def add_to(array: Any, offset: Any, value: Any) -> None:
    """Add a float32 vector or scalar at `offset`. The addition is atomic on a GPU only."""
    np.add.at(array.reshape(-1), int(offset) + np.arange(np.size(value)), value)


def gather(array: Any, offsets: Any) -> Any:
    """Read one float32 for each lane of the non-negative `offsets`."""
    return array.reshape(-1)[offsets]


def gather_float4(array: Any, indices: Any, shift: Any) -> Any:
    """Read the float4 at index `indices + shift` for each lane. `indices` is non-negative, and `shift` a scalar."""
    return tuple(array.reshape(-1, 4)[indices + shift].T)


def store_float4(array: Any, indices: Any, shift: Any, values: Any) -> None:
    """Write the float4 at index `indices + shift` for each lane."""
    array.reshape(-1, 4)[indices + shift] = np.transpose(values)


def add_float4(array: Any, indices: Any, shift: Any, values: Any) -> None:
    """Add to the float4 at index `indices + shift`. Lanes may collide. The addition is atomic on a GPU only."""
    np.add.at(array.reshape(-1, 4), indices + shift, np.transpose(values))


def _get_vector_type(array: Any, supported_types: tuple[SimdType, ...] = (FLOAT_VECTOR, INT_VECTOR)) -> SimdType:
    for simd_type in supported_types:
        if isinstance(array, types.Array) and array.layout == "C" and array.dtype == simd_type.dtype:
            return simd_type
    dtypes = " or ".join(str(simd_type.dtype) for simd_type in supported_types)
    raise errors.TypingError(f"A SIMD memory operation needs a C-contiguous array of {dtypes}, got {array}.")


def _infer_gather_type(array: Any, offsets: Any) -> Any:
    return match_width(offsets, _get_vector_type(array, (FLOAT_VECTOR,)))


def _infer_store_type(array: Any, value: Any, *supported_types: SimdType) -> Any:
    return types.none if value in (_get_vector_type(array, supported_types), array.dtype) else None


type_callable(load)(lambda _: lambda array, offset: _get_vector_type(array))
type_callable(load_like)(lambda _: lambda array, offset, like: match_width(like, _get_vector_type(array)))
type_callable(gather)(lambda _: _infer_gather_type)
type_callable(gather_float4)(
    lambda _: lambda array, indices, shift: types.UniTuple(_infer_gather_type(array, indices), 4)
)
type_callable(store)(
    lambda _: lambda array, offset, value: _infer_store_type(array, value, FLOAT_VECTOR, INT_VECTOR)
)
type_callable(add_to)(lambda _: lambda array, offset, value: _infer_store_type(array, value, FLOAT_VECTOR))
for _function in (store_float4, add_float4):
    type_callable(_function)(
        lambda _: lambda array, indices, shift, values: _infer_store_type(array, values.dtype, FLOAT_VECTOR)
    )


def _emit_bounds_check(context: Any, builder: Any, array: Any, address: Any) -> None:
    if is_cuda_target(builder) or not context.enable_boundscheck:
        return
    byte_offset = builder.sub(builder.ptrtoint(address, _INT64), builder.ptrtoint(array.data, _INT64))
    offset = builder.sdiv(byte_offset, _INT64(4))
    last_offset = builder.add(offset, _INT64(getattr(address.type.pointee, "count", 1) - 1))
    is_invalid = builder.or_(
        builder.icmp_signed("<", offset, _INT64(0)), builder.icmp_signed(">=", last_offset, array.nitems)
    )
    with cgutils.if_unlikely(builder, is_invalid):
        context.call_conv.return_user_exc(builder, IndexError, ("A SIMD offset is out of bounds.",))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, value_type: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    address = builder.bitcast(builder.gep(array.data, [offset]), value_type.as_pointer())
    _emit_bounds_check(context, builder, array, address)
    return address


def _emit_lane_addresses(context: Any, builder: Any, signature: Any, arguments: Any, value_type: Any) -> list[Any]:
    """Return the address of each lane's float or float4."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    base = builder.bitcast(array.data, value_type.as_pointer())
    if value_type == _FLOAT4:
        base = builder.gep(base, [context.cast(builder, arguments[2], signature.args[2], types.intp)])
    if signature.args[1] == INT_VECTOR:
        lanes = (builder.extract_element(arguments[1], INT32(lane)) for lane in range(SIMD_WIDTH))
        addresses = [builder.gep(base, [builder.zext(lane, _INT64)]) for lane in lanes]
    else:
        addresses = [builder.gep(base, [context.cast(builder, arguments[1], signature.args[1], types.intp)])]
    for address in addresses:
        _emit_bounds_check(context, builder, array, address)
    return addresses


def _emit_vector(builder: Any, floats: list[Any]) -> Any:
    vector = ir.VectorType(_FLOAT, len(floats))(None)
    for lane, value in enumerate(floats):
        vector = builder.insert_element(vector, value, INT32(lane))
    return vector


def _emit_transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose the 4x4 block that each group of four lanes forms in four vectors."""

    def shuffle_groups(first: Any, second: Any, pattern: tuple[int, ...]) -> Any:
        lanes = (group + lane for group in range(0, SIMD_WIDTH, 4) for lane in pattern)
        return emit_shuffle(builder, first, second, lanes)

    interleaved = [
        [shuffle_groups(vectors[n], vectors[n + 1], (i, i + SIMD_WIDTH, i + 1, i + SIMD_WIDTH + 1)) for n in (0, 2)]
        for i in (0, 2)
    ]
    return [
        shuffle_groups(a, b, (i, i + 1, i + SIMD_WIDTH, i + SIMD_WIDTH + 1)) for a, b in interleaved for i in (0, 2)
    ]


def _emit_lane_float4s(builder: Any, values: Any) -> list[Any]:
    """Convert four component vectors to one float4 for each lane."""
    components = [builder.extract_value(values, index) for index in range(4)]
    if components[0].type == _FLOAT:
        return [_emit_vector(builder, components)]
    rows = _emit_transpose(builder, components)
    return [emit_shuffle(builder, row, row, range(i, i + 4)) for i in range(0, SIMD_WIDTH, 4) for row in rows]


def _emit_add(builder: Any, address: Any, value: Any) -> None:
    if not is_cuda_target(builder):
        builder.store(builder.fadd(builder.load(address, align=4), value, flags=["contract"]), address, align=4)
        return
    from numba.cuda.nvvmutils import declare_atomic_add_float32

    base, is_vector = builder.bitcast(address, _FLOAT.as_pointer()), value.type != _FLOAT
    for lane in map(INT32, range(value.type.count if is_vector else 1)):
        element = builder.extract_element(value, lane) if is_vector else value
        builder.call(declare_atomic_add_float32(builder.module), [builder.gep(base, [lane]), element])


@lower_builtin(load, types.Array, types.Integer)
@lower_builtin(load_like, types.Array, types.Integer, types.Any)
def _lower_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value_type = context.get_value_type(signature.return_type)
    return builder.load(_emit_address(context, builder, signature, arguments, value_type), align=4)


@lower_builtin(store, types.Array, types.Integer, types.Any)
def _lower_store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    builder.store(arguments[2], _emit_address(context, builder, signature, arguments, arguments[2].type), align=4)
    return context.get_dummy_value()


@lower_builtin(add_to, types.Array, types.Integer, types.Any)
def _lower_add_to(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    _emit_add(builder, _emit_address(context, builder, signature, arguments, arguments[2].type), arguments[2])
    return context.get_dummy_value()


@lower_builtin(gather, types.Array, types.Any)
def _lower_gather(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    addresses = _emit_lane_addresses(context, builder, signature, arguments, _FLOAT)
    floats = [builder.load(address) for address in addresses]
    return floats[0] if len(floats) == 1 else _emit_vector(builder, floats)


@lower_builtin(gather_float4, types.Array, types.Any, types.Integer)
def _lower_gather_float4(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    addresses = _emit_lane_addresses(context, builder, signature, arguments, _FLOAT4)
    float4s = [builder.load(address, align=4) for address in addresses]
    if len(float4s) == 1:
        components = [builder.extract_element(float4s[0], INT32(index)) for index in range(4)]
    else:
        halves = [
            [emit_shuffle(builder, float4s[row + i], float4s[row + i + 4], range(8)) for i in (0, 8)]
            for row in range(4)
        ]
        components = _emit_transpose(builder, [emit_shuffle(builder, a, b, range(SIMD_WIDTH)) for a, b in halves])
    return context.make_tuple(builder, signature.return_type, components)


def _build_scatter_lowering(emit_write: Any) -> Any:
    def lower_scatter(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _emit_lane_addresses(context, builder, signature, arguments, _FLOAT4)
        for address, float4 in zip(addresses, _emit_lane_float4s(builder, arguments[3]), strict=True):
            emit_write(builder, address, float4)
        return context.get_dummy_value()

    return lower_scatter


_SCATTER_OPERANDS = (types.Array, types.Any, types.Integer, types.UniTuple)
lower_builtin(add_float4, *_SCATTER_OPERANDS)(_build_scatter_lowering(_emit_add))
lower_builtin(store_float4, *_SCATTER_OPERANDS)(
    _build_scatter_lowering(lambda builder, address, float4: builder.store(float4, address, align=4))
)
