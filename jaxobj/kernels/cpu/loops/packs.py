"""A pack of numbers that Numba treats as one, so that `formulae` compile to vector instructions.

LLVM's own vectoriser would take half as many float32 at a time, since the sums are float64.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from jaxobj.kernels import formulae
from jaxobj.kernels.cpu.loops.intrinsics import element, intrinsic
from jaxobj.kernels.cpu.operands import LANES, WIDTH

_INT32 = ir.IntType(32)


class Pack(types.Type):
    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Pack({dtype}, {width})")


@register_model(Pack)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pack) -> None:
        item = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(item, kind.width))


def _common(*kinds: Any) -> Any:
    """A pack if any is one. A float32 is not widened by a constant."""
    items = [types.unliteral(getattr(kind, "dtype", kind)) for kind in kinds]
    item = next((x for x in (types.float32, types.float64) if x in items), items[0])
    return next((Pack(item, kind.width) for kind in kinds if isinstance(kind, Pack)), item)


def _as(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    if not isinstance(wanted, Pack):
        return context.cast(builder, value, kind, wanted)
    vector = context.get_value_type(wanted)
    if isinstance(kind, Pack):
        return value if kind == wanted else builder.fptrunc(value, vector)
    value = context.cast(builder, value, kind, wanted.dtype)
    first = builder.insert_element(vector(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, wanted.width)(None))


def _define_pair(function: Any, emit: Callable[..., Any], item: Any = None) -> None:
    def result(a: Any, b: Any) -> Pack | None:
        common = _common(a, b) if Pack in (type(a), type(b)) else None
        return Pack(item, common.width) if common and item else common

    type_callable(function)(lambda _: result)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wanted, pairs = _common(*signature.args), zip(args, signature.args, strict=True)
        return emit(builder, *(_as(context, builder, *pair, wanted) for pair in pairs))

    for kinds in ((Pack, Pack), (Pack, types.Number), (types.Number, Pack)):
        lower_builtin(function, *kinds)(lower)


def _compare(builder: Any, a: Any, b: Any, sign: str) -> Any:
    is_whole = isinstance(a.type.element, ir.IntType)
    return (builder.icmp_unsigned if is_whole else builder.fcmp_ordered)(sign, a, b)


for _name, _method in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv", and_="and_").items():
    _define_pair(getattr(operator, _name), getattr(ir.IRBuilder, _method))
for _name, _sign in dict(lt="<", le="<=", gt=">", ge=">=").items():
    _define_pair(getattr(operator, _name), functools.partial(_compare, sign=_sign), types.boolean)

for _function in (abs, operator.neg):
    type_callable(_function)(lambda _: lambda value: value if isinstance(value, Pack) else None)
lower_builtin(operator.neg, Pack)(lambda context, builder, signature, args: builder.fneg(args[0]))
type_callable(formulae.halved)(lambda _: lambda value: value)
type_callable(formulae.where)(
    lambda _: (
        lambda condition, a, b: (
            Pack(getattr(_common(a, b), "dtype", _common(a, b)), condition.width)
            if isinstance(condition, Pack)
            else _common(a, b)
        )
    )
)


def _call_llvm(builder: Any, name: str, pack: Pack, args: Any) -> Any:
    name, vector = f"llvm.{name}.v{pack.width}f{pack.dtype.bitwidth}", args[0].type
    kind = ir.FunctionType(vector, [vector] * len(args))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@lower_builtin(abs, Pack)
def _abs(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _call_llvm(builder, "fabs", signature.args[0], args)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the CPU has it. One of them must be a pack."""
    pack = _common(a, b, c)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packs = [_as(context, builder, *x, pack) for x in zip(args, signature.args, strict=True)]
        return _call_llvm(builder, "fmuladd", pack, packs)

    return pack(a, b, c), emit


@lower_builtin(formulae.halved, types.Any)
def _halved(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    half = context.get_constant(types.float64, 0.5)
    return builder.fmul(args[0], _as(context, builder, half, types.float64, signature.args[0]))


@lower_builtin(formulae.where, types.Any, types.Any, types.Any)
def _where(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pairs = zip(args[1:], signature.args[1:], strict=True)
    return builder.select(
        args[0], *(_as(context, builder, *x, signature.return_type) for x in pairs)
    )


def _load(context: Any, builder: Any, kind: Pack, *place: Any) -> tuple[Any, Any]:
    address = builder.bitcast(
        element(context, builder, *place), context.get_value_type(kind).as_pointer()
    )
    return address, builder.load(address, align=4)


def _loader(width: int) -> Any:
    def load(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _load(context, builder, signature.return_type, array, *args)[1]

        return Pack(array.dtype, width)(array, types.int64), emit

    return intrinsic(load)


# The entries from `array.flat[index]` on: `WIDTH` of them, or `LANES`.
load, load_lanes = _loader(WIDTH), _loader(LANES)


@intrinsic
def store_lanes(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Put a pack, or a number `LANES` times, from `array.flat[index]` on."""
    pack = Pack(array.dtype, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _load(context, builder, pack, array, *args[:2])[0]
        builder.store(_as(context, builder, args[2], signature.args[2], pack), address, align=4)

    return types.void(array, types.int64, value), emit


@intrinsic
def load_rounded(_: Any, array: Any, index: Any, shifts: Any, lane: Any, width: Any) -> Any:
    """So many entries, in float64, after adding and taking away `shifts[lane:]`."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    given, wide = (Pack(kind, width.literal_value) for kind in (array.dtype, types.float64))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shift = _load(context, builder, wide, shifts, *args[2:4])[1]
        values = builder.fpext(_load(context, builder, given, array, *args[:2])[1], shift.type)
        return builder.fsub(builder.fadd(values, shift), shift)

    return wide(array, types.uint64, shifts, types.uint64, width), emit


@intrinsic
def add_pack(_: Any, array: Any, index: Any, pack: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, old = _load(context, builder, pack, array, *args[:2])
        builder.store(builder.fadd(old, args[2]), address, align=4)

    return types.void(array, types.uint64, pack), emit


@intrinsic
def pack_like(_: Any, value: Any, number: Any) -> Any:
    """A number or a pack, as a pack in the precision of another number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as(context, builder, args[0], signature.args[0], signature.return_type)

    return Pack(number)(types.unliteral(value), number), emit


@intrinsic
def zeros_like(_: Any, pack: Any) -> Any:
    return pack(pack), lambda context, *_: context.get_value_type(pack)(None)


@intrinsic
def counting(_: Any, number: Any) -> Any:
    """0, 1, 2 and so on, in a number's precision."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_value_type(signature.return_type)(list(map(float, range(WIDTH))))

    return Pack(number)(number), emit


@intrinsic
def item(_: Any, pack: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return pack.dtype(pack, types.int64), emit


@intrinsic
def any_of(_: Any, flags: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(flags), emit
