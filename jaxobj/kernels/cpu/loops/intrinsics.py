"""The few machine operations that Numba has no name for."""

import sys
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # callers leave out the first argument, the typing context
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_INT32, WORD = ir.IntType(32), ir.IntType(64)


def element(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """The address of an entry of a flat array, or of what a pointer leads to."""
    if isinstance(array_type, types.Array):
        array = context.make_array(array_type)(context, builder, array).data
    return builder.gep(array, [index])


@intrinsic
def from_entry(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array.flat[index]`, to be indexed on from there."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return element(context, builder, array, *args)

    return types.CPointer(array.dtype)(array, types.uint64), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]` into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(element(context, builder, array, *args), cgutils.voidptr_t)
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
def bits_in_order(_: Any, value: Any) -> Any:
    """An unsigned integer of a float's size, which sorts as the float does."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.IntType(value.bitwidth)
        bits, top = builder.bitcast(args[0], kind), value.bitwidth - 1
        return builder.xor(bits, builder.or_(builder.ashr(bits, kind(top)), kind(1 << top)))

    return types.Integer.from_bitwidth(value.bitwidth, signed=False)(value), emit


@intrinsic
def keep_apart(_: Any) -> Any:
    """Never inline the function that calls this, so that its loop has all the registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")  # a `small` caller passes that on
        builder.function.attributes.add("noinline")

    return types.void(), emit


@intrinsic
def key_type(_: Any, array: Any) -> Any:
    """The dtype that `bits_in_order` gives for an array's entries."""
    kind = types.DType(types.Integer.from_bitwidth(array.dtype.bitwidth, signed=False))
    return kind(array), lambda context, *_: context.get_dummy_value()


def _vector_store(is_added: bool) -> Any:
    def store(_: Any, array: Any, index: Any, values: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector_type = ir.VectorType(ir.DoubleType(), len(values))
            vector = vector_type(ir.Undefined)
            for lane, value in enumerate(cgutils.unpack_tuple(builder, args[2])):
                vector = builder.insert_element(vector, value, _INT32(lane))
            address = element(context, builder, array, *args[:2])
            address = builder.bitcast(address, vector_type.as_pointer())
            vector = builder.fadd(builder.load(address, align=8), vector) if is_added else vector
            builder.store(vector, address, align=8)

        return types.void(array, types.uint64, values), emit

    return intrinsic(store)


# Add or put a tuple of float64 to the entries from `array.flat[index]`, in one instruction.
add_vector, put_vector = _vector_store(True), _vector_store(False)


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Add to an int64 entry that threads share, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = element(context, builder, array, *args[:2])
        return builder.atomic_rmw("add", address, args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), emit


@intrinsic
def _atomic_load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(element(context, builder, array, *args), "acquire", 8)

    return types.int64(array, types.int64), emit


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.uint64(types.uint64), emit


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    """An integer address as a pointer to int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(element(context, builder, array, args[0], WORD(0)), WORD)

    return types.int64(array), emit


@intrinsic
def power_below(_: Any, value: Any) -> Any:
    """The highest power of two that a positive float64 reaches."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        exponent = builder.and_(builder.bitcast(args[0], WORD), WORD(0x7FF << 52))
        return builder.bitcast(exponent, args[0].type)

    return types.float64(types.float64), emit


@intrinsic
def call_address(_: Any, function: Any, argument: Any) -> Any:
    """Call the C function at an address, with one word or a tuple of them. It returns a word."""
    is_tuple = isinstance(argument, types.BaseTuple)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.unpack_tuple(builder, args[1]) if is_tuple else [args[1]]
        function_type = ir.FunctionType(WORD, [WORD] * len(words))
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), words)

    return types.int64(types.int64, argument if is_tuple else types.int64), emit


@intrinsic
def symbol_address(_: Any, name: Any) -> Any:
    """The address of a symbol. It is resolved on loading, so cached code stays valid."""
    if not isinstance(name, types.StringLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(WORD, [WORD])
        symbol = cgutils.get_or_insert_function(builder.module, function_type, name.literal_value)
        return builder.ptrtoint(symbol, WORD)

    return types.int64(name), emit


@extending.register_jitable(_nrt=False)
def wait_for(counters: Any, index: int, count: int) -> None:
    """Until other threads have raised `counters.flat[index]` to `count`."""
    while _atomic_load(counters, index) < count:
        call_address(symbol_address(_YIELD), 0)
