"""Normalised discounted cumulative gain, for a block of queries."""

import dataclasses
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxobj._core.arrays import MAX_ROWS, float_type, whole_number
from jaxobj.data.rows import Rows
from jaxobj.objectives.coupled.layout import take
from jaxobj.objectives.coupled.queries import Queries, over_queries

DEFAULT_K = 10
_COUNTED_WIDTH = 128  # up to here, comparing every pair of rows is quicker than `top_k`


def is_relevance(y: Mapping[str, Array]) -> Array:
    return (y["label"] >= 0) & (y["label"] < jnp.inf)


def cutoff(k: int, queries: Queries) -> int:
    return min(whole_number(k, "k", 1, MAX_ROWS), queries.width)


def _rivals(queries: Queries, score: Array, k: int) -> tuple[Array, Array, Array]:
    """The scores with padding last, and the scores and places of rows that include the top k."""
    score = jnp.where(score == 0, 0, lax.stop_gradient(score))  # `top_k` puts 0 before −0
    score = jnp.where(queries.where, score, -jnp.inf)
    if queries.width <= _COUNTED_WIDTH:
        return score, score, jnp.expand_dims(jnp.arange(queries.width), 1 - queries.axis)
    top, places = lax.top_k(jnp.moveaxis(score, queries.axis, 1), k)
    return score, jnp.moveaxis(top, 1, queries.axis), jnp.moveaxis(places, 1, queries.axis)


def _count(queries: Queries, test: Callable[..., Array], *rivals: Array) -> Array:
    """For each row, how many rivals pass `test`."""

    def add(rival: Array, count: Array) -> Array:
        return count + test(*(queries.at(x, rival) for x in rivals))

    return lax.fori_loop(0, rivals[0].shape[queries.axis], add, 0 * queries.places, unroll=5)


def ranks(queries: Queries, score: Array, k: int) -> Array:
    """Each row's rank from 0, or k if it is lower. Ties keep their order."""
    score, *rivals = _rivals(queries, score, k)

    def is_ahead(other: Array, place: Array) -> Array:
        return (other > score) | ((other == score) & (place < queries.places))

    return jnp.minimum(_count(queries, is_ahead, *rivals), k)


def top_places(queries: Queries, rank: Array, k: int) -> Array:
    """Where the row of each rank below k is. One flat index scatters faster than two."""
    count = rank.size // queries.width
    cell = rank * count + lax.broadcasted_iota(np.int32, rank.shape, 1 - queries.axis)
    cells = jnp.zeros((k + 1) * count, np.int32).at[cell.ravel()]
    top = cells.set(queries.places.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.moveaxis(top.reshape(k + 1, count)[:k], 0, queries.axis)


def discounts(rank: Array, k: int, dtype: DTypeLike) -> Array:
    return jnp.where(rank < k, 1 / jnp.log2(rank.astype(dtype) + 2), 0)


def _dcg(queries: Queries, score: Array, gain: Array, k: int) -> Array:
    """The mean DCG@k over every order of the tied scores, which so share their discounts."""
    score, rivals, _ = _rivals(queries, score, k)
    first = _count(queries, lambda other: other > score, rivals)
    ties = _count(queries, lambda other: other == score, rivals)
    is_last = score == rivals.min(queries.axis, keepdims=True)  # it may reach beyond the rivals
    ties = jnp.where(is_last, queries.sum(is_last).astype(np.int32), jnp.maximum(ties, 1))
    running = jnp.cumsum(jnp.append(0, discounts(jnp.arange(k), k, gain.dtype)))
    shared = take(running, jnp.minimum(first + ties, k)) - take(running, jnp.minimum(first, k))
    return queries.sum(gain * shared / ties)


def with_gains(rows: Rows, k: int) -> Rows:
    """Add each row's 2^label − 1, as a share of the best DCG@k that any order of its query has."""

    def gains(queries: Queries) -> Array:
        label = jnp.where(queries.where, queries.margin, 0)
        gain = jnp.exp2(label - queries.max(label)) * -jnp.expm1(-np.log(2).item() * label)
        best = _dcg(queries, label, gain, cutoff(k, queries))
        return gain / jnp.where(best > 0, best, 1)

    counts = None if rows.weight is None else (rows.weight > 0).astype(float_type())
    label = rows.y["label"].astype(float_type())
    gain = over_queries(gains, label, dataclasses.replace(rows, weight=counts))
    return dataclasses.replace(rows, gain=gain)  # type: ignore[call-arg]


def shortfalls(margin: Array, rows: Rows, k: int) -> Array:
    """Values whose mean over rows is 1 − the weighted mean of NDCG@k over queries."""

    def shares(queries: Queries) -> tuple[Array, Array]:
        gain = jnp.where(queries.where, queries.gain, 0)
        ndcg = _dcg(queries, queries.margin, gain, cutoff(k, queries))
        share = 1 / queries.sum(queries.where)
        return share * jnp.where(queries.sum(gain) > 0, 1 - ndcg, 0), share

    shortfall, share = over_queries(shares, *lax.stop_gradient((margin, rows)))
    return shortfall / rows.mean_of_weighted(share)
