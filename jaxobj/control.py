"""Two pieces of control flow that JAX lacks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

T = TypeVar("T")


def only_if(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`lax.cond` for values without a gradient, which `vmap` runs only if some member needs it."""
    return lax.while_loop(lambda c: c[0], lambda c: (~c[0], compute()), (condition, otherwise))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_tangent_of(function: Callable[..., Array], value: Array, *arguments: Any) -> Array:
    """`value`, differentiated as `function(*arguments)`, which runs only under `grad`."""
    return value


@with_tangent_of.defjvp
def _tangent(function: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return with_tangent_of(function, *primals), jax.jvp(function, primals[1:], tangents[1:])[1]
