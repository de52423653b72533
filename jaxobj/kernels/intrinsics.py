"""The few machine operations that Numba has no name for."""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, from_dtype, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

intrinsic: Any = extending.intrinsic  # callers leave out the first argument, the typing context
_INT32, _WORD = ir.IntType(32), ir.IntType(64)


def _element(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]` into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_element(context, builder, array, *args), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[_INT32] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.uint64), emit


@intrinsic
def clear(_: Any, array: Any) -> Any:
    """Zero a contiguous array. `array[:] = 0` takes Numba far longer to compile."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = context.make_array(array)(context, builder, args[0])
        cgutils.memset(builder, fields.data, builder.mul(fields.nitems, fields.itemsize), 0)

    return (types.void(array), emit) if array.layout == "C" else None


@intrinsic
def copy(_: Any, source: Any, target: Any) -> Any:
    """Fill a contiguous array from the start of another of the same dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        old, new = (
            context.make_array(t)(context, builder, a)
            for t, a in zip(signature.args, args, strict=True)
        )
        cgutils.raw_memcpy(builder, new.data, old.data, new.nitems, new.itemsize)

    is_alike = source.dtype == target.dtype and source.layout == target.layout == "C"
    return (types.void(source, target), emit) if is_alike else None


@intrinsic
def as_arrays(_: Any, kinds: Any, addresses: Any) -> Any:
    """A tuple of arrays, for `kinds` such as `"uint8:2 float32:1"` (a dtype and a rank).

    `addresses[i]` holds the addresses of array i's data and of its shape.
    """
    if not isinstance(kinds, types.StringLiteral):
        return None
    parts = [kind.split(":") for kind in kinds.literal_value.split()]
    result = types.Tuple(
        [types.Array(from_dtype(np.dtype(d)), int(rank), "C") for d, rank in parts]
    )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def word(base: Any, index: int) -> Any:
            return builder.load(builder.gep(base, [_WORD(index)]))

        table, arrays = _element(context, builder, addresses, args[1], _WORD(0)), []
        for index, kind in enumerate(result):
            fields = context.make_array(kind)(context, builder)
            dims = builder.inttoptr(word(table, 2 * index + 1), _WORD.as_pointer())
            shape, size = (
                [word(dims, axis) for axis in range(kind.ndim)],
                _WORD(as_dtype(kind.dtype).itemsize),
            )
            strides = list(itertools.accumulate(shape[:0:-1], builder.mul, initial=size))[::-1]
            data = builder.inttoptr(word(table, 2 * index), fields.data.type)
            populate_array(fields, data, shape, strides, size, meminfo=None)
            arrays.append(fields._getvalue())
        return context.make_tuple(builder, result, arrays)

    return result(kinds, addresses), emit


@intrinsic
def add_vector(_: Any, array: Any, index: Any, values: Any) -> Any:
    """Add a tuple of float64 to the entries from `array.flat[index]`, in one instruction."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_type = ir.VectorType(ir.DoubleType(), len(values))
        vector = vector_type(ir.Undefined)
        for lane, value in enumerate(cgutils.unpack_tuple(builder, args[2])):
            vector = builder.insert_element(vector, value, _INT32(lane))
        address = _element(context, builder, array, *args[:2])
        address = builder.bitcast(address, vector_type.as_pointer())
        builder.store(builder.fadd(builder.load(address, align=8), vector), address, align=8)

    return types.void(array, types.uint64, values), emit


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Add to an int64 entry that threads share, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _element(context, builder, array, *args[:2])
        return builder.atomic_rmw("add", address, args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), emit


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An integer address as a `void*`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


@intrinsic
def call_address(_: Any, function: Any, argument: Any) -> Any:
    """Call the C function at an address, with one word or a tuple of them. It returns a word."""
    is_tuple = isinstance(argument, types.BaseTuple)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.unpack_tuple(builder, args[1]) if is_tuple else [args[1]]
        function_type = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), words)

    return types.int64(types.int64, argument if is_tuple else types.int64), emit


@intrinsic
def symbol_address(_: Any, name: Any) -> Any:
    """The address of a symbol. It is resolved on loading, so cached code stays valid."""
    if not isinstance(name, types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(_WORD, [_WORD])
        symbol = cgutils.get_or_insert_function(builder.module, function_type, name.literal_value)
        return builder.ptrtoint(symbol, _WORD)

    return types.int64(name), emit
