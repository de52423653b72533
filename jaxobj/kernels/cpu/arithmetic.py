"""From a jaxpr of scalars to LLVM's instructions, on vectors. It knows nothing of derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.lax import RoundingMethod
from llvmlite import ir

from jaxobj.kernels.cpu.elementary import IN_ANY_TYPE, IN_FLOAT32
from jaxobj.kernels.cpu.operands import PLUG_LANES

_TYPES = {
    "bool": ir.IntType(1), "int32": ir.IntType(32), "int64": ir.IntType(64),
    "float32": ir.FloatType(), "float64": ir.DoubleType(),
}  # fmt: skip
_UNCHANGED = {
    "broadcast_in_dim", "copy", "reduce_and", "reduce_sum", "reshape", "squeeze", "stop_gradient",
}  # fmt: skip
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_FLOATS = {"add": "fadd", "add_any": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_OF_BITS = {"and": "and_", "or": "or_", "xor": "xor"}
_OF_INTEGERS = _OF_BITS | {"add": "add", "sub": "sub", "mul": "mul"}
_SHIFTS = {"shift_left": "shl", "shift_right_arithmetic": "ashr"}
_INTRINSICS = {"abs": "fabs"} | {name: name for name in ("ceil", "floor", "rint", "round", "sqrt")}
_IN_C = {
    "asinh", "atan", "cbrt", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "lgamma", "log",
    "log1p", "log2", "pow", "sin", "sinh", "tanh",
}  # fmt: skip


class Untranslatable(Exception):
    """The jaxpr holds more than arithmetic on scalars."""


def vector_of(dtype: Any) -> ir.VectorType:
    if str(dtype) not in _TYPES:
        raise Untranslatable
    return ir.VectorType(_TYPES[str(dtype)], PLUG_LANES)


def _constant(value: Any, aval: Any) -> ir.Constant:
    if isinstance(value, jax.core.Tracer) or aval.size != 1:
        raise Untranslatable
    kind = vector_of(aval.dtype)
    return kind([np.asarray(jax.device_get(value), aval.dtype).item()] * PLUG_LANES)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: Any) -> Any:
    if (function := builder.module.globals.get(name)) is None:
        kind = ir.FunctionType(result, [x.type for x in operands])
        function = ir.Function(builder.module, kind, name)
        function.attributes.add("nounwind")
    return builder.call(function, operands)


def _suffix(dtype: np.dtype) -> str:
    return f"v{PLUG_LANES}{dtype.kind}{8 * dtype.itemsize}"


def _lane_by_lane(builder: ir.IRBuilder, name: str, *operands: Any) -> Any:
    result = operands[0]
    for lane in map(ir.IntType(32), range(PLUG_LANES)):
        own = [builder.extract_element(x, lane) for x in operands]
        result = builder.insert_element(result, _call(builder, name, own[0].type, *own), lane)
    return result


def _converted(builder: ir.IRBuilder, x: Any, old: np.dtype, new: np.dtype) -> Any:
    kind, is_wider = vector_of(new), new.itemsize > old.itemsize
    if old == new:
        return x
    if new.kind == "b":
        compare = builder.fcmp_unordered if old.kind == "f" else builder.icmp_signed
        return compare("!=", x, x.type(None))
    if (old.kind, new.kind) == ("f", "i"):
        return _call(builder, f"llvm.fptosi.sat.{_suffix(new)}.{_suffix(old)}", kind, x)
    methods = {
        "bf": "uitofp", "bi": "zext", "if": "sitofp",
        "ff": "fpext" if is_wider else "fptrunc", "ii": "sext" if is_wider else "trunc",
    }  # fmt: skip
    return getattr(builder, methods[old.kind + new.kind])(x, kind)


def _power(x: Any, *, y: int) -> Any:
    if y < 0:
        return 1 / _power(x, y=-y)
    if y < 2:
        return x if y else np.ones((), x.dtype)
    half = _power(x, y=y // 2)
    return half * half * x if y % 2 else half * half


@functools.lru_cache(maxsize=256)
def _expansion(function: Callable[..., object], *dtypes: np.dtype, **options: int) -> Any:
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    return jax.make_jaxpr(functools.partial(function, **options))(*scalars)


def _instruction(builder: ir.IRBuilder, step: Any, x: Sequence[Any]) -> Any:
    name, dtypes = step.primitive.name, [operand.aval.dtype for operand in step.invars]
    dtype, result = dtypes[-1], step.outvars[0].aval.dtype
    if name in ("convert_element_type", *_UNCHANGED):
        return _converted(builder, x[0], dtypes[0], result)
    if name == "bitcast_convert_type":
        return builder.bitcast(x[0], vector_of(result))
    if name == "select_n" and dtypes[0].kind == "b" and len(x) == 3:
        return builder.select(x[0], x[2], x[1])
    if name == "not":
        return builder.not_(x[0])
    is_mixed = len(set(dtypes)) > 1 or step.params.get("out_dtype") is not None
    if is_mixed or (dtype.kind == "b" and name not in _OF_BITS):
        raise Untranslatable
    if name == "integer_pow":
        return translate(builder, _expansion(_power, dtype, y=step.params["y"]), x)[0]
    if function := (IN_ANY_TYPE | (IN_FLOAT32 if dtype == np.float32 else {})).get(name):
        return translate(builder, _expansion(function, *dtypes), x)[0]
    if dtype.kind == "f":
        return _on_floats(builder, name, dtype, x, step.params)
    return _on_integers(builder, name, x)


def _on_floats(
    builder: ir.IRBuilder, name: str, dtype: np.dtype, x: Sequence[Any], options: Any
) -> Any:
    if name in _COMPARISONS:
        compare = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
        return compare(_COMPARISONS[name], *x)
    for mask, other in (x, x[::-1]) if name == "mul" else ():
        if getattr(mask, "opname", None) == "uitofp":  # as in XLA, false times NaN is 0
            is_one = other == other.type([1.0] * PLUG_LANES)
            return mask if is_one else builder.select(mask.operands[0], other, other.type(None))
    if name in (methods := _OF_FLOATS | {"neg": "fneg"}):
        return getattr(builder, methods[name])(*x)
    if name == "round":
        name = "round" if options["rounding_method"] == RoundingMethod.AWAY_FROM_ZERO else "rint"
    if name in _INTRINSICS:
        return _call(builder, f"llvm.{_INTRINSICS[name]}.{_suffix(dtype)}", x[0].type, *x)
    if name in _IN_C:
        return _lane_by_lane(builder, name + "f" * (dtype == np.float32), *x)
    raise Untranslatable


def _on_integers(builder: ir.IRBuilder, name: str, x: Sequence[Any]) -> Any:
    if name in _COMPARISONS:
        return builder.icmp_signed(_COMPARISONS[name], *x)
    if name == "neg":
        return builder.neg(*x)
    # LLVM leaves a shift undefined unless it is by fewer bits than there are.
    by = x[-1].constant[0].constant if isinstance(x[-1], ir.Constant) else -1
    if name in (methods := _OF_INTEGERS | (_SHIFTS if 0 <= by < 32 else {})):
        return getattr(builder, methods[name])(*x)
    raise Untranslatable


def translate(builder: ir.IRBuilder, closed: Any, arguments: Sequence[Any]) -> list[Any]:
    """The results of a closed jaxpr, given a vector for each of its scalars."""
    jaxpr = closed.jaxpr
    constants = [_constant(x, jax.typeof(x)) for x in closed.consts]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [_constant(x.val, x.aval) if isinstance(x, Literal) else known[x] for x in variables]

    for step in _needed(jaxpr):
        if step.primitive.name in _CALLS:
            results = translate(
                builder, step.params[_CALLS[step.primitive.name]], read(step.invars)
            )
        elif step.invars and [getattr(x.aval, "size", 0) for x in step.outvars] == [1]:
            results = [_instruction(builder, step, read(step.invars))]
        else:
            raise Untranslatable
        known |= zip(step.outvars, results, strict=True)
    return read(jaxpr.outvars)


def _needed(jaxpr: Any) -> list[Any]:
    """A derivative's jaxpr also computes the function, which may be the greater part."""
    wanted, steps = set(map(id, jaxpr.outvars)), []
    for step in reversed(jaxpr.eqns):
        if step.effects:
            raise Untranslatable
        if not wanted.isdisjoint(map(id, step.outvars)):
            wanted.update(map(id, step.invars))
            steps.append(step)
    return steps[::-1]
