"""Run a function on the kernel that suits the platform it is compiled for.

The function sits inside one JAX primitive and is traced when that is lowered. So only the chosen
kernel is traced, a CUDA program holds no CPU call, and the function may use float64 without any
transformation outside it seeing a 64-bit value.
"""

import functools
import importlib.util
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from jaxobj._core.process import allows_nan, uninterrupted
from jaxobj._core.programs import MOST_SMALL, program
from jaxobj._core.types import PyTree
from jaxobj.kernels.base import Kernel, MeshAxis
from jaxobj.kernels.cpu.plain import CpuKernel
from jaxobj.kernels.gpu.cuda import CudaKernel, can_run, has_card
from jaxobj.kernels.gpu.plain import GpuKernel, TangentKernel
from jaxobj.kernels.sharding import RowShards

_Shapes = tuple[jax.core.ShapedArray, ...]

_KERNELS = ("auto", "numba", "cuda", "xla", "gpu")
_BATCH_BYTES = 2**32  # how much working memory one `vmap` may use at a time on a GPU
_BYTES_PER_ENTRY = 64
_choice = jax.make_user_context("auto")


def use_kernel(name: str) -> AbstractContextManager[None]:
    """Choose the kernel for the calls inside a `with` block.

    `"auto"` is `"numba"` on a CPU and `"cuda"` on an NVIDIA card, where those can run. Otherwise,
    and for `jax.export`, it is `"xla"`: plain XLA. `"gpu"` is an accelerator's plain XLA, even on
    a CPU, for testing.
    """
    if name not in _KERNELS:
        raise ValueError(f"Unknown kernel: {name!r}. Choose from {', '.join(_KERNELS)}.")
    if name == "numba" and not _has_numba():
        raise ImportError("The Numba kernel needs the `cpu` extra: pip install 'jaxobj[cpu]'")
    return _choice(name)


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


def _kernel_type(platform: str, choice: str) -> type[Kernel]:
    if choice == "cuda" and platform != "cuda":
        raise ValueError(
            "The CUDA kernel needs an NVIDIA card, and the `cuda12` or `cuda13` extra. To run a "
            "GPU's program without one, pass 'gpu' to `use_kernel`."
        )
    is_plain = choice in ("xla", "gpu")
    if platform == "cuda" and not is_plain and (choice == "cuda" or can_run()):
        return CudaKernel
    if platform != "cpu" or choice == "gpu":
        return GpuKernel
    if is_plain or not _has_numba():
        return CpuKernel
    with uninterrupted():
        from jaxobj.kernels.cpu import ffi, native

        return native.NativeKernel if ffi.can_run() else CpuKernel


def runs_natively() -> bool:
    """Whether a call now would use the Numba loops."""
    return _kernel_type(jax.default_backend(), _choice.value).is_native


class _Call(NamedTuple):
    function: Callable[..., PyTree]
    options: tuple[tuple[str, Hashable], ...]
    arguments: PyTreeDef
    choice: str
    axis: MeshAxis | None
    footprint: int
    growth: int | None
    batches: tuple[tuple[bool, ...], ...] = ()  # which leaves each enclosing `vmap` maps


@program(static_argnums=(0, 1), inline=True, most=4 * MOST_SMALL)
def _run(call: _Call, kernel: Kernel, *leaves: Array) -> PyTree:
    if not call.batches:
        return call.function(kernel, *call.arguments.unflatten(leaves), **dict(call.options))
    mapped = [leaf if flag else None for leaf, flag in zip(leaves, call.batches[-1], strict=True)]

    def member(kernel: Kernel, own: list[Array | None]) -> PyTree:
        merged = (a if b is None else b for a, b in zip(leaves, own, strict=True))
        return _run(call._replace(batches=call.batches[:-1]), kernel, *merged)

    if call.growth is None or len(call.batches) > 1:
        return kernel.map(member, mapped, _BATCH_BYTES // call.footprint)
    return kernel.map_growth(member, mapped, _BATCH_BYTES // call.footprint, call.growth)


def _plain(aval: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def _results(call: _Call, avals: Sequence[Array]) -> PyTree:
    # Every kernel gives the same shapes. The likeliest one's trace will be used again.
    is_card = has_card() or call.choice == "cuda"
    kernel = _kernel_type("cuda" if is_card else jax.default_backend(), call.choice)(call.axis)
    with jax.enable_x64():
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return jax.eval_shape(functools.partial(_run, call, kernel), *shapes)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    call: _Call,
    shapes: _Shapes,
    platform: str,
) -> Sequence[mlir.ir.Value]:
    # An exported program must run without this library, and on later versions of JAX.
    is_exported = call.choice == "auto" and context.module_context.lowering_parameters.for_export
    kernel = _kernel_type(platform, "xla" if is_exported else call.choice)(call.axis)

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(_run(call, kernel, *leaves))

    with jax.enable_x64():
        context = context.replace(avals_in=[_plain(aval) for aval in context.avals_in])
        return mlir.lower_fun(flat)(context, *operands)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, call: _Call, shapes: _Shapes
) -> tuple[list[Array], list[int]]:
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
@allows_nan  # on finding one, JAX would call this again, without end
def _evaluate(*leaves: Array, **params: _Call | _Shapes) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*leaves)


batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, platform="cpu"), platform="cpu")
mlir.register_lowering(_primitive, functools.partial(_lower, platform="cuda"), platform="cuda")
mlir.register_lowering(_primitive, functools.partial(_lower, platform="other"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bind(call: _Call, *leaves: Array) -> PyTree:
    shapes, results = jax.tree.flatten(_results(call, leaves))
    outputs = _primitive.bind(*leaves, call=call, shapes=tuple(map(_plain, shapes)))
    # Inside a user's `shard_map`, results vary wherever an input does.
    varying = tuple({name for x in leaves for name in jax.typeof(x).manual_axis_type.varying})
    return jax.tree.unflatten(results, [jax.lax.pcast(x, varying, to="varying") for x in outputs])


@_bind.defjvp
def _bind_jvp(
    call: _Call, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[PyTree, PyTree]:
    # Tangents are ordinary JAX, in the user's precision, with loops that `grad` can reverse.
    kernel = TangentKernel(call.axis, jnp.result_type(float))
    _, tangent = jax.jvp(functools.partial(_run, call, kernel), primals, tangents)
    return _bind(call, *primals), tangent


def on_kernel[T](
    function: Callable[..., T],
    *arguments: PyTree,
    shards: RowShards | None = None,
    in_rows: PyTree = None,
    out_rows: PyTree = None,
    footprint: int | None = None,
    growth: int | None = None,
    **options: Hashable,
) -> T:
    """`function(kernel, *arguments, **options)`, whose results must be in the user's precision.

    With `shards`, each device runs it on its own rows: `in_rows` and `out_rows` give each
    array's row axis, as `in_axes` does for `vmap`. `footprint` is the most working memory that
    one call needs on a GPU, in bytes. The default is in proportion to the largest argument.
    `growth` is the size for `Kernel.map_growth`, if that applies.
    """

    def local(*arguments: PyTree) -> T:
        leaves, treedef = jax.tree.flatten(jax.tree.map(jnp.asarray, arguments))
        memory = footprint or _BYTES_PER_ENTRY * max(1, *(leaf.size for leaf in leaves))
        axis = shards and shards.axis
        call = _Call(function, tuple(options.items()), treedef, _choice.value, axis, memory, growth)
        return _bind(call, *leaves)

    return (local if shards is None else shards.map(local, in_rows, out_rows))(*arguments)
