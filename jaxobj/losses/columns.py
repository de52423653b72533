"""Losses that treat each column of `y` as an output of its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.types import Parameter, PyTree
from jaxobj.data.rows import Rows
from jaxobj.objectives.objective import Objective, objective


def as_vector(y: PyTree) -> Array:
    """One row's labels; a table's columns, in their order."""
    if type(y) is dict:  # JAX sorts its keys, so the outputs would be in a surprising order
        raise TypeError("This loss takes its labels as an array or a table, not as a dict.")
    leaves = jax.tree.leaves(y)
    return jnp.asarray(y) if leaves[0] is y else jnp.stack(leaves)


def label_columns(rows: Rows) -> int | None:
    leaves = jax.tree.leaves(rows.y)
    if leaves[0] is not rows.y:
        return len(leaves)
    return rows.y.shape[1] if rows.y.ndim > 1 else None


def each_column(**options: Any) -> Callable[[Callable[..., Array]], Objective]:
    """Like `objective`, for an elementwise loss: `[n, K]` labels give K outputs."""

    def decorate(loss: Callable[..., Array]) -> Objective:
        @functools.wraps(loss)
        def summed(margin: Array, y: PyTree, **params: Parameter) -> Array:
            y = as_vector(y)
            if y.shape != jnp.shape(margin):
                raise ValueError(
                    f"`{loss.__name__}` needs a margin for each label, but a row of `y` has shape "
                    f"{y.shape} and a row of the margin has {jnp.shape(margin)}."
                )
            return jnp.sum(loss(margin, y, **params))

        return objective(summed, outputs=label_columns, **options)

    return decorate
