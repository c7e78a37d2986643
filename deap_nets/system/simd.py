"""A vector of 16 floats for numba kernels, which the compiler keeps in SIMD registers.

numba vectorizes only whole loops, so it cannot keep several running sums in registers. These
functions work only in compiled code, on flat float32 arrays, and they check no bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANE_COUNT = 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(types.Type):
    """numba's type for `_LLVM_VECTOR`."""


_VECTOR = _VectorType("FloatVector")
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _LLVM_VECTOR)
)


@intrinsic
def load_vector(_typing_context: Any, array: Any, index: Any) -> Any:
    """Return the 16 values from `array[index]` on."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, array, *arguments)
        return builder.load(pointer, align=4, typ=_LLVM_VECTOR)

    return _VECTOR(array, index), emit


@intrinsic
def load_repeated(_typing_context: Any, array: Any, index: Any) -> Any:
    """Return 16 copies of `array[index]`."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value = builder.load(_get_pointer(context, builder, array, *arguments))
        vector = builder.insert_element(_LLVM_VECTOR(None), value, ir.IntType(32)(0))
        first_lane = ir.VectorType(ir.IntType(32), LANE_COUNT)(None)
        return builder.shuffle_vector(vector, vector, first_lane)

    return _VECTOR(array, index), emit


@intrinsic
def store_vector(_typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write 16 values from `array[index]` on."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(pointer, _LLVM_VECTOR.as_pointer()), align=4)

    return types.void(array, index, vector), emit


@intrinsic
def multiply_add(_typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        product = builder.fmul(*arguments[:2], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return _VECTOR(a, b, c), emit


@intrinsic
def maximum(_typing_context: Any, a: Any, b: Any) -> Any:
    """Return the larger value in each lane, or NaN where either is NaN."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first, second = arguments
        # This comparison is one instruction, which returns `second` if either value is NaN.
        larger = builder.select(builder.fcmp_ordered(">", first, second), first, second)
        return builder.select(builder.fcmp_unordered("uno", first, first), first, larger)

    return _VECTOR(a, b), emit


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
