"""Control flow that JAX lacks."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxobj._core.types import PyTree


@custom_vmap
def in_any_member(condition: Array) -> Array:
    """Under `vmap`, one answer for the whole batch."""
    return condition


@in_any_member.def_vmap
def _across_the_batch(
    size: int, is_batched: Sequence[bool], condition: Array
) -> tuple[Array, bool]:
    return in_any_member(condition.any()), False


def only_if[T](condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Like `lax.cond`, but under `vmap` it runs `compute` only if some member needs it."""

    def chosen(result: T) -> T:  # both branches select, so `shard_map` gives them the same type
        return jax.tree.map(functools.partial(jnp.where, condition), result, otherwise)

    return lax.cond(in_any_member(condition), lambda: chosen(compute()), lambda: chosen(otherwise))


def take[T](arrays: T, start: Array | int, count: int) -> T:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, count), arrays)


def put[T](arrays: T, values: T, start: Array | int) -> T:
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, 0), arrays, values
    )


def in_groups[S, T](function: Callable[[S], T], arrays: S, most: int) -> T:
    """`function` of at most `most` entries at a time, along the first axis, in and out.

    The groups are equal, so it is compiled once. The last overlaps the one before.
    """
    size = len(jax.tree.leaves(arrays)[0])
    groups = -(-size // max(1, most))
    if groups <= 1:
        return function(arrays)
    each, function = -(-size // groups), jax.jit(function, inline=True)

    def part(start: Array | int) -> T:
        return function(take(arrays, start, each))

    def add_group(index: Array, results: T) -> T:
        start = jnp.minimum(index * each, size - each)
        return put(results, part(start), start)

    shapes = jax.eval_shape(part, 0)
    empty = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
    return lax.fori_loop(0, groups, add_group, empty)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_tangent_of[T](function: Callable[..., T], value: T, *arguments: PyTree) -> T:
    """`value`, differentiated as `function(*arguments)`, which runs only under `grad`."""
    return value


@with_tangent_of.defjvp
def _tangent[T](
    function: Callable[..., T], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[T, T]:
    return with_tangent_of(function, *primals), jax.jvp(function, primals[1:], tangents[1:])[1]
