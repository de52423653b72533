"""Arrays without Numba's runtime, so that compiled loops need nothing but the C library."""

import functools
import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from jaxobj.kernels.cpu.loops.compiling import inner
from jaxobj.kernels.cpu.loops.intrinsics import (
    WORD,
    call_address,
    intrinsic,
    symbol_address,
    words_at,
)

_WORDS = types.CPointer(types.int64)
_LINE = 64  # an array starts on a cache line, and before it is the address of the last block


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    fields, size = context.make_array(kind)(context, builder), WORD(as_dtype(kind.dtype).itemsize)
    strides = list(itertools.accumulate(shape[:0:-1], builder.mul, initial=size))[::-1]
    populate_array(fields, builder.inttoptr(address, fields.data.type), shape, strides, size, None)
    return fields._getvalue()


@intrinsic
def new_heap(_: Any) -> Any:
    """A word on the caller's stack, for the address of the newest block."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once_value(builder, WORD(0))

    return _WORDS(), emit


@intrinsic
def in_registers(_: Any, count: Any) -> Any:
    """A few words on the stack. LLVM keeps them in registers if it unrolls the loops over them."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, WORD, size=count.literal_value)

    return types.CPointer(types.uint64)(count), emit


@intrinsic
def empty(_: Any, heap: Any, shape: Any, dtype: Any) -> Any:
    """Like `np.empty`, until `free_all`."""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
        sizes = [context.cast(builder, *pair, types.int64) for pair in given]
        size = functools.reduce(builder.mul, sizes, WORD(as_dtype(kind.dtype).itemsize))
        malloc = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(WORD, [WORD]), "malloc"
        )
        block = builder.call(malloc, [builder.add(size, WORD(2 * _LINE))])
        builder.store(builder.load(args[0]), builder.inttoptr(block, WORD.as_pointer()))
        builder.store(block, args[0])
        start = builder.and_(builder.add(block, WORD(2 * _LINE)), WORD(-_LINE))
        return _array(context, builder, kind, start, sizes)

    return kind(heap, shape, dtype), emit


@inner
def free_all(heap: Any) -> None:
    while heap[0]:
        block, heap[0] = heap[0], words_at(heap[0])[0]
        call_address(symbol_address("free"), block)


def _type_of(operands: Any) -> Any:
    if operands is None:
        return types.none
    if isinstance(operands, tuple):
        return types.BaseTuple.from_types(list(map(_type_of, operands)), type(operands))
    return types.Array(from_dtype(np.dtype(operands.dtype)), operands.ndim, "C")


def operand_reader(operands: Any) -> Any:
    """It makes nested tuples like `operands`, from the addresses of each array's data and shape."""
    result = _type_of(operands)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def word(base: Any, index: int) -> Any:
            return builder.load(builder.gep(base, [WORD(index)]))

        def build(kind: Any) -> Any:
            if kind == types.none:
                return context.get_dummy_value()
            if not isinstance(kind, types.Array):
                return context.make_tuple(builder, kind, list(map(build, kind)))
            data, dims = next(words), builder.inttoptr(next(words), WORD.as_pointer())
            shape = [word(dims, axis) for axis in range(kind.ndim)]
            return _array(context, builder, kind, data, shape)

        words = (word(args[0], index) for index in itertools.count())
        return build(result)

    def read(_: Any, addresses: Any) -> Any:
        return result(addresses), emit

    return intrinsic(read)
