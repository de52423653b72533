"""Normalised discounted cumulative gain, within one query."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.arrays import MAX_ROWS, whole_number


def discounts(k: Any, like: Array) -> Array:
    """1 / log₂(1 + rank), for as many of the first `k` ranks as the query has room for."""
    ranks = 1 + np.arange(min(whole_number(k, "k", 1, MAX_ROWS), len(like)))
    return jnp.asarray(1 / np.log2(1 + ranks), like.dtype)


def best_first(margin: Array, where: Array, count: int) -> tuple[Array, Array]:
    """The highest margins and their places. Ties keep their order, and padding comes last."""
    margin = lax.stop_gradient(jnp.where(margin == 0, 0, margin))  # `top_k` puts 0 before −0
    return lax.top_k(jnp.where(where, margin, -jnp.inf), count)


def gains(label: Array, where: Array, discount: Array) -> Array:
    """2^label − 1, as a share of the best DCG that any order has; zeros if that is 0."""
    label = jnp.where(where, label, 0).astype(discount.dtype)
    gain = jnp.exp2(label - label.max()) * -jnp.expm1(-np.log(2) * label)  # it cannot overflow
    best = (lax.top_k(gain, len(discount))[0] * discount).sum()
    return gain / jnp.where(best > 0, best, 1)
