"""Two pieces of control flow that JAX lacks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

T = TypeVar("T")


@custom_vmap
def _in_any_member(condition: Array) -> Array:
    return condition


@_in_any_member.def_vmap
def _across_the_batch(size: int, is_batched: Any, condition: Array) -> tuple[Array, bool]:
    return _in_any_member(condition.any()), False


def only_if(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """Like `lax.cond`, but under `vmap` it runs `compute` only if some member needs it."""

    def chosen(result: T) -> T:  # both branches select, so `shard_map` gives them the same type
        return jax.tree.map(functools.partial(jnp.where, condition), result, otherwise)

    return lax.cond(_in_any_member(condition), lambda: chosen(compute()), lambda: chosen(otherwise))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_tangent_of(function: Callable[..., Any], value: T, *arguments: Any) -> T:
    """`value`, differentiated as `function(*arguments)`, which runs only under `grad`."""
    return value


@with_tangent_of.defjvp
def _tangent(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    return with_tangent_of(function, *primals), jax.jvp(function, primals[1:], tangents[1:])[1]
