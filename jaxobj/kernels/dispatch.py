"""Run a function on the kernel that suits the platform it is compiled for.

The function sits inside one JAX primitive and is traced when that is lowered. So only the chosen
kernel is traced, a CUDA program holds no CPU call, and the function may use float64 without any
transformation outside it seeing a 64-bit value.
"""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxobj.kernels.base import Kernel
from jaxobj.kernels.sharding import RowShards
from jaxobj.kernels.xla import XlaKernel

_KERNELS = ("auto", "numba", "xla", "gpu")
_BATCH_BYTES = 2**32  # how much working memory one `vmap` may use at a time on a GPU
_choice = jax.make_user_context("auto")


def use_kernel(name: str) -> AbstractContextManager[Any]:
    """Choose the CPU's kernel for the calls inside a `with` block.

    `"auto"` is `"numba"` if that is installed, else `"xla"`, which `jax.export` needs.
    `"gpu"` runs the GPU's program on the CPU, for testing. A GPU always runs its own.
    """
    if name not in _KERNELS:
        raise ValueError(f"Unknown kernel: {name!r}. Choose from {', '.join(_KERNELS)}.")
    if name == "numba" and not _has_numba():
        raise ImportError("The Numba kernel needs the `cpu` extra: pip install 'jaxobj[cpu]'")
    return _choice(name)


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


class _Call(NamedTuple):
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    arguments: Any  # the treedef
    choice: str
    axis: Any
    footprint: int
    batches: tuple[tuple[bool, ...], ...] = ()  # which leaves each enclosing `vmap` maps

    def kernel(self, platform: str) -> Kernel:
        if platform != "cpu" or self.choice == "gpu":
            return XlaKernel(self.axis, fixed_trips=True)
        if self.choice == "xla" or not _has_numba():
            return XlaKernel(self.axis)
        from jaxobj.kernels.native import NativeKernel

        return NativeKernel(self.axis)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(call: _Call, kernel: Kernel, *leaves: Array) -> Any:
    if not call.batches:
        return call.function(kernel, *call.arguments.unflatten(leaves), **dict(call.options))
    is_mapped = call.batches[-1]
    mapped = [leaf if flag else None for leaf, flag in zip(leaves, is_mapped, strict=True)]
    size = len(jax.tree.leaves(mapped)[0])
    inner = call._replace(batches=call.batches[:-1], footprint=call.footprint * size)

    def member(own: list[Array | None]) -> Any:
        merged = (a if b is None else b for a, b in zip(leaves, own, strict=True))
        return _run(inner, kernel, *merged)

    if not kernel.fixed_trips:  # a CPU takes the members in turn, each in its own cache
        return jax.lax.map(member, mapped)
    fitting = max(1, min(size, _BATCH_BYTES // call.footprint))
    together = max(count for count in range(1, fitting + 1) if size % count == 0)
    groups = jax.tree.map(lambda x: x.reshape(size // together, together, *x.shape[1:]), mapped)
    results = jax.lax.map(jax.vmap(member), groups)
    return jax.tree.map(lambda x: x.reshape(size, *x.shape[2:]), results)


def _plain(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def _results(call: _Call, avals: Any) -> Any:
    with jax.enable_x64():
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return _run.eval_shape(call, call.kernel(jax.default_backend()), *shapes)


def _lower(context: Any, *operands: Any, call: _Call, shapes: Any, platform: str) -> Any:
    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(_run(call, call.kernel(platform), *leaves))

    with jax.enable_x64():
        context = context.replace(avals_in=[_plain(aval) for aval in context.avals_in])
        return mlir.lower_fun(flat)(context, *operands)


def _batch(leaves: Any, axes: Any, *, call: _Call, shapes: Any) -> Any:
    is_mapped = tuple(axis is not None for axis in axes)
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    size = len(leaves[is_mapped.index(True)])
    results = _primitive.bind(
        *leaves,
        call=call._replace(batches=(*call.batches, is_mapped)),
        shapes=tuple(jax.core.ShapedArray((size, *s.shape), s.dtype) for s in shapes),
    )
    return results, [0] * len(results)


_primitive = Primitive("jaxobj_kernel")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, call, shapes: shapes)


@_primitive.def_impl
def _evaluate(*leaves: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*leaves)


batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, platform="cpu"), platform="cpu")
mlir.register_lowering(_primitive, functools.partial(_lower, platform="gpu"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bind(call: _Call, *leaves: Array) -> Any:
    shapes, results = jax.tree.flatten(_results(call, leaves))
    outputs = _primitive.bind(*leaves, call=call, shapes=tuple(map(_plain, shapes)))
    # Inside a user's `shard_map`, results vary wherever an input does.
    varying = tuple({name for x in leaves for name in jax.typeof(x).manual_axis_type.varying})
    return jax.tree.unflatten(results, [jax.lax.pcast(x, varying, to="varying") for x in outputs])


@_bind.defjvp
def _bind_jvp(call: _Call, primals: Any, tangents: Any) -> Any:
    # Tangents are ordinary JAX, in the user's precision, with loops that `grad` can reverse.
    kernel = dataclasses.replace(call.kernel("gpu"), wide=jnp.result_type(float))
    _, tangent = jax.jvp(functools.partial(_run, call, kernel), primals, tangents)
    return _bind(call, *primals), tangent


def on_kernel(
    function: Callable[..., Any],
    *arguments: Any,
    shards: RowShards | None = None,
    in_rows: Any = None,
    out_rows: Any = None,
    footprint: int = 0,
    **options: Any,
) -> Any:
    """`function(kernel, *arguments, **options)`, whose results must be in the user's precision.

    With `shards`, each device runs it on its own rows: `in_rows` and `out_rows` give each
    array's row axis, as `in_axes` does for `vmap`. `footprint` is the bytes of working memory
    that one call needs beyond those in proportion to its arguments.
    """

    def local(*arguments: Any) -> Any:
        leaves, treedef = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
        memory = footprint + 16 * max(int(np.prod(leaf.shape)) for leaf in leaves) + 1
        axis = shards and shards.axis
        call = _Call(function, tuple(options.items()), treedef, _choice.value, axis, memory)
        return _bind(call, *leaves)

    return (local if shards is None else shards.map(local, in_rows, out_rows))(*arguments)
