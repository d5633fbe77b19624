"""An explicit float32 SIMD vector type for numba, which does not auto-vectorize the kernels' loops.

A kernel takes `lanes`, a tuple whose length is the vector width. The length is part of the tuple's
type, so numba compiles and caches one specialization per width. LLVM legalizes any width for the
target's registers.

`load` and `store` take a flat index and do no bounds checking. They convert between float32 and
the array's dtype: a uint16 array holds bf16 bit patterns, and any other integer array integers.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from scnnbench.system.files import get_cache_directory

Lanes = tuple[int, ...]
Vector = Any  # exists only inside compiled code

jit_inline: Any = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


def jit_kernel(function: Callable[..., None]) -> Any:
    """Compile `function` on its first call, with `prange` loops run in parallel.

    The machine code is cached in numba's default location, else in scnnbench's cache directory.
    If both are read-only, it is not cached.
    """
    dispatcher = njit(parallel=True, nogil=True, error_model="numpy")(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        config.CACHE_DIR = str(get_cache_directory() / "kernels")
        with suppress(RuntimeError):
            dispatcher.enable_caching()
    return dispatcher


def select_lanes(channel_count: int) -> Lanes:
    """Return one lane per channel, up to the 16 floats of a cache line."""
    return (0,) * min(channel_count, 16)


class VectorType(types.Type):
    """The numba type of a vector of `width` float32 values."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, ir.VectorType(_FLOAT, vector_type.width))


def _broadcast_args(context: Any, builder: Any, arg_types: Any, args: Any, width: int) -> list[Any]:
    """Return `args` as LLVM vectors, with each scalar broadcast to `width` lanes."""
    llvm_type, zero_mask = ir.VectorType(_FLOAT, width), ir.VectorType(_INT32, width)(None)

    def broadcast_scalar(arg_type: Any, arg: Any) -> Any:
        scalar = context.cast(builder, arg, arg_type, types.float32)
        vector = builder.insert_element(llvm_type(None), scalar, _INT32(0))
        return builder.shuffle_vector(vector, llvm_type(None), zero_mask)

    typed_args = zip(arg_types, args, strict=True)
    return [
        arg if isinstance(arg_type, VectorType) else broadcast_scalar(arg_type, arg)
        for arg_type, arg in typed_args
    ]


def _build_elementwise(arg_types: tuple[Any, ...], emit_ir: Callable[..., Any]) -> Any:
    """Return the signature and code generator of an elementwise intrinsic."""
    vector_type = next(arg_type for arg_type in arg_types if isinstance(arg_type, VectorType))

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_ir(
            builder, *_broadcast_args(context, builder, signature.args, args, vector_type.width)
        )

    return vector_type(*arg_types), codegen


def _emit_pointer(context: Any, builder: Any, array_type: Any, args: Any, width: int) -> Any:
    """Return a pointer to the `width` elements of array `args[0]` at flat index `args[1]`."""
    base_pointer = context.make_array(array_type)(context, builder, args[0]).data
    storage_type = ir.VectorType(context.get_data_type(array_type.dtype), width)
    return builder.bitcast(builder.gep(base_pointer, [args[1]]), storage_type.as_pointer())


@intrinsic
def splat(typing_context: Any, scalar: Any, lanes: Any) -> Any:
    """Return a vector with `scalar` in every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast_args(context, builder, [scalar], args[:1], len(lanes))[0]

    return VectorType(len(lanes))(scalar, lanes), codegen


@intrinsic
def load(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return the `len(lanes)` elements of `array` at flat `index`, converted to float32."""
    width = len(lanes)
    float_type, int_type = ir.VectorType(_FLOAT, width), ir.VectorType(_INT32, width)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_emit_pointer(context, builder, array, args, width), align=1)
        if array.dtype == types.uint16:
            bits = builder.shl(builder.zext(value, int_type), int_type([16] * width))
            return builder.bitcast(bits, float_type)
        return value if array.dtype == types.float32 else builder.sitofp(value, float_type)

    return VectorType(width)(array, types.intp, lanes), codegen


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to `array` at flat `index`, converted to the array's dtype."""
    width = vector.width
    int_type = ir.VectorType(_INT32, width)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, storage_type = args[2], ir.VectorType(context.get_data_type(array.dtype), width)
        if array.dtype == types.uint16:  # round to the nearest bf16, ties to even
            bits, shift = builder.bitcast(value, int_type), int_type([16] * width)
            is_odd = builder.and_(builder.lshr(bits, shift), int_type([1] * width))
            bits = builder.add(bits, builder.add(is_odd, int_type([0x7FFF] * width)))
            value = builder.trunc(builder.lshr(bits, shift), storage_type)
        elif array.dtype != types.float32:
            value = builder.fptosi(value, storage_type)
        builder.store(value, _emit_pointer(context, builder, array, args, width), align=1)

    return types.void(array, types.intp, vector), codegen


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line at flat `index` for writing. `index` may be out of bounds."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        pointer = builder.bitcast(
            _emit_pointer(context, builder, array, args, 1), cgutils.voidptr_t
        )
        builder.call(function, [pointer, _INT32(1), _INT32(3), _INT32(1)])

    return types.void(array, types.intp), codegen


def _build_select(comparison: str) -> Any:
    def emit_ir(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, left, right), if_true, if_false)

    @intrinsic
    def select_value(
        typing_context: Any, left: Any, right: Any, if_true: Any, if_false: Any
    ) -> Any:
        return _build_elementwise((left, right, if_true, if_false), emit_ir)

    return select_value


# Both take (left, right, if_true, if_false). A comparison with NaN is false.
where_less, where_equal = _build_select("<"), _build_select("==")


@intrinsic
def sqrt(typing_context: Any, vector: Any) -> Any:
    """Return the elementwise square root of `vector`."""

    def emit_ir(builder: Any, value: Any) -> Any:
        function_type = ir.FunctionType(value.type, [value.type])
        name = f"llvm.sqrt.v{vector.width}f32"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, name), [value]
        )

    return _build_elementwise((vector,), emit_ir)


def _overload_operators(instruction: str, *python_operators: Any) -> None:
    """Implement `python_operators` for vectors with the LLVM `instruction`."""

    def emit_ir(builder: Any, left: Any, right: Any) -> Any:
        # "contract" allows fused multiply-add, but no reassociation.
        return getattr(builder, instruction)(left, right, flags=["contract"])

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        return _build_elementwise((left, right), emit_ir)

    def resolve_overload(left: Any, right: Any) -> Any:
        def apply_operator(left: Any, right: Any) -> Any:
            return apply_instruction(left, right)

        has_vector = isinstance(left, VectorType) or isinstance(right, VectorType)
        return apply_operator if has_vector else None

    for python_operator in python_operators:
        overload(python_operator)(resolve_overload)


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub)
_overload_operators("fmul", operator.mul)
_overload_operators("fdiv", operator.truediv)


@jit_inline
def clamp_min(value: Vector, min_value: float) -> Vector:
    """Return max(value, min_value). NaN propagates, so that divergence is detected."""
    return where_less(value, min_value, min_value, value)


@jit_inline
def clamp_vector_start(start: int, size: int, lanes: Lanes) -> int:
    """Lower `start` so that a whole vector fits within `size` elements.

    The last vector may then overlap the previous one, so the loop body must be idempotent.
    """
    return min(start, size - len(lanes))
