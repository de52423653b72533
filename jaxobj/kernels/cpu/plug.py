"""Functions of one row as machine code, whose address a compiled program takes as an argument.

So one program serves every loss. LLVM compiles a loss in a hundredth of the time that XLA takes
for the step rule around it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from llvmlite import binding, ir

from jaxobj.kernels.cpu import machine_code
from jaxobj.kernels.cpu.arithmetic import translate, vector_of
from jaxobj.kernels.cpu.ffi import launch, room
from jaxobj.kernels.cpu.native import tasks_for
from jaxobj.kernels.cpu.operands import PLUG_LANES

_WORD = ir.IntType(64)


def _define(module: ir.Module, name: str, jaxpr: Any, shared: int) -> None:
    """A loop over the rows, for a jaxpr whose first `shared` arguments are the same in each."""
    function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * 7), name)
    first, last, rows, values, margins, labels, results = function.args
    start, body, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(start).branch(body)
    builder, size = ir.IRBuilder(body), jaxpr.out_avals[0].dtype.itemsize
    row = builder.phi(_WORD)

    def place(array: Any, index: Any, dtype: np.dtype) -> Any:
        address = builder.add(array, builder.mul(index, _WORD(size)))
        return builder.inttoptr(address, vector_of(dtype).as_pointer())

    places = [(values, _WORD(PLUG_LANES * index)) for index in range(shared)] + [(margins, row)]
    for index in range(len(jaxpr.in_avals) - shared - 1):
        places.append((labels, builder.add(row, builder.mul(rows, _WORD(index)))))
    arguments = [
        builder.load(place(*own, aval.dtype), align=size)
        for own, aval in zip(places, jaxpr.in_avals, strict=True)
    ]
    (result,) = translate(builder, jaxpr, arguments)
    builder.store(result, place(results, row, jaxpr.out_avals[0].dtype), align=size)
    row.add_incoming(first, start)
    row.add_incoming(after := builder.add(row, _WORD(PLUG_LANES)), body)
    builder.cbranch(builder.icmp_signed("<", after, last), body, end)
    ir.IRBuilder(end).ret(_WORD(0))


def compiled(jaxprs: Sequence[Any], shared: int) -> tuple[np.ndarray, object]:
    """Their `[functions, 2]` addresses, and what must be kept for as long as those are used.

    Each takes `shared` numbers, a margin and some labels, all of one width, and gives a number.
    """
    module = ir.Module()
    for index, jaxpr in enumerate(jaxprs):
        _define(module, f"function{index}", jaxpr, shared)
    engine = machine_code.engine_for(binding.parse_assembly(str(module)))
    addresses = [engine.get_function_address(f"function{i}") for i in range(len(jaxprs))]
    return np.array(addresses, np.uint64)[:, None].view(np.uint32), engine


def call(addresses: Array, values: Array, margin: Array, *labels: Array, index: int) -> Array:
    """One of the functions. Its derivative in the margin is the next, and it has no other."""
    assert index < addresses.shape[0], "no such derivative was compiled"
    return _primitive.bind(addresses, values, margin, *labels, index=index)


def _launch(addresses: Array, values: Array, margin: Array, *labels: Array, index: int) -> Array:
    def flat(array: Array) -> Array:
        array = lax.bitcast_convert_type(array, margin.dtype).ravel()
        return jnp.pad(array, (0, -len(array) % PLUG_LANES))

    values = jnp.repeat(values, PLUG_LANES)
    inputs = [addresses[index], values, flat(margin), jnp.stack(list(map(flat, labels)))]
    results = room(inputs[2].shape, margin.dtype)
    (found,) = launch("rows.call_plug", tasks_for(2 * margin.size), inputs, outputs=[results])
    return found[: margin.size].reshape(margin.shape)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, index: int) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(functools.partial(_launch, index=index), False)(context, *operands)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, index: int) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    rows = [batching.bdim_at_front(*own, size) for own in zip(arrays[2:], axes[2:], strict=True)]
    return call(*arrays[:2], *rows, index=index), 0


def _tangent(arrays: Sequence[Array], tangents: Sequence[Any], *, index: int) -> Any:
    result, tangent = call(*arrays, index=index), tangents[2]
    return result, tangent if type(tangent) is ad.Zero else tangent * call(*arrays, index=index + 1)


_primitive = Primitive("jaxobj_plug")
_primitive.def_abstract_eval(lambda *avals, index: avals[2].update(weak_type=False))
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _tangent
mlir.register_lowering(_primitive, _lower, platform="cpu")
