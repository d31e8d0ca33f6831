"""The vector types and their arithmetic. A scalar operand is broadcast to every lane."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import lower_builtin, models, register_model, type_callable

SIMD_WIDTH = 16
INT32 = ir.IntType(32)


class SimdType(types.Type):
    """Numba's type for a vector of float32, int32 or bool."""

    def __init__(self, dtype: Any, element: Any) -> None:
        self.dtype, self.vector = dtype, ir.VectorType(element, SIMD_WIDTH)
        super().__init__(f"simd({dtype})")


FLOAT_VECTOR, INT_VECTOR = SimdType(types.float32, ir.FloatType()), SimdType(types.int32, INT32)
MASK_VECTOR = SimdType(types.boolean, ir.IntType(1))
register_model(SimdType)(lambda manager, simd_type: models.PrimitiveModel(manager, simd_type, simd_type.vector))


def floor(value: Any) -> Any:
    """Round toward negative infinity. The result is a float."""
    return np.floor(value)


def sqrt(value: Any) -> Any:
    """Return the square root."""
    return np.sqrt(value)


def exp(value: Any) -> Any:
    """Return the exponential of a `value` in [-80, 80]."""
    return np.exp(value)


def to_int32(value: Any) -> Any:
    """Truncate a float within the range of int32."""
    return np.int32(value)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select per lane. The result is int32 if `if_false` is, and float32 otherwise."""
    return np.where(condition, if_true, if_false)[()]


def reduce_any(condition: Any) -> Any:
    """Return whether any lane is true."""
    return np.any(condition)


def reduce_add(vectors: Any) -> Any:
    """Return the sum of each vector in a tuple of 1, 2 or 4, which share their shuffles."""
    return tuple(vector.sum() for vector in vectors)


def match_width(operand_type: Any, simd_type: SimdType) -> Any:
    """Return `simd_type` if `operand_type` is a vector, and otherwise its element type."""
    return simd_type if isinstance(operand_type, SimdType) else simd_type.dtype


def is_cuda_target(builder: Any) -> bool:
    """Return whether `builder` emits code for a GPU."""
    return bool(builder.module.triple.startswith("nvptx"))


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Select `lanes` from the concatenation of two vectors."""
    indices = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(indices)), indices))


def emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Cast a scalar, and broadcast it if `target_type` is a vector. A vector is returned unchanged."""
    if isinstance(source_type, SimdType):
        return value
    if not isinstance(target_type, SimdType):
        return context.cast(builder, value, source_type, target_type)
    element = context.cast(builder, value, source_type, target_type.dtype)
    vector = builder.insert_element(target_type.vector(None), element, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * SIMD_WIDTH)


def define_binary_operators(
    operators: Iterable[Any], emitters: dict[SimdType, Any], result_type: SimdType | None = None
) -> None:
    """Register `operators` for each vector type in `emitters`. The result has `result_type`, or the operands'."""

    def find_common_type(*operand_types: Any) -> Any:
        simd_types = {operand_type for operand_type in operand_types if isinstance(operand_type, SimdType)}
        return simd_types.pop() if len(simd_types) == 1 and simd_types <= emitters.keys() else None

    def infer_result_type(left: Any, right: Any) -> Any:
        common_type = find_common_type(left, right)
        return common_type and (result_type or common_type)

    def lower_operator(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        common_type, operands = find_common_type(*signature.args), zip(arguments, signature.args, strict=True)
        return emitters[common_type](
            builder, *(emit_cast(context, builder, *pair, common_type) for pair in operands)
        )

    for operation in operators:
        type_callable(operation)(lambda _: infer_result_type)
        for scalar_type in (types.Number, types.Boolean):
            lower_builtin(operation, SimdType, scalar_type)(lower_operator)
            lower_builtin(operation, scalar_type, SimdType)(lower_operator)
        lower_builtin(operation, SimdType, SimdType)(lower_operator)


def _build_float_emitter(instruction: str) -> Any:
    return lambda builder, *values: getattr(builder, instruction)(*values, flags=["contract"])


_emit_fadd, _emit_fsub, _emit_fmul, _emit_fdiv = map(_build_float_emitter, ("fadd", "fsub", "fmul", "fdiv"))

define_binary_operators((operator.add, operator.iadd), {FLOAT_VECTOR: _emit_fadd, INT_VECTOR: ir.IRBuilder.add})
define_binary_operators((operator.sub, operator.isub), {FLOAT_VECTOR: _emit_fsub})
define_binary_operators((operator.mul, operator.imul), {FLOAT_VECTOR: _emit_fmul, INT_VECTOR: ir.IRBuilder.mul})
define_binary_operators((operator.truediv,), {FLOAT_VECTOR: _emit_fdiv})
define_binary_operators((operator.and_,), {MASK_VECTOR: ir.IRBuilder.and_})
define_binary_operators((operator.or_,), {MASK_VECTOR: ir.IRBuilder.or_})
for _symbol, _operation in {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}.items():
    define_binary_operators(
        (_operation,),
        {FLOAT_VECTOR: lambda builder, a, b, symbol=_symbol: builder.fcmp_ordered(symbol, a, b)},
        MASK_VECTOR,
    )


def _is_float(operand_type: Any) -> bool:
    return operand_type in (FLOAT_VECTOR, types.float32)


def _infer_where_type(condition: Any, if_true: Any, if_false: Any) -> Any:
    result_type = match_width(condition, INT_VECTOR if if_false in (INT_VECTOR, types.int32) else FLOAT_VECTOR)
    vector_types = {branch for branch in (if_true, if_false) if isinstance(branch, SimdType)}
    return result_type if vector_types <= {result_type} else None


def _infer_reduce_add_type(vectors: Any) -> Any:
    is_valid = isinstance(vectors, types.UniTuple) and _is_float(vectors.dtype) and len(vectors) in (1, 2, 4)
    return types.UniTuple(types.float32, len(vectors)) if is_valid else None


for _function in (floor, sqrt, exp):
    type_callable(_function)(lambda _: lambda value: value if _is_float(value) else None)
type_callable(abs)(lambda _: lambda value: FLOAT_VECTOR if value == FLOAT_VECTOR else None)
type_callable(to_int32)(lambda _: lambda value: match_width(value, INT_VECTOR))
type_callable(reduce_any)(lambda _: lambda condition: types.boolean)
type_callable(where)(lambda _: _infer_where_type)
type_callable(reduce_add)(lambda _: _infer_reduce_add_type)


def _emit_intrinsic(builder: Any, name: str, value: Any) -> Any:
    suffix = f"v{SIMD_WIDTH}f32" if isinstance(value.type, ir.VectorType) else "f32"
    function_type = ir.FunctionType(value.type, [value.type])
    return builder.call(get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}"), [value])


@lower_builtin(floor, types.Any)
def _lower_floor(_: Any, builder: Any, __: Any, values: Any) -> Any:
    return _emit_intrinsic(builder, "floor", values[0])


@lower_builtin(sqrt, types.Any)
def _lower_sqrt(_: Any, builder: Any, __: Any, values: Any) -> Any:
    return _emit_intrinsic(builder, "sqrt", values[0])


@lower_builtin(to_int32, types.Any)
def _lower_to_int32(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.fptosi(values[0], context.get_value_type(signature.return_type))


@lower_builtin(abs, SimdType)
def _lower_abs(_: Any, builder: Any, __: Any, values: Any) -> Any:
    """Clear the sign bits, since NVVM has no vector intrinsics."""
    bits = builder.and_(builder.bitcast(values[0], INT_VECTOR.vector), INT_VECTOR.vector(2**31 - 1))
    return builder.bitcast(bits, FLOAT_VECTOR.vector)


@lower_builtin(reduce_any, types.Any)
def _lower_reduce_any(_: Any, builder: Any, signature: Any, values: Any) -> Any:
    bitmask_type = ir.IntType(SIMD_WIDTH if signature.args[0] == MASK_VECTOR else 1)
    return builder.icmp_unsigned("!=", builder.bitcast(values[0], bitmask_type), bitmask_type(0))


@lower_builtin(where, types.Any, types.Any, types.Any)
def _lower_where(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    branches = zip(values[1:], signature.args[1:], strict=True)
    return builder.select(
        values[0], *(emit_cast(context, builder, *pair, signature.return_type) for pair in branches)
    )


@lower_builtin(exp, types.Any)
def _lower_exp(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit a power of two times a Taylor series of the remainder. LLVM would call libm for each lane."""
    float_type, int_type = values[0].type, context.get_value_type(match_width(signature.args[0], INT_VECTOR))
    exponent = _emit_fadd(builder, _emit_fmul(builder, values[0], float_type(1 / math.log(2))), float_type(0.5))
    exponent = _emit_intrinsic(builder, "floor", exponent)
    remainder = _emit_fadd(builder, _emit_fmul(builder, exponent, float_type(-math.log(2))), values[0])
    series = float_type(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = _emit_fadd(builder, _emit_fmul(builder, series, remainder), float_type(1 / math.factorial(power)))
    scale_bits = builder.shl(builder.add(builder.fptosi(exponent, int_type), int_type(127)), int_type(23))
    return _emit_fmul(builder, series, builder.bitcast(scale_bits, float_type))


@lower_builtin(reduce_add, types.UniTuple)
def _lower_reduce_add(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    def add_halves(first: Any, second: Any, lane_count: int, group_size: int) -> Any:
        """Add the upper half of each group of lanes to its lower half."""
        lower_lanes = [lane for lane in range(lane_count) if lane % group_size < group_size // 2]
        halves = (lower_lanes, [lane + group_size // 2 for lane in lower_lanes])
        return builder.fadd(*(emit_shuffle(builder, first, second, half) for half in halves))

    if signature.args[0].dtype != FLOAT_VECTOR:
        return arguments[0]
    indices, group_size = range(len(signature.args[0])), SIMD_WIDTH
    partial_sums = [builder.extract_value(arguments[0], index) for index in indices]
    while group_size > 1:
        lane_count = partial_sums[0].type.count
        if len(partial_sums) > 1:
            pairs = zip(partial_sums[::2], partial_sums[1::2], strict=True)
            partial_sums = [add_halves(*pair, 2 * lane_count, group_size) for pair in pairs]
        else:
            partial_sums = [add_halves(partial_sums[0], partial_sums[0], lane_count, group_size)]
        group_size //= 2
    sums = [builder.extract_element(partial_sums[0], INT32(index)) for index in indices]
    return context.make_tuple(builder, signature.return_type, sums)
