"""Normalised discounted cumulative gain, for a block of queries."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.arrays import MAX_ROWS, whole_number
from jaxobj.objectives.coupled.queries import Queries, Ranking, over_queries
from jaxobj.objectives.rows import Rows

DEFAULT_K = 10
_COUNTED_WIDTH = 128  # up to here, comparing every pair of rows is quicker than `top_k`


def is_relevance(y: Any) -> Array:
    return (y["label"] >= 0) & (y["label"] < jnp.inf)


def ranks_within(k: Any, queries: Queries) -> int:
    return min(whole_number(k, "k", 1, MAX_ROWS), queries.width)


def ranks(queries: Queries, score: Array, k: int) -> Array:
    """Each row's rank from 0, or k if it is lower. Ties keep their order, and padding is last."""
    score = jnp.where(score == 0, 0, lax.stop_gradient(score))  # `top_k` puts 0 before −0
    score = jnp.where(queries.where, score, -jnp.inf)
    if queries.width > _COUNTED_WIDTH:
        top = lax.top_k(jnp.moveaxis(score, queries.axis, 1), k)[1]
        return _inverse(queries, jnp.moveaxis(top, 1, queries.axis), queries.width, fill=k)

    def count(place: Array, rank: Array) -> Array:
        other = queries.at(score, place)
        return rank + ((other > score) | ((other == score) & (place < queries.places)))

    return jnp.minimum(lax.fori_loop(0, queries.width, count, 0 * queries.places, unroll=4), k)


def _inverse(queries: Queries, places: Array, length: int, fill: int) -> Array:
    """Where each number below `length` is found in `places`."""
    shape = tuple(length if axis == queries.axis else n for axis, n in enumerate(places.shape))
    numbers = lax.broadcasted_iota(np.int32, places.shape, queries.axis)
    empty = jnp.full(shape, fill, np.int32)
    return jnp.put_along_axis(empty, places, numbers, queries.axis, inplace=False, mode="drop")


def top_places(queries: Queries, rank: Array, k: int) -> Array:
    return _inverse(queries, rank, k, fill=0)


def discounts(rank: Array, k: int, dtype: Any) -> Array:
    return jnp.where(rank < k, 1 / jnp.log2(rank.astype(dtype) + 2), 0)


def gains(queries: Queries, k: int) -> Array:
    """2^label − 1, as a share of the best DCG@k that any order has; zeros if that is 0."""
    label = jnp.where(queries.where, queries.label, 0).astype(queries.margin.dtype)
    gain = jnp.exp2(label - queries.max(label)) * -jnp.expm1(-np.log(2).item() * label)
    best = queries.sum(gain * discounts(ranks(queries, label, k), k, gain.dtype))
    return gain / jnp.where(best > 0, best, 1)


def _ndcg(queries: Queries, k: int) -> Array:
    """The mean over every order of the tied margins, which therefore share their discounts."""
    margin, gain = jnp.where(queries.where, queries.margin, -jnp.inf), gains(queries, k)
    levels = queries.pick(margin, top_places(queries, ranks(queries, margin, k), k))

    def add(rank: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        is_tied = margin == queries.at(levels, rank)
        return totals[0] + is_tied * discounts(rank, k, gain.dtype), totals[1] + is_tied

    discount, ties = lax.fori_loop(np.int32(0), np.int32(k), add, (0 * gain, 0 * gain), unroll=5)
    is_last = margin == queries.at(levels, k - 1)  # only this tie can reach beyond rank k
    ties = jnp.where(is_last, queries.sum(is_last), jnp.maximum(ties, 1))
    return jnp.where(queries.sum(gain) > 0, queries.sum(gain * discount / ties), 1)


def shortfalls(margin: Array, rows: Rows, k: Any) -> Array:
    """Values whose mean over rows is 1 − the weighted mean of NDCG@k over queries."""

    def shares(queries: Queries) -> tuple[Array, Array]:
        share = queries.weights / queries.sum(queries.weights)
        return share * (1 - _ndcg(queries, ranks_within(k, queries))), share

    shortfall, share = over_queries(shares, *lax.stop_gradient((margin, rows)))
    return shortfall / rows.mean_of_weighted(share)


class Ndcg(Ranking):
    """The metric. Its function only names it, and declares `k`."""

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        return shortfalls(margin, rows, self.params["k"])

    def query_derivatives(self, queries: Queries) -> tuple[Array, Array]:
        raise ValueError("`ndcg` has no gradient. Pass it as `metric=`, and train on `lambdarank`.")
